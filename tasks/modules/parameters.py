"""A task's two modules as functions of flat vectors. All configurations take turns to fill them."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from bisweep import torch_private
from bisweep.errors import UsageError
from bisweep.methods.core.shapes import aligned, trainable
from bisweep.tasks.modules.calls import blaming, seeded
from bisweep.tasks.modules.kernels import Kernels
from bisweep.tasks.modules.members import Members


class Slots:
    """Every place where modules hold these tensors, under whatever names.

    `torch.func.functional_call` would not do. It lasts for the forward pass alone, while activation
    checkpointing runs the module again in the backward pass.
    """

    def __init__(self, roots: Sequence[nn.Module], tensors: Sequence[Tensor]) -> None:
        indices = {id(tensor): index for index, tensor in enumerate(tensors)}
        self.tensors = list(tensors)
        self._places: list[tuple[Any, str, int]] = [
            (held, name, indices[id(tensor)])
            for module in nn.ModuleList(roots).modules()
            for held in torch_private.tensor_tables(module)
            for name, tensor in held.items()
            if id(tensor) in indices
        ]

    def read(self) -> list[Tensor]:
        found = {index: held[name] for held, name, index in self._places}
        return [found[index] for index in range(len(found))]

    @contextmanager
    def filled(self, values: Sequence[Tensor]) -> Iterator[None]:
        before = [held[name] for held, name, _ in self._places]
        for held, name, index in self._places:
            held[name] = values[index]
        try:
            yield
        finally:
            for (held, name, _), tensor in zip(self._places, before, strict=True):
                held[name] = tensor


class FlatModule:
    """A module whose trainable parameters are one vector. The rest stay in the module."""

    def __init__(self, module: nn.Module, label: str) -> None:
        self.module, self.trainable = module, trainable(module)
        if not self.trainable:
            raise UsageError(f"{label} has no parameter that requires a gradient")
        starts: dict[int, str] = {}
        for name, parameter in self.trainable.items():
            if nn.parameter.is_lazy(parameter):
                raise UsageError(f"{name!r} of {label} is lazy: call the module once before returning it")
            if not parameter.is_floating_point():
                raise UsageError(f"{name!r} of {label} is {parameter.dtype}, and must be a real number")
            if parameter.numel() and (other := starts.setdefault(parameter.data_ptr(), name)) != name:
                raise UsageError(
                    f"{name!r} and {other!r} of {label} are two parameters in the same memory. To tie them, "
                    "use one parameter in both places; to part them, clone() one."
                )
        self.sizes = [parameter.numel() for parameter in self.trainable.values()]
        self.slots = Slots([module], list(self.trainable.values()))
        self.hooked = [name for name, x in self.trainable.items() if torch_private.has_gradient_hooks(x)]
        #: The parameters that a forward pass changes, as an embedding with `max_norm` does.
        self.rewritten: list[str] = []

    def start(self) -> Tensor:
        return torch.cat([parameter.detach().reshape(-1) for parameter in self.trainable.values()])

    def parameters(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of `flat`, by name."""
        pieces = zip(self.trainable.items(), flat.split(self.sizes), strict=True)
        return {name: piece.view(like.shape) for (name, like), piece in pieces}

    def inexact(self) -> Tensor:
        """Marks the entries whose gradient is not meant to be the slope, such as a `padding_idx` row."""
        marks = torch.zeros(sum(self.sizes), dtype=torch.bool)
        by_name = self.parameters(marks)
        by_id = {id(parameter): by_name[name] for name, parameter in self.trainable.items()}
        for layer in self.module.modules():
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and id(layer.weight) in by_id:
                by_id[id(layer.weight)][[] if layer.padding_idx is None else layer.padding_idx] = True
                by_id[id(layer.weight)] |= layer.scale_grad_by_freq
        for name in self.rewritten:
            by_name[name].fill_(True)
        return marks

    def through_hooks(self, flat: Tensor, gradient: Tensor) -> Tensor:
        """One configuration's gradient at `flat`, as the hooks on the module's own parameters leave it."""
        values, pieces = self.parameters(flat), self.parameters(gradient)
        for name in self.hooked:
            parameter = self.trainable[name]
            start = parameter.data
            parameter.data, parameter.grad = values[name].to(parameter, copy=True), None
            try:
                with warnings.catch_warnings(), blaming(f"a gradient hook on {name!r}"):
                    warnings.filterwarnings("ignore", "Using backward.* with create_graph")
                    parameter.backward(pieces[name].to(parameter, copy=True), None, gradient.requires_grad)
                    pieces[name] = parameter.grad.to(gradient)  # type: ignore[attr-defined]
            finally:
                parameter.data, parameter.grad = start, None
        return torch.cat([piece.reshape(-1) for piece in pieces.values()])


def build(task: Members, seed: int) -> tuple[nn.Module, nn.Module]:
    """New modules for v and θ. The same seed gives the same ones."""
    label = task.label("modules")
    with blaming(label), seeded(seed):
        modules = task.modules()
    parts = modules if isinstance(modules, tuple | list) else [modules]
    if len(parts) != 2 or not all(isinstance(part, nn.Module) for part in parts):
        found = ", ".join(type(part).__name__ for part in parts)
        raise UsageError(
            f"{label} must return two modules, v and theta, not ({found}). "
            "A bare tensor can go in a torch.nn.ParameterDict."
        )
    return modules[0], modules[1]


class Networks:
    """The modules of v and θ, on a device."""

    def __init__(self, task: Members, seed: int, device: torch.device) -> None:
        self.modules = v, theta = tuple(module.to(device) for module in build(task, seed))
        self.v = FlatModule(v, f"v's module {type(v).__name__}")
        self.theta = FlatModule(theta, f"theta's module {type(theta).__name__}")
        in_v = set(map(id, self.v.trainable.values()))
        for name, parameter in self.theta.trainable.items():
            if id(parameter) in in_v:
                raise UsageError(f"{task.label('modules')} put theta's parameter {name!r} in v too")
        self.trainable = Slots(self.modules, [*self.v.slots.tensors, *self.theta.slots.tensors])
        #: The state's type. Half precision would lose small steps.
        self.dtype = reduce(torch.promote_types, (x.dtype for x in self.trainable.tensors), torch.float32)
        #: The buffers that training changes, of which each configuration has its own.
        self.moving = Slots(self.modules, [])
        self.both = nn.ModuleList(self.modules)
        self._layers = list(self.both.modules())
        self.kernels = Kernels(self.both, device)
        #: The layers that stay in evaluation mode during training.
        self.kept_in_eval = [layer for module in self.modules for layer in _kept_in_eval(module, False)]
        #: Whether gradients pass through the hooks on the parameters.
        self.has_hooks = bool(self.v.hooked or self.theta.hooked)
        self._in_float64 = False

    def start(self) -> tuple[Tensor, Tensor]:
        return self.v.start().to(self.dtype), self.theta.start().to(self.dtype)

    def frozen(self) -> list[Tensor]:
        """The parameters and buffers that all configurations share."""
        own = set(map(id, [*self.trainable.read(), *self.moving.read()]))
        return [tensor for tensor in (*self.both.parameters(), *self.both.buffers()) if id(tensor) not in own]

    def find_what_moves(self, train: Callable[[], object], training: bool) -> None:
        """Watches one call of `train`, for the buffers and parameters that it changes."""
        buffers = Slots(self.modules, list(self.both.buffers()))
        copies = [parameter.detach().clone().requires_grad_() for parameter in self.trainable.tensors]
        before = [(tensor.data_ptr(), torch_private.version(tensor)) for tensor in copies]
        with self.holding(copies, [], training), buffers.filled([x.clone() for x in buffers.tensors]):
            train()
            after = buffers.read()
            # Running statistics count even if that call skipped their layer.
            layers = [layer for layer in self._layers if layer.training]
        running = _running_statistics(layers)
        pairs = zip(buffers.tensors, after, strict=True)
        self.moving = Slots(self.modules, [a for a, b in pairs if id(a) in running or _changed(a, b)])
        rewritten = {
            id(own)
            for own, copy, stamp in zip(self.trainable.tensors, copies, before, strict=True)
            if (copy.data_ptr(), torch_private.version(copy)) != stamp or _changed(own, copy)
        }
        for flat in (self.v, self.theta):
            flat.rewritten = [name for name, tensor in flat.trainable.items() if id(tensor) in rewritten]

    def moving_among(self, saved: list[Tensor]) -> list[Tensor]:
        """The moving buffers of a checkpoint. 0.2.0 also moved the statistics of layers kept in `eval()`."""
        if len(saved) == len(self.moving.tensors):
            return saved
        moving, running = set(map(id, self.moving.tensors)), _running_statistics(self.kept_in_eval)
        stored = [id(buffer) for buffer in self.both.buffers() if id(buffer) in moving | running]
        return [tensor for tensor, buffer in zip(saved, stored, strict=True) if buffer in moving]

    def unflatten(self, v: Tensor, theta: Tensor) -> list[Tensor]:
        """The trainable parameters of both modules. Those that a forward pass changes are copies."""
        pieces = [
            view.clone() if name in flat.rewritten else aligned(view)
            for flat, values in ((self.v, v), (self.theta, theta))
            for name, view in flat.parameters(values).items()
        ]
        if self._in_float64:
            return pieces
        return [piece.to(like.dtype) for piece, like in zip(pieces, self.trainable.tensors, strict=True)]

    def keep_rewritten(self, v: Tensor, theta: Tensor) -> None:
        """Writes what a forward pass did to the parameters into v and θ, unseen by autograd."""
        for flat, values in ((self.v, v), (self.theta, theta)):
            if flat.rewritten:
                held = dict(zip(flat.trainable, flat.slots.read(), strict=True))
                views = flat.parameters(values.data)
                for name in flat.rewritten:
                    views[name].copy_(held[name].detach())

    @contextmanager
    def holding(
        self, parameters: Sequence[Tensor], buffers: Sequence[Tensor], training: bool
    ) -> Iterator[None]:
        """Fills the modules with these tensors. `moving.read` gives the buffers as they move."""
        modes = [layer.training for layer in self._layers]
        self.both.train(training)
        for layer in self.kept_in_eval:
            layer.training = False
        try:
            with self.trainable.filled(parameters), self.moving.filled([x.clone() for x in buffers]):
                yield
        finally:  # a task may hand out the same layers again, and their modes then say what it wants
            for layer, mode in zip(self._layers, modes, strict=True):
                if layer.training != mode:
                    layer.training = mode

    @contextmanager
    def without_dropout(self) -> Iterator[None]:
        """Keeps the layers in evaluation mode, but for those with buffers, which may normalise a batch."""
        kept = self.kept_in_eval
        self.kept_in_eval = kept + [x for x in self._layers if not list(x.buffers(recurse=False))]
        try:
            yield
        finally:
            self.kept_in_eval = kept

    @contextmanager
    def exact(self, in_float64: bool) -> Iterator[None]:
        """Takes off the hooks, so that a gradient is the slope, and may widen the frozen tensors."""
        frozen = Slots(self.modules, [x for x in self.frozen() if in_float64 and x.is_floating_point()])
        has_hooks, self.has_hooks, self._in_float64 = self.has_hooks, False, in_float64
        try:
            widened = frozen.filled([x.double() for x in frozen.tensors])
            with widened, torch_private.without_backward_hooks(self.both):
                yield
        finally:
            self.has_hooks, self._in_float64 = has_hooks, False


def _kept_in_eval(module: nn.Module, parent_trains: bool) -> Iterator[nn.Module]:
    """Yields the layers that are in evaluation mode on purpose: in a frozen part, or singled out for it.

    Any other is taken to be so by chance, as all of a model is when Hugging Face has loaded it.
    """
    parameters, children = list(module.parameters()), list(module.children())
    is_frozen = bool(parameters) and not any(parameter.requires_grad for parameter in parameters)
    is_singled_out = parent_trains and not (children and parameters)
    if not module.training and (is_frozen or is_singled_out):
        yield from (layer for layer in module.modules() if not layer.training)
    else:
        for child in children:
            yield from _kept_in_eval(child, module.training)


def _running_statistics(layers: Sequence[nn.Module]) -> set[int]:
    tracking = (layer for layer in layers if getattr(layer, "track_running_stats", False))
    return {id(buffer) for layer in tracking for buffer in layer.buffers(recurse=False)}


def _changed(before: Tensor, after: Tensor) -> bool:
    # A sparse buffer, such as a graph's adjacency, cannot be compared, and is a constant.
    return before.layout == torch.strided and not torch.equal(before, after)
