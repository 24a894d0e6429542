"""The yardsticks of `networks.py`: outer steps on a network with row weights, written without bisweep."""

import torch
from torch import Tensor, nn
from torch.autograd import grad
from torch.func import functional_call
from torch.nn.functional import cross_entropy

RATE, INNER_STEPS, ETA = 0.1, 3, 0.5


class ByHand:
    def __init__(self, network: nn.Module, train: tuple, val: tuple, batch_size: int) -> None:
        self.network, self.train, self.val, self.batch_size = network, train, val, batch_size
        self.theta = list(network.parameters())
        self.v = torch.full((len(train[0]),), 0.5, requires_grad=True)
        self.u: list[Tensor] = []

    def draw(self, split: tuple) -> list[Tensor]:
        rows = torch.randperm(len(split[0]))[: self.batch_size]
        return [tensor[rows] for tensor in split]

    def outputs(self, inputs: Tensor, theta: list[Tensor] | None) -> Tensor:
        if theta is None:
            return self.network(inputs)
        names = (name for name, _ in self.network.named_parameters())
        return functional_call(self.network, dict(zip(names, theta, strict=True)), inputs)

    def f(self, batch: list[Tensor], theta: list[Tensor] | None = None) -> Tensor:
        return cross_entropy(self.outputs(batch[0], theta), batch[1])

    def g(self, batch: list[Tensor], theta: list[Tensor] | None = None) -> Tensor:
        inputs, labels, rows = batch
        return (self.v[rows] * cross_entropy(self.outputs(inputs, theta), labels, reduction="none")).mean()

    @torch.no_grad()
    def move_v(self, direction: Tensor) -> None:
        self.v.sub_(direction, alpha=RATE).clamp_(0, 1)

    def soba(self) -> None:
        self.u = self.u or [torch.zeros_like(tensor) for tensor in self.theta]
        f_theta = grad(self.f(self.draw(self.val)), self.theta)
        g_theta = grad(self.g(self.draw(self.train)), self.theta, create_graph=True)
        mixed, *hvp = grad(g_theta, [self.v, *self.theta], self.u)
        with torch.no_grad():
            torch._foreach_sub_(self.theta, g_theta, alpha=RATE)
            torch._foreach_sub_(self.u, torch._foreach_add(hvp, f_theta), alpha=RATE)
        self.move_v(mixed)

    def bome(self) -> None:
        batch = self.draw(self.train)
        f_theta = grad(self.f(self.draw(self.val)), self.theta)
        g_v, *g_theta = grad(self.g(batch), [self.v, *self.theta])
        hat, direction = self.theta, g_theta
        for step in range(INNER_STEPS):
            direction = grad(self.g(batch, hat), hat) if step else direction
            with torch.no_grad():
                hat = [x.requires_grad_() for x in torch._foreach_sub(hat, direction, alpha=RATE)]
        q_v = g_v - grad(self.g(batch, [tensor.detach() for tensor in hat]), self.v)[0]
        squared = q_v.square().sum() + sum(tensor.square().sum() for tensor in g_theta)
        alignment = sum((a * b).sum() for a, b in zip(g_theta, f_theta, strict=True))
        multiplier = float((ETA - alignment / squared).clamp(min=0))
        with torch.no_grad():
            d_theta = torch._foreach_add(f_theta, g_theta, alpha=multiplier)
            torch._foreach_sub_(self.theta, d_theta, alpha=RATE)
        self.move_v(multiplier * q_v)

    def itd(self) -> None:
        batch, theta = self.draw(self.train), self.theta
        for _ in range(INNER_STEPS):
            slopes = grad(self.g(batch, theta), theta, create_graph=True)
            theta = [tensor - RATE * slope for tensor, slope in zip(theta, slopes, strict=True)]
        self.move_v(grad(self.f(self.draw(self.val), theta), self.v)[0])
        with torch.no_grad():
            torch._foreach_copy_(self.theta, theta)


class WithTorchOpt(ByHand):
    def itd(self) -> None:
        import torchopt

        batch, optimizer = self.draw(self.train), torchopt.MetaSGD(self.network, lr=RATE)
        for _ in range(INNER_STEPS):
            optimizer.step(self.g(batch))
        self.move_v(grad(self.f(self.draw(self.val)), self.v)[0])
        torchopt.stop_gradient(self.network)
