from collections import deque
from dataclasses import dataclass, replace

from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.method import METHODS, Unsupported
from bisweep.methods.core.optimizers import Adam, Sgd
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.state import State
from bisweep.methods.core.unrolled import InnerStep, Iterate, Unrolled, backwards
from bisweep.settings import setting


@METHODS.register("itd")
@dataclass(frozen=True)
class Itd(DescendingMethod):
    """Reverse differentiation through the inner descent (Franceschi et al., 2017; Ji, Yang, Liang, 2021).

    D is the total derivative in v of f(v, descend(θ)), the starting θ and Adam's moments held constant.
    With `truncate`, so is all that comes before the last so many steps (Shaban, Cheng, Hatch, Boots, 2019).
    The derivative passes through any prox, rates and start.
    """

    title = "ITD"

    truncate: int = setting(0, "the last inner steps to reverse through; 0 is all", at_least=0, search=False)

    def init(self, problem: Problem, state: State) -> State:
        if problem.start and 0 < self.truncate < self.inner_steps:
            raise Unsupported("it cannot honour `start` with `truncate`, which stops short of the start")
        return state

    def step(self, problem: Problem, state: State) -> State:
        step, is_adam = self.optimizer_step(), self.inner_optimizer == "adam"
        name = step.next_descent()
        optimizer = Adam() if is_adam else Sgd(self.unless_zero(self.inner_momentum))
        if problem.start:  # the descent is then a whole training run, which a schedule must not shorten
            run = Unrolled(problem, state.v, optimizer, step.unscheduled.inner_lr)
            iterate = run.begin(state.theta)
        else:
            run = Unrolled(problem, state.v, optimizer, self.inner_lr)
            iterate = Iterate(state.theta, step.adam_slots(name, state.theta) if is_adam else {})
        path: deque[InnerStep] = deque(maxlen=self.truncate or None)
        for _ in range(self.inner_steps):
            iterate = run.step(problem.inner, iterate, path)

        theta = step.record(name, iterate.theta, iterate.slots if is_adam else None)
        direction = run.hypergradient(theta, backwards(path), first=path[0].number)
        return self.move_v(problem, state.update(theta=theta), direction)

    def footprint(self, sizes: Sizes) -> Footprint:
        usual, kept = super().footprint(sizes), min(self.truncate or self.inner_steps, self.inner_steps)
        moments = 2 * kept * sizes.theta * (self.inner_optimizer == "adam")
        return replace(usual, points=kept, numbers=usual.numbers + moments)
