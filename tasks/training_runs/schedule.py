"""Learning the step size of every step of a short training run (Maclaurin, Duvenaud, Adams, 2015)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor

from bisweep.methods import AutogradObjective, Problem, Settings, State, setting
from bisweep.methods.core.randomness import generator_for
from bisweep.settings import Value
from bisweep.tasks.base import TASKS, Pack, Scores, Task, classifier_scores
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.display import Display, Lines
from bisweep.tasks.retraining import Baseline, Retraining
from bisweep.tasks.training_runs.mlp import Mlp

NETWORK = Mlp((64, 32, 10), torch.tanh)
#: The run: so many steps of SGD on such batches, step k having the size RATE · exp(v_k).
STEPS, BATCH_SIZE, RATE = 50, 16, 0.1
#: The other rows are test.
ROWS = {"train": 800, "val1": 300, "val2": 300}


@dataclass(frozen=True)
class BestOfShape(Baseline):
    """A control: the run under a schedule of this shape, at the height that is best on validation 1."""

    shape: str = setting("constant", "the schedule's shape", choices=("constant", "cosine"))

    def schedule_of(self, problem: Problem, theta0: Tensor, seed: int) -> Tensor:
        """v. Each height is tried on several orders of the batches, and none is that of the scored run."""
        k = torch.arange(STEPS).to(theta0)
        shape = ((1 + (math.pi * k / STEPS).cos()) / 2).log() if self.shape == "cosine" else 0 * k
        v = torch.linspace(0, math.log(30), 21).to(theta0)[:, None] + shape
        runs = (self.step(problem, State(v, theta0, step, seed)) for step in range(1, 5))
        losses = torch.stack([problem.outer.at(v, run.theta).value for run in runs]).mean(dim=0)
        return v[losses.nan_to_num(math.inf).argmin()]


@TASKS.register("schedule-digits")
@dataclass(frozen=True)
class Schedule(Task):
    """v sets the step size for each of the 50 steps in which a network learns the digits."""

    family = "schedule"
    has_parts = True
    curve_points, early_points = 10, 0
    shared_defaults: ClassVar[Mapping[str, Value]] = {
        "inner_lr": RATE,
        "inner_steps": STEPS,
        "batch_size": BATCH_SIZE,
        "outer_lr": 0.03,
        "outer_optimizer": "adam",
    }
    display = Display(views=[Lines("schedule", "The learned schedule.", "schedule", ("step", "step size"))])

    def learner(self, pack: Pack) -> BilevelLearner:
        theta0 = NETWORK.start(generator_for("schedule start", pack.seed)).to(pack.device)
        f, g = (_cross_entropy(*_digits(split, pack.seed, pack.device)) for split in ("val1", "train"))
        problem = Problem(
            f,
            g,
            start=lambda v: theta0.expand(len(v), -1),
            rates=lambda v, k: v[:, min(k, STEPS - 1), None].exp(),
        )
        if not isinstance(control := pack.rows[0], BestOfShape):
            return BilevelLearner(pack, problem, theta0.new_zeros(STEPS), theta0)
        learner = BilevelLearner(pack, problem, control.schedule_of(problem, theta0, pack.seed), theta0)
        learner.length = 1
        return learner

    def controls(self) -> Mapping[str, Settings]:
        run: dict[str, Any] = {"inner_lr": RATE, "inner_steps": STEPS, "batch_size": BATCH_SIZE}
        return {f"best_{shape}": BestOfShape(shape=shape, **run) for shape in ("constant", "cosine")}

    def retraining(self) -> Sequence[Retraining]:
        return [Retraining("sgd", RATE, passes=STEPS * BATCH_SIZE / ROWS["train"], batch_size=BATCH_SIZE)]

    def validate(self, learner: BilevelLearner) -> Scores:
        return {f"val2_{name}": score for name, score in _scores(learner, "val2").items()}

    def test(self, learner: BilevelLearner) -> Scores:
        return _scores(learner, "test") | learner.final_scores()

    def details(self, learner: BilevelLearner, row: int) -> dict[str, Any]:
        rates = (RATE * learner.state.v[row].exp()).nan_to_num()
        return {"schedule": {"step size": [list(range(1, STEPS + 1)), rates.tolist()]}}

    def gains_from_gpu(self) -> bool:
        return False


def _losses(logits: Tensor, labels: Tensor) -> Tensor:
    return -logits.log_softmax(dim=2).gather(2, labels.expand(len(logits), -1)[..., None]).mean(dim=(1, 2))


def _cross_entropy(pixels: Tensor, labels: Tensor) -> AutogradObjective:
    return AutogradObjective(
        lambda v, theta, rows: _losses(NETWORK(theta, pixels[rows]), labels[rows]), len(labels)
    )


def _scores(learner: BilevelLearner, split: str) -> Scores:
    pixels, labels = _digits(split, learner.pack.seed, learner.pack.device)
    logits = NETWORK(learner.state.theta, pixels)
    return classifier_scores(_losses(logits, labels), logits.argmax(dim=2) == labels)


@lru_cache(maxsize=8)
def _digits(split: str, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    from sklearn.datasets import load_digits  # slow to import

    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    order = torch.randperm(len(labels), generator=generator_for("schedule test"))
    dealt, test = order.tensor_split([sum(ROWS.values())])
    dealt = dealt[torch.randperm(len(dealt), generator=generator_for("schedule splits", seed))]
    rows = dict(zip(ROWS, dealt.split([*ROWS.values()]), strict=True), test=test)[split]
    return (pixels[rows] / 8 - 0.6).float().to(device), labels[rows].to(device)
