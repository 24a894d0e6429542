"""Loads users' own methods and tasks, which register themselves as their modules are imported."""

import os
import sys
import time
from collections.abc import Iterable
from dataclasses import dataclass, field
from importlib import import_module, invalidate_caches
from importlib.metadata import entry_points
from pathlib import Path
from types import ModuleType

from bisweep.errors import UsageError
from bisweep.orchestrator.codehash.reach import is_users_file
from bisweep.orchestrator.model.run import digest

ENTRY_POINT_GROUP = "bisweep.plugins"


@dataclass
class _Loaded:
    path: Path
    source: bytes
    #: When it was loaded, and the names of the modules that were there before it.
    nanoseconds: int
    before: set[str]
    files: set[Path] = field(default_factory=set)

    def neighbours(self) -> dict[str, Path]:
        """The files beside it that have been imported since, at its top or inside a function."""
        names = (name for name in sys.modules.keys() - self.before if not name.startswith("bisweep"))
        files = {name: getattr(sys.modules[name], "__dict__", {}).get("__file__") or "" for name in names}
        beside = {
            name: file for name, file in files.items() if file.startswith(f"{self.path.parent}{os.sep}")
        }
        found = {name: Path(file) for name, file in beside.items() if is_users_file(file)}
        self.files |= set(found.values())  # its code still uses them once they have left sys.modules
        return found

    def is_current(self) -> bool:
        self.neighbours()
        edited = any(not file.is_file() or file.stat().st_mtime_ns > self.nanoseconds for file in self.files)
        return not edited and self.path.read_bytes() == self.source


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
    # So that a plugin gets its own `helpers.py` as it is now, and not an old one or another folder's.
    for name in {name for other in _loaded.values() for name in other.neighbours()}:
        del sys.modules[name]
    loaded = _Loaded(path, path.read_bytes(), time.time_ns(), set(sys.modules))
    module = ModuleType(f"bisweep_plugin_{digest(str(path))}")
    sys.modules[module.__name__] = module
    module.__file__ = str(path)
    folder, wrote_bytecode = str(path.parent), sys.dont_write_bytecode
    sys.path.insert(0, folder)
    # Python's cache cannot tell two edits of the same length within a second apart.
    sys.dont_write_bytecode = True
    invalidate_caches()
    try:
        exec(compile(loaded.source, path, "exec", dont_inherit=True), vars(module))
    except (Exception, SystemExit) as error:
        loaded.source = b""  # so that it is tried again
        raise UsageError(f"the plugin {path} failed to load: {type(error).__name__}: {error}") from error
    finally:
        _loaded[path] = loaded
        sys.dont_write_bytecode = wrote_bytecode
        # From now on it comes last, so that a file beside the plugin cannot shadow a library's import.
        sys.path.remove(folder)
        sys.path += [] if folder in sys.path else [folder]
