"""The image sets behind the cleaning tasks. Test rows are read, and cached, apart from the rest."""

import contextlib
import http.client
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from bisweep.tasks.base import DataError
from bisweep.tasks.cache import cached, data_folder, fetched
from bisweep.tasks.cleaning.data import Split


def digits(test: bool) -> Split:
    """scikit-learn's 8 × 8 digits, with pixels from 0 to 16: one fixed set of 397 rows is test."""

    def build() -> tuple[Tensor, Tensor]:
        from sklearn.datasets import load_digits

        pixels, labels = map(torch.from_numpy, load_digits(return_X_y=True))
        order = torch.randperm(len(labels), generator=torch.Generator().manual_seed(0))
        rows = order[1400:] if test else order[:1400]
        return pixels[rows].to(torch.uint8), labels[rows].long()

    return Split(*cached(f"digits-{'test' if test else 'train'}", build))


@dataclass(frozen=True)
class IdxSource:
    """The `train` or `t10k` files of torchvision's `MNIST` or `FashionMNIST`.

    torchvision's own classes insist on all four files, so its readers and its downloader are called directly.
    """

    dataset: str
    prefix: str
    rows: int

    @property
    def _name(self) -> str:
        return f"{self.dataset.lower()}-{'test' if self.prefix == 't10k' else 'train'}"

    def load(self) -> Split:
        return Split(*cached(self._name, self._read))

    def fetch(self) -> list[Path]:
        return fetched(self._name, list(self._files()), self._download)

    def check_sizes(self) -> None:
        """Refuse a file that is there but is not whole, without opening it."""
        for path, size in self._files().items():
            if path.exists() and path.stat().st_size != size:
                raise DataError(
                    f"{path} is truncated or damaged: it has {path.stat().st_size} bytes, not {size}. "
                    "Put a whole copy there, or delete it to have it downloaded."
                )

    def _files(self) -> dict[Path, int]:
        folder = data_folder() / self.dataset / "raw"
        return {
            folder / f"{self.prefix}-images-idx3-ubyte": 16 + self.rows * 28 * 28,
            folder / f"{self.prefix}-labels-idx1-ubyte": 8 + self.rows,
        }

    def _read(self) -> tuple[Tensor, Tensor]:
        from torchvision.datasets.mnist import read_image_file, read_label_file

        self.check_sizes()
        images, labels = self._files()
        for path in (images, labels):
            if not path.exists():
                self._download(path)
        try:
            return read_image_file(str(images)).flatten(1), read_label_file(str(labels))
        except (AssertionError, KeyError, RuntimeError, TypeError, ValueError) as error:
            raise DataError(f"{images} or {labels} is damaged. Replace or delete them.") from error

    def _download(self, path: Path) -> None:
        from torchvision import datasets
        from torchvision.datasets.utils import download_and_extract_archive

        source, archive = getattr(datasets, self.dataset), f"{path.name}.gz"
        failures = []
        path.parent.mkdir(parents=True, exist_ok=True)
        for mirror in source.mirrors:
            try:
                # Unpacked elsewhere, since other processes check its size without waiting for the lock.
                with TemporaryDirectory(dir=path.parent) as unpacked, contextlib.redirect_stdout(sys.stderr):
                    md5 = dict(source.resources)[archive]
                    download_and_extract_archive(mirror + archive, path.parent, unpacked, archive, md5)
                    Path(unpacked, path.name).replace(path)
                return
            except (OSError, RuntimeError, http.client.HTTPException) as error:
                failures.append(f"{mirror}{archive} ({error})")
        raise DataError(
            f"{path.name} is missing, and could not be downloaded from {' or '.join(failures)}. "
            f"Put it, or {archive}, in {path.parent}, or set BISWEEP_DATA to a folder that has "
            f"{self.dataset}/raw/{path.name}."
        )
