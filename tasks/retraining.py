"""Training θ with v held still: the recipe by which a learned v is judged, and the method of a control."""

from dataclasses import dataclass, replace
from typing import cast

from bisweep.methods import Method, Problem, Settings, State, StochasticMethod, UsageError, setting
from bisweep.methods.core.lagrangian import Lagrangian


@dataclass(frozen=True)
class Baseline(StochasticMethod):
    """Ordinary minibatch training of θ, with v left at its start. It honours every part of a problem."""

    inner_steps: int = setting(10, "steps of θ per outer step", at_least=1)
    loss: str = setting("inner", "train on g, or on f and its rows alone", choices=("inner", "outer"))
    variant: str = setting("", "train on the task's `variant` of this name")

    def step(self, problem: Problem, state: State) -> State:
        v, generator = state.v, state.generator()
        if not problem.parts():
            return state.update(theta=self.sgd(problem.inner, v, state.theta, self.inner_steps, generator))
        if problem.prox and self.inner_optimizer == "adam":
            raise UsageError("training θ with adam cannot honour `prox`: use sgd")
        # Descent on θ and ascent on the multipliers μ of an augmented Lagrangian.
        theta = problem.start(v) if problem.start else state.theta
        mu = state.memory.get("mu", v.new_zeros(len(v), 1))
        for k in range(self.inner_steps):
            rate = self.inner_lr * problem.rates(v, k) if problem.rates else self.inner_lr
            batch = problem.inner.sample(self.batch_size, generator)
            point = Lagrangian(replace(problem, inner=batch), v, theta)
            multipliers = (mu + point.c).relu()
            theta = problem.proximal(v, self.move_theta(theta, point.grad_theta(multipliers), rate), rate)
            mu = mu + rate * (multipliers - mu)
        return state.update(theta=theta, mu=mu)


@dataclass(frozen=True)
class Retraining(Settings):
    """How θ is trained afresh on g, to judge a learned v.

    `adam` and `sgd` take minibatch steps, whose size falls from `lr` to 0 along a cosine. `lbfgs` uses all
    the rows, and suits a smooth and convex g. A `prox` needs `sgd`. With a `start` or `rates` there is no
    cosine. `task` leaves the training to a `ModuleTask`'s own `retrain`, and counts it as `passes`.
    """

    name = "retraining"

    optimizer: str = setting("adam", "how θ moves", choices=("adam", "sgd", "lbfgs", "task"))
    lr: float = setting(0.001, "the first step size of adam and sgd", above=0)
    passes: float = setting(
        10.0, "passes over train; lbfgs stops sooner once it meets the tolerance", above=0
    )
    batch_size: int = setting(64, "rows in a step of adam and sgd", at_least=1)
    tolerance: float = setting(1e-6, "lbfgs stops when g can fall by less than this share of it", above=0)

    def baseline(self) -> Baseline:
        """The method that takes one minibatch step of this recipe."""
        return Baseline(
            inner_lr=self.lr,
            batch_size=self.batch_size,
            inner_steps=1,
            inner_optimizer="adam" if self.optimizer == "adam" else "sgd",
            schedule="cosine",
        )


def method_of(settings: Settings) -> Method:
    """The method that steps a configuration. A recipe has one that holds v still."""
    return settings.baseline() if isinstance(settings, Retraining) else cast(Method, settings)
