"""The perceptron's matrix products."""

import torch
from torch import Tensor

from bisweep.tasks import onednn


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs · weightᵀ + bias."""
    # The operator has no derivative, and must not be traced into an exported model.
    eager = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    suited = eager and inputs.shape[0] * weight.numel() >= onednn.SMALL_PRODUCT
    product = onednn.linear(inputs, weight, bias) if suited else None
    return torch.nn.functional.linear(inputs, weight, bias) if product is None else product
