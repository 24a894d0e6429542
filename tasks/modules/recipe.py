"""Trained modules, kept as the task that builds them and the values that training gave them.

Pickling the modules would store a frozen backbone, and would fail on any attribute that cannot be copied.
"""

from copy import deepcopy
from dataclasses import dataclass
from typing import TYPE_CHECKING

from torch import Tensor, nn

from bisweep.errors import UsageError
from bisweep.tasks.modules.networks import Networks, build

if TYPE_CHECKING:
    from bisweep.tasks.modules.task import ModuleTask

FORMAT = 1


@dataclass(frozen=True)
class Recipe:
    task: "ModuleTask"
    seed: int
    #: By their names within (v, θ).
    stored: dict[str, Tensor]
    #: The norm of each tensor that is left out, by which it is recognised.
    left_out: dict[str, float]
    format: int = FORMAT

    @staticmethod
    def of(task: "ModuleTask", seed: int, networks: Networks, with_frozen: bool) -> "Recipe":
        """From what the modules hold now."""
        frozen = set() if with_frozen else set(map(id, networks.frozen()))
        tensors = _named(networks.both)
        stored = {name: x.detach().to("cpu", copy=True) for name, x in tensors.items() if id(x) not in frozen}
        return Recipe(task, seed, stored, {name: _norm(x) for name, x in tensors.items() if id(x) in frozen})

    def modules(self, in_use: Networks | None = None) -> tuple[nn.Module, nn.Module]:
        """On the CPU, and in evaluation mode."""
        both = nn.ModuleList(build(self.task, self.seed))
        if in_use and set(map(id, both.parameters())) & set(map(id, in_use.trainable.tensors)):
            both = deepcopy(both)  # the task hands out the same modules every time
        tensors = _named(both.cpu())
        for name, norm in self.left_out.items():
            if name not in tensors or abs(_norm(tensors[name]) - norm) > 1e-4 * norm:
                raise UsageError(
                    f"{self.task.label('modules')} no longer gives the frozen {name.partition('.')[2]!r} "
                    "that the model was trained with"
                )
        for name, value in self.stored.items():
            tensors[name].data = value.clone()
        return both[0].eval(), both[1].eval()


def _named(both: nn.Module) -> dict[str, Tensor]:
    return {**dict(both.named_parameters()), **dict(both.named_buffers())}


def _norm(tensor: Tensor) -> float:
    return float(tensor.detach().float().nan_to_num(0, 0, 0).norm())
