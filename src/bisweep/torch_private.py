"""Every use of a name that is private to torch. tests/test_torch_private.py fails if one of them changes."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only as tree_map_only

BatchNorm = nn.modules.batchnorm._BatchNorm
WeightNorm = nn.utils.parametrizations._WeightNorm
#: oneDNN's `linear`, or None where this torch lacks it.
onednn_linear = (
    getattr(torch.ops.mkldnn, "_linear_pointwise", None) if torch.backends.mkldnn.is_available() else None
)


class DispatchMode(TorchDispatchMode):
    """Sees every operator that runs, those of a backward pass too. Use it with the compiler turned off."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # torch would import its compiler to do so, which takes seconds


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def works_in_place(operator: Any) -> bool:
    """Whether an operator that a `DispatchMode` sees changes one of its arguments."""
    return bool(operator._schema.is_mutable)


def tensor_tables(module: nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dictionaries that hold a module's own parameters and buffers. They accept any tensor."""
    return module._parameters, module._buffers


def version(tensor: Tensor) -> int:
    """How often the tensor has been changed in place."""
    return tensor._version


def has_gradient_hooks(parameter: Tensor) -> bool:
    return bool(parameter._backward_hooks or parameter._post_accumulate_grad_hooks)


@contextmanager
def without_backward_hooks(root: nn.Module) -> Iterator[None]:
    """Takes the backward hooks off `root` and the modules within it, and puts them back afterwards."""
    tables = [
        table for layer in root.modules() for table in (layer._backward_hooks, layer._backward_pre_hooks)
    ]
    kept = [dict(table) for table in tables]
    for table in tables:
        table.clear()
    try:
        yield
    finally:
        for table, hooks in zip(tables, kept, strict=True):
            table.update(hooks)


def saved_input(node: Any) -> Tensor:
    """The tensor that a node of autograd's graph was computed from."""
    return node._saved_self


def norm_order(node: Any) -> float | None:
    """The order of the norm that a node of autograd's graph takes, if it takes one."""
    return getattr(node, "_saved_ord", None)
