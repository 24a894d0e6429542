"""Foretells what a method will ask of f and g, by running its step on a problem of one number.

A method never branches on a tensor's values, so its batches and oracle calls follow from the seed and the
step. Knowing them, workers can read ahead, and a point builds only the graph that it will need. The trace
is a hint: whatever is asked for beyond it is still computed, more slowly.
"""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import count, islice, repeat

import torch
from torch import Tensor

from bisweep.methods import Objective, Point, Problem, Settings
from bisweep.tasks.retraining import method_of

#: A method that loops until it converges would never end on this problem.
MOST_CALLS = 100_000
#: A method that asks the same in so many steps, after its first, is taken to go on doing so.
STEADY_STEPS = 4


@dataclass
class Needs:
    """What is asked of one point."""

    grad_v: bool = False
    grad_theta: bool = False
    #: For each vector u in turn, which of `hvp` and `mixed`.
    products: list[set[str]] = field(default_factory=list)
    value: bool = False


class NamedPoint(Point):
    """A point that finds each quantity by the name that it has in `Needs`."""

    @abstractmethod
    def _first_order(self, name: str) -> Tensor:
        """`value`, `grad_v` or `grad_theta`."""

    @abstractmethod
    def _product(self, name: str, u: Tensor) -> Tensor:
        """`hvp` or `mixed`."""

    @property
    def value(self) -> Tensor:
        return self._first_order("value")

    @property
    def grad_v(self) -> Tensor:
        return self._first_order("grad_v")

    @property
    def grad_theta(self) -> Tensor:
        return self._first_order("grad_theta")

    def hvp(self, u: Tensor) -> Tensor:
        return self._product("hvp", u)

    def mixed(self, u: Tensor) -> Tensor:
        return self._product("mixed", u)


@dataclass
class CallTrace:
    """What one step of a method asks for."""

    #: For `outer` and `inner`, in the order in which the points are made.
    needs: dict[str, list[Needs]] = field(default_factory=lambda: {"outer": [], "inner": []})
    #: The objective and rows of each batch that is used. None stands for all rows.
    draws: list[tuple[str, Tensor | None]] = field(default_factory=list)
    calls: int = 0

    def count_call(self) -> None:
        self.calls += 1
        if self.calls > MOST_CALLS:
            raise RuntimeError("the step does not end")


def trace_calls(
    method: Settings,
    rows: tuple[int, int],
    seed: int = 0,
    first: int = 0,
    narrow: Callable[[Problem, int], Problem] = lambda problem, step: problem,
) -> Iterator[CallTrace]:
    """Yields the trace of each step from `first` on.

    `rows` are those of f and of g; `narrow` gives one step's problem.
    """

    def problem(trace: CallTrace) -> Problem:
        return Problem(_Listener(trace, "outer", rows[0]), _Listener(trace, "inner", rows[1]))

    with suppress(Exception):  # such as a method that needs θ's true size; the real step will say what fails
        probe = method_of(method).stack([method_of(method)], like=torch.zeros(1))
        state = probe.start(problem(CallTrace()), torch.zeros(1, 1), torch.zeros(1, 1), seed)
        if first:  # some methods make their variables in the first step
            state = replace(probe.advance(problem(CallTrace()), state), step=first)
        for step in count(first):
            trace = CallTrace()
            state = probe.advance(narrow(problem(trace), step), state)
            yield trace
    yield from repeat(CallTrace())


def steady(traces_from: Callable[[int], Iterator[CallTrace]], first: int) -> Iterator[CallTrace]:
    """The traces from step `first` on, with no more of them made if the method's needs do not change.

    Making one costs as much as a replayed step. The `draws` of a trace that is repeated mean nothing.
    """
    opening, *later = islice(traces_from(0), 1 + STEADY_STEPS)
    if any(trace.needs != later[0].needs for trace in later):
        yield from traces_from(first)
    if not first:
        yield opening
    yield from repeat(later[0])


def curved_roles(method: Settings, rows: tuple[int, int]) -> set[str]:
    """Of `outer` and `inner`, those whose second derivatives the method takes."""
    traces = list(islice(trace_calls(method, rows), 3))
    if not any(trace.calls for trace in traces):
        return {"inner"}  # nothing is known of it
    return {
        role for trace in traces for role, points in trace.needs.items() if any(x.products for x in points)
    }


class _Listener(Objective):
    def __init__(self, trace: CallTrace, role: str, rows: int, chosen: Tensor | None = None) -> None:
        self._trace, self._role, self.rows, self._chosen = trace, role, rows, chosen
        self._used = False

    def at(self, v: Tensor, theta: Tensor) -> Point:
        if not self._used:
            self._trace.draws.append((self._role, self._chosen))
        self._used = True
        self._trace.count_call()
        self._trace.needs[self._role].append(needs := Needs())
        return _ListeningPoint(self._trace, needs, v.new_zeros(len(v), 1))

    def batch(self, rows: Tensor) -> Objective:
        chosen = rows if self._chosen is None else self._chosen[rows]
        return _Listener(self._trace, self._role, len(rows), chosen)


class _ListeningPoint(NamedPoint):
    def __init__(self, trace: CallTrace, needs: Needs, zero: Tensor) -> None:
        self._trace, self._needs, self._zero = trace, needs, zero
        self._last: Tensor | None = None

    def _first_order(self, name: str) -> Tensor:
        setattr(self._needs, name, True)
        return self._zero

    def _product(self, name: str, u: Tensor) -> Tensor:
        self._trace.count_call()
        if u is not self._last:
            self._needs.products.append(set())
        self._last = u
        self._needs.products[-1].add(name)
        return self._zero.clone()
