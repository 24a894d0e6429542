"""Controls: plain models, fitted to convergence in a single step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bisweep.methods import Settings, State, setting
from bisweep.tasks.base import Pack
from bisweep.tasks.bilevel import StateLearner

#: θ `[1, n]` → the loss and its gradient.
Loss = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class ReferenceFit(Settings):
    """A model fitted by L-BFGS, with no bilevel method."""

    control: str = setting("", "which of the task's controls to fit")
    iterations: int = setting(200, "most L-BFGS iterations", at_least=1)


class ReferenceLearner(StateLearner):
    """Minimises `loss` from `theta0`, for a pack of one `ReferenceFit`.

    Like a `BilevelLearner`, it keeps the model in `state.theta`. `rows` is how many data rows `loss` touches.
    `precondition`, a symmetric linear map near the Hessian's inverse square root, saves iterations.
    """

    length = 1

    def __init__(
        self,
        pack: Pack,
        loss: Loss,
        theta0: Tensor,
        rows: int = 1,
        precondition: Callable[[Tensor], Tensor] = torch.clone,
    ) -> None:
        super().__init__(pack)
        (fit,) = pack.rows
        assert isinstance(fit, ReferenceFit)
        # A process's first optimiser imports torch's compiler, which must not count among the fit's seconds.
        torch.optim.LBFGS([theta0.new_zeros(1)])
        self._iterations = fit.iterations
        self._loss = loss
        self._precondition = precondition
        self.rows_per_pass = rows
        self.state = State(theta0.new_zeros(1, 0), theta0.reshape(1, -1), seed=pack.seed)

    def advance(self) -> None:
        start = self.state.theta
        move = torch.zeros_like(start)
        optimiser = torch.optim.LBFGS(
            [move], max_iter=self._iterations, history_size=10, line_search_fn="strong_wolfe"
        )

        @torch.no_grad()
        def evaluate() -> Tensor:
            value, gradient = self._loss(start + self._precondition(move))
            move.grad = self._precondition(gradient)
            self.meter.gradient += self.rows_per_pass
            return value.reshape(())

        optimiser.step(evaluate)
        self.state = replace(self.state, theta=start + self._precondition(move), step=self.state.step + 1)
