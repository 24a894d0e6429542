"""The perceptron's matrix products."""

import torch
from torch import Tensor

from bisweep.tasks import onednn

#: MKL leaves AVX-512 unused on AMD's processors, where oneDNN's products are twice as quick.
_USE_ONEDNN = torch.backends.cpu.get_cpu_capability() == "AVX512"
#: The multiplications below which oneDNN's set-up costs more than it saves.
_ONEDNN_FROM = 2_000_000


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """inputs · weightᵀ + bias."""
    # The operator has no derivative, and must not be traced into an exported model.
    eager = not (torch.is_grad_enabled() or torch.compiler.is_compiling())
    suited = _USE_ONEDNN and eager and inputs.shape[0] * weight.numel() >= _ONEDNN_FROM
    product = onednn.linear(inputs, weight, bias) if suited else None
    return torch.nn.functional.linear(inputs, weight, bias) if product is None else product
