"""What the methods that draw minibatches share."""

from dataclasses import dataclass

from torch import Generator, Tensor

from bisweep.methods.core.method import Method
from bisweep.methods.core.objective import Objective, Point
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import PerRow, add_scaled
from bisweep.methods.core.state import State
from bisweep.settings import setting


@dataclass(frozen=True)
class StochasticMethod(Method):
    """A method that sees f and g through minibatches, drawn from `state.generator()`."""

    batch_size: int = setting(
        64, "rows of g, and of f, in a batch; capped at all rows", at_least=1, search="log", span=10
    )

    def sgd(self, inner: Objective, v: Tensor, theta: Tensor, steps: int, generator: Generator) -> Tensor:
        """`steps` times, each on a new batch: θ ← θ − a·g_θ."""
        for _ in range(steps):
            g = inner.sample(self.batch_size, generator).at(v, theta)
            theta = add_scaled(theta, -self.inner_lr, g.grad_theta)
        return theta

    @staticmethod
    def decay(state: State, power: float) -> float:
        """k^(−power), where the first step has k = 1."""
        return (state.step + 1) ** -power


@dataclass(frozen=True)
class NeumannMethod(StochasticMethod):
    """A method that stands N(r) = h Σ_{j=0..K} (I − hH)^j r in for H⁻¹r."""

    solver_steps: int = setting(
        3, "Hessian products K in the Neumann series", at_least=1, search="log", span=10
    )
    neumann_lr: float = setting(0.1, "step size h of the Neumann series", above=0, search="log")

    def estimator(self, problem: Problem, size: int, generator: Generator) -> "Estimator":
        outer = problem.outer.sample(size, generator)
        inner, *hessians = (problem.inner.sample(size, generator) for _ in range(self.solver_steps + 1))
        return Estimator(outer, inner, hessians, self.neumann_lr)


@dataclass(frozen=True)
class Estimator:
    """E = (g_θ, f_v − J N(f_θ)) on fixed batches, so that it can be taken at two points.

    Each factor of the series has its own batch: the powers of one sampled H would be biased.
    """

    outer: Objective
    inner: Objective
    hessians: list[Objective]
    rate: PerRow

    def __call__(self, v: Tensor, theta: Tensor) -> tuple[Tensor, Tensor]:
        g = self.inner.at(v, theta)
        return g.grad_theta, self.hypergradient(v, theta, g)

    def hypergradient(self, v: Tensor, theta: Tensor, g: Point | None = None) -> Tensor:
        f, g = self.outer.at(v, theta), g or self.inner.at(v, theta)
        total = term = f.grad_theta
        for batch in self.hessians:
            point = g if batch is self.inner else batch.at(v, theta)
            term = add_scaled(term, -self.rate, point.hvp(term))
            total = total + term
        return f.grad_v - g.mixed(self.rate * total)
