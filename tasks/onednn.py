"""Products by oneDNN, where that pays. `matmul` calls MKL, which leaves AVX-512 unused on AMD's CPUs."""

import torch
from torch import Tensor
from torch.nn import functional

from bisweep.torch_private import onednn_linear

#: Under this many multiplications its set-up costs more than it saves. It is two to three times as quick with
#: AVX-512, and saves little without.
SMALL_PRODUCT = 2**21 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2**26


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """inputs · weightᵀ + bias, with no derivative; None where oneDNN cannot take it."""
    if onednn_linear is not None and inputs.is_cpu and inputs.dtype == torch.float32:
        return onednn_linear(inputs, weight, bias, "none", [], "")
    return None


def times_transposed(a: Tensor, b: Tensor) -> Tensor:
    """a · bᵀ."""
    product = linear(a, b) if a.numel() * b.shape[0] >= SMALL_PRODUCT else None
    return functional.linear(a, b) if product is None else product


def addmm(start: Tensor, a: Tensor, b: Tensor, beta: float = 1, alpha: float = 1) -> Tensor:
    """beta · start + alpha · a · b, as a new tensor."""
    if a.shape[0] * b.numel() < SMALL_PRODUCT or not a.is_cpu:
        return start.addmm(a, b, beta=beta, alpha=alpha)
    return times_transposed(a if alpha == 1 else a * alpha, b.T).add_(start, alpha=beta)
