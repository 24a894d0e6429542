"""Loads users' own methods and tasks, which register themselves as their modules are imported."""

import inspect
import sys
from collections.abc import Iterable
from contextlib import suppress
from importlib import import_module
from importlib.metadata import entry_points
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType

from bisweep.methods import UsageError
from bisweep.orchestrator.record.trial import digest

ENTRY_POINT_GROUP = "bisweep.plugins"
_PREFIX = "bisweep_plugin_"


def load_plugins(files: Iterable[str | Path] = ()) -> None:
    """Import the installed plugins, and these Python files."""
    import_module("bisweep.labels.task")
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise UsageError(f"the installed plugin {entry.value} failed to load: {error!r}") from error
    for file in files:
        _load_file(Path(file).expanduser().resolve())


def file_plugins() -> list[ModuleType]:
    """The modules that came from files, which Ray's workers cannot import."""
    return [module for name, module in list(sys.modules.items()) if name.startswith(_PREFIX)]


def code_checksum(cls: type) -> str | None:
    """Identifies a user's code, so that a resumed sweep can notice an edit. bisweep's own has none."""
    if cls.__module__.startswith("bisweep."):
        return None
    if checksum := getattr(sys.modules.get(cls.__module__), "__source_checksum__", None):
        return str(checksum)
    # A script or a notebook holds the grid as well, which may change; so take the class's functions alone.
    sources = []
    for base in cls.__mro__:
        for member in vars(base).values() if not base.__module__.startswith("bisweep.") else ():
            if inspect.isfunction(member):
                with suppress(OSError):  # those that @dataclass generates have no source
                    sources.append(inspect.getsource(member))
    return digest(sources)


def _load_file(path: Path) -> None:
    name = _PREFIX + digest(str(path))
    if name in sys.modules:
        return
    spec = spec_from_file_location(name, path)
    if not (path.is_file() and spec and spec.loader):
        raise UsageError(f"the plugin {path} is not a Python file")
    module = sys.modules[name] = module_from_spec(spec)
    try:
        spec.loader.exec_module(module)
    except Exception as error:
        del sys.modules[name]
        raise UsageError(f"the plugin {path} failed to load: {type(error).__name__}: {error}") from error
    vars(module)["__source_checksum__"] = digest(path.read_bytes().hex())
