from dataclasses import dataclass

from bisweep.methods.core.directions import points
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled, sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod, sampled
from bisweep.settings import inherited, setting


@METHODS.register("f2sa2")
@dataclass(frozen=True)
class F2sa2(StochasticMethod):
    """F2SA with a central difference and a normalised step; first order (Chen, Li, Chayti, Zhang, 2026).

    θ₊ and θ₋ take T steps down g ± f/λ. D is the mean of their f_v, plus (λ/2)(g_v(θ₊) − g_v(θ₋)).
    The θ that is scored is θ₊.
    """

    title = "F2SA-2"

    # A normalised step's size is a length, which a task's default for plain steps says nothing about.
    outer_lr: float = inherited(StochasticMethod, "outer_lr", 0.1, insist=True)
    outer_optimizer: str = inherited(StochasticMethod, "outer_optimizer", "normalized", insist=True)
    inner_steps: int = setting(
        10, "steps of θ₊, and of θ₋, per outer step", at_least=1, search="log", span=10
    )
    multiplier: float = setting(10.0, "the penalty λ", above=0, search="log", span=30)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(minus=state.theta)

    def step(self, problem: Problem, state: State) -> State:
        v, plus, minus, generator = state.v, state.theta, state["minus"], state.generator()
        # θ₊ and θ₋ share each batch, so that its noise cancels in their difference, which λ magnifies.
        for _ in range(self.inner_steps):
            batches = sampled(problem, self.batch_size, generator)
            (f, g), (f_minus, g_minus) = points(batches, v, plus), points(batches, v, minus)
            plus = self.move_theta(plus, add_scaled(g.grad_theta, 1 / self.multiplier, f.grad_theta))
            descent = sub_scaled(g_minus.grad_theta, 1 / self.multiplier, f_minus.grad_theta)
            minus = self.move_theta(minus, descent, name="minus")

        batches = sampled(problem, self.batch_size, generator)
        (f, g), (f_minus, g_minus) = points(batches, v, plus), points(batches, v, minus)
        direction = add_scaled(f.grad_v + f_minus.grad_v, self.multiplier, g.grad_v - g_minus.grad_v) / 2
        return self.move_v(problem, state.update(theta=plus, minus=minus), direction)
