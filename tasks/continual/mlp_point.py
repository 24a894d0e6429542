"""The perceptron's derivatives in closed form."""

from collections.abc import Sequence
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from bisweep.methods import Point
from bisweep.tasks.continual.controller import Controller
from bisweep.tasks.continual.network import Loss
from bisweep.tasks.continual.products import linear

#: A weight and a bias, or a scale and a shift.
Pair = tuple[Tensor, Tensor]


class Layered(Protocol):
    """What the derivatives need of a perceptron."""

    controller: Controller | None

    def layers(self, theta: Tensor) -> list[Pair]: ...

    def modulations(self, v: Tensor, tasks: Tensor) -> Sequence[Pair | None]: ...


class MlpPoint(Point):
    """Backpropagation, and its derivative along u in θ (Pearlmutter, 1994).

    Layer i maps its input a_i to h_i. The errors e_i and δ_i are the loss's gradients in a_(i+1) and in h_i.
    """

    def __init__(self, network: Layered, loss: Loss, v: Tensor, theta: Tensor) -> None:
        self._network, self._loss, self._v = network, loss, v
        self._layers = network.layers(theta)
        self._a, self._h = [loss.data.inputs], []
        #: Of each hidden layer: da/dh, and 1 where relu(γh + β) is not zero.
        self._slopes, self._gates = [], []
        for layer, modulation in zip(self._layers, network.modulations(v, loss.data.tasks), strict=False):
            h = linear(self._a[-1], *layer)
            a = h.relu()
            slope = a.sign()
            if modulation is not None:
                modulated = torch.addcmul(modulation[1], modulation[0], h).relu_()
                self._gates.append(modulated.sign())
                a += modulated
                slope.addcmul_(self._gates[-1], modulation[0])
            self._a.append(a)
            self._h.append(h)
            self._slopes.append(slope)
        self._logits = linear(self._a[-1], *self._layers[-1])
        self._last_changes: tuple[Tensor, list[list[Tensor]]] | None = None

    @cached_property
    def value(self) -> Tensor:
        return self._loss.value(self._logits).reshape(1, 1)

    @cached_property
    def grad_theta(self) -> Tensor:
        deltas = self._errors[1]
        return _flat([linear(delta.T, a.T) for delta, a in zip(deltas, self._a, strict=True)], deltas)

    @cached_property
    def grad_v(self) -> Tensor:
        if not self._gates:
            return torch.zeros_like(self._v)
        parts = []
        for e, gate, h in zip(self._errors[0], self._gates, self._h, strict=True):
            in_shift = e * gate
            parts += [in_shift * h, in_shift]
        return self._to_v(parts)

    def hvp(self, u: Tensor) -> Tensor:
        _, d_a, _, d_deltas = self._changes(u)
        weights = [linear(d_delta.T, a.T) for d_delta, a in zip(d_deltas, self._a, strict=True)]
        for weight, delta, change in zip(weights[1:], self._errors[1][1:], d_a, strict=True):
            weight += linear(delta.T, change.T)
        return _flat(weights, d_deltas)

    def mixed(self, u: Tensor) -> Tensor:
        if not self._gates:
            return torch.zeros_like(self._v)
        d_h, _, d_e, _ = self._changes(u)
        parts = []
        for i, (e, gate, h) in enumerate(zip(self._errors[0], self._gates, self._h, strict=True)):
            parts += [torch.addcmul(d_e[i] * h, e, d_h[i]) * gate, d_e[i] * gate]
        return self._to_v(parts)

    @cached_property
    def _errors(self) -> tuple[list[Tensor], list[Tensor]]:
        """e and δ, first layer first."""
        errors: list[Tensor] = []
        deltas = [self._loss.gradient(self._logits)]
        for i in (1, 0):
            errors.insert(0, linear(deltas[0], self._layers[i + 1][0].T))
            deltas.insert(0, errors[0] * self._slopes[i])
        return errors, deltas

    def _changes(self, u: Tensor) -> list[list[Tensor]]:
        """The derivatives along u of h, of a (but the first, which is constant), of e and of δ."""
        if self._last_changes is not None and self._last_changes[0] is u:
            return self._last_changes[1]
        moves = self._network.layers(u.contiguous())
        d_h, d_a = [linear(self._a[0], *moves[0])], []
        for i in (1, 2):
            d_a.append(d_h[-1] * self._slopes[i - 1])
            d_h.append(linear(self._a[i], *moves[i]) + linear(d_a[-1], self._layers[i][0]))
        d_e: list[Tensor] = []
        d_deltas = [self._loss.curvature(self._logits, d_h[2])]
        for i in (2, 1):
            weight, delta = self._layers[i][0], self._errors[1][i]
            d_e.insert(0, linear(d_deltas[0], weight.T) + linear(delta, moves[i][0].T))
            d_deltas.insert(0, d_e[0] * self._slopes[i - 1])
        self._last_changes = (u, [d_h, d_a, d_e, d_deltas])
        return self._last_changes[1]

    def _to_v(self, parts: list[Tensor]) -> Tensor:
        """The gradient in v, from each row's gradient in γ and β, layer by layer."""
        controller = self._network.controller
        assert controller is not None
        by_row = torch.stack(parts, dim=1)
        by_task = by_row.new_zeros(controller.tasks, *by_row.shape[1:])
        return controller.pull_back(self._v, by_task.index_add_(0, self._loss.data.tasks, by_row))


def _flat(weights: Sequence[Tensor], deltas: Sequence[Tensor]) -> Tensor:
    layers = zip(weights, deltas, strict=True)
    return torch.cat([part for weight, delta in layers for part in (weight.view(-1), delta.sum(dim=0))])[None]
