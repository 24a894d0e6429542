"""The three ways to run a trace: operator by operator, as compiled C++, and as a CUDA graph."""

import hashlib
import os
import shutil
import subprocess
import warnings
from collections.abc import Callable, Sequence
from copy import deepcopy
from functools import cache
from pathlib import Path

import torch
from filelock import FileLock
from torch import Tensor, fx

from bisweep import torch_private
from bisweep.files import replacing
from bisweep.tasks.cache import user_cache
from bisweep.tasks.tracing.recording import Trace, Untraceable, remove_unused

#: From a trace's inputs and constants to its computed results.
Runner = Callable[[list[Tensor]], Sequence[Tensor]]
#: Raise it when the same trace would compile to something else.
LIBRARY_FORMAT = 1
#: The commonest operators, each with the function of torch that runs it in half the time of `torch.ops`.
_BINDINGS: dict[object, Callable] = {
    getattr(torch.ops.aten, function.__name__): function
    for function in (
        *(torch.add, torch.sub, torch.mul, torch.div, torch.neg, torch.exp, torch.where, torch.sum),
        *(torch.mm, torch.bmm, torch.addmm, torch.cat, torch.clone, torch.zeros_like, torch.ones_like),
    )
}


def interpreted(trace: Trace) -> Runner:
    """Calls the operators from Python. Most of them only make views, so each chain of those becomes one."""
    graph = fx.Graph()
    copies: dict[fx.Node, fx.Node] = {}
    views: dict[object, fx.Node] = {}
    for node in trace.graph.nodes:
        if (place := node.meta.get("place")) is None or place.owner is node:
            copies[node] = views[place] = graph.node_copy(node, copies.__getitem__)
            copies[node].target = _BINDINGS.get(getattr(node.target, "overloadpacket", None), node.target)
        elif place in views:
            copies[node] = views[place]
        else:
            offset = place.offset - place.owner.meta["place"].offset
            arguments = (copies[place.owner], place.shape, place.strides, offset)
            copies[node] = views[place] = graph.call_function(_view, arguments)
    remove_unused(graph)
    code = graph.python_code("self")
    exec(code.src, scope := dict(code.globals))
    forward = scope["forward"]
    return lambda tensors: forward(None, *tensors)


def _view(owner: Tensor, shape: Sequence[int], strides: Sequence[int], offset: int) -> Tensor:
    return owner.as_strided(shape, strides, owner.storage_offset() + offset)


@cache
def compiler() -> str | None:
    """What the C++ compiler says of itself and of this processor, or None if there is none."""
    command = [os.environ.get("CXX", "c++"), "-march=native", "-dM", "-E", "-x", "c++", os.devnull]
    try:
        return subprocess.run(command, capture_output=True, check=True, text=True).stdout
    except (OSError, subprocess.CalledProcessError):
        return None


def compiled(trace: Trace) -> Runner:
    """Inductor's library for the trace. One process builds it, and all others load it from the cache."""
    if not compiler():
        raise Untraceable("there is no C++ compiler")
    key = repr([LIBRARY_FORMAT, torch.__version__, compiler(), trace.code()])
    path = user_cache() / "compiled" / f"{hashlib.sha256(key.encode()).hexdigest()[:32]}.so"
    if not path.exists():
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with FileLock(path.with_suffix(".lock")):
            if not path.exists():
                _build(trace, path)
    return torch_private.load_library(path)


def _build(trace: Trace, path: Path) -> None:
    with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
        built = torch_private.build_library(deepcopy(trace.graph), [*trace.inputs, *trace.constants])
    # It lists the operators that the library leaves to torch.
    if (fallbacks := built.with_suffix(".json")).exists():
        shutil.copyfile(fallbacks, path.with_suffix(".json"))
    with replacing(path) as partial:
        shutil.copyfile(built, partial)


def captured(trace: Trace) -> Runner:
    """One launch for the whole trace. A CUDA graph reads and writes fixed addresses, hence the copies."""
    run, buffers = interpreted(trace), [tensor.clone() for tensor in trace.inputs]
    launch, outputs = capture(lambda: run([*buffers, *trace.constants]))

    def replay(tensors: list[Tensor]) -> Sequence[Tensor]:
        for buffer, tensor in zip(buffers, tensors, strict=False):
            buffer.copy_(tensor)
        launch()
        return [output.clone() for output in outputs]

    return replay


def capture(run: Callable[[], Sequence[Tensor]]) -> tuple[Callable[[], None], Sequence[Tensor]]:
    """A function that launches the kernels of `run` again, and the tensors that they write."""
    graph, stream, mode = torch.cuda.CUDAGraph(), torch.cuda.Stream(), torch.cuda.get_sync_debug_mode()
    torch.cuda.synchronize()
    with torch.random.fork_rng([torch.cuda.current_device()]), warnings.catch_warnings(action="ignore"):
        # An operator that waits for the GPU must fail here, since failing in a capture spoils the stream.
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                run()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
        # A loader's thread may pin memory meanwhile.
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            outputs = run()
    return graph.replay, outputs
