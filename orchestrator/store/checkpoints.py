"""Checkpoints in the sweep's Tune storage: a folder per run, so that rows can be packed anew."""

import io
import zlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from pyarrow import fs

from bisweep.errors import SweepStopped

FORMAT = 1
KEPT = 2


def open_storage(location: str) -> tuple[fs.FileSystem, str]:
    """The file system and path of a folder or of a URI such as `s3://bucket/prefix`."""
    if "://" in location:
        return fs.FileSystem.from_uri(location)
    return fs.LocalFileSystem(), str(Path(location).expanduser().resolve())


class Checkpoints:
    """The last two checkpoints of each run.

    Object stores cannot rename, so a file carries its own checksum in its name instead.
    """

    def __init__(self, filesystem: fs.FileSystem, root: str) -> None:
        self.filesystem = filesystem
        self.root = root
        self._root = f"{root}/checkpoints"

    def prepare(self) -> None:
        """Make the folder, on the driver, before any worker starts."""
        try:
            self.filesystem.create_dir(self._root)
        except OSError as error:
            raise SweepStopped(f"cannot create {self._root}: {error}") from error

    def check_shared(self) -> None:
        """Check that a worker sees the driver's folder. Checkpoints on its own disk would be lost with it."""
        try:
            found = self.filesystem.get_file_info(self._root).type != fs.FileType.NotFound
        except OSError as error:
            raise SweepStopped(f"cannot read the checkpoints under {self._root}: {error}") from error
        if not found:
            raise SweepStopped(
                f"this node does not see {self._root}. "
                "Give --storage an s3:// URI, or a folder that every node shares."
            )

    def write(self, key: str, step: int, contents: dict[str, Any]) -> None:
        buffer = io.BytesIO()
        torch.save({"format": FORMAT, **contents}, buffer)
        data = buffer.getbuffer()
        path = f"{self._root}/{key}/{step:012}-{zlib.crc32(data):08x}.pt"
        try:
            self.filesystem.create_dir(f"{self._root}/{key}")
            with self.filesystem.open_output_stream(path) as file:
                file.write(data)
            for old in self._paths(key)[KEPT:]:
                self.filesystem.delete_file(old)
        except OSError as error:
            raise SweepStopped(f"cannot write a checkpoint under {self._root}: {error}") from error

    def newest(self, key: str) -> dict[str, Any] | None:
        """The last checkpoint that was written whole. Damaged ones are removed on the way."""
        try:
            for path in self._paths(key):
                with self.filesystem.open_input_stream(path) as file:
                    data = file.read()
                if path.endswith(f"-{zlib.crc32(data):08x}.pt"):
                    return torch.load(io.BytesIO(data), weights_only=True)
                self.filesystem.delete_file(path)
        except OSError as error:
            raise SweepStopped(f"cannot read the checkpoints under {self._root}: {error}") from error
        return None

    def write_output(self, key: str, kind: str, contents: bytes) -> None:
        """Leave a finished run's file for the driver. The run's last update says that it is whole."""
        try:
            self.filesystem.create_dir(f"{self._root}/{key}/outputs")
            with self.filesystem.open_output_stream(f"{self._root}/{key}/outputs/{kind}") as file:
                file.write(contents)
        except OSError as error:
            raise SweepStopped(f"cannot write under {self._root}: {error}") from error

    def read_output(self, key: str, kind: str) -> bytes:
        with self.filesystem.open_input_stream(f"{self._root}/{key}/outputs/{kind}") as file:
            return bytes(file.read())

    def discard(self, key: str) -> None:
        with suppress(OSError):  # a short run never wrote one
            self.filesystem.delete_dir(f"{self._root}/{key}")

    def _paths(self, key: str) -> list[str]:
        files = self.filesystem.get_file_info(fs.FileSelector(f"{self._root}/{key}", allow_not_found=True))
        return sorted((file.path for file in files if file.is_file), reverse=True)
