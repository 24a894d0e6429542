from dataclasses import dataclass

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import CutEstimator, DecayingMethod, NeumannMethod
from bisweep.settings import inherited


@METHODS.register("ttsa")
@dataclass(frozen=True)
class Ttsa(NeumannMethod, DecayingMethod):
    """Two-timescale stochastic approximation (Hong, Wai, Wang, Yang, 2023).

    θ ← θ − a·k^(−2/5)·g_θ; v ← v − b·k^(−3/5)·(f_v − J u). With p uniform in 0..K,
    u = (K + 1)·h·(I − hH)^p f_θ, whose mean is N(f_θ).
    """

    title = "TTSA"

    solver_steps: int = inherited(NeumannMethod, "solver_steps", 3, bounds={"at_least": 0})

    def step(self, problem: Problem, state: State) -> State:
        v, generator = state.v, state.generator()
        g = problem.inner.sample(self.batch_size, generator).at(v, state.theta)
        theta = self.move_theta(state.theta, g.grad_theta, self.inner_lr * self.scaled_decay(state, 2 / 5))
        terms = self.solver_steps + 1
        estimator = CutEstimator.draw(problem, self.batch_size, terms, self.neumann_lr, generator)
        rate = self.outer_lr * self.scaled_decay(state, 3 / 5)
        return self.move_v(problem, state.update(theta=theta), estimator.hypergradient(v, theta), rate)
