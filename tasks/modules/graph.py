"""One forward pass of f or g on one chunk of rows, and the derivatives that are taken from it."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from bisweep.errors import ObjectiveError
from bisweep.tasks.modules.batches import map_tensors
from bisweep.tasks.modules.blame import blaming, scalar
from bisweep.tasks.modules.networks import Networks
from bisweep.tasks.modules.randomness import key_of, seeded
from bisweep.tasks.modules.rehearsal import Needs

if TYPE_CHECKING:
    from bisweep.tasks.modules.task import ModuleTask

#: One configuration of a pack, or all of them at once under `vmap`.
Group = int | slice


@dataclass
class Loss:
    """A task's `inner` or `outer`, with the modules that it runs on."""

    task: "ModuleTask"
    member: str
    networks: Networks
    #: The graphs that have been searched for faults, by whether they were of a gradient.
    inspected: set[bool] = field(default_factory=set)
    #: Whether `vmap` was the quicker, for each kind of call that has been timed.
    vectorises: dict[tuple[int, ...], bool] = field(default_factory=dict)

    @property
    def split(self) -> str:
        return {"inner": "train", "outer": "val1"}[self.member]

    @property
    def label(self) -> str:
        return self.task.label(self.member)


@dataclass
class Chunk:
    """A batch on the device."""

    batch: Any
    rows: int
    key: int
    #: The task's `features` of it: the v that they belong to, and by group the leaf, features and buffers.
    features: tuple[Tensor | None, dict[str, tuple[Tensor, Any, list[Tensor]]]] = (None, {})


class Graph:
    def __init__(self, loss: Loss, chunk: Chunk, at: Sequence[Tensor], group: Group, needs: Needs) -> None:
        """`at` is the pack's v, θ and moving buffers."""
        self._loss, self._key, self._stacked = loss, chunk.key, isinstance(group, slice)
        self._curved = bool(needs.products)
        self._shares_features = loss.task.overrides("features")
        v, theta, *self._buffers = (each[group] for each in at)
        wants_v = needs.grad_v or any("mixed" in each for each in needs.products)
        self._v, self._theta = v.detach().requires_grad_(wants_v), theta.detach().requires_grad_()
        self._parameters: list[Tensor] = []

        with torch.enable_grad():
            batch, buffers = self._features(chunk, at[0], group)
            value, self.moved = self._forward(self._value, batch, buffers, self._shares_features)
        self.value = value.detach().to(theta.dtype)
        self._inspect(value, is_gradient=False)

        leaves = {"grad_v": self._v} if needs.grad_v else {}
        leaves |= {"grad_theta": self._theta} if needs.grad_theta or self._curved else {}
        gradients = self._pull_back(value, torch.ones_like(value), leaves, self._curved, self._curved)
        self.gradients = {name: each.detach() for name, each in gradients.items()}
        self._slope = gradients.get("grad_theta")
        if self._curved:
            self._inspect(gradients["grad_theta"], is_gradient=True)

    def products(self, u: Tensor, names: set[str], keep: bool) -> dict[str, Tensor]:
        """`hvp`, `mixed` or both, from one backward pass. Unless `keep`, it frees the graph as it goes."""
        assert self._slope is not None
        leaves = {name: self._theta if name == "hvp" else self._v for name in sorted(names)}
        return self._pull_back(self._slope, u, leaves, keep)

    def _value(self, batch: Any) -> Tensor:
        loss = self._loss
        with blaming(f"{loss.label}, on a batch of {loss.split!r},"):
            return scalar(loss.label, getattr(loss.task, loss.member)(*loss.networks.modules, batch))

    def _features(self, chunk: Chunk, v: Tensor, group: Group) -> tuple[Any, list[Tensor]]:
        """All the points at one v share what depends on v alone."""
        if not self._shares_features:
            return chunk.batch, self._buffers
        task, module = self._loss.task, self._loss.networks.v.module
        if chunk.features[0] is not v:
            chunk.features = (v, {})
        if str(group) not in chunk.features[1]:
            self._v.requires_grad_()
            with blaming(f"{task.label('features')}, on a batch of {self._loss.split!r},"):
                made = self._forward(lambda batch: task.features(module, batch), chunk.batch, self._buffers)
            chunk.features[1][str(group)] = (self._v, *made)
        self._v, features, buffers = chunk.features[1][str(group)]
        return features, buffers

    def _forward(
        self, function: Callable[[Any], Any], batch: Any, buffers: list[Tensor], on_features: bool = False
    ) -> tuple[Any, list[Tensor]]:
        task, networks = self._loss.task, self._loss.networks

        def one(v: Tensor, theta: Tensor, buffers: list[Tensor], batch: Any = batch) -> tuple[Any, Any]:
            self._parameters = networks.unflatten(v, theta)
            with networks.holding(self._parameters, buffers, task.training_mode):
                # A copy, since a layer that works in place would overwrite the data.
                return function(map_tensors(Tensor.clone, batch)), [
                    x.detach() for x in networks.moving.read()
                ]

        # Features are differentiated once, even in a mixed product.
        curved = self._curved and (on_features or not self._shares_features)
        key, device = key_of(self._key, on_features), self._theta.device
        with seeded(key, device), task.autocast(device), networks.kernels.chosen(curved or self._stacked):
            run = torch.vmap(one, randomness="same") if self._stacked else one
            return run(self._v, self._theta, buffers, *([batch] if on_features else []))

    def _pull_back(
        self, output: Tensor, u: Tensor, leaves: dict[str, Tensor], keep: bool, curved: bool = False
    ) -> dict[str, Tensor]:
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if leaves and output.requires_grad:
            with ExitStack() as stack:
                stack.enter_context(blaming(self._loss.label, "cannot be differentiated:"))
                if not self._stacked:  # a block under activation checkpointing runs again now
                    networks, mode = self._loss.networks, self._loss.task.training_mode
                    stack.enter_context(networks.holding(self._parameters, self._buffers, mode))
                    stack.enter_context(networks.kernels.chosen(self._curved and not self._shares_features))
                keep = keep or self._shares_features
                found = torch.autograd.grad(output, list(leaves.values()), u, keep, curved, allow_unused=True)
        pairs = zip(leaves.items(), found, strict=True)
        return {name: torch.zeros_like(leaf) if each is None else each for (name, leaf), each in pairs}

    def _inspect(self, output: Tensor, is_gradient: bool) -> None:
        """Looks, once, for the faults that `autograd.grad` passes over in silence."""
        loss, networks = self._loss, self._loss.networks
        if is_gradient in loss.inspected:
            return
        nodes = _nodes(output)
        leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        if any(node.name() == "torch::autograd::Error" for node in nodes):
            raise ObjectiveError(f"{loss.label} uses a function that is marked `once_differentiable`")
        for name, each in (*networks.v.trainable.items(), *networks.theta.trainable.items()):
            if id(each) in leaves:
                raise ObjectiveError(
                    f"{loss.label} reads the parameter {name!r} through a list, a closure or a stored view, "
                    "which keeps its starting value. Read it as an attribute of its module."
                )
        if not is_gradient and id(self._theta) not in leaves:
            raise ObjectiveError(
                f"{loss.label} does not depend on theta (look for .detach(), .item() or torch.no_grad())"
            )
        loss.inspected.add(is_gradient)


def _nodes(output: Tensor) -> set[Any]:
    found, waiting = set(), [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in found:
            found.add(node)
            waiting += [parent for parent, _ in node.next_functions]
    return found
