"""Models that score each row's classes without that row's own label, at the cost of one fit."""

from functools import partial

import torch
from sklearn.ensemble import ExtraTreesRegressor
from torch import Tensor

#: Kernel cells are rows times landmarks, and bound the kernel model's memory.
MOST_DIRECTIONS, MOST_LANDMARKS, KERNEL_CELLS, SAMPLE_ROWS = 512, 1200, 120_000_000, 10_000
#: Trees earn their time on ordinary columns, not on pixels, embeddings or text.
FOREST_FEATURES = 200
FOREST = partial(ExtraTreesRegressor, min_samples_leaf=3, max_features=0.4, bootstrap=True)


def sample(rows: int, most: int, seed: int) -> Tensor:
    return torch.randperm(rows, generator=torch.Generator().manual_seed(seed))[:most]


def compress(features: Tensor, seed: int) -> Tensor:
    """The leading principal components of a wide table. `features` must be centred."""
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
        """Prepare the fits for every penalty. `features` is overwritten, to save a copy."""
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

    def held_out(self, targets: Tensor, rows: Tensor | None = None) -> Tensor:
        """`[n, classes]` scores, each from a fit to the other rows' targets, or to the other masked rows'."""
        if rows is None:
            return self._fit(targets)[0]
        held_out, weights = (small := Ridge(self.components[rows]))._fit(targets[rows])
        scores = self.components @ weights + targets[rows].mean(dim=0) - small.centre @ weights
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


class Models:
    """Two ridge regressions and, for a narrow table, randomised trees, which cope with skew."""

    def __init__(self, compact: Tensor, plain: Tensor, rows: Tensor, seed: int) -> None:
        """Prepare the models, overwriting `compact`. It stands for these `rows` of `plain` (all but text)."""
        self.ridges, self.seed = [Ridge(kernel_features(compact, seed)), Ridge(compact)], seed
        self.plain = plain[rows].numpy() if 0 < plain.shape[1] <= FOREST_FEATURES else None

    def scores(self, targets: Tensor, rows: Tensor | None = None) -> list[Tensor]:
        """Each model's standardised scores, as in `Ridge.held_out`."""
        scores = [ridge.held_out(targets, rows) for ridge in self.ridges]
        if self.plain is not None:
            fitted = slice(None) if rows is None else rows.numpy()
            most = min(len(targets[fitted]), SAMPLE_ROWS)
            forest = FOREST(max_samples=most, oob_score=lambda truth, guess: 0.0, random_state=self.seed)
            forest.fit(self.plain[fitted], targets[fitted].numpy())
            predicted = forest.oob_prediction_ if rows is None else forest.predict(self.plain)
            predicted[fitted] = forest.oob_prediction_
            scores.append(torch.from_numpy(predicted).float())
        centred = [tensor - tensor.mean(dim=0) for tensor in scores]
        return [tensor / tensor.std().clamp(min=1e-6) for tensor in centred]
