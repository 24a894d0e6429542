"""The control of a task made of modules."""

from dataclasses import dataclass

from bisweep.methods import Problem, State, StochasticMethod, setting


@dataclass(frozen=True)
class Baseline(StochasticMethod):
    """Ordinary minibatch training of θ, with v left at its start."""

    inner_steps: int = setting(10, "steps of θ per outer step", at_least=1)
    loss: str = setting("inner", "train on g, or on f and its rows alone", choices=("inner", "outer"))
    variant: str = setting("", "train on the task's `variant` of this name")

    def step(self, problem: Problem, state: State) -> State:
        theta = self.sgd(problem.inner, state.v, state.theta, self.inner_steps, state.generator())
        return state.update(theta=theta)
