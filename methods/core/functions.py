"""A user's functions of one configuration, lifted to packs and checked."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from bisweep.errors import ObjectiveError
from bisweep.methods.core.autograd import AutogradObjective, differentiate
from bisweep.methods.core.roots import SafeRoots
from bisweep.methods.core.shapes import ModuleShape, Shape, flatten, pieces, unflatten

#: With more entries than this in a configuration, `vmap` saves little of a loop's time, and may add to it.
MOST_VECTORISED = 4096


@dataclass(frozen=True)
class UserFunction:
    """Calls `function`, and names it in whatever goes wrong."""

    role: str
    function: Callable[..., Any]

    def __call__(self, *arguments: Any) -> Any:
        try:
            return self.function(*arguments)
        except (MemoryError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise self.error(f"raised {type(error).__name__}: {error}") from error

    @property
    def label(self) -> str:
        return f"the {self.role} `{getattr(self.function, '__name__', self.function)}`"

    def error(self, cause: str) -> ObjectiveError:
        return ObjectiveError(f"{self.label} {cause}")

    def tensor(self, result: Any) -> Tensor:
        if not isinstance(result, Tensor):
            raise self.error(f"must return a tensor, not {type(result).__name__}")
        return result

    def scalar(self, result: Any) -> Tensor:
        if self.tensor(result).numel() != 1:
            raise self.error(f"must return a scalar, but returned shape {tuple(result.shape)}")
        return result.reshape(())

    def variable(self, result: Any, name: str, shape: Shape, unchanged: Tensor | None = None) -> Tensor:
        """A result that is a value of the variable `name`, flat. What a dictionary omits is `unchanged`."""
        if not isinstance(shape, Mapping):
            found: Any = tuple(self.tensor(result).shape)
            shape = found if shape == (-1,) else shape
        else:
            if isinstance(result, nn.Module):
                result = {key: x for key, x in result.named_parameters() if key in shape or x.requires_grad}
            elif isinstance(result, Tensor) and isinstance(shape, ModuleShape) and len(shape) == 1:
                result = dict.fromkeys(shape, result)
            elif not isinstance(result, Mapping):
                raise self.error(f"must return a dictionary of tensors, not {type(result).__name__}")
            result = {**({} if unchanged is None else pieces(unchanged, shape)), **result}
            found = {key: tuple(self.tensor(x).shape) for key, x in result.items()}
        if found != shape:
            raise self.error(f"must keep {name}'s shape {shape}, but gave {found}")
        return flatten(result, shape)


def over_pack(one: Callable[..., Tensor], of_theta: UserFunction | None = None) -> Callable[..., Tensor]:
    """`one` for each configuration: by `vmap` where that works and pays, and else in a loop.

    Keyword arguments are shared by the pack. Pass `of_theta` to make sure, once, that the result is
    differentiable in the second argument.
    """
    vectorises = True

    def stacked(*packs: Tensor, **shared: Any) -> Tensor:
        nonlocal vectorises
        if vectorises and len(packs[0]) > 1 and sum(pack.shape[1] for pack in packs) <= MOST_VECTORISED:
            with suppress(Exception):  # such as a branch on a value; the loop reports a true fault
                return torch.vmap(one)(*packs, **shared)
            vectorises = False
        return torch.stack([one(*config, **shared) for config in zip(*packs, strict=True)])

    def checked(*packs: Tensor, **shared: Any) -> Tensor:
        nonlocal of_theta
        result = stacked(*packs, **shared)
        if of_theta and packs[1].requires_grad:
            if not _depends_on(of_theta, result.sum(), packs[1]):
                raise of_theta.error(
                    "does not depend on theta (look for .detach(), .item() or torch.no_grad())"
                )
            of_theta = None
        return result

    return checked


def lift_objective(
    function: UserFunction, rows: int | None, v_shape: Shape, theta_shape: Shape
) -> AutogradObjective:
    """A user's f or g as an objective. With `rows`, it takes the indices of a batch as a third argument."""

    def one(v: Tensor, theta: Tensor, chosen: Tensor | slice) -> Tensor:
        batch = [chosen] if rows else []
        return function.scalar(function(unflatten(v, v_shape), unflatten(theta, theta_shape), *batch))

    pack, roots = over_pack(one, of_theta=function), SafeRoots()
    takes_roots = True  # until the first call has shown otherwise

    def safely(v: Tensor, theta: Tensor, chosen: Tensor | slice) -> Tensor:
        nonlocal takes_roots
        with roots if takes_roots else nullcontext():
            values = pack(v, theta, chosen=chosen)
        takes_roots = roots.was_used
        return values

    return AutogradObjective(safely, rows or 1, None, function.label)


def lift_projection(function: UserFunction, v_shape: Shape) -> Callable[[Tensor], Tensor]:
    return over_pack(lambda v: _replaced(function, "v", v, v_shape, function))


def lift_parts(given: Mapping[str, Any], v_shape: Shape, theta_shape: Shape) -> dict[str, Any]:
    """The optional parts of a problem, by name, as `Problem` holds them."""
    given = {name: part for name, part in given.items() if part is not None}
    # A ready-made penalty or set brings its own prox.
    if (source := given.get("prox", given.get("penalty"))) is not None:
        if "prox" not in given and not hasattr(source, "prox"):
            raise ObjectiveError(
                "a `penalty` needs its `prox`, by which the methods minimise it. A smooth term belongs in "
                "`inner`, and a helper of your own needs another name."
            )
        given["prox"] = getattr(source, "prox", source)
    return {
        name: _LIFTS[name](UserFunction(f"{name} function", part), v_shape, theta_shape)
        for name, part in given.items()
    }


def _lift_penalty(function: UserFunction, v_shape: Shape, theta_shape: Shape) -> Callable:
    def one(v: Tensor, theta: Tensor) -> Tensor:
        penalty = function(unflatten(v, v_shape), unflatten(theta, theta_shape))
        return function.tensor(penalty).sum().reshape(1)

    return over_pack(one)


def _lift_prox(function: UserFunction, v_shape: Shape, theta_shape: Shape) -> Callable:
    def one(v: Tensor, theta: Tensor, step: Tensor) -> Tensor:
        given = unflatten(v, v_shape)
        return _replaced(function, "theta", theta, theta_shape, lambda x: function(given, x, step[0]))

    pack = over_pack(one, of_theta=function)
    return lambda v, theta, step: pack(v, theta, step + theta.new_zeros(len(theta), 1))


def _lift_constraints(function: UserFunction, v_shape: Shape, theta_shape: Shape) -> Callable:
    def one(v: Tensor, theta: Tensor) -> Tensor:
        found = function(unflatten(v, v_shape), unflatten(theta, theta_shape))
        parts = found if isinstance(found, list | tuple) else [found]
        listed = [function.tensor(part).reshape(-1) for part in parts]
        # An empty list becomes one constraint that always holds.
        return torch.cat(listed).to(theta.dtype) if sum(map(len, listed)) else 0 * theta[:1]

    return over_pack(one, of_theta=function)


def _lift_start(function: UserFunction, v_shape: Shape, theta_shape: Shape) -> Callable:
    return over_pack(
        lambda v: function.variable(function(unflatten(v, v_shape)), "theta", theta_shape).to(v.dtype)
    )


def _lift_rates(function: UserFunction, v_shape: Shape, theta_shape: Shape) -> Callable:
    def one(v: Tensor, k: int) -> Tensor:
        factor = function(unflatten(v, v_shape), k)
        if isinstance(factor, int | float):
            return v.new_full((1,), factor)
        return function.scalar(factor).to(v)[None]

    pack = over_pack(one)
    return lambda v, k: pack(v, k=k)


_LIFTS = {
    "penalty": _lift_penalty,
    "prox": _lift_prox,
    "constraints": _lift_constraints,
    "start": _lift_start,
    "rates": _lift_rates,
}


def _replaced(function: UserFunction, name: str, flat: Tensor, shape: Shape, call: Callable) -> Tensor:
    """The new value of a variable, which `call` returns. A module may be changed in place instead."""
    if not isinstance(shape, ModuleShape):
        return function.variable(call(unflatten(flat, shape)), name, shape, flat)
    copies = {key: piece.clone() for key, piece in pieces(flat, shape).items()}
    module, before = shape.holding(copies), [copy.grad_fn for copy in copies.values()]
    # Autograd keeps copies, since the function may overwrite what it has read.
    with torch.autograd.graph.saved_tensors_hooks(lambda x: x.detach().clone(), lambda x: x):
        result = call(module)
    if result is None or result is module:
        is_recorded = any(x.grad_fn is not old for x, old in zip(copies.values(), before, strict=True))
        if flat.requires_grad and not is_recorded:
            raise function.error("must be differentiable, so it cannot use torch.no_grad() or .data")
        result = module
    elif any(result is copy for copy in copies.values()):  # as `clamp_` returns
        result = module
    return function.variable(result, name, shape, flat).to(flat.dtype)


def _depends_on(function: UserFunction, value: Tensor, theta: Tensor) -> bool:
    if not value.requires_grad:
        return False
    return differentiate(function.label, value, theta, retain_graph=True, allow_unused=True)[0] is not None
