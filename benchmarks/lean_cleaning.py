"""Hyper-cleaning as a competent user would write it: one configuration, plain PyTorch, autograd.

This is the yardstick of the benchmarks, so no pass over the data is wasted: each forward pass is made
once, and nothing is differentiated that the method does not need. θ is `[classes, d + 1]` and X `[d + 1, n]`,
the quickest of six layouts that were timed.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from bisweep.tasks.cleaning.data import Scale, Split
from bisweep.tasks.cleaning.task import CPU, CleaningTask

RIDGE = 0.001


@dataclass(frozen=True)
class Rows:
    #: `[d + 1, n]`: standardised, with ones last.
    x: Tensor
    y: Tensor

    def losses(self, theta: Tensor) -> Tensor:
        return F.cross_entropy((theta @ self.x)[None], self.y[None], reduction="none")[0]


@dataclass(frozen=True)
class Data:
    train: Rows
    validation1: Rows
    validation2: Rows
    theta0: Tensor


def load(task: CleaningTask, seed: int = 0, device: torch.device = CPU) -> Data:
    """The task's own splits and pretrained start, as dense tensors."""
    splits, theta0 = task.splits(seed), task.start(seed, device)
    scale = Scale.of(splits.train.features)

    def rows(split: Split) -> Rows:
        x = split.features.T.contiguous().to(device, theta0.dtype).sub(scale.mean).div_(scale.deviation)
        return Rows(F.pad(x, (0, 0, 0, 1), value=1.0), split.labels.to(device))

    return Data(rows(splits.train), rows(splits.validation1), rows(splits.validation2), theta0)


def inner_value(v: Tensor, theta: Tensor, losses: Tensor) -> Tensor:
    return (v * losses).mean() + RIDGE * theta.square().sum()


class Lean:
    def __init__(
        self, data: Data, outer_lr: float, momentum: float, inner_steps: int = 1, inner_lr: float = 0.01
    ) -> None:
        self.data, self.outer_lr, self.momentum = data, outer_lr, momentum
        self.inner_steps, self.inner_lr = inner_steps, inner_lr
        self.theta = data.theta0.clone()
        self.v = torch.full_like(data.train.y, 0.5, dtype=self.theta.dtype)
        self.v_velocity = torch.zeros_like(self.v)

    def descend(self, theta: Tensor, steps: int) -> Tensor:
        for _ in range(steps):
            theta = theta.detach().requires_grad_()
            g = inner_value(self.v, theta, self.data.train.losses(theta))
            (gradient,) = torch.autograd.grad(g, theta)
            theta = theta.detach() - self.inner_lr * gradient
        return theta

    def outer_gradient(self, theta: Tensor) -> Tensor:
        return torch.autograd.grad(self.data.validation1.losses(theta).mean(), theta)[0]

    def move_v(self, direction: Tensor) -> None:
        self.v_velocity.mul_(self.momentum).add_(direction)
        self.v = (self.v - self.outer_lr * self.v_velocity).clamp_(0, 1)

    def validate(self) -> dict[str, float]:
        rows = self.data.validation2
        logits = (self.theta @ rows.x).T
        accuracy = (logits.argmax(dim=1) == rows.y).float().mean()
        return {"val2_loss": F.cross_entropy(logits, rows.y).item(), "val2_accuracy": accuracy.item()}


class LeanBome(Lean):
    """BOME with the `gap` barrier. At T = 1: two forward passes over train, and one backward."""

    def __init__(
        self,
        data: Data,
        outer_lr: float,
        momentum: float,
        eta: float,
        inner_steps: int = 1,
        inner_lr: float = 0.01,
        theta_lr: float = 0.01,
    ) -> None:
        super().__init__(data, outer_lr, momentum, inner_steps, inner_lr)
        self.eta, self.theta_lr = eta, theta_lr
        self.theta_velocity = torch.zeros_like(self.theta)

    def step(self) -> None:
        theta, train = self.theta.detach().requires_grad_(), self.data.train
        f_theta = self.outer_gradient(theta)
        losses = train.losses(theta)
        g = inner_value(self.v, theta, losses)
        (q_theta,) = torch.autograd.grad(g, theta)
        theta_hat = self.descend(self.theta - self.inner_lr * q_theta, self.inner_steps - 1)
        with torch.no_grad():
            losses_hat = train.losses(theta_hat)
            q_v = (losses - losses_hat) / len(losses)
            gap = g - inner_value(self.v, theta_hat, losses_hat)
            norm = q_v.square().sum() + q_theta.square().sum()
            multiplier = (self.eta * gap - (q_theta * f_theta).sum()).clamp(min=0) / norm
            self.theta_velocity.mul_(self.momentum).add_(f_theta + multiplier * q_theta)
            self.theta = self.theta - self.theta_lr * self.theta_velocity
            self.move_v(multiplier * q_v)


class LeanAidCg(Lean):
    """AID-CG with K = T, as in the paper's grid. The solver's products all go through one retained graph."""

    def step(self) -> None:
        self.theta = self.descend(self.theta, self.inner_steps)
        theta, v = self.theta.detach().requires_grad_(), self.v.detach().requires_grad_()
        g = inner_value(v, theta, self.data.train.losses(theta))
        (g_theta,) = torch.autograd.grad(g, theta, create_graph=True)

        residual = direction = self.outer_gradient(theta)
        u, size = torch.zeros_like(residual), residual.square().sum()
        for _ in range(self.inner_steps):
            (product,) = torch.autograd.grad(g_theta, theta, direction, retain_graph=True)
            length = size / (direction * product).sum()
            u, residual = u + length * direction, residual - length * product
            previous, size = size, residual.square().sum()
            direction = residual + size / previous * direction
        self.move_v(-torch.autograd.grad(g_theta, v, u)[0])
