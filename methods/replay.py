import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Generator, Tensor

from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.optimizers import Adam, Sgd
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.randomness import RandomState, generator_for
from bisweep.methods.core.rowwise import dot
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod
from bisweep.methods.core.unrolled import InnerStep, Iterate, Unrolled, backwards
from bisweep.settings import inherited, setting

#: h, the distance in each entry of v between the trainings that `smoothness` compares.
SMOOTHNESS_STEP = 0.1


@METHODS.register("replay")
@dataclass(frozen=True)
class Replay(StochasticMethod):
    """Reverse differentiation through a whole training run (Franceschi et al., 2017; Engstrom et al., 2025).

    θ is trained afresh for T minibatch steps, and D is the total derivative in v of f at the end. The way
    back takes the steps again from √T checkpoints, with the same batches and dropout.
    """

    title = "Replay"
    # The inner steps are the training run that is being tuned, so a schedule must not shorten them.
    solver_rates = ("inner_lr",)

    inner_steps: int = setting(100, "steps T of the whole run", at_least=1, search=False)
    inner_momentum: float = inherited(DescendingMethod, "inner_momentum", 0.0)
    root_epsilon: float = setting(1e-8, "ε in Adam's m̂ / √(ŝ + ε)", above=0, search=False)

    def init(self, problem: Problem, state: State) -> State:
        return state.update(theta0=state.theta)

    def step(self, problem: Problem, state: State) -> State:
        run, generator = self._run(problem, state.v), state.generator()
        iterate, stretch, checkpoints = run.begin(state["theta0"]), self._stretch(), []
        while iterate.steps < self.inner_steps:
            checkpoints.append((iterate, RandomState(generator, like=state.v)))
            iterate = self._train(run, iterate, stretch, generator)

        def replayed() -> Iterator[InnerStep]:
            while checkpoints:
                (checkpoint, random_state), path = checkpoints.pop(), list[InnerStep]()
                with random_state.restored() as same_generator:
                    self._train(run, checkpoint, stretch, same_generator, path)
                yield from backwards(path)

        theta = self.optimizer_step().record("theta", iterate.theta)
        return self.move_v(problem, state.update(theta=theta), run.hypergradient(theta, replayed()))

    def final_scores(self, problem: Problem, state: State) -> dict[str, Tensor]:
        """`smoothness`: how far θ goes on in one direction as v does, from 1 for always to −1 for never."""
        e = torch.randn(1, state.v.shape[1], generator=generator_for("smoothness", state.seed)).to(state.v)
        runs = (self._run(problem, state.v + k * SMOOTHNESS_STEP * e) for k in range(3))
        a, b, c = (
            self._train(run, run.begin(state["theta0"]), self.inner_steps, state.generator()).theta
            for run in runs
        )
        moved = (c - a).abs()
        total = moved.sum(dim=1, keepdim=True)
        agreement = dot(moved, (b - a).sign() * (c - b).sign())
        return {"smoothness": torch.where(total == 0, 1.0, agreement / total)}

    def footprint(self, sizes: Sizes) -> Footprint:
        usual, copies = super().footprint(sizes), 6 if self.inner_optimizer == "adam" else 2
        stretch = self._stretch()
        return replace(usual, points=stretch, numbers=usual.numbers + copies * stretch * sizes.theta)

    def _run(self, problem: Problem, v: Tensor) -> Unrolled:
        if self.inner_optimizer == "adam":
            return Unrolled(problem, v, Adam(self.root_epsilon), self.inner_lr)
        return Unrolled(problem, v, Sgd(self.unless_zero(self.inner_momentum)), self.inner_lr)

    def _train(
        self, run: Unrolled, iterate: Iterate, steps: int, generator: Generator, path: list | None = None
    ) -> Iterate:
        for _ in range(min(steps, self.inner_steps - iterate.steps)):
            iterate = run.step(run.problem.inner.sample(self.batch_size, generator), iterate, path)
        return iterate

    def _stretch(self) -> int:
        """The steps between two checkpoints."""
        return math.ceil(math.sqrt(self.inner_steps))
