"""The rows that a cleaning task supplies, and the form in which they are computed on."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from bisweep.tasks.cleaning.features import DenseFeatures, Features
from bisweep.tasks.cleaning.objective import CrossEntropy
from bisweep.tasks.cleaning.sparse import MixedFeatures, has_sparse_columns
from bisweep.tasks.cleaning.spectrum import SPECTRUM_ROWS, WIDEST_WHITENED, Spectrum


@dataclass(frozen=True, eq=False)
class Split:
    #: `[n, d]`, not yet standardised: uint8, float32 or float64.
    features: Tensor
    #: `[n]`, int64.
    labels: Tensor


@dataclass(frozen=True, eq=False)
class Splits:
    """Everything that a search may see, on the CPU."""

    train: Split
    validation1: Split
    validation2: Split
    classes: int
    #: The training labels before they were corrupted, where known.
    true_labels: Tensor | None = None


@dataclass(frozen=True)
class Scale:
    """The one mean and deviation of all entries of the training rows."""

    mean: float
    deviation: float

    @classmethod
    def of(cls, raw: Tensor) -> "Scale":
        if raw.dtype == torch.uint8:
            shares = raw.flatten().bincount(minlength=256).double() / raw.numel()
            levels = torch.arange(256.0, dtype=torch.float64)
            mean = shares @ levels
            variance = shares @ (levels - mean).square()
        else:
            variance, mean = torch.var_mean(raw, correction=0)
        return cls(float(mean), float(variance.sqrt()) or 1.0)

    def features(self, raw: Tensor, device: torch.device) -> Features:
        """(raw − mean) / deviation, in the form that multiplies quickest on the device."""
        raw = raw.to(device)
        return (MixedFeatures if has_sparse_columns(raw) else DenseFeatures)(raw, self.mean, self.deviation)


@dataclass(frozen=True)
class Prepared:
    """One seed's splits, ready on a device."""

    splits: Splits
    scale: Scale
    features: Mapping[str, Features]

    @cached_property
    def spectrum(self) -> Spectrum | None:
        """The spectrum of a sample of the training rows, unless they are too wide."""
        features, rows = self.features["train"], len(self.splits.train.labels)
        if features.width > WIDEST_WHITENED:
            return None
        sample = features.take(torch.arange(0, rows, -(-rows // SPECTRUM_ROWS), device=features.device)).x
        return Spectrum.of(sample.T @ sample / len(sample))

    def loss(self, split: str, *, weighted: bool = False, ridge: float = 0.0) -> CrossEntropy:
        """A new objective on `train`, `validation1` or `validation2`."""
        features = self.features[split]
        labels = getattr(self.splits, split).labels.to(features.device)
        return CrossEntropy(features, labels, self.splits.classes, weighted=weighted, ridge=ridge)
