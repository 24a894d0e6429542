from dataclasses import dataclass, replace

from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import NeumannMethod
from bisweep.settings import setting


@METHODS.register("vrbo")
@dataclass(frozen=True)
class Vrbo(NeumannMethod):
    """Double-loop descent with SARAH's variance reduction (Yang, Ji, Liang, 2021).

    d tracks E = (g_θ, f_v − J N(f_θ)). It is taken afresh on a large batch every q steps, and after each move
    it gains E(now) − E(previous) on a small one. A step moves v along d's second part, then θ, T times,
    along its first.
    """

    title = "VRBO"

    batch_size: int = setting(
        200, "rows of g, and of f, in a small batch; capped at all rows", at_least=1, search="log", span=10
    )
    inner_steps: int = setting(10, "inner steps per outer step", at_least=1, search="log", span=10)
    large_batch_size: int = setting(2000, "rows in the batches of a fresh estimate", at_least=1, search=False)
    period: int = setting(3, "outer steps q between fresh estimates", at_least=1, search=False)

    def step(self, problem: Problem, state: State) -> State:
        generator, theta = state.generator(), state.theta
        if state.step % self.period == 0:
            d_theta, d_v = self.estimator(problem, self.large_batch_size, generator)(state.v, theta)
        else:
            d_theta, d_v = state["d_theta"], state["d_v"]

        previous = (state.v, theta)
        state = self.move_v(problem, state, d_v)
        for moves in range(self.inner_steps + 1):
            if moves:
                previous, theta = (state.v, theta), self.move_theta(theta, d_theta)
            estimate = self.estimator(problem, self.batch_size, generator)
            (now_theta, now_v), (before_theta, before_v) = estimate(state.v, theta), estimate(*previous)
            d_theta, d_v = d_theta + (now_theta - before_theta), d_v + (now_v - before_v)
        return state.update(theta=theta, d_theta=d_theta, d_v=d_v)

    def footprint(self, sizes: Sizes) -> Footprint:
        return replace(super().footprint(sizes), rows=min(self.large_batch_size, sizes.inner_rows))
