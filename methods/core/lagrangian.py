"""What the methods for a constrained inner problem share."""

from functools import lru_cache

from torch import Tensor

from bisweep.methods.core.autograd import PullBack, vjp
from bisweep.methods.core.problem import Problem


class Lagrangian:
    """g + μᵀc at one (v, θ), for any multipliers μ. A problem with no constraints has the one c = 0."""

    def __init__(self, problem: Problem, v: Tensor, theta: Tensor) -> None:
        self._g = problem.inner.at(v, theta)
        self._pull_back: PullBack | None = None
        if problem.constraints:
            self.c, pull_back = vjp(problem.constraints, v, theta)
            self._pull_back = lru_cache(maxsize=1)(pull_back)  # one backward pass gives both gradients
        else:
            self.c = v.new_zeros(len(v), 1)

    def grad_v(self, mu: Tensor) -> Tensor:
        return self._g.grad_v + self._pull_back(mu)[0] if self._pull_back else self._g.grad_v

    def grad_theta(self, mu: Tensor) -> Tensor:
        return self._g.grad_theta + self._pull_back(mu)[1] if self._pull_back else self._g.grad_theta

    def figures(self) -> dict[str, Tensor]:
        """What a method logs of the constraints, if there are any."""
        return {"violation": self.c.amax(dim=1, keepdim=True).relu()} if self._pull_back else {}
