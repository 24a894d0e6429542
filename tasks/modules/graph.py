"""One forward pass of f or g on one chunk of rows, and the derivatives that are taken from it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import get_gradient_edge

from bisweep.errors import ObjectiveError
from bisweep.methods.core.kinks import graph_nodes
from bisweep.methods.core.roots import SafeRoots
from bisweep.tasks.call_trace import Needs
from bisweep.tasks.modules.batches import Reader
from bisweep.tasks.modules.calls import blaming, cloned, key_of, scalar, seeded, with_weight
from bisweep.tasks.modules.members import Members
from bisweep.tasks.modules.parameters import Networks

#: One configuration of a pack, or all of them at once under `vmap`.
Group = int | slice
SPLITS = {"inner": "train", "outer": "val1"}


@dataclass(eq=False)
class Loss:
    """A task's `inner` or `outer`, with the modules and the rows that it runs on."""

    task: Members
    member: str
    networks: Networks
    reader: Reader
    #: Whether it takes a root or a norm of 0.
    needs_safe_roots: bool = False
    #: The graphs that have been searched for faults, by whether they were of a gradient.
    inspected: set[bool] = field(default_factory=set)
    #: The replays that its learners have made, for those that come after them.
    replays: dict = field(default_factory=dict)

    @property
    def split(self) -> str:
        return SPLITS[self.member]

    @property
    def label(self) -> str:
        return self.task.label(self.member)

    def on_features(self, features: Any) -> tuple[Tensor, Tensor | None]:
        """The loss of what the modules hold now, and its weight if it gives one."""
        with blaming(f"{self.label}, on a batch of {self.split!r},"):
            found = getattr(self.task, self.member)(*self.networks.modules, features)
        mean, weight = with_weight(self.label, found)
        return scalar(self.label, mean), weight

    def features(self, batch: Any) -> Any:
        with blaming(f"{self.task.label('features')}, on a batch of {self.split!r},"):
            return self.task.features(self.networks.v.module, batch)


@dataclass
class Chunk:
    """A batch on the device."""

    batch: Any
    rows: int
    key: int
    #: Whether a parameter that the forward pass changes stays changed, as it does in a step of training.
    trains: bool = False
    #: The task's `features` of it: the v that they belong to, and by group the leaf, features and buffers.
    features: tuple[Tensor | None, dict[str, tuple[Tensor, Any, list[Tensor]]]] = (None, {})

    def afresh(self) -> "Chunk":
        """The same rows, for a pass that must leave no trace."""
        return Chunk(self.batch, self.rows, self.key)


class Graph:
    """The value and gradients of a loss for a group of configurations, ready for products if `needs` asks.

    `at` is the pack's v, θ and moving buffers.
    """

    def __init__(self, loss: Loss, chunk: Chunk, at: Sequence[Tensor], group: Group, needs: Needs) -> None:
        self._loss, self._key, self._stacked = loss, chunk.key, isinstance(group, slice)
        self._curved, self._trains = bool(needs.products), chunk.trains
        self._shares_features = loss.task.overrides("features")
        v, theta, *self._buffers = (tensor[group] for tensor in at)
        wants_v = needs.grad_v or any("mixed" in names for names in needs.products)
        self._v, self._theta = v.detach().requires_grad_(wants_v), theta.detach().requires_grad_()
        self._parameters: list[Tensor] = []

        with torch.enable_grad():
            batch, buffers = self._features(chunk, at[0], group)
            (value, *weight), self.moved = self._forward(self._value, batch, buffers, self._shares_features)
        self.value = value.detach().to(theta.dtype)
        #: What the chunk counts for in a batch's mean.
        self.weight: Tensor | int = weight[0].to(self.value) if weight else chunk.rows
        self._inspect(value, is_gradient=False)

        leaves = {"grad_v": self._v} if needs.grad_v else {}
        leaves |= {"grad_theta": self._theta} if needs.grad_theta or self._curved else {}
        gradients = self._pull_back(value, torch.ones_like(value), leaves, self._curved, self._curved)
        self.gradients = {name: gradient.detach() for name, gradient in gradients.items()}
        self._slope = gradients.get("grad_theta")
        if self._curved:
            self._inspect(gradients["grad_theta"], is_gradient=True)

    def products(self, u: Tensor, names: set[str], keep: bool) -> dict[str, Tensor]:
        """`hvp`, `mixed` or both, from one backward pass. Unless `keep`, it frees the graph as it goes."""
        assert self._slope is not None
        leaves = {name: self._theta if name == "hvp" else self._v for name in sorted(names)}
        return self._pull_back(self._slope, u, leaves, keep)

    def _value(self, features: Any) -> list[Tensor]:
        return [part for part in self._loss.on_features(features) if part is not None]  # vmap takes no None

    def _features(self, chunk: Chunk, v: Tensor, group: Group) -> tuple[Any, list[Tensor]]:
        """The chunk's features and the buffers after them. All the points at one v share these."""
        if not self._shares_features:
            return chunk.batch, self._buffers
        if chunk.features[0] is not v:
            chunk.features = (v, {})
        if str(group) not in chunk.features[1]:
            self._v.requires_grad_()
            with blaming(self._loss.task.label("features")):
                made = self._forward(self._loss.features, chunk.batch, self._buffers)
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
                with self._roots():
                    result = function(cloned(batch))
                if self._trains:
                    networks.keep_rewritten(v, theta)
                return result, [buffer.detach() for buffer in networks.moving.read()]

        # Features are differentiated once, even in a mixed product.
        curved = self._curved and (on_features or not self._shares_features)
        key, device = key_of(self._key, on_features), self._theta.device
        with seeded(key, device), task.autocast(device), networks.kernels.chosen(curved or self._stacked):
            run = torch.vmap(one, randomness="same") if self._stacked else one
            return run(self._v, self._theta, buffers, *([batch] if on_features else []))

    def _roots(self) -> AbstractContextManager:
        return SafeRoots(of_abs=True) if self._loss.needs_safe_roots else nullcontext()

    def _pull_back(
        self, output: Tensor, u: Tensor, leaves: dict[str, Tensor], keep: bool, curved: bool = False
    ) -> dict[str, Tensor]:
        found: Sequence[Tensor | None] = [None] * len(leaves)
        if leaves and output.requires_grad:
            ends: list[Any] = [output, *leaves.values()]
            with ExitStack() as stack:
                stack.enter_context(blaming(self._loss.label, "cannot be differentiated:"))
                if not self._stacked:  # a block under activation checkpointing runs again now
                    networks, mode = self._loss.networks, self._loss.task.training_mode
                    stack.enter_context(networks.holding(self._parameters, self._buffers, mode))
                    stack.enter_context(networks.kernels.chosen(self._curved and not self._shares_features))
                    if self._loss.needs_safe_roots:  # given tensors, `grad` would leave their context
                        with torch.enable_grad():
                            ends = list(map(get_gradient_edge, ends))
                        stack.enter_context(self._roots())
                keep = keep or self._shares_features
                found = torch.autograd.grad(ends[:1], ends[1:], [u], keep, curved, allow_unused=True)
        pairs = zip(leaves.items(), found, strict=True)
        return {name: torch.zeros_like(leaf) if part is None else part for (name, leaf), part in pairs}

    def _inspect(self, output: Tensor, is_gradient: bool) -> None:
        """Looks, once, for the faults that `autograd.grad` passes over in silence."""
        loss, networks = self._loss, self._loss.networks
        if is_gradient in loss.inspected:
            return
        nodes = graph_nodes(output.grad_fn)
        leaves = {id(node.variable) for node in nodes if hasattr(node, "variable")}
        if any(node.name() == "torch::autograd::Error" for node in nodes):
            raise ObjectiveError(f"{loss.label} uses a function that is marked `once_differentiable`")
        for name, parameter in (*networks.v.trainable.items(), *networks.theta.trainable.items()):
            if id(parameter) in leaves:
                raise ObjectiveError(
                    f"{loss.label} reads the parameter {name!r} through a list, a closure or a stored view, "
                    "which keeps its starting value. Read it as an attribute of its module."
                )
        if not is_gradient and id(self._theta) not in leaves:
            raise ObjectiveError(
                f"{loss.label} does not depend on theta (look for .detach(), .item() or torch.no_grad())"
            )
        loss.inspected.add(is_gradient)
