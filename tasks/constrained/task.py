"""The task `constrained`."""

from collections.abc import Callable, Sequence
from copy import copy
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bisweep.methods import AutogradObjective, Box, Meter, Problem, Settings, setting
from bisweep.tasks.base import TASKS, Learner, Pack, Scores, Task
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.constrained.instances import INSTANCES, Instance
from bisweep.tasks.constrained.response import response
from bisweep.tasks.display import Curves, Display, Score
from bisweep.tasks.retraining import Retraining

#: What a unit of infeasibility adds to the error. At a v with no feasible θ, f can be below its optimum.
INFEASIBILITY_WEIGHT = 10


@TASKS.register("constrained")
@dataclass(frozen=True)
class Constrained(Task):
    """Small problems with a known optimum, whose inner constraints couple v and θ."""

    family = "known-optima"
    has_parts = True
    criterion = "val2_error"
    curve_points, early_points = 5, 10
    display = Display(
        scores={
            "error": Score("relative error of f", False, floor=1e-4, of_split=False),
            "objective": Score("f at θ*(v)", of_split=False),
            "infeasibility": Score("infeasibility of v", of_split=False),
        },
        views=[Curves("violation", "How far the method's own θ breaks a constraint.", ["val2_violation"])],
    )

    problem: str = setting("cw_1990_02", "its name in BASBLib, or BLOCC's toy", choices=tuple(INSTANCES))

    def instance(self) -> Instance:
        """The problem. A subclass may return one of its own."""
        return INSTANCES[self.problem]

    def learner(self, pack: Pack) -> BilevelLearner:
        instance = self.instance()
        v0, theta0 = (
            torch.full((size,), (low + high) / 2, dtype=torch.float64, device=pack.device)
            for size, low, high in (instance.v, instance.theta)
        )

        def constraints(v: Tensor, theta: Tensor) -> Tensor:
            return torch.stack(instance.constraints(v.unbind(1), theta.unbind(1)), dim=1)

        problem = Problem(
            _objective(instance.outer),
            _objective(instance.inner),
            Box(*instance.v[1:]),
            prox=Box(*instance.theta[1:]).prox,
            constraints=constraints if instance.constraints(v0, theta0) else None,
        )
        return BilevelLearner(pack, problem, v0, theta0)

    def retraining(self) -> Sequence[Retraining]:
        return [Retraining("lbfgs")]

    def retrained(self, learner: Any, recipe: Retraining) -> Learner:
        """The learner at θ*(v), whatever the recipe."""
        theta, _, evaluations = self._solved(learner.state.v)
        solved = copy(learner)
        solved.state, solved.is_retrained = learner.state.update(theta=theta), True
        solved.meter = Meter(gradient=evaluations)
        return solved

    def validate(self, learner: BilevelLearner) -> Scores:
        coordinates = {f"v_{index}": entry for index, entry in enumerate(learner.state.v.T)}
        return {f"val2_{name}": score for name, score in self.test(learner).items()} | coordinates

    def test(self, learner: BilevelLearner) -> Scores:
        v, best = learner.state.v, self.instance().best
        theta, infeasibility, _ = self._solved(v)
        f = self.instance().outer(v.T, theta.T)
        error = (f - best).abs() / max(1, abs(best)) + INFEASIBILITY_WEIGHT * infeasibility
        violation = learner.unmetered.violation(v, learner.state.theta).get("violation", 0 * v)[:, 0]
        return {"error": error, "objective": f, "infeasibility": infeasibility, "violation": violation}

    def gains_from_gpu(self) -> bool:
        return False

    def pack_size(self, method: Settings, device_type: str) -> int:
        return 256

    def _solved(self, v: Tensor) -> tuple[Tensor, Tensor, int]:
        """θ*(v), the infeasibility of v, and the most evaluations that a configuration took."""
        responses = (response(self.instance(), config) for config in v.tolist())
        theta, infeasibility, evaluations = zip(*responses, strict=True)
        return v.new_tensor(theta), v.new_tensor(infeasibility), max(1, *evaluations)


def _objective(function: Callable[[Any, Any], Tensor]) -> AutogradObjective:
    return AutogradObjective(lambda v, theta, rows: function(v.unbind(1), theta.unbind(1)))
