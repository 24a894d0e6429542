"""The BOME paper's three problems with a known optimum and no data."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from bisweep.methods import Problem, Settings, setting
from bisweep.settings import Value
from bisweep.tasks.base import TASKS, Pack, Scores, Task
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.hypergradient import ConvexTask
from bisweep.tasks.toys.display import DISPLAY
from bisweep.tasks.toys.objective import DistanceToMixture, LeastSquares

_RUNAWAY = 1e6


def _defaults(rate: float, neumann_lr: float) -> dict[str, Value]:
    rates = dict.fromkeys(("inner_lr", "outer_lr", "theta_lr"), rate)
    return {**rates, "neumann_lr": neumann_lr, "inner_steps": 10, "eta": 0.5, "barrier": "gradient"}


def _lengths(rate: float) -> dict[str, dict[str, Value]]:
    """The same step size for the methods that insist on their own."""
    return {name: {"inner_lr": rate, "outer_lr": rate} for name in ("borep", "f2sa2", "scalebio")}


def _coordinates(name: str, tensor: Tensor) -> Scores:
    return {f"{name}_{index}": column for index, column in enumerate(tensor.unbind(dim=1))}


class ToyLearner(BilevelLearner):
    def diverged(self) -> Tensor:
        # In float64 a run can grow for thousands of steps before it overflows.
        return ~(torch.cat([self.state.v, self.state.theta], dim=1).abs() < _RUNAWAY).all(dim=1)


@dataclass(frozen=True)
class Toy(Task):
    """Scored by `distance` to the optimum. The path is recorded beside it, a curve for each coordinate."""

    criterion = "distance"
    display = DISPLAY
    has_frozen_control = False
    early_points = 150

    @abstractmethod
    def origin(self) -> tuple[list[float], list[float]]:
        """v₀ and θ₀."""

    @abstractmethod
    def problem(self, like: Tensor) -> Problem: ...

    @abstractmethod
    def distance(self, v: Tensor, theta: Tensor) -> Tensor: ...

    def learner(self, pack: Pack) -> ToyLearner:
        v0, theta0 = (torch.tensor(start, dtype=torch.float64, device=pack.device) for start in self.origin())
        return ToyLearner(pack, self.problem(like=v0), v0, theta0)

    def validate(self, learner: ToyLearner) -> Scores:
        v, theta = learner.state.v, learner.state.theta
        return {"distance": self.distance(v, theta), **_coordinates("theta", theta), **_coordinates("v", v)}

    def test(self, learner: ToyLearner) -> Scores:
        return {"distance": self.distance(learner.state.v, learner.state.theta)}

    def gains_from_gpu(self) -> bool:
        return False

    def pack_size(self, method: Settings, device_type: str) -> int:
        return 256


_CORNERS = [[1.0, 3.0], [3.0, 1.0], [-2.0, 2.0], [-3.0, 2.0]]
_TARGET, _OPTIMUM = [3.0, -2.0], [3.0, 1.0]
_STARTS = {"top": [0.0, 3.0], "left": [-3.0, 1.0], "right": [3.5, 1.0]}


@TASKS.register("toy-coreset")
@dataclass(frozen=True)
class Coreset(Toy, ConvexTask):
    """The point of a convex hull that is nearest a target: f = ‖θ − x₀‖², g = ‖θ − X·softmax(v)‖²."""

    start: str = setting("top", "θ₀ is (0, 3), (−3, 1) or (3.5, 1)", choices=tuple(_STARTS))

    family = "toy-coreset"
    shared_defaults: ClassVar[Mapping[str, Value]] = _defaults(0.05, neumann_lr=0.25)
    method_defaults = _lengths(0.05)

    def origin(self) -> tuple[list[float], list[float]]:
        return [0.0] * len(_CORNERS), _STARTS[self.start]

    def problem(self, like: Tensor) -> Problem:
        f = LeastSquares([(2, [0, 0, 0, 0, 1, 0], _TARGET[0]), (2, [0, 0, 0, 0, 0, 1], _TARGET[1])], 4, like)
        return Problem(f, DistanceToMixture(like.new_tensor(_CORNERS)))

    def distance(self, v: Tensor, theta: Tensor) -> Tensor:
        return (theta - theta.new_tensor(_OPTIMUM)).norm(dim=1)

    def validate(self, learner: ToyLearner) -> Scores:
        v = learner.state.v
        mixture = v.softmax(dim=1) @ v.new_tensor(_CORNERS)
        scores = super().validate(learner) | _coordinates("hull_point", mixture)
        for name, point in learner.method.landmarks(learner.unmetered, learner.state).items():
            scores |= _coordinates(name, point)
        return scores | self.hypergradient_scores(learner)

    def test(self, learner: ToyLearner) -> Scores:
        return super().test(learner) | self.hypergradient_scores(learner)

    def details(self, learner: ToyLearner, row: int) -> dict[str, Any]:
        # In order round the boundary. (−2, 2) is a column of X that lies inside it.
        hull = [_CORNERS[index] for index in (0, 1, 3)]
        return {"hull": hull, "points": _CORNERS, "target": _TARGET, "optimum": _OPTIMUM}


@TASKS.register("toy-minimax")
@dataclass(frozen=True)
class Minimax(Toy):
    """A bilinear game, on which descent-ascent circles for ever: f = vθ, g = −vθ."""

    family = "toy-minimax"
    shared_defaults: ClassVar[Mapping[str, Value]] = _defaults(0.05, neumann_lr=0.05)
    method_defaults = _lengths(0.05)

    def origin(self) -> tuple[list[float], list[float]]:
        return [4.0], [4.0]

    def problem(self, like: Tensor) -> Problem:
        # vθ = ¼(v + θ)² − ¼(v − θ)²
        f, g = (LeastSquares([(sign / 2, [1, 1], 0), (-sign / 2, [1, -1], 0)], 1, like) for sign in (1, -1))
        return Problem(f, g)

    def distance(self, v: Tensor, theta: Tensor) -> Tensor:
        return torch.hypot(v, theta).reshape(-1)


@TASKS.register("toy-nonsingleton")
@dataclass(frozen=True)
class NonSingleton(Toy):
    """An inner problem with a line of minimisers, of which f must choose one.

    `authors`: f = ½(v − θ₂)² + ½(θ₁ − 1)², g = ½θ₁² − vθ₁. The optimum is v = 1, θ = (1, 1).
    `printed`: f = ‖θ − (v, 1)‖², g = (θ₁ − v)². Every v with θ = (v, 1) is optimal.
    """

    form: str = setting(
        "authors", "as the BOME authors ran it, or as printed", choices=("authors", "printed")
    )

    family = "toy-nonsingleton"
    shared_defaults: ClassVar[Mapping[str, Value]] = _defaults(0.5, neumann_lr=0.5)
    method_defaults = _lengths(0.5)

    def origin(self) -> tuple[list[float], list[float]]:
        return [0.0], [0.0, 0.0]

    def problem(self, like: Tensor) -> Problem:
        if self.form == "printed":
            f = LeastSquares([(2, [-1, 1, 0], 0), (2, [0, 0, 1], 1)], 1, like)
            return Problem(f, LeastSquares([(2, [-1, 1, 0], 0)], 1, like))
        f = LeastSquares([(1, [1, 0, -1], 0), (1, [0, 1, 0], 1)], 1, like)
        # ½θ₁² − vθ₁ = ½(θ₁ − v)² − ½v²
        return Problem(f, LeastSquares([(1, [-1, 1, 0], 0), (-1, [1, 0, 0], 0)], 1, like))

    def nearest_optimum(self, v: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        one = torch.ones_like(v)
        best_v = (v + theta[:, :1]) / 2 if self.form == "printed" else one
        return best_v, torch.cat([best_v, one], dim=1)

    def distance(self, v: Tensor, theta: Tensor) -> Tensor:
        best_v, best_theta = self.nearest_optimum(v, theta)
        return torch.cat([v - best_v, theta - best_theta], dim=1).norm(dim=1)

    def validate(self, learner: ToyLearner) -> Scores:
        now = (learner.state.v, learner.state.theta)
        best, f, g = self.nearest_optimum(*now), learner.unmetered.outer, learner.unmetered.inner
        gaps = {
            "f_distance": f.at(*now).value - f.at(*best).value,
            "g_distance": g.at(*now).value - g.at(*best).value,
            "v_distance": now[0] - best[0],
            "theta_distance": now[1] - best[1],
        }
        return super().validate(learner) | {name: gap.norm(dim=1) for name, gap in gaps.items()}
