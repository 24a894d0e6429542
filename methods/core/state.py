"""Everything that a method carries from one step to the next."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bisweep.methods.core.randomness import generator_for_step


@dataclass(frozen=True)
class State:
    """v, θ and the method's own variables. Each has a row per configuration, so packs can be formed anew."""

    v: Tensor
    theta: Tensor
    step: int = 0
    seed: int = 0
    #: The method's own variables, such as momentum; read as `state["name"]`.
    memory: Mapping[str, Tensor] = field(default_factory=dict)
    #: `[P, 1]` figures about the last step, which become curves.
    log: Mapping[str, Tensor] = field(default_factory=dict)
    #: The share of the budget spent before this step, from 0 to 1. Whoever calls `advance` sets it.
    progress: float = 0.0

    def __getitem__(self, name: str) -> Tensor:
        return self.memory[name]

    def update(self, **tensors: Tensor) -> "State":
        """A copy with a new `v`, `theta` or any variable of the method's own."""
        v, theta = tensors.pop("v", self.v), tensors.pop("theta", self.theta)
        return self._with(v=v, theta=theta, memory={**self.memory, **tensors})

    def logged(self, **figures: Tensor) -> "State":
        """A copy with these `[P, 1]` figures about the step, which become curves."""
        return self._with(log=figures)

    def with_progress(self, progress: float) -> "State":
        """A copy with this `progress`."""
        return self._with(progress=progress)

    def counted(self, memory: Mapping[str, Tensor]) -> "State":
        """A copy that stands one step later, with these further variables."""
        return self._with(step=self.step + 1, memory={**self.memory, **memory} if memory else self.memory)

    def generator(self) -> torch.Generator:
        """This step's randomness, which follows from the seed and the step. Each call starts it afresh."""
        return generator_for_step(self.seed, self.step)

    def diverged(self) -> Tensor:
        """`[P]`: true where v or θ is no longer finite."""
        return ~(self.v.isfinite().all(dim=1) & self.theta.isfinite().all(dim=1))

    def save(self, row: int) -> dict[str, Any]:
        """One `row` on the CPU, as `load` takes it."""
        tensors = {"v": self.v, "theta": self.theta, **self.memory}
        # Copied, because saving a view would write the whole pack.
        saved = {name: tensor[row].to("cpu", copy=True) for name, tensor in tensors.items()}
        return {"step": self.step, "seed": self.seed, "tensors": saved}

    @staticmethod
    def load(rows: Sequence[Mapping[str, Any]], device: torch.device) -> "State":
        """A pack of saved rows, which must all stand at one step."""
        first = rows[0]
        memory = {name: torch.stack([row["tensors"][name] for row in rows]) for name in first["tensors"]}
        memory = {name: tensor.to(device) for name, tensor in memory.items()}
        return State(memory.pop("v"), memory.pop("theta"), first["step"], first["seed"], memory)

    def _with(self, **changes: Any) -> "State":
        # Several times quicker than `dataclasses.replace`, which a small problem's step would feel.
        state = object.__new__(type(self))
        vars(state).update(vars(self), **changes)
        return state
