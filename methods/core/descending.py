"""What the methods that descend g on all rows share."""

from collections.abc import Iterator
from dataclasses import dataclass

from torch import Tensor

from bisweep.methods.core.method import Method
from bisweep.methods.core.objective import Objective, Point
from bisweep.methods.core.optimizers import Sgd, Slots
from bisweep.methods.core.problem import Prox
from bisweep.settings import setting


@dataclass(frozen=True)
class DescendingMethod(Method):
    """A method that takes T full-batch steps on g within each outer step."""

    inner_steps: int = setting(10, "inner steps per outer step", at_least=1, search="log", span=10)
    inner_momentum: float = setting(
        0.0, "heavy-ball momentum of the inner descent", at_least=0, below=1, search=False
    )

    def descend(
        self, inner: Objective, v: Tensor, theta: Tensor, start: Point | None = None, prox: Prox | None = None
    ) -> Tensor:
        """θ after T steps b ← βb + g_θ; θ ← θ − αb, from b = 0. Or after T of Adam, whose moments carry on.

        Pass `start` if g at (v, θ) is at hand, and the problem's `prox` to apply it after each step.
        """
        for _, reached in self.descent(inner, v, theta, start, prox):
            theta = reached
        return theta

    def descent(
        self, inner: Objective, v: Tensor, theta: Tensor, start: Point | None = None, prox: Prox | None = None
    ) -> Iterator[tuple[Point, Tensor]]:
        """Each step of `descend`: the point that it leaves, and the θ that it reaches."""
        name = self.optimizer_step().next_descent()
        momentum = None if self.inner_optimizer == "adam" else self.unless_zero(self.inner_momentum)
        optimizer, slots = Sgd(momentum), Slots()
        for k in range(self.inner_steps):
            point = start if start and not k else inner.at(v, theta)
            direction, slots = optimizer.update(point.grad_theta, slots)
            theta = self.move_theta(theta, direction, name=name)
            if prox:
                theta = prox(v, theta, self.inner_lr * optimizer.gain(k))
            yield point, theta
