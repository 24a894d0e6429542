"""Makes an environment that holds only what pip would install, from the packages that are here already."""

import sysconfig
import tomllib
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

INSTALLED = Path(sysconfig.get_path("purelib"))
PROJECT = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text(encoding="utf-8"))["project"]


def link_dependencies(requirements, folder, target=INSTALLED):
    """Fill `folder` with links to all that they need, but for bisweep. `target` is where the links lead."""
    is_whole = cache(lambda path: (INSTALLED / path / "__init__.py").exists() or path.suffix == ".dist-info")
    paths = {
        # A folder with no __init__.py, such as google, is shared by several distributions.
        next(filter(is_whole, reversed(file.parents[:-1])), file)
        for name in needed_by(requirements) - {"bisweep"}
        for file in distribution(name).files
        if file.parts[0] != ".." and file.suffix != ".pyc"
    }
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).symlink_to(target / path)


def needed_by(requirements):
    """The names of the distributions that pip would install."""
    waiting, seen = list(map(Requirement, requirements)), set()
    while waiting:
        asked = waiting.pop()
        for name, extra in {(canonicalize_name(asked.name), extra) for extra in ("", *asked.extras)} - seen:
            seen.add((name, extra))
            needs = map(Requirement, _requires(name, extra))
            waiting += [need for need in needs if not need.marker or need.marker.evaluate({"extra": extra})]
    return {name for name, _ in seen}


def _requires(name, extra):
    if name != "bisweep":
        return distribution(name).requires or []
    return PROJECT["optional-dependencies"][extra] if extra else PROJECT["dependencies"]
