"""The base class of a task that is any `torch.nn.Module` with a loss."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar

import torch
from torch import Tensor, nn

from bisweep.methods import ObjectiveError, Problem, Settings, UsageError
from bisweep.methods.bome import Bome
from bisweep.settings import Value
from bisweep.tasks.base import Pack, Predictor, Scores, Task
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.cache import checksum
from bisweep.tasks.modules.flat_module import FlatModule

_CPU = torch.device("cpu")
_PROBE_ROWS, _SCORING_ROWS = 64, 4096


class NetworkLearner(BilevelLearner):
    def __init__(self, pack: Pack, problem: Problem, v0: Tensor, network: FlatModule) -> None:
        super().__init__(pack, problem, v0, network.theta0)
        self.network = network


@dataclass(frozen=True)
class NetworkTask(Task):
    """θ is a network's parameters, and f its mean loss on validation 1.

    Write `network` and `split`. v is then a weight in [0, 1] for each training row; to learn something else,
    write `initial_v`, `inner` and `project` too.
    """

    shared_defaults: ClassVar[Mapping[str, Value]] = {"inner_lr": 0.1, "theta_lr": 0.1, "outer_lr": 10.0}

    @abstractmethod
    def network(self) -> nn.Module:
        """A new network, on the CPU. The global generator has been seeded."""

    @abstractmethod
    def split(self, name: str, seed: int) -> tuple[Tensor, Tensor]:
        """Inputs and targets of `train`, `val1`, `val2` or `test`. The seed must not change test's rows."""

    def losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        """One loss for each row."""
        return nn.functional.cross_entropy(outputs, targets, reduction="none")

    def initial_v(self, parameters: dict[str, Tensor], train_rows: int) -> Tensor:
        return torch.full((train_rows,), 0.5)

    def inner(self, v: Tensor, parameters: dict[str, Tensor], losses: Tensor, rows: Tensor | slice) -> Tensor:
        """g of one configuration, given the `losses` of the training rows that `rows` picks."""
        return (v[rows] * losses).mean() + 0.001 * sum(each.square().sum() for each in parameters.values())

    def project(self, v: Tensor) -> Tensor:
        """v, moved back into its feasible set: [0, 1] for row weights, and anywhere for a v of your own."""
        return v.clamp(0, 1) if type(self).initial_v is NetworkTask.initial_v else v

    def prepare(self) -> str:
        # A mistake in the network or a loss should show now, once, and not in every trial.
        learner = self.learner(Pack([Bome()]))
        for objective in (learner.problem.outer, learner.problem.inner):
            batch = objective.sample(_PROBE_ROWS, learner.state.generator())
            _ = batch.at(learner.state.v, learner.state.theta).grad_theta
        return checksum(*(part for name in ("train", "val1", "val2") for part in _split(self, name, 0, _CPU)))

    def learner(self, pack: Pack) -> NetworkLearner:
        network = self._network(pack.seed, pack.device)
        train_x, train_y = _split(self, "train", pack.seed, pack.device)
        val_x, val_y = _split(self, "val1", pack.seed, pack.device)

        def outer(v: Tensor, theta: Tensor, rows: Tensor | slice) -> Tensor:
            return self._losses(network(network.parameters(theta), val_x[rows]), val_y[rows]).mean()

        def inner(v: Tensor, theta: Tensor, rows: Tensor | slice) -> Tensor:
            parameters = network.parameters(theta)
            return self.inner(
                v, parameters, self._losses(network(parameters, train_x[rows]), train_y[rows]), rows
            )

        problem = Problem.from_functions(
            outer, inner, self.project, outer_rows=len(val_y), inner_rows=len(train_y)
        )
        v0 = self.initial_v(network.parameters(network.theta0), len(train_y))
        return NetworkLearner(pack, problem, v0.to(network.theta0), network)

    def validate(self, learner: NetworkLearner) -> Scores:
        return {f"val2_{name}": score for name, score in self._score(learner, "val2").items()}

    def test(self, learner: NetworkLearner) -> Scores:
        return self._score(learner, "test")

    def predictor(self, learner: NetworkLearner, row: int) -> Predictor:
        inputs, _ = _split(self, "train", learner.pack.seed, learner.pack.device)
        return Predictor(learner.network.trained(learner.state.theta[row]), inputs[:2].to(_CPU, copy=True))

    def pack_size(self, method: Settings, device_type: str) -> int:
        # Rows run one after another, so that any module works. A pack only shares a trial's overhead.
        return 4

    def _network(self, seed: int, device: torch.device) -> FlatModule:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            return FlatModule(self.network().to(device))

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.losses(outputs, targets)
        if losses.shape != (len(targets),):
            raise ObjectiveError(
                f"{type(self).__name__}.losses must give one loss for each of {len(targets)} rows, "
                f"not shape {tuple(losses.shape)}"
            )
        return losses

    @torch.no_grad()
    def _score(self, learner: NetworkLearner, name: str) -> Scores:
        inputs, targets = _split(self, name, learner.pack.seed, learner.pack.device)
        network, losses, accuracies = learner.network, [], []
        for theta in learner.state.theta:
            outputs = torch.cat(
                [network(network.parameters(theta), part) for part in inputs.split(_SCORING_ROWS)]
            )
            losses.append(self._losses(outputs, targets).mean())
            if (
                outputs.dim() == 2
                and outputs.shape[1] > 1
                and targets.dim() == 1
                and not targets.is_floating_point()
            ):
                accuracies.append((outputs.argmax(dim=1) == targets).float().mean())
        return {"loss": torch.stack(losses)} | ({"accuracy": torch.stack(accuracies)} if accuracies else {})


@lru_cache(maxsize=4)
def _split(task: NetworkTask, name: str, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    inputs, targets = (torch.as_tensor(part, device=device) for part in task.split(name, seed))
    if len(inputs) != len(targets) or not len(inputs):
        raise UsageError(
            f"{type(task).__name__}.split gave {len(inputs)} inputs and {len(targets)} targets for {name!r}"
        )
    return inputs, targets
