"""The image sets behind the cleaning tasks. Test rows are read, and cached, apart from the rest."""

from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

from bisweep.tasks.base import DataError
from bisweep.tasks.cache import cached, data_folder, fetched
from bisweep.tasks.cleaning.data import Split
from bisweep.tasks.downloads import download_unpacked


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

        source, archive = getattr(datasets, self.dataset), f"{path.name}.gz"
        download_unpacked(path, archive, source.mirrors, dict(source.resources)[archive])


@dataclass(frozen=True)
class IdxSet:
    """Both parts of `MNIST` or `FashionMNIST`."""

    dataset: str

    def load(self, test: bool) -> Split:
        return self._part(test).load()

    def check_sizes(self) -> None:
        """Refuse a damaged file of test now, and not after the search. Loading checks the others."""
        self._part(test=True).check_sizes()

    def fetch(self) -> list[Path]:
        return self._part(test=False).fetch() + self._part(test=True).fetch()

    def _part(self, test: bool) -> IdxSource:
        return IdxSource(self.dataset, "t10k", 10000) if test else IdxSource(self.dataset, "train", 60000)
