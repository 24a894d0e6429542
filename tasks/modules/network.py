"""A task that is one `torch.nn.Module`, two tensors a split and a loss for each row.

It is trained as the `ModuleTask` that `AsModules` restates it as.
"""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from bisweep.errors import NeedsGpu
from bisweep.methods import ObjectiveError, Settings, UsageError
from bisweep.methods.bome import Bome
from bisweep.methods.core.functions import UserFunction, lift_projection
from bisweep.settings import Value
from bisweep.tasks.base import CPU, Inputs, Pack, Predictor, Scores, Task
from bisweep.tasks.cache import checksum
from bisweep.tasks.modules.cache import forget
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.parameters import FlatModule
from bisweep.tasks.modules.saving import Recipe
from bisweep.tasks.modules.scoring import score
from bisweep.tasks.modules.task import SEARCHED, ModuleTask
from bisweep.tasks.retraining import Retraining
from bisweep.torch_private import BatchNorm

_PROBE_ROWS, _SCORING_ROWS = 64, 4096
_MEMBERS = {"modules": "network", "dataset": "split", "outer": "losses", "metrics": "losses"}


class NetworkLearner(ModuleLearner):
    def learned(self, row: int) -> dict[str, Any]:
        learned = super().learned(row)
        return learned | {"v": learned["v"]["v"]}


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
        return (v[rows] * losses).mean() + 0.001 * sum(x.square().sum() for x in parameters.values())

    def project(self, v: Tensor) -> Tensor:
        """v, moved back into its feasible set: [0, 1] for row weights, and anywhere for a v of your own."""
        return v.clamp(0, 1) if type(self).initial_v is NetworkTask.initial_v else v

    def prepare(self) -> str:
        forget()
        whole_split.cache_clear()
        # A mistake in the network or a loss should show now, once, and not in every trial.
        with suppress(NeedsGpu):
            learner = self.learner(Pack([Bome()]))
            for objective in (learner.problem.outer, learner.problem.inner):
                batch = objective.sample(_PROBE_ROWS, learner.state.generator())
                _ = batch.at(learner.state.v, learner.state.theta).grad_theta
        return checksum(*(part for name in SEARCHED for part in whole_split(self, name, 0, CPU)))

    def inputs(self, test: bool) -> Inputs:
        if not test:
            whole_split.cache_clear()
        return AsModules(self).inputs(test)

    def learner(self, pack: Pack) -> NetworkLearner:
        return NetworkLearner(AsModules(self, pack.seed, pack.device), pack)

    def validate(self, learner: NetworkLearner) -> Scores:
        return {f"val2_{name}": figure for name, figure in score(learner, "val2", _SCORING_ROWS).items()}

    def test(self, learner: NetworkLearner) -> Scores:
        return score(learner, "test", _SCORING_ROWS)

    def retraining(self) -> Sequence[Retraining]:
        return AsModules(self).retraining()

    def predictor(self, learner: NetworkLearner, row: int) -> Predictor:
        seed, networks = learner.pack.seed, learner.cache.networks
        with learner.modules(row):
            recipe = Recipe.of(AsModules(self, seed), seed, networks, with_frozen=True)
        example = learner.dataset("train").tensors[0][:2].to(CPU, copy=True)
        return _Rebuilt(recipe.modules(networks)[1], example, recipe=recipe)

    def pack_size(self, method: Settings, device_type: str) -> int:
        return AsModules(self).pack_size(method, device_type)

    def memory(self, method: Settings, rows: int) -> int:
        return AsModules(self).memory(method, rows)


class _Holder(nn.Module):
    def __init__(self, v: Tensor, theta_names: list[str], train_rows: int) -> None:
        super().__init__()
        self.v, self.theta_names, self.train_rows = nn.Parameter(v), theta_names, train_rows


@dataclass(frozen=True)
class AsModules(ModuleTask):
    """A `NetworkTask`, restated as the `ModuleTask` that trains it."""

    source: NetworkTask
    #: v₀ may depend on the number of training rows, and so on the seed.
    seed: int = 0
    device: torch.device = CPU
    chunk_rows: int = field(default=2**62, kw_only=True)

    training_mode: ClassVar[bool] = False
    plain_means: ClassVar[bool] = True

    def modules(self) -> tuple[nn.Module, nn.Module]:
        network = self.source.network()
        if not isinstance(network, nn.Module):
            raise UsageError(f"{self.label('modules')} must return a module, not {type(network).__name__}")
        for name, layer in network.named_modules():
            if isinstance(layer, BatchNorm) and not layer.num_batches_tracked:
                raise UsageError(
                    f"the BatchNorm layer {name!r} has no trained statistics, and a NetworkTask runs in "
                    "evaluation mode. Subclass ModuleTask, use GroupNorm or LayerNorm, or pretrain it."
                )
        flat = FlatModule(network.to(self.device), type(network).__name__)
        theta, rows = flat.start(), len(whole_split(self.source, "train", self.seed, self.device)[1])
        v = self.source.initial_v(flat.parameters(theta), rows).detach().to(theta, copy=True)
        return _Holder(v, list(flat.trainable), rows), network

    def dataset(self, split: str, seed: int) -> TensorDataset:
        inputs, targets = whole_split(self.source, split, seed, self.device)
        return TensorDataset(inputs, targets, torch.arange(len(targets)))

    def inner(self, v: Any, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        inputs, targets, rows = batch
        held: dict[str, Tensor] = dict(theta.named_parameters())
        parameters = {name: held[name] for name in v.theta_names}
        chosen = slice(None) if len(rows) == v.train_rows and (rows.diff() == 1).all() else rows.cpu()
        return self.source.inner(v.v, parameters, self._losses(theta(inputs), targets), chosen)

    def outer(self, v: Any, theta: nn.Module, batch: list[Tensor]) -> Tensor:
        return self._losses(theta(batch[0]), batch[1]).mean()

    def metrics(self, v: Any, theta: nn.Module, batch: list[Tensor]) -> dict[str, Tensor]:
        outputs, targets = theta(batch[0]), batch[1]
        scores = {"loss": self._losses(outputs, targets).mean()}
        has_classes = outputs.dim() == 2 and outputs.shape[1] > 1
        if has_classes and targets.dim() == 1 and not targets.is_floating_point():
            scores["accuracy"] = (outputs.argmax(dim=1) == targets).float().mean()
        return scores

    def project(self, v: Any) -> None:
        projection = lift_projection(UserFunction("projection", self.source.project), v.v.shape)
        v.v.copy_(projection(v.v[None]).view_as(v.v))

    def label(self, member: str) -> str:
        return f"{type(self.source).__name__}'s `{_MEMBERS.get(member, member)}`"

    def _losses(self, outputs: Tensor, targets: Tensor) -> Tensor:
        losses = self.source.losses(outputs, targets)
        if losses.shape != (len(targets),):
            raise ObjectiveError(
                f"{type(self.source).__name__}.losses must give one loss for each of {len(targets)} rows, "
                f"not shape {tuple(losses.shape)}"
            )
        return losses


@dataclass(frozen=True)
class _Rebuilt(Predictor):
    """A predictor that is pickled as its recipe."""

    recipe: Recipe = field(kw_only=True)

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.recipe, self.example)


def _rebuilt(recipe: Recipe, example: Tensor) -> Predictor:
    return _Rebuilt(recipe.modules()[1], example, recipe=recipe)


@lru_cache(maxsize=4)
def whole_split(task: NetworkTask, name: str, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    inputs, targets = (torch.as_tensor(part, device=device) for part in task.split(name, seed))
    if len(inputs) != len(targets) or not len(inputs):
        raise UsageError(
            f"{type(task).__name__}.split gave {len(inputs)} inputs and {len(targets)} targets for {name!r}"
        )
    return inputs, targets
