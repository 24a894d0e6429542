"""Replays oracles, once each replay has been held against the plain call."""

from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from bisweep import pauses
from bisweep.errors import ObjectiveError
from bisweep.log import logger
from bisweep.tasks.base import Replaying
from bisweep.tasks.tracing import backends
from bisweep.tasks.tracing.guards import Guard, Reads
from bisweep.tasks.tracing.recording import TOO_LARGE, Oracle, Results, Trace, Untraceable, record

#: Gives a context in which the global generators are seeded as the oracle seeds them.
Seeding = Callable[[], AbstractContextManager]

#: With more `work` than this for each operator, a replay saves too little to make up for what it repeats.
MOST_WORK = {"cpu": 16_000, "cuda": 500_000}
#: One learner traces at most so many kinds of call, and a process remembers so many of one objective.
MOST_KINDS, MOST_KEPT = 32, 64
#: The trace is made again, and compared, at the second call, and then at this call and its powers.
RECHECK = 100
#: The relative error by which a replay may differ from the plain call.
TOLERANCE = 2e-4


class Replay:
    """One kind of call: one objective, one set of results, and inputs of one layout."""

    def __init__(self, oracle: Oracle, inputs: list[Tensor], seeding: Seeding | None, how: Replaying) -> None:
        if any(tensor.requires_grad for tensor in inputs):
            raise Untraceable("the method differentiates it by itself")
        oracle(*(tensor.clone() for tensor in inputs))  # a first call may fill caches, and import
        pauses.COMPILING.set()  # the oracle has shown that it does not hang
        with (reads := Reads()).listening():
            self.trace = trace = record(oracle, inputs)
        self.guard, device = Guard(reads), inputs[0].device
        if trace.is_random and not seeding:
            raise Untraceable("it draws random numbers with no seed")
        if how.selective and trace.work > MOST_WORK.get(device.type, 0):
            raise Untraceable(TOO_LARGE)
        self._compare_traces(oracle, inputs)
        self._run = _backend(trace, how, device)(trace)
        self._compare_results(oracle, inputs, seeding)
        self._calls, self._next_check = 0, 2

    def __call__(self, oracle: Oracle, inputs: list[Tensor], seeding: Seeding | None) -> Results:
        if not self.guard.holds():
            raise Untraceable("it reads a Python value that changes")
        self._calls += 1
        if self._calls == self._next_check:
            self._next_check = RECHECK * (self._calls if self._calls > 2 else 1)
            with pauses.paused():
                self._check_again(oracle, inputs, seeding)
        return self._results(inputs, seeding)

    def _results(self, inputs: list[Tensor], seeding: Seeding | None) -> Results:
        trace = self.trace
        tensors = inputs + trace.constants
        if seeding and trace.is_random:
            with seeding():
                computed = self._run(tensors)
        else:
            computed = self._run(tensors)
        results = dict(zip(trace.computed, computed, strict=True))
        for name, position in trace.passed.items():
            results[name] = tensors[position]
        return results

    def _check_again(self, oracle: Oracle, inputs: list[Tensor], seeding: Seeding | None) -> None:
        try:
            self._compare_traces(oracle, inputs)
        except Untraceable as change:
            if self._calls == 2:  # the one call so far had the inputs that were traced
                raise
            raise ObjectiveError(
                f"an objective cannot be replayed, since {change}. That showed only after {self._calls} "
                "calls, so earlier results may be wrong. Start again with --compile never."
            ) from None
        if self._calls == 2:
            self._compare_results(oracle, inputs, seeding)

    def _compare_traces(self, oracle: Oracle, inputs: list[Tensor]) -> None:
        again = record(oracle, inputs)
        if not self.guard.holds():
            raise Untraceable("it changes a Python value that it reads")
        pairs = zip(again.constants, self.trace.constants, strict=True)
        if again.code() != self.trace.code() or not all(a is b or _agree(a, b, 0.0) for a, b in pairs):
            raise Untraceable("it does not run the same operations at each call")

    def _compare_results(self, oracle: Oracle, inputs: list[Tensor], seeding: Seeding | None) -> None:
        inputs = _shaken(inputs)
        found, expected = self._results(inputs, seeding), oracle(*(tensor.clone() for tensor in inputs))
        if not all(_agree(found[name], tensor, TOLERANCE) for name, tensor in expected.items()):
            raise Untraceable("its replay gave another result than the plain call")


def _backend(trace: Trace, how: Replaying, device: torch.device) -> Callable[[Trace], backends.Runner]:
    if device.type == "cuda" and trace.devices == {device}:
        return backends.captured
    return backends.compiled if how.compiled and device.type == "cpu" else backends.interpreted


def _shaken(inputs: list[Tensor]) -> list[Tensor]:
    """The inputs with v, θ and u moved at random. Where they are 0 or alike, a fault may not show."""
    generator, shapes = torch.Generator().manual_seed(0), (inputs[0].shape, inputs[1].shape)
    return [
        x.nan_to_num(0, 0, 0).lerp(torch.rand(x.shape, generator=generator).to(x), 0.05)
        if x.shape in shapes and x.is_floating_point()
        else x
        for x in inputs
    ]


def _agree(found: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Whether two results are the same but for rounding, in each row that has not diverged."""
    if found.shape != expected.shape or found.dtype != expected.dtype:
        return False
    found, expected = (torch.atleast_2d(tensor).flatten(1).double() for tensor in (found, expected))
    size, error = expected.norm(dim=1), (found - expected).norm(dim=1)
    return bool((error <= tolerance * (size + 1e-3))[size < 1e8 if tolerance else size == size].all())


class Replays:
    """A learner's replays of one objective. Learners of the same objective may share what is `kept`."""

    def __init__(self, label: str, how: Replaying, kept: dict[Hashable, Replay | str] | None = None) -> None:
        self.label, self.how = label, how
        self._kept = {} if kept is None else kept
        #: For each kind of call its replay, or why it has none.
        self._kinds: dict[Hashable, Replay | str] = {}

    def reasons(self) -> set[str]:
        """Why calls have not been replayed."""
        found = (reason for reason in self._kinds.values() if isinstance(reason, str))
        return {f"{self.label} runs plainly, since {reason}" for reason in found}

    def call(
        self, name: Hashable, oracle: Oracle, inputs: Sequence[Tensor], seeding: Seeding | None = None
    ) -> Results | None:
        """The oracle's results by a replay, or None if the caller must compute them plainly.

        `oracle` must depend on nothing but its `name` and its `inputs`, of which v and θ are the first.
        """
        inputs = [tensor.contiguous() for tensor in inputs]
        kind = (name, *[(x.shape, x.stride(), x.dtype, x.requires_grad) for x in inputs])
        if (replay := self._kinds.get(kind)) is None:
            if len(self._kinds) >= MOST_KINDS:
                self._kinds[None] = "its calls keep changing their shapes"
                return None
            if (replay := self._kept.get((self.how, kind))) is None:
                with pauses.paused():
                    replay = self._new(oracle, inputs, seeding)
            self._keep(kind, replay)
        if not isinstance(replay, str):
            try:
                return replay(oracle, inputs, seeding)
            except Untraceable as refusal:
                self._keep(kind, str(refusal))
            except (RuntimeError, IndexError):  # such as a label out of range, which the plain call names
                pass
        return None

    def _new(self, oracle: Oracle, inputs: list[Tensor], seeding: Seeding | None) -> Replay | str:
        try:
            return Replay(oracle, inputs, seeding, self.how)
        except Untraceable as refusal:
            return str(refusal)
        except Exception as error:  # if the fault is the objective's, the plain call will raise it again
            return f"tracing or compiling it raised {type(error).__name__}: {str(error).strip()[:200]}"

    def _keep(self, kind: Hashable, replay: Replay | str) -> None:
        if isinstance(replay, str) and not self.how.selective and replay not in self._kept.values():
            logger.warning("%s runs plainly, since %s", self.label, replay)
        self._kinds[kind] = self._kept[self.how, kind] = replay
        if len(self._kept) > MOST_KEPT:
            del self._kept[next(iter(self._kept))]
