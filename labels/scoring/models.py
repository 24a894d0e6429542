"""Models that score each row's classes without that row's own label, at the cost of one fit."""

import torch
from sklearn.ensemble import ExtraTreesRegressor
from torch import Tensor

MOST_DIRECTIONS, MOST_LANDMARKS, SAMPLE_ROWS = 512, 1200, 10_000
#: Rows times landmarks: this bounds the kernel model's memory.
KERNEL_CELLS = 120_000_000


def sample(rows: int, most: int, seed: int) -> Tensor:
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed))[:most]


def compress(features: Tensor, seed: int) -> Tensor:
    """A wide table keeps only its leading principal components. `features` must be centred."""
    if features.shape[1] <= MOST_DIRECTIONS:
        return features
    some = features[sample(len(features), SAMPLE_ROWS, seed)]
    basis = torch.randn(some.shape[1], MOST_DIRECTIONS, generator=torch.Generator().manual_seed(seed))
    for _ in range(3):
        basis = torch.linalg.qr(some.T @ (some @ basis)).Q
    return features @ basis


def kernel_features(features: Tensor, seed: int) -> Tensor:
    """Nyström features of a Gaussian kernel that is as wide as the data."""
    landmarks = features[sample(len(features), min(MOST_LANDMARKS, KERNEL_CELLS // len(features)), seed)]
    width = features.var(dim=0).sum().clamp(min=1e-12)

    def kernel(rows: Tensor) -> Tensor:
        return torch.cdist(rows, landmarks.to(rows.dtype)).square_().div_(-width).exp_()

    variances, axes = torch.linalg.eigh(kernel(landmarks.double()))
    kept = variances > 1e-6 * variances[-1]
    whiten = (axes[:, kept] / variances[kept].sqrt()).float()
    result = features.new_empty(len(features), whiten.shape[1])
    for rows, out in zip(features.split(SAMPLE_ROWS), result.split(SAMPLE_ROWS), strict=True):
        torch.mm(kernel(rows), whiten, out=out)
    return result


class Ridge:
    """Ridge regression, with its exact leave-one-out predictions and the penalty that they favour."""

    def __init__(self, features: Tensor) -> None:
        """Takes `features` over, to save a copy."""
        self.centre = features.mean(dim=0)
        features -= self.centre
        variances, axes = torch.linalg.eigh((features.T @ features).double())
        self.components, self.axes = features, axes.float()
        for rows in features.split(SAMPLE_ROWS):
            rows.copy_(rows @ self.axes)
        penalties = variances[-1].clamp(min=1e-12) * torch.logspace(-5, 0, 11)
        gains = (1 / (variances.clamp(min=0)[:, None] + penalties)).float()
        leverages = torch.cat([rows.square() @ gains for rows in features.split(SAMPLE_ROWS)])
        leverages = (leverages + 1 / len(features)).clamp(max=1 - 1e-4)
        # Where a fit all but passes through every row, rounding lets a row's own label into its score.
        usable = leverages.median(dim=0).values <= leverages[:, -1].median().clamp(min=0.999)
        #: `[components, penalties]` and `[rows, penalties]`
        self.gains, self.leverages = gains[:, usable], leverages[:, usable]

    def held_out(self, targets: Tensor) -> Tensor:
        """`[n, classes]` scores, where row i's come from a fit to every target but row i's."""
        return self._fit(targets)[0]

    def taught_by(self, rows: Tensor, targets: Tensor) -> Tensor:
        """Every row's scores, from the `targets` of the masked `rows` alone. Their own are held out."""
        small = Ridge(self.components[rows])
        held_out, weights = small._fit(targets)
        scores = self.components @ weights + targets.mean(dim=0) - small.centre @ weights
        return scores.index_put_((rows,), held_out)

    def _fit(self, targets: Tensor) -> tuple[Tensor, Tensor]:
        centred = targets - targets.mean(dim=0)
        weights = self.gains.T[:, :, None] * (self.components.T @ centred)

        def misses(penalty: int, rows: slice) -> Tensor:
            fitted = self.components[rows] @ weights[penalty]
            return (centred[rows] - fitted) / (1 - self.leverages[rows, penalty, None])

        some = slice(None, None, -(-len(targets) // SAMPLE_ROWS))
        best = min(range(len(weights)), key=lambda penalty: float(misses(penalty, some).square().sum()))
        return targets - misses(best, slice(None)), self.axes @ weights[best]


class Forest:
    """Randomised trees, scored out of bag. They cope with thresholds, skew and useless columns."""

    def __init__(self, features: Tensor, seed: int) -> None:
        self.features, self.seed = features, seed

    def held_out(self, targets: Tensor) -> Tensor:
        return self.taught_by(torch.ones(len(targets), dtype=torch.bool), targets)

    def taught_by(self, rows: Tensor, targets: Tensor) -> Tensor:
        forest = ExtraTreesRegressor(
            min_samples_leaf=3,
            max_features=0.4,
            bootstrap=True,
            max_samples=min(len(targets), SAMPLE_ROWS),
            oob_score=lambda truth, predicted: 0.0,
            random_state=self.seed,
        ).fit(self.features[rows].numpy(), targets.numpy())
        held_out = torch.from_numpy(forest.oob_prediction_)
        scores = held_out if rows.all() else torch.from_numpy(forest.predict(self.features.numpy()))
        return scores.clone().index_put_((rows,), held_out).float()
