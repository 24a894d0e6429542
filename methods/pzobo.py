from dataclasses import dataclass

import torch

from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled, dot
from bisweep.methods.core.state import State
from bisweep.settings import setting


@METHODS.register("pzobo")
@dataclass(frozen=True)
class Pzobo(DescendingMethod):
    """Zeroth-order differences of the inner descent; no second derivative (Sow, Ji, Liang, 2022).

    From one θ, descend gives θ_T at v, and θ_j at v + μe_j for Q Gaussian e_j. With f at θ_T,
    D = f_v + mean_j ⟨(θ_j − θ_T) / μ, f_θ⟩ e_j.
    """

    title = "PZOBO"
    needs_smooth_g = True

    smoothing: float = setting(0.01, "μ: the size of v's perturbations", above=0, search=False)
    perturbations: int = setting(1, "Gaussian vectors Q in a step", at_least=1, search="log", span=4)

    def step(self, problem: Problem, state: State) -> State:
        v, generator = state.v, state.generator()
        untouched = self.optimizer_step().fork()
        theta = self.descend(problem.inner, v, state.theta)
        f = problem.outer.at(v, theta)
        direction = f.grad_v
        for _ in range(self.perturbations):
            e = torch.randn(1, v.shape[1], generator=generator).to(v)
            with untouched.fork():  # under Adam, every descent starts from the same moments
                other = self.descend(problem.inner, add_scaled(v, self.smoothing, e), state.theta)
            slope = dot(other - theta, f.grad_theta) / self.smoothing
            direction = add_scaled(direction, slope / self.perturbations, e)
        return self.move_v(problem, state.update(theta=theta), direction)

    def acts_by_entry(self) -> bool:
        return True
