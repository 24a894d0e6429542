"""What a sweep assumes of a method."""

import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, ClassVar, cast

import torch

from bisweep.methods import L1, Box, Method, Settings, State, solve
from bisweep.methods.core.problem import PARTS
from bisweep.methods.core.support import ignored
from bisweep.registry import is_built_in
from bisweep.tasks.base import Pack, Scores
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.contract.quadratic import Quadratic
from bisweep.tasks.contract.rules import (
    advance,
    check_packing,
    require,
    require_close,
    require_fields,
    rows_of,
    rule,
    variations,
)

_STEPS = 4


class _WatchedState(State):
    made: ClassVar[list[torch.Generator]] = []

    def generator(self) -> torch.Generator:
        self.made.append(super().generator())
        return self.made[-1]


def check_method(cls: type[Method], settings: Mapping[str, Any] | None = None) -> None:
    """Run a method on a small quadratic, and raise an `AssertionError` that states any rule it breaks.

    A warning names the optional parts of a problem that the method does not use.

    Args:
        cls: The method's class.
        settings: Values that reach a branch which its defaults do not.
    """
    quadratic = Quadratic()

    def start(rows: Sequence[Settings], on: Quadratic = quadratic, **changes: Any) -> BilevelLearner:
        return BilevelLearner(Pack(rows, seed=1), replace(on.problem, **changes), on.v0, on.theta0)

    def position(learner: BilevelLearner) -> Scores:
        return {"v": learner.state.v, "theta": learner.state.theta}

    with rule(cls, "be a frozen dataclass whose settings have defaults"):
        require_fields(cls)
        small_batches = {name: 16 for name in cls.specs() if name.endswith("batch_size")}
        rows = variations(cls.create({**small_batches, **(settings or {})}))

    with rule(
        cls, "take a step on a pack, where a float setting is a [P, 1] column (use torch.where, not if)"
    ):
        learner = start(rows)
        before = advance(learner, 1).state
        held = {"v": before.v, "theta": before.theta, **before.memory}
        copies = {name: tensor.clone() for name, tensor in held.items()}
        after = advance(learner, _STEPS).state
    with rule(cls, "change no tensor in place"):
        require_close(held, copies, tolerance=0)
    with rule(
        cls, "keep shapes and dtype, with one row for each configuration in all that it stores or logs"
    ):
        for name, tensor in position(learner).items():
            start_of = quadratic.v0 if name == "v" else quadratic.theta0
            require(tensor.shape == (len(rows), len(start_of)), f"{name} has shape {tuple(tensor.shape)}")
            require(tensor.dtype == start_of.dtype, f"{name} became {tensor.dtype}")
        for name, tensor in {**after.memory, **learner.diagnostics()}.items():
            require(tensor.shape[:1] == (len(rows),), f"{name} has shape {tuple(tensor.shape)}")
    with rule(cls, "move v, and stay finite, on an easy problem"):
        require(not after.diverged().any(), "it diverged")
        require(not torch.equal(after.v, before.v), "v stood still")
    with rule(cls, "project v after moving it (move_v does)"):
        pinned = advance(start(rows, project=torch.ones_like), _STEPS)
        require(bool((pinned.state.v == 1).all()), "v left the feasible set")

    with rule(cls, "call state.generator() once a step, and draw every batch from that generator"):
        watched = start(rows)
        watched.state = _WatchedState(**vars(watched.state))
        for _ in range(_STEPS):
            _WatchedState.made.clear()
            fresh = State.generator(watched.state).get_state()
            advance(watched, 1)
            used = sum(not torch.equal(made.get_state(), fresh) for made in _WatchedState.made)
            require(used <= 1, f"it drew from {used} calls in one step, which all give the same batches")

    check_packing(cls, start, position, rows, _STEPS, tolerance=1e-9)

    with rule(cls, "keep a NaN in its own row"):
        poisoned = start(rows)
        theta = poisoned.state.theta.index_fill(0, torch.tensor([0]), torch.nan)
        poisoned.state = poisoned.state.update(theta=theta)
        healthy = rows_of(position(advance(start(rows), _STEPS)), [1, 2])
        require_close(rows_of(position(advance(poisoned, _STEPS)), [1, 2]), healthy, 1e-9)
    with rule(cls, "stay on the state's device, and read no number back from it (.item(), if tensor)"):
        # A meta tensor has no values to read, and does not mix with CPU tensors.
        advance(start(rows, on=Quadratic("meta")), 2)

    parts = _honoured(cast(Method, rows[0]))
    if parts:
        try:
            check_packing(cls, partial(start, **parts), position, rows, 2, tolerance=1e-9)
        except AssertionError as error:
            raise AssertionError(f"{error}, on a problem with {_listed(parts)}") from error
    if (unused := [name for name in PARTS if name not in parts]) and not is_built_in(cls):
        warnings.warn(
            f"{cls.__name__} does not use {_listed(unused)}, so it will be refused on a problem that has "
            "such a part. On other problems that does not matter.",
            stacklevel=2,
        )


def _honoured(method: Method) -> dict[str, Any]:
    """An example of each optional part that the method uses, for the quadratic."""
    penalty = L1(lambda v: v[:, :1].square() / 100)
    parts: dict[str, Any] = {}
    for example in (
        {"prox": Box(-9, 9).prox},
        {"penalty": penalty, "prox": penalty.prox},
        {"constraints": lambda v, theta: theta[:, :2] - v + 1},
        {"start": lambda v: v[:, [0, 1, 0]]},
        {"rates": lambda v, k: v[:, :1].sigmoid()},
    ):
        if not ignored(method, example, example):
            parts |= example
    return parts


def _listed(parts: Iterable[str]) -> str:
    return ", ".join(f"`{name}`" for name in parts)


def check_convergence(method: Method, steps: int, tolerance: float = 0.05) -> None:
    """Raise an `AssertionError` unless v reaches the optimum of a quadratic with curvatures near 1.

    Args:
        method: A method with its settings. f and g have 60 rows each.
        steps: The outer steps that it may take.
        tolerance: How far from the optimum v may end.
    """
    quadratic = Quadratic()
    with rule(type(method), "reach the optimum of a strongly convex quadratic"):
        result = solve(method, quadratic.problem, quadratic.v0, quadratic.theta0, steps)
        distance = float((result.v - quadratic.best_v).norm())
        require(distance <= tolerance, f"v ended {distance:.3g} from it after {steps} steps")
