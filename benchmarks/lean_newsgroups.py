"""BOME on 20 Newsgroups as a competent user would write it by hand: the yardstick for bisweep's speed.

One configuration, autograd for every gradient, θ as `[features, classes]`, CSR with 32-bit indices, and
updates in place. Xᵀ is stored too, since autograd's own backward pass of a CSR product is many times slower.
"""

import warnings
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy

from bisweep.tasks.regularization.sparse import Csr, SparseRows
from bisweep.tasks.regularization.task import Newsgroups


@dataclass(frozen=True)
class Split:
    x: Tensor
    transposed: Tensor
    labels: Tensor

    @staticmethod
    def of(rows: SparseRows) -> "Split":
        return Split(sparse_tensor(rows.x), sparse_tensor(rows.transposed), rows.labels)

    def loss(self, theta: Tensor) -> Tensor:
        return cross_entropy(_Product.apply(theta, self), self.labels)


def sparse_tensor(x: Csr) -> Tensor:
    with warnings.catch_warnings(action="ignore"):  # "CSR support is in beta"
        return torch.sparse_csr_tensor(x.offsets, x.columns, x.entries, (len(x.offsets) - 1, x.width))


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, theta: Tensor, split: Split) -> Tensor:
        context.split = split
        return split.x @ theta

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return context.split.transposed @ gradient, None


class LeanBome:
    """Starts from the task's own splits and θ₀, over all features. The settings are `bome`'s, by name."""

    def __init__(
        self,
        seed: int = 0,
        *,
        inner_lr: float = 100.0,
        outer_lr: float = 100.0,
        theta_lr: float = 100.0,
        momentum: float = 0.9,
        eta: float = 1e-4,
        inner_steps: int = 1,
    ) -> None:
        data = Newsgroups(merge_duplicates=False).prepared(seed)
        self.train, self.validation1 = Split.of(data.train), Split.of(data.validation1)
        self.validation2 = (sparse_tensor(data.validation2.x), data.validation2.labels)
        self.inner_lr, self.outer_lr, self.theta_lr = inner_lr, outer_lr, theta_lr
        self.momentum, self.eta, self.inner_steps = momentum, eta, inner_steps
        self.theta = data.theta0.clone().requires_grad_()
        self.v = self.theta.new_zeros(len(self.theta), requires_grad=True)
        self.v_velocity, self.theta_velocity = torch.zeros_like(self.v), torch.zeros_like(self.theta)

    def inner(self, v: Tensor, theta: Tensor) -> Tensor:
        return self.train.loss(theta) + (theta * theta).sum(dim=1) @ v.exp() / (2 * theta.numel())

    def step(self) -> None:
        """Take one step, with the `gap` barrier."""
        v, theta = self.v, self.theta
        (f_theta,) = torch.autograd.grad(self.validation1.loss(theta), theta)
        g = self.inner(v, theta)
        g_v, g_theta = torch.autograd.grad(g, (v, theta))

        reached = theta.detach().add(g_theta, alpha=-self.inner_lr)
        for _ in range(self.inner_steps - 1):
            leaf = reached.detach().requires_grad_()
            reached.add_(torch.autograd.grad(self.inner(v.detach(), leaf), leaf)[0], alpha=-self.inner_lr)
        g_reached = self.inner(v, reached)
        q_v = g_v - torch.autograd.grad(g_reached, v)[0]

        with torch.no_grad():
            q_theta = g_theta.flatten()
            size = q_v @ q_v + q_theta @ q_theta
            multiplier = float((self.eta * (g - g_reached) - q_theta @ f_theta.flatten()).clamp(min=0) / size)
            self.v_velocity.mul_(self.momentum).add_(q_v, alpha=multiplier)
            self.theta_velocity.mul_(self.momentum).add_(f_theta).add_(g_theta, alpha=multiplier)
            v.sub_(self.v_velocity, alpha=self.outer_lr)
            theta.sub_(self.theta_velocity, alpha=self.theta_lr)

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        x, labels = self.validation2
        logits = x @ self.theta
        accuracy = (logits.argmax(dim=1) == labels).float().mean()
        return {"val2_loss": float(cross_entropy(logits, labels)), "val2_accuracy": float(accuracy)}
