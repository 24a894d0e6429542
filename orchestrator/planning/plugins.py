"""Loads users' own methods and tasks, which register themselves as their modules are imported."""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from bisweep.errors import UsageError
from bisweep.orchestrator.record.fingerprint import is_users_file
from bisweep.orchestrator.record.trial import digest

ENTRY_POINT_GROUP = "bisweep.plugins"


@dataclass
class _Loaded:
    #: The plugin's own module, and the user's modules that loading it brought in.
    modules: dict[str, ModuleType]
    sources: dict[Path, bytes]

    def is_current(self) -> bool:
        return all(path.is_file() and path.read_bytes() == source for path, source in self.sources.items())


_loaded: dict[Path, _Loaded] = {}


def load_plugins(files: Iterable[str | Path] = ()) -> None:
    """Import the installed plugins, and these Python files. A file that has been edited is loaded again."""
    import_module("bisweep.labels.task")
    for entry in entry_points(group=ENTRY_POINT_GROUP):
        try:
            entry.load()
        except Exception as error:
            raise UsageError(f"the installed plugin {entry.value} failed to load: {error!r}") from error
    for file in [files] if isinstance(files, str | Path) else files:
        path = Path(file).expanduser().resolve()
        if not (path.is_file() and path.suffix == ".py"):
            raise UsageError(f"the plugin {path} is not a Python file")
        if path not in _loaded or not _loaded[path].is_current():
            _load(path)


def plugin_folders() -> list[str]:
    """Where a plugin's imports may be found, if it makes them inside a function."""
    return list(dict.fromkeys(str(path.parent) for path in _loaded))


def _load(path: Path) -> None:
    _forget_neighbours(path)
    module, source, before = (
        ModuleType(f"bisweep_plugin_{digest(str(path))}"),
        path.read_bytes(),
        set(sys.modules),
    )
    # The second is what format 1 stored of a plugin.
    vars(module).update(__file__=str(path), __source_checksum__=digest(source.hex()))
    sys.modules[module.__name__] = module
    folder, wrote_bytecode = str(path.parent), sys.dont_write_bytecode
    sys.path.insert(0, folder)
    # Python's cache cannot tell two edits of the same length within a second apart.
    sys.dont_write_bytecode = True
    invalidate_caches()
    try:
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        raise UsageError(f"the plugin {path} failed to load: {type(error).__name__}: {error}") from error
    finally:
        sys.dont_write_bytecode = wrote_bytecode
        # From now on it comes last, so that a file beside the plugin cannot shadow a library's import.
        sys.path.remove(folder)
        sys.path += [] if folder in sys.path else [folder]
    files = {name: vars(sys.modules[name]).get("__file__") for name in sys.modules.keys() - before}
    own = {name: Path(file) for name, file in files.items() if file and is_users_file(file)}
    own = {name: file for name, file in own.items() if file.is_relative_to(folder)}
    _loaded[path] = _Loaded(
        {module.__name__: module} | {name: sys.modules[name] for name in own},
        {file: file.read_bytes() for file in own.values()} | {path: source},
    )


def _forget_neighbours(path: Path) -> None:
    """So that a plugin gets its own `helpers.py` as it is now, not another plugin's or an old one."""
    for other, loaded in _loaded.items():
        for name, module in loaded.modules.items():
            is_neighbour = module.__file__ != str(other)
            if (is_neighbour or other == path) and sys.modules.get(name) is module:
                del sys.modules[name]
