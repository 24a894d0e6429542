"""Few-shot regression of sine waves (Finn, Abbeel, Levine, 2017)."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import torch
from torch import Generator, Tensor

from bisweep.methods import AutogradObjective, Method, Problem, Settings, State, setting, vjp
from bisweep.methods.core.randomness import generator_for
from bisweep.settings import Value
from bisweep.tasks.base import TASKS, Pack, Scores, Task
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.display import Display, Lines
from bisweep.tasks.retraining import Retraining
from bisweep.tasks.training_runs.mlp import Mlp

NETWORK = Mlp((1, 40, 40, 1), torch.relu)
#: A wave is learned by one step of this size.
ADAPTATION_LR = 0.01
SCORED_WAVES, QUERIES = 200, 10


@dataclass(frozen=True)
class Pretraining(Method):
    """The control: one network is fitted to all the waves, with no thought of the adaptation to come."""

    def step(self, problem: Problem, state: State) -> State:
        assert problem.start
        theta, through_start = vjp(problem.start, state.v)
        return self.move_v(problem, state, *through_start(problem.outer.at(state.v, theta).grad_theta))


@dataclass(frozen=True)
class Waves:
    """Sine waves with random points on each. θ holds a network for every wave."""

    amplitude: Tensor
    phase: Tensor
    #: `[waves, points, 1]`: the points of g, and those of f.
    support: Tensor
    query: Tensor

    @staticmethod
    def draw(waves: int, shots: int, generator: Generator, device: torch.device) -> "Waves":
        uniform = torch.rand(waves, 2 + shots + QUERIES, 1, generator=generator).to(device)
        amplitude, phase, support, query = uniform.split([1, 1, shots, QUERIES], dim=1)
        return Waves(0.1 + 4.9 * amplitude, math.pi * phase, 10 * support - 5, 10 * query - 5)

    def height(self, x: Tensor) -> Tensor:
        return self.amplitude * (x - self.phase).sin()

    def problem(self) -> Problem:
        waves = len(self.support)

        def objective(points: Tensor, weight: float) -> AutogradObjective:
            def error(v: Tensor, theta: Tensor, rows: Tensor | slice) -> Tensor:
                found = NETWORK(theta.view(len(theta), waves, -1), points[:, rows])
                return weight * (found - self.height(points[:, rows])).square().mean(dim=(1, 2, 3))

            return AutogradObjective(error, points.shape[1])

        # g is a sum over the waves, so that each network's step does not shrink with their number.
        f, g = objective(self.query, 1), objective(self.support, waves)
        return Problem(f, g, start=lambda v: v.repeat(1, waves))


class MamlLearner(BilevelLearner):
    """Meets new waves in every step."""

    def __init__(self, task: "Maml", pack: Pack) -> None:
        self._task, v0 = task, NETWORK.start(generator_for("maml start", pack.seed)).to(pack.device)
        super().__init__(pack, task.episode(pack, 0), v0, v0.repeat(task.waves))

    def advance(self) -> None:
        problem = self._task.episode(self.pack, self.state.step)
        self.problem = self.meter.watch(replace(problem, project=self.problem.project))
        super().advance()


@TASKS.register("maml-sinusoid")
@dataclass(frozen=True)
class Maml(Task):
    """v is the network from which one step on a few points of a new sine wave fits that wave best."""

    family = "maml"
    has_parts = True
    curve_points, early_points = 10, 0
    shared_defaults: ClassVar[Mapping[str, Value]] = {
        "inner_lr": ADAPTATION_LR,
        "inner_steps": 1,
        "outer_lr": 0.003,
        "outer_optimizer": "adam",
    }
    display = Display(
        views=[Lines("wave", "A test wave, and the network before and after it adapts.", "wave")]
    )

    shots: int = setting(10, "points of a wave from which the network learns", at_least=1, at_most=64)
    waves: int = setting(10, "new waves in each outer step", at_least=1, at_most=1000)

    def episode(self, pack: Pack, step: int) -> Problem:
        """The problem of one outer step."""
        generator = generator_for("maml train", pack.seed, step)
        return Waves.draw(self.waves, self.shots, generator, pack.device).problem()

    def learner(self, pack: Pack) -> MamlLearner:
        return MamlLearner(self, pack)

    def controls(self) -> Mapping[str, Settings]:
        return {"pretrained": Pretraining(inner_lr=ADAPTATION_LR, outer_lr=0.001, outer_optimizer="adam")}

    def retraining(self) -> Sequence[Retraining]:
        return [Retraining("sgd", lr=ADAPTATION_LR, passes=1, batch_size=self.shots)]

    def validate(self, learner: MamlLearner) -> Scores:
        return {"val2_loss": self._loss(learner, generator_for("maml val2", learner.pack.seed))}

    def test(self, learner: MamlLearner) -> Scores:
        return {"loss": self._loss(learner, generator_for("maml test"))}

    def details(self, learner: MamlLearner, row: int) -> dict[str, Any]:
        wave = Waves.draw(1, self.shots, generator_for("maml figure"), learner.pack.device)
        x = torch.linspace(-5, 5, 60, device=learner.pack.device)[:, None]
        networks = {"before": learner.state.v[row], "after": _adapted(learner, wave.problem())[row]}
        curves = {"the wave": wave.height(x)} | {name: NETWORK(theta, x) for name, theta in networks.items()}
        xs = x.flatten().tolist()
        return {"wave": {name: [xs, y.nan_to_num().flatten().tolist()] for name, y in curves.items()}}

    def gains_from_gpu(self) -> bool:
        return False

    def _loss(self, learner: MamlLearner, generator: Generator) -> Tensor:
        problem = Waves.draw(SCORED_WAVES, self.shots, generator, learner.pack.device).problem()
        return problem.outer.at(learner.state.v, _adapted(learner, problem)).value[:, 0]


def _adapted(learner: MamlLearner, problem: Problem) -> Tensor:
    """θ after plain steps from v, of the number and size that the learner's method takes."""
    assert problem.start
    v, method = learner.state.v, learner.method
    theta = problem.start(v)
    for _ in range(getattr(method, "inner_steps", 1)):
        theta = theta - method.inner_lr * problem.inner.at(v, theta).grad_theta
    return theta
