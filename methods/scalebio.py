from dataclasses import dataclass

from bisweep.methods.core.directions import points
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod, sampled
from bisweep.settings import inherited, setting


@METHODS.register("scalebio")
@dataclass(frozen=True)
class ScaleBio(StochasticMethod):
    """One Adam step each on a min-max penalty; first order (Pan, Zhang, Pan, Pi, Wang, Zhang, 2024).

    All at the old point, on one batch of g: z descends λg; θ descends f + λg; and v steps along
    f_v + λ(g_v(θ) − g_v(z)).
    """

    title = "ScaleBiO"

    # Adam's step sizes are lengths, which a task's defaults for plain steps say nothing about.
    inner_lr: float = inherited(StochasticMethod, "inner_lr", 0.001, insist=True)
    outer_lr: float = inherited(StochasticMethod, "outer_lr", 0.01, insist=True)
    momentum: float = inherited(StochasticMethod, "momentum", 0.0, search=False, insist=True)
    outer_optimizer: str = inherited(StochasticMethod, "outer_optimizer", "adam", insist=True)
    inner_optimizer: str = inherited(StochasticMethod, "inner_optimizer", "adam", insist=True)
    multiplier: float = setting(10.0, "the penalty λ", above=0, search="log", span=30)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(z=state.theta)

    def step(self, problem: Problem, state: State) -> State:
        v, theta, z = state.v, state.theta, state["z"]
        batches = sampled(problem, self.batch_size, state.generator())
        (f, g), g_z = points(batches, v, theta), batches.inner.at(v, z)
        state = state.update(
            z=self.move_theta(z, self.multiplier * g_z.grad_theta, name="z"),
            theta=self.move_theta(theta, add_scaled(f.grad_theta, self.multiplier, g.grad_theta)),
        )
        return self.move_v(problem, state, add_scaled(f.grad_v, self.multiplier, g.grad_v - g_z.grad_v))
