"""Training θ with v held still: the recipe by which a learned v is judged, and the method of a control."""

from dataclasses import dataclass

from bisweep.methods import Problem, Settings, State, StochasticMethod, setting


@dataclass(frozen=True)
class Baseline(StochasticMethod):
    """Ordinary minibatch training of θ, with v left at its start."""

    inner_steps: int = setting(10, "steps of θ per outer step", at_least=1)
    loss: str = setting("inner", "train on g, or on f and its rows alone", choices=("inner", "outer"))
    variant: str = setting("", "train on the task's `variant` of this name")

    def step(self, problem: Problem, state: State) -> State:
        theta = self.sgd(problem.inner, state.v, state.theta, self.inner_steps, state.generator())
        return state.update(theta=theta)


@dataclass(frozen=True)
class Retraining(Settings):
    """How θ is trained afresh on g, to judge a learned v.

    `adam` and `sgd` take minibatch steps, whose size falls from `lr` to 0 along a cosine. `lbfgs` uses all
    the rows, and suits a convex g.
    """

    name = "retraining"

    optimizer: str = setting("adam", "how θ moves", choices=("adam", "sgd", "lbfgs"))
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
