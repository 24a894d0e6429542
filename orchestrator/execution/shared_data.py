"""Passes a task's data from the driver to workers through the storage, so that no worker downloads it."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock
from pyarrow import fs

from bisweep.errors import SweepStopped
from bisweep.files import replacing
from bisweep.tasks.cache import data_folder


@dataclass(frozen=True)
class SharedData:
    filesystem: fs.FileSystem
    root: str
    #: Relative to the data folder.
    names: Sequence[str]

    @staticmethod
    def sent(filesystem: fs.FileSystem, root: str, files: Sequence[Path]) -> "SharedData":
        """Copy the files to the storage, on the driver. A copy that an earlier attempt finished is kept."""
        names = [path.relative_to(data_folder()).as_posix() for path in files]
        try:
            for path, name in zip(files, names, strict=True):
                if filesystem.get_file_info(f"{root}/{name}").size != path.stat().st_size:
                    filesystem.create_dir(f"{root}/{name}".rpartition("/")[0])
                    fs.copy_files(str(path.resolve()), f"{root}/{name}", destination_filesystem=filesystem)
        except OSError as error:
            raise SweepStopped(f"cannot copy the data to {root}: {error}") from error
        return SharedData(filesystem, root, names)

    def receive(self) -> None:
        """Fetch, on a worker, the files that its node lacks."""
        for name in self.names:
            if (path := (data_folder() / name).resolve()).exists():
                continue
            path.parent.mkdir(parents=True, exist_ok=True)
            with FileLock(f"{path}.lock"):
                if not path.exists():
                    with replacing(path) as partial:
                        fs.copy_files(f"{self.root}/{name}", str(partial), source_filesystem=self.filesystem)
