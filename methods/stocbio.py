from dataclasses import dataclass

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import NeumannMethod
from bisweep.settings import setting


@METHODS.register("stocbio")
@dataclass(frozen=True)
class StocBio(NeumannMethod):
    """Stochastic implicit differentiation by a Neumann series (Ji, Yang, Liang, 2021).

    T stochastic steps of θ; then D = f_v − J N(f_θ).
    """

    title = "stocBiO"

    inner_steps: int = setting(10, "inner steps per outer step", at_least=1, search="log", span=10)

    def step(self, problem: Problem, state: State) -> State:
        generator = state.generator()
        theta = self.sgd(problem.inner, state.v, state.theta, self.inner_steps, generator)
        direction = self.estimator(problem, self.batch_size, generator).hypergradient(state.v, theta)
        return self.move_v(problem, state.update(theta=theta), direction)
