from dataclasses import dataclass

from torch import Generator

from bisweep.methods.core.method import METHODS
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.stochastic import CutEstimator, Estimator
from bisweep.methods.mrbo import Mrbo
from bisweep.settings import inherited


@METHODS.register("sustain")
@dataclass(frozen=True)
class Sustain(Mrbo):
    """Recursive momentum on a randomly cut series (Khanduri, Zeng, Hong, Wai, Wang, Yang, 2021).

    MRBO's rule, with TTSA's u = (K + 1)·h·(I − hH)^p f_θ for N(f_θ). One p serves both points.
    """

    title = "SUSTAIN"

    solver_steps: int = inherited(Mrbo, "solver_steps", 9, bounds={"at_least": 0})
    forgetting: float = inherited(Mrbo, "forgetting", 0.5)

    def estimator(self, problem: Problem, size: int, generator: Generator) -> Estimator:
        return CutEstimator.draw(problem, size, self.solver_steps + 1, self.neumann_lr, generator)
