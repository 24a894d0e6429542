"""torch's private names still do what bisweep takes them to, and only one file uses them."""

import re
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch
from torch import nn

import bisweep
from bisweep import torch_private as private


def test_no_other_file_uses_one():
    pattern = re.compile(
        r"torch(\.\w+)*\._[a-z]|\._(saved_self|saved_ord|schema|version|backward_\w*hooks)\b"
    )
    folders = [Path(bisweep.__file__).parent / name for name in ("methods", "tasks", "labels")]
    files = [file for folder in folders for file in folder.rglob("*.py")]
    assert files and not [file for file in files if pattern.search(file.read_text(encoding="utf-8"))]


def test_a_dispatch_mode_sees_the_backward_pass_and_what_works_in_place():
    seen = {}

    class Watching(private.DispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            seen[func.__name__] = private.works_in_place(func)
            return func(*args, **kwargs or {})

    with Watching():
        torch.ones(1, requires_grad=True).tanh().backward()
        torch.ones(1).exp_()
    assert seen["exp_.default"] and not seen["tanh_backward.default"]


def test_the_layers_and_their_tables():
    layer, replacement = nn.BatchNorm2d(1), torch.ones(1)
    for table, name in zip(private.tensor_tables(layer), ("weight", "running_var"), strict=True):
        table[name] = replacement
    assert layer.weight is layer.running_var is replacement and isinstance(layer, private.BatchNorm)
    assert (
        type(nn.utils.parametrizations.weight_norm(nn.Linear(1, 1)).parametrizations.weight[0])
        is private.WeightNorm
    )


def test_hooks_and_versions():
    layer, calls = nn.Linear(1, 1), []
    assert not private.has_gradient_hooks(layer.weight)
    layer.weight.register_hook(lambda gradient: None)
    layer.bias.register_post_accumulate_grad_hook(lambda parameter: None)
    assert all(map(private.has_gradient_hooks, layer.parameters()))
    layer.register_full_backward_hook(lambda *_: calls.append("after"))
    layer.register_full_backward_pre_hook(lambda *_: calls.append("before"))
    x = torch.ones(1, requires_grad=True)
    with private.without_backward_hooks(layer):
        layer(x).backward()
    layer(x).backward()
    assert calls == ["before", "after"] and private.version(torch.ones(1).add_(1)) == 1


def test_a_tree_is_mapped():
    assert private.tree_map_only(int, str, ([1], {"a": 2.0})) == (["1"], {"a": 2.0})


def test_the_nodes_of_a_graph():
    x = torch.tensor([-2.0], requires_grad=True)
    assert private.saved_input(x.abs().grad_fn).equal(x)
    assert [private.norm_order(y.grad_fn) for y in (x.norm(1), x.abs())] == [1, None]


def test_onednn_and_the_compiler():
    if torch.backends.mkldnn.is_available():
        assert private.onednn_linear(torch.ones(1, 3), torch.ones(2, 3), None, "none", [], "").tolist() == [
            [3, 3]
        ]
    assert find_spec("torch._dynamo") and private.is_compiler_loaded() == ("torch._dynamo" in sys.modules)


def test_what_a_trace_needs_of_an_operator():
    aten, x, y = torch.ops.aten, torch.ones(1, 2), torch.zeros(1, 2)
    assert private.written_arguments(aten.add_.Tensor, (x, y), {}) == [x]
    assert private.written_arguments(aten.exp.out, (x,), {"out": y}) == [y]
    assert not private.written_arguments(aten.t.default, (x,), {})
    assert private.portable(aten.squeeze_.dim, (x, 0)) == (aten.squeeze.dim, (x, 0))
    if private.onednn_linear:
        operator, args = private.portable(private.onednn_linear.default, (x, x, None, "none", [], ""))
        assert operator(*args).item() == 2
    assert private.child_table(nn.Sequential(layer := nn.Tanh())) == {"0": layer}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("c++"), reason="there is no C++ compiler")
def test_inductor_builds_a_library_that_loads():
    graph = torch.fx.Graph()
    graph.output((graph.call_function(torch.ops.aten.neg.default, (graph.placeholder("x"),)),))
    run = private.load_library(private.build_library(graph, [torch.zeros(2)]))
    assert run([torch.ones(2)])[0].tolist() == [-1, -1]
