"""oneDNN's matrix product. `matmul` calls MKL, which leaves AVX-512 unused on AMD's CPUs."""

import torch
from torch import Tensor

# The operator is private to torch, so any version may lack it.
_AVAILABLE = torch.backends.mkldnn.is_available() and hasattr(torch.ops.mkldnn, "_linear_pointwise")
#: Under this many multiplications its set-up costs more than it saves. Without AVX-512 it saves little.
SMALL_PRODUCT = 2**21 if torch.backends.cpu.get_cpu_capability() == "AVX512" else 2**26


def linear(inputs: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor | None:
    """inputs · weightᵀ + bias, with no derivative; None where oneDNN cannot take it."""
    if _AVAILABLE and inputs.is_cpu and inputs.dtype == torch.float32:
        return torch.ops.mkldnn._linear_pointwise(inputs, weight, bias, "none", [], "")
    return None
