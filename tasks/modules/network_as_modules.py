"""A `NetworkTask`, restated as the `ModuleTask` that trains it."""

from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from bisweep.methods import ObjectiveError, UsageError
from bisweep.methods.core.functions import UserFunction, lift_projection
from bisweep.tasks.base import Pack, Predictor
from bisweep.tasks.modules.flat_module import FlatModule
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.randomness import CPU
from bisweep.tasks.modules.recipe import Recipe
from bisweep.tasks.modules.task import ModuleTask

if TYPE_CHECKING:
    from bisweep.tasks.modules.network import NetworkTask

_BATCH_NORMS = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)
_MEMBERS = {"modules": "network", "dataset": "split", "outer": "losses", "metrics": "losses"}


class _Holder(nn.Module):
    def __init__(self, v: Tensor, theta_names: list[str], train_rows: int) -> None:
        super().__init__()
        self.v, self.theta_names, self.train_rows = nn.Parameter(v), theta_names, train_rows


@dataclass(frozen=True)
class AsModules(ModuleTask):
    source: "NetworkTask"
    #: v₀ may depend on the number of training rows, and so on the seed.
    seed: int = 0
    device: torch.device = CPU
    chunk_rows: int = field(default=2**62, kw_only=True)

    training_mode: ClassVar[bool] = False

    def modules(self) -> tuple[nn.Module, nn.Module]:
        network = self.source.network()
        if not isinstance(network, nn.Module):
            raise UsageError(f"{self.label('modules')} must return a module, not {type(network).__name__}")
        for name, layer in network.named_modules():
            if isinstance(layer, _BATCH_NORMS) and not layer.num_batches_tracked:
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


class Network:
    """The network as a function of a flat θ, for a task's own scores."""

    def __init__(self, task: AsModules, learner: ModuleLearner) -> None:
        self._task, self._networks = task, learner.bench.networks
        flat = self._networks.theta
        self.module, self.theta0, self.parameters = flat.module.eval(), flat.start(), flat.parameters

    def __call__(self, parameters: dict[str, Tensor], inputs: Tensor) -> Tensor:
        flat = self._networks.theta
        with flat.slots.filled([parameters[name] for name in flat.trainable]):
            return self.module(inputs.clone())

    def trained(self, theta: Tensor) -> nn.Module:
        """An ordinary module that holds θ, on the CPU."""
        return self._recipe(theta).modules(self._networks)[1]

    def predictor(self, theta: Tensor, example: Tensor) -> Predictor:
        recipe = self._recipe(theta)
        return _Rebuilt(recipe.modules(self._networks)[1], example, recipe)

    def _recipe(self, theta: Tensor) -> Recipe:
        task = AsModules(self._task.source, self._task.seed)
        with self._networks.theta.slots.filled(list(self.parameters(theta).values())):
            return Recipe.of(task, task.seed, self._networks, with_frozen=True)


class NetworkLearner(ModuleLearner):
    def __init__(self, task: AsModules, pack: Pack) -> None:
        super().__init__(task, pack)
        self.network = Network(task, self)

    def learned(self, row: int) -> dict[str, Any]:
        learned = super().learned(row)
        return learned | {"v": learned["v"]["v"]}


@dataclass(frozen=True)
class _Rebuilt(Predictor):
    recipe: Recipe

    def __reduce__(self) -> tuple[Any, ...]:
        return _rebuilt, (self.recipe, self.example)


def _rebuilt(recipe: Recipe, example: Tensor) -> Predictor:
    return _Rebuilt(recipe.modules()[1], example, recipe)


@lru_cache(maxsize=4)
def whole_split(task: "NetworkTask", name: str, seed: int, device: torch.device) -> tuple[Tensor, Tensor]:
    inputs, targets = (torch.as_tensor(part, device=device) for part in task.split(name, seed))
    if len(inputs) != len(targets) or not len(inputs):
        raise UsageError(
            f"{type(task).__name__}.split gave {len(inputs)} inputs and {len(targets)} targets for {name!r}"
        )
    return inputs, targets
