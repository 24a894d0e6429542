from dataclasses import dataclass

from torch import Tensor

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.optimizers import BETA1, BETA2, EPSILON, Slots
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import norm, ratio_or_zero, sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod
from bisweep.settings import setting


@METHODS.register("sama")
@dataclass(frozen=True)
class Sama(StochasticMethod):
    """A finite difference along f_θ, adapted to the inner optimiser; first order (Choe et al., 2023).

    T stochastic steps of θ. Then, on the last batch, with w = P ⊙ f_θ and ε = R / ‖w‖,
    D = f_v − (g_v(θ + εw) − g_v(θ − εw)) / 2ε. Under SGD P is 1, which is DARTS (Liu, Simonyan, Yang, 2019).
    """

    title = "SAMA"
    needs_smooth_g = True

    inner_steps: int = setting(1, "inner steps per outer step", at_least=1, search="log", span=10)
    radius: float = setting(
        1.0, "R: the length of the finite difference's step", above=0, search="log", span=100
    )

    def step(self, problem: Problem, state: State) -> State:
        v, theta, generator = state.v, state.theta, state.generator()
        is_adam = self.inner_optimizer == "adam"
        for _ in range(self.inner_steps):
            inner = problem.inner.sample(self.batch_size, generator)
            gradient = inner.at(v, theta).grad_theta
            before = self.optimizer_step().adam_slots("theta", theta) if is_adam else None
            theta = self.move_theta(theta, gradient)

        f = problem.outer.sample(self.batch_size, generator).at(v, theta)
        w = f.grad_theta if before is None else self.inner_lr * _adam_slope(before, gradient) * f.grad_theta
        length = norm(w)
        shift = self.radius * ratio_or_zero(w, length)
        change = inner.at(v, theta + shift).grad_v - inner.at(v, theta - shift).grad_v
        direction = sub_scaled(f.grad_v, length / (2 * self.radius), change)
        return self.move_v(problem, state.update(theta=theta), direction)


def _adam_slope(before: Slots, gradient: Tensor) -> Tensor:
    """The derivative of m / √s in the gradient. The authors' code leaves out the bias corrections too."""
    mean, square = before["adam_mean"], before["adam_square"]
    root = (BETA2 * square).addcmul_(gradient, gradient, value=1 - BETA2).sqrt_() + EPSILON
    return ((1 - BETA1) * BETA2 * square - BETA1 * (1 - BETA2) * gradient * mean) / root**3
