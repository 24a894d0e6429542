"""The base class of a task that is one `torch.nn.Module`, two tensors a split and a loss for each row."""

from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn

from bisweep.methods import Settings
from bisweep.methods.bome import Bome
from bisweep.settings import Value
from bisweep.tasks.base import Pack, Predictor, Scores, Task
from bisweep.tasks.cache import checksum
from bisweep.tasks.modules.network_as_modules import AsModules, NetworkLearner, whole_split
from bisweep.tasks.modules.randomness import CPU
from bisweep.tasks.modules.scoring import score
from bisweep.tasks.modules.workbench import forget

_PROBE_ROWS, _SCORING_ROWS = 64, 4096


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
        forget()
        whole_split.cache_clear()
        # A mistake in the network or a loss should show now, once, and not in every trial.
        learner = self.learner(Pack([Bome()]))
        for objective in (learner.problem.outer, learner.problem.inner):
            batch = objective.sample(_PROBE_ROWS, learner.state.generator())
            _ = batch.at(learner.state.v, learner.state.theta).grad_theta
        return checksum(
            *(part for name in ("train", "val1", "val2") for part in whole_split(self, name, 0, CPU))
        )

    def inputs(self, test: bool) -> dict[str, str | list[float]]:
        whole_split.cache_clear()
        return AsModules(self).inputs(test)

    def learner(self, pack: Pack) -> NetworkLearner:
        return NetworkLearner(AsModules(self, pack.seed, pack.device), pack)

    def validate(self, learner: NetworkLearner) -> Scores:
        return {f"val2_{name}": each for name, each in score(learner, "val2", _SCORING_ROWS).items()}

    def test(self, learner: NetworkLearner) -> Scores:
        return score(learner, "test", _SCORING_ROWS)

    def predictor(self, learner: NetworkLearner, row: int) -> Predictor:
        inputs, _ = whole_split(self, "train", learner.pack.seed, learner.pack.device)
        return learner.network.predictor(learner.state.theta[row], inputs[:2].to(CPU, copy=True))

    def pack_size(self, method: Settings, device_type: str) -> int:
        return AsModules(self).pack_size(method, device_type)

    def memory(self, method: Settings, rows: int) -> int:
        return AsModules(self).memory(method, rows)
