"""Every use of a name that is private to torch. tests/test_torch_private.py fails if one of them changes."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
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


def written_arguments(operator: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Tensor]:
    """The tensors among its arguments that an operator changes."""
    declared = operator._schema.arguments
    given = dict(zip((argument.name for argument in declared), args, strict=False)) | kwargs
    written = [given.get(x.name) for x in declared if x.alias_info and x.alias_info.is_write]
    return [tensor for tensor in tree_leaves(written) if tensor is not None]


def portable(operator: Any, args: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """An operator and arguments that give the same result, and that a graph can hold."""
    name = operator.overloadpacket.__name__
    if operator.overloadpacket is onednn_linear:  # Inductor takes it only with a constant weight
        return torch.ops.aten.linear.default, args[:3]
    if name in ("squeeze_", "unsqueeze_", "t_", "transpose_", "detach_"):  # they change a shape, not entries
        overload = "int" if name == "transpose_" else operator._overloadname
        return getattr(getattr(torch.ops.aten, name[:-1]), overload), args
    return (torch.ops.aten.clone.default if name == "lift_fresh" else operator), args


def build_library(graph: fx.Graph, examples: Sequence[Tensor]) -> Path:
    """Compile a graph of operators for one thread with Inductor, into a shared library in its cache."""
    from torch._inductor import aot_compile

    options = {
        "compile_threads": 1,
        "cpp.threads": 1,
        "fallback_random": True,  # torch's own draws, so that dropout has the same masks
        "pattern_matcher": False,  # it drops the `alpha` of a sum with a matrix product
        "aot_inductor.enable_line_tables": False,
    }
    known = {name: value for name, value in options.items() if name in torch._inductor.list_options()}
    with torch.no_grad():
        return Path(str(aot_compile(fx.GraphModule({}, graph), tuple(examples), options=known)))


def load_library(path: Path) -> Callable[[list[Tensor]], Sequence[Tensor]]:
    """The function in a library from `build_library`. Loading it does not import the compiler."""
    return torch._C._aoti.AOTIModelContainerRunnerCpu(str(path), 1).run


def child_table(module: nn.Module) -> dict[str, Any]:
    """The dictionary that holds a module's children."""
    return module._modules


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
