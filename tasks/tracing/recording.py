"""Records the operators that a function of tensors runs, those of its backward passes too, as a graph."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx, nn
from torch.overrides import TorchFunctionMode

from bisweep import torch_private

Results = dict[str, Tensor]
#: From the inputs of a replay to its results.
Oracle = Callable[..., Results]

#: A trace holds every tensor that it makes until it ends, and compiling takes a time for each operator.
MOST_ENTRIES, MOST_OPERATORS = 2**25, 3000
#: A matrix product does so many multiplications in the time that it takes to write one entry.
MULTIPLICATIONS_PER_ENTRY = 16
TOO_LARGE = "its time goes into arithmetic, not into Python"

_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "linear"}


class Untraceable(Exception):
    """A replay would be wrong, or no quicker. The message says why, of "it", the objective."""


class Place(NamedTuple):
    """Where a node's tensor lies in the memory of its `owner`, which is itself unless it is a view."""

    owner: fx.Node
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @staticmethod
    def of(tensor: Tensor, owner: fx.Node) -> "Place":
        return Place(owner, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()))


@dataclass
class Trace:
    #: From the inputs and then the constants to the results that are `computed`.
    graph: fx.Graph
    inputs: list[Tensor]
    #: The other tensors that it reads, such as data and frozen weights. They are held, not copied.
    constants: list[Tensor]
    computed: list[str]
    #: The results that are one of the inputs or constants, by that one's position.
    passed: dict[str, int]
    is_random: bool
    devices: set[torch.device]
    #: The entries that an operator writes, on average, with the work of products counted in.
    work: float

    def code(self) -> str:
        """All that compiled code depends on."""
        layouts = [(x.shape, x.stride(), x.dtype) for x in (*self.inputs, *self.constants)]
        return f"{self.graph.python_code('self').src}{layouts}"


def record(oracle: Oracle, inputs: Sequence[Tensor]) -> Trace:
    # Copies, so that nothing which the oracle remembers of these very tensors is taken for a constant.
    copies = [tensor.clone() for tensor in inputs]
    with _UncheckedOneHot(), _Recorder(copies) as recorder:
        results = oracle(*copies)
    if recorder.refusal:
        raise recorder.refusal
    nodes, graph = {name: recorder.node(tensor) for name, tensor in results.items()}, recorder.graph
    passed = {name: node.meta["position"] for name, node in nodes.items() if node.op == "placeholder"}
    computed = [name for name in nodes if name not in passed]
    graph.output(tuple(nodes[name] for name in computed))
    remove_unused(graph)
    work = [node.meta.get("work", 0) for node in graph.nodes]
    is_random = any(node.meta.get("is_random") for node in graph.nodes)
    constants = [x.detach() if x.requires_grad else x for x in recorder.given[len(copies) :]]
    return Trace(
        graph, copies, constants, computed, passed, is_random, recorder.devices(), sum(work) / len(work)
    )


def remove_unused(graph: fx.Graph) -> None:
    graph.eliminate_dead_code(lambda node: node.op != "call_function" or node.meta.get("has_effect", False))


class _UncheckedOneHot(TorchFunctionMode):
    """Makes `one_hot` a `scatter`, which checks the labels' range without reading their values."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is nn.functional.one_hot and args:
            labels, classes = (*args, (kwargs or {}).get("num_classes", -1))[:2]
            if classes > 0:
                return labels.new_zeros(*labels.shape, classes).scatter(-1, labels[..., None], 1)
        return func(*args, **(kwargs or {}))


class _Recorder(torch_private.DispatchMode):
    """Adds each operator to a graph. It only notes a refusal, since a user's code could catch an error."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        self.graph, self.given = fx.Graph(), list[Tensor]()
        self.refusal: Exception | None = None
        #: The generator's state after the last draw.
        self._drawn: Tensor | None = None
        # Every tensor is held, so that no other gets its id or its memory.
        self._nodes: dict[int, tuple[fx.Node, Tensor]] = {}
        self._made, self._of_inputs = set[int](), set[int]()
        self._entries = 0
        self._first = self.graph.call_function(tuple)  # the placeholders go before it
        for tensor in inputs:
            self.node(tensor)
        self._of_inputs = set(map(_memory, inputs))

    def node(self, tensor: Any) -> Any:
        """What stands for this argument in the graph."""
        if isinstance(tensor, torch.Generator):
            raise Untraceable("it draws from a generator of its own")
        if not isinstance(tensor, Tensor):
            return tensor
        if id(tensor) not in self._nodes:
            if _memory(tensor) in self._made | self._of_inputs and tensor.numel():
                raise Untraceable("it reaches a tensor by a way that cannot be followed")
            with self.graph.inserting_before(self._first):
                node = self.graph.placeholder(f"x{len(self.given)}")
            node.meta.update(position=len(self.given), place=Place.of(tensor, node))
            self._nodes[id(tensor)] = node, tensor
            self.given.append(tensor)
        return self._nodes[id(tensor)][0]

    def devices(self) -> set[torch.device]:
        return {tensor.device for _, tensor in self._nodes.values()}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        if is_random and self._drawn is not None and not self._drawn.equal(self._generator_state()):
            self.refusal = Untraceable("it seeds the generator between its draws, as checkpointing does")
        result = func(*args, **(kwargs or {}))
        self._drawn = self._generator_state() if is_random else self._drawn
        if not self.refusal:
            try:
                self._add(func, args, kwargs or {}, result)
            except Exception as refusal:
                self.refusal = refusal
                self._nodes.clear()
        return result

    def _generator_state(self) -> Tensor:
        return torch.cuda.get_rng_state() if self.given[0].is_cuda else torch.get_rng_state()

    def _add(self, func: Any, args: Any, kwargs: dict[str, Any], result: Any) -> None:
        outputs = result if isinstance(result, tuple | list) else [result]
        _check(func, args, outputs)
        func, args = torch_private.portable(func, args)
        node = self.graph.call_function(func, *fx.node.map_aggregate((args, kwargs), self.node))
        written = torch_private.written_arguments(func, args, kwargs)
        if any(tensor.numel() and _memory(tensor) not in self._made for tensor in written):
            raise Untraceable("it changes a tensor that outlasts the call")
        is_random = torch.Tag.nondeterministic_seeded in func.tags
        node.meta.update(is_random=is_random, has_effect=is_random or bool(written) or result is None, work=0)
        for index, tensor in enumerate(outputs):
            if tensor is None:
                continue
            own = node if tensor is result else self.graph.call_function(operator.getitem, (node, index))
            memory, source = _memory(tensor), args[0] if args else None
            own.meta["place"] = Place.of(tensor, own)
            if not written and isinstance(source, Tensor) and memory == _memory(source):
                if tensor.dtype == source.dtype and tensor.numel() and not tensor.is_complex():
                    own.meta["place"] = Place.of(tensor, self.node(source).meta["place"].owner)
            else:
                self._made.add(memory)
                self._entries += tensor.numel()
                node.meta["work"] += tensor.numel() * (1 + _depth(func, args) / MULTIPLICATIONS_PER_ENTRY)
            self._nodes[id(tensor)] = own, tensor
        if self._entries > MOST_ENTRIES or len(self.graph.nodes) > MOST_OPERATORS:
            raise Untraceable(TOO_LARGE)


def _check(func: Any, args: Any, outputs: Sequence[Any]) -> None:
    """Refuse an operator through which a tensor's values could steer Python, or a shape."""
    if any(not isinstance(output, Tensor | None) for output in outputs):
        raise Untraceable("it reads a tensor's value, as `.item()` and `if` do")
    has_dynamic_shape = torch.Tag.dynamic_output_shape in func.tags
    if func is torch.ops.aten.index.Tensor:
        has_dynamic_shape = any(x is not None and x.dtype in (torch.bool, torch.uint8) for x in args[1])
    if has_dynamic_shape:
        raise Untraceable(f"the shape that {func} gives depends on a tensor's values")
    if torch.Tag.inplace_view in func.tags and torch_private.portable(func, args)[0] is func:
        raise Untraceable(f"it calls {func}")


def _memory(tensor: Tensor) -> int:
    if type(tensor) not in (Tensor, nn.Parameter) or tensor.layout != torch.strided or tensor.is_nested:
        raise Untraceable("it has a tensor that is sparse, or of a class of its own")
    return id(tensor.untyped_storage())


def _depth(func: Any, args: Any) -> float:
    """About how many multiplications make one entry of an operator's result."""
    name = func.overloadpacket.__name__
    if name.startswith("convolution"):
        return args[2 if name.endswith("backward") else 1].shape[1:].numel()
    return args[name.endswith(("addmm", "addbmm"))].shape[-1] if name in _PRODUCTS else 0
