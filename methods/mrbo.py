from dataclasses import dataclass

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import DecayingMethod, NeumannMethod, storm
from bisweep.settings import setting


@METHODS.register("mrbo")
@dataclass(frozen=True)
class Mrbo(NeumannMethod, DecayingMethod):
    """Single-loop descent with recursive momentum (Yang, Ji, Liang, 2021).

    With E = (g_θ, f_v − J N(f_θ)) on shared batches, d ← E(now) + (1 − c·k^(−2/3))(d − E(previous)).
    θ and v step along the two parts of d, with a and b scaled by k^(−1/3).
    """

    title = "MRBO"

    forgetting: float = setting(
        1.0, "c: how fast the running estimate is forgotten", at_least=0, search="log", span=30
    )

    def step(self, problem: Problem, state: State) -> State:
        v, theta = state.v, state.theta
        estimate = self.estimator(problem, self.batch_size, state.generator())
        d_theta, d_v = estimate(v, theta)
        if state.step:
            forgotten = self.forgetting * self.scaled_decay(state, 2 / 3)
            before_theta, before_v = estimate(state["previous_v"], state["previous_theta"])
            d_theta = storm(d_theta, before_theta, state["d_theta"], forgotten)
            d_v = storm(d_v, before_v, state["d_v"], forgotten)

        decay = self.scaled_decay(state, 1 / 3)
        state = state.update(previous_v=v, previous_theta=theta, d_v=d_v, d_theta=d_theta)
        state = state.update(theta=self.move_theta(theta, d_theta, self.inner_lr * decay))
        return self.move_v(problem, state, d_v, self.outer_lr * decay)
