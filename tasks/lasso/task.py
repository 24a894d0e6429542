"""The Lasso and its kin on simulated data, as in sparse-ho (Bertrand et al., 2020)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from bisweep.methods import L1, AutogradObjective, Box, GroupLasso, Problem, Settings, setting
from bisweep.methods.core.randomness import generator_for
from bisweep.settings import Value
from bisweep.tasks.base import TASKS, Learner, Pack, Predictor, Scores, Task
from bisweep.tasks.display import Display, Lines, Score
from bisweep.tasks.reference_fit import ReferenceFit, ReferenceLearner
from bisweep.tasks.retraining import Retraining
from bisweep.tasks.toys.task import ToyLearner

GROUP_SIZE, CORRELATION, HELD_OUT_ROWS, TEST_ROWS = 10, 0.5, 500, 2000
#: The true coefficients of the first two groups. All others are 0.
TRUTH = [0.5, -0.5, 0, 0.4, 0, 0.3, 0, -0.3, 0, 0, -0.4, 0, 0.4, 0.3, 0, 0, -0.2, 0, 0.2, 0]


@TASKS.register("lasso")
@dataclass(frozen=True)
class Lasso(Task):
    """v holds the logarithms of a sparse regression's penalties, and θ its coefficients."""

    family = "sparse-regression"
    has_parts = True
    shared_defaults: ClassVar[Mapping[str, Value]] = {"inner_lr": 0.1, "outer_lr": 1.0}
    display = Display(
        scores={"nonzero": Score("coefficients that are not 0", of_split=False)},
        views=[
            Lines("coefficients", "The coefficients.", "coefficients", ("feature", "value"), joined=False)
        ],
        oracles=["true_support"],
    )

    penalties: str = setting(
        "one",
        "one for all features, one for each, or the sparse group Lasso",
        choices=("one", "each", "groups"),
    )
    features: int = setting(200, f"features, in groups of {GROUP_SIZE}", at_least=len(TRUTH), at_most=5000)
    rows: int = setting(100, "training rows", at_least=2, at_most=5000)
    noise: float = setting(0.5, "the deviation of the targets' noise", at_least=0)

    def data(self, split: str, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
        """Inputs and targets. Test is the same for every seed."""
        return _data(self, split, 0 if split == "test" else seed, device)

    def learner(self, pack: Pack) -> Learner:
        train, val1 = (self.data(split, pack.seed, pack.device) for split in ("train", "val1"))
        g, theta0 = _squared_error(*train, scale=0.5), train[0].new_zeros(self.features)
        if isinstance(fit := pack.rows[0], ReferenceFit):
            kept = (self._truth() != 0 if fit.control == "true_support" else torch.tensor(1)).to(theta0)

            def loss(theta: Tensor) -> tuple[Tensor, Tensor]:
                point = g.at(theta[:, :0], theta)
                return point.value, point.grad_theta

            return ReferenceLearner(pack, loss, theta0, self.rows, precondition=lambda move: kept * move)

        # From this penalty on every coefficient is 0, and so is the hypergradient.
        largest = math.log(float((train[1] @ train[0]).abs().max()) / self.rows)
        penalty, prox, size = self._penalty()
        project = Box(largest - math.log(1e4), largest + math.log(0.9))
        problem = Problem(_squared_error(*val1), g, project, penalty=penalty, prox=prox)
        return ToyLearner(pack, problem, theta0.new_full((size,), largest - math.log(3)), theta0)

    def controls(self) -> Mapping[str, Settings]:
        return {name: ReferenceFit(name) for name in ("no_penalty", "true_support")}

    def retraining(self) -> Sequence[Retraining]:
        """Proximal gradient steps, whose size is the inverse of g's greatest curvature."""
        inputs = self.data("train", 0, torch.device("cpu"))[0]
        curvature = float(torch.linalg.matrix_norm(inputs, 2)) ** 2 / self.rows
        return [Retraining("sgd", lr=float(f"{1 / curvature:.2g}"), passes=1000, batch_size=self.rows)]

    def validate(self, learner: Any) -> Scores:
        return {f"val2_{name}": score for name, score in self._scores(learner, "val2").items()}

    def test(self, learner: Any) -> Scores:
        return self._scores(learner, "test")

    def details(self, learner: Any, row: int) -> dict[str, Any]:
        named = {"true": self._truth(), "found": learner.state.theta[row].cpu()}
        points = {name: [x.nonzero()[:, 0].tolist(), x[x != 0].tolist()] for name, x in named.items()}
        return {"coefficients": points}

    def predictor(self, learner: Any, row: int) -> Predictor:
        layer = torch.nn.Linear(self.features, 1, bias=False)
        layer.load_state_dict({"weight": learner.state.theta[row, None]})
        return Predictor(layer.eval(), torch.ones(2, self.features))

    def gains_from_gpu(self) -> bool:
        return False

    def pack_size(self, method: Settings, device_type: str) -> int:
        return 32

    def _penalty(self) -> tuple[Any, Any, int]:
        """h, its prox, and the size of v."""
        if self.penalties != "groups":
            lasso = L1(torch.exp)
            return lasso, lasso.prox, 1 if self.penalties == "one" else self.features
        entries = L1(lambda v: v[:, :1].exp())
        groups = GroupLasso(lambda v: v[:, 1:].exp(), torch.arange(self.features) // GROUP_SIZE)
        return (
            lambda v, theta: entries(v, theta) + groups(v, theta),
            lambda v, theta, step: groups.prox(v, entries.prox(v, theta, step), step),
            1 + math.ceil(self.features / GROUP_SIZE),
        )

    def _truth(self) -> Tensor:
        return torch.tensor(TRUTH + [0] * (self.features - len(TRUTH)), dtype=torch.float64) / self._scale()

    def _scale(self) -> float:
        """The features' deviation. It shrinks for a wide table, to keep the usual step sizes stable."""
        return min(1, (1 + math.sqrt(2)) / (1 + math.sqrt(self.features / self.rows)))

    def _scores(self, learner: Any, split: str) -> Scores:
        theta = learner.state.theta
        inputs, targets = self.data(split, learner.pack.seed, learner.pack.device)
        return {
            "loss": (theta @ inputs.T - targets).square().mean(dim=1),
            "nonzero": (theta != 0).sum(dim=1).double(),
        }


def _squared_error(inputs: Tensor, targets: Tensor, scale: float = 1.0) -> AutogradObjective:
    def error(v: Tensor, theta: Tensor, rows: Tensor | slice) -> Tensor:
        return scale * (theta @ inputs[rows].T - targets[rows]).square().mean(dim=1)

    return AutogradObjective(error, len(inputs))


@lru_cache(maxsize=8)
def _data(task: Lasso, split: str, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    rows = {"train": task.rows, "test": TEST_ROWS}.get(split, HELD_OUT_ROWS)
    generator = generator_for(f"lasso {split}", seed)
    noise, *columns = torch.randn(1 + task.features, rows, generator=generator, dtype=torch.float64)
    for j in range(1, task.features):
        columns[j] = CORRELATION * columns[j - 1] + math.sqrt(1 - CORRELATION**2) * columns[j]
    inputs = task._scale() * torch.stack(columns, dim=1)
    return inputs.to(device), (inputs @ task._truth() + task.noise * noise).to(device)
