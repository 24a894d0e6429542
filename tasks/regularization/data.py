"""20 Newsgroups as sparse word counts, cut four ways, with each split cached apart."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from bisweep.tasks.cache import cache_path, cached, checksum, data_folder, fetched
from bisweep.tasks.csr import Csr
from bisweep.tasks.downloads import newsgroups
from bisweep.tasks.regularization.sparse import SparseRows

CLASSES = 20
#: Sizes, for estimates that are made before the data is read.
FEATURES, MERGED_FEATURES, HALF_ROWS = 130_107, 60_566, 5657


@dataclass(frozen=True)
class Columns:
    """Features with equal counts in every row of train and validation 1, merged into one column each.

    Such features get equal gradients, so their θ and v stay equal. A column holds √copies times their
    common value, which keeps every norm and inner product, and so the iterates, as they were.
    """

    of_feature: Tensor
    copies: Tensor

    @staticmethod
    def merging(x: Any) -> "Columns":
        """The columns of a SciPy matrix. Common words come first, so that they stay in the CPU's cache."""
        x = x.tocsc()
        spans = [slice(*ends) for ends in zip(x.indptr[:-1], x.indptr[1:], strict=True)]
        keys = [(x.indices[span].tobytes(), x.data[span].tobytes()) for span in spans]
        distinct = sorted(dict.fromkeys(keys), key=lambda key: -len(key[0]))
        column = {key: index for index, key in enumerate(distinct)}
        of_feature = torch.tensor([column[key] for key in keys])
        return Columns(of_feature, of_feature.bincount().to(torch.from_numpy(x.data).dtype))

    def merge(self, x: Any) -> Any:
        """A SciPy matrix over features, as one over columns."""
        scales = self.copies.rsqrt()[self.of_feature]
        offsets = torch.arange(len(scales) + 1).int()
        return x @ Csr(offsets, self.of_feature.int(), scales, len(self.copies)).to_scipy()

    def spread(self, merged: Tensor) -> Tensor:
        """θ or v, `[P, columns · k]`, as `[P, features, k]`."""
        values = merged.reshape(len(merged), len(self.copies), -1) * self.copies.rsqrt().unsqueeze(1)
        return values.index_select(1, self.of_feature)

    def to(self, device: torch.device) -> "Columns":
        return Columns(self.of_feature.to(device), self.copies.to(device))


def training_halves(seed: int, merged: bool, device: torch.device) -> tuple[SparseRows, SparseRows, Columns]:
    """Train and validation 1 over columns. The columns, which no seed changes, are on the CPU."""

    def build() -> dict[str, Any]:
        x, labels = _unpack(_split("training"))
        whole = x.to_scipy()
        columns = Columns.merging(whole) if merged else Columns(torch.arange(x.width), torch.ones(x.width))
        whole = columns.merge(whole)
        halves = [_pack(whole[rows], labels[rows], with_transpose=True) for rows in halve(labels, seed)]
        return {"halves": halves, "columns": vars(columns)}

    stored = cached(f"20news-halves-{'merged' if merged else 'full'}-seed{seed}", build)
    train, validation1 = (SparseRows(*_unpack(half), device, Csr(**half["xt"])) for half in stored["halves"])
    return train, validation1, Columns(**stored["columns"])


def held_out(split: str, device: torch.device) -> SparseRows:
    """`validation2` or `test`, over all features."""
    return SparseRows(*_unpack(_split(split)), device)


def checksum_of(*names: str) -> str:
    splits = [_unpack(_split(name)) for name in names]
    return checksum(*(part for x, labels in splits for part in (x.offsets, x.columns, x.entries, labels)))


def files() -> list[Path]:
    """The files that another machine needs. Test comes in the same download as the rest."""
    counts = data_folder() / "20newsgroup_vectorized_py3.pkl"
    texts = data_folder() / "20news-bydate_py3.pkz"  # scikit-learn reads it even where it has the counts

    def download(_: Path) -> None:
        _fetch("train")

    searched = [cache_path(f"20news-{name}") for name in ("training", "validation2")]
    return searched + fetched("20news-test", [texts, counts], download)


def halve(labels: Tensor, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Row indices: each class is shuffled, and dealt to the two halves in turn."""
    shuffled = torch.randperm(len(labels), generator=torch.Generator().manual_seed(seed))
    dealt = shuffled[labels[shuffled].argsort(stable=True)].numpy()
    return np.sort(dealt[0::2]), np.sort(dealt[1::2])


def _split(name: str) -> dict[str, Any]:
    def build() -> dict[str, Any]:
        x, labels = _fetch("train" if name == "training" else "test")
        if name == "training":
            return _pack(x, labels)
        rows = halve(labels, seed=0)[("validation2", "test").index(name)]
        return _pack(x[rows], labels[rows])

    return cached(f"20news-{name}", build)


def _fetch(subset: str) -> tuple[Any, Tensor]:
    from sklearn.datasets import fetch_20newsgroups_vectorized

    x, labels = newsgroups(fetch_20newsgroups_vectorized, subset=subset, return_X_y=True)
    return x.astype(np.float32), torch.from_numpy(labels).long()


def _pack(x: Any, labels: Tensor, with_transpose: bool = False) -> dict[str, Any]:
    transpose = {"xt": vars(Csr.from_scipy(x.T))} if with_transpose else {}
    return {"x": vars(Csr.from_scipy(x)), "labels": labels, **transpose}


def _unpack(stored: dict[str, Any]) -> tuple[Csr, Tensor]:
    return Csr(**stored["x"]), stored["labels"]
