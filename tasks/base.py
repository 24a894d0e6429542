"""What the orchestrator needs of a task, and of the learners that a task builds."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import singledispatch
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor

from bisweep.errors import UnknownName
from bisweep.methods import METHODS, Meter, Settings, UsageError
from bisweep.registry import Registry, is_built_in
from bisweep.settings import Value
from bisweep.tasks.display import Display
from bisweep.tasks.retraining import Retraining

#: Figures by name, each `[P]`. They stay on the device until the orchestrator reads them all at once.
Scores = dict[str, Tensor]
#: What a task reads, by name: an exact checksum, or figures that are compared within rounding.
Inputs = dict[str, str | list[float]]

CPU = torch.device("cpu")


def classifier_scores(loss: Tensor, correct: Tensor) -> Scores:
    """From each configuration's mean loss, and `[P, rows]` flags. NaN logits have no accuracy."""
    accuracy = correct.sum(dim=1).double() / correct.shape[1]
    return {"loss": loss, "accuracy": accuracy.masked_fill(loss.isnan(), torch.nan)}


class DataError(UsageError):
    """Data is missing or damaged. The message says where it belongs."""


@dataclass(frozen=True)
class Replaying:
    """How the oracles are replayed from traces. On a GPU, a trace becomes a CUDA graph."""

    #: Whether on a CPU a trace is compiled by Inductor, rather than run operator by operator.
    compiled: bool = False
    #: Whether the calls that would gain little are left alone.
    selective: bool = True


@dataclass(frozen=True)
class Pack:
    """Configurations of one method (or one control) that differ only in their float settings."""

    #: One configuration each. They all train with this `seed`, on this `device`.
    rows: Sequence[Settings]
    seed: int = 0
    device: torch.device = CPU
    #: True after selection, for winners and controls.
    final: bool = False
    #: True for the control that holds v at its start.
    frozen_v: bool = False
    #: None computes every oracle plainly.
    replaying: Replaying | None = None


class Learner(ABC):
    """A pack in training. It has been given train and validation 1, and nothing else."""

    #: The number of steps, where the learner sets it rather than the sweep's budget.
    length: int | None = None
    #: The data rows in one unit of oracle cost: one full pass over train.
    rows_per_pass: int = 1
    #: The share of the run's budget that is spent, from 0 to 1. The training loop sets it before each step.
    progress: float = 0.0

    def __init__(self, pack: Pack) -> None:
        self.pack = pack
        self.meter = Meter()

    @abstractmethod
    def advance(self) -> None:
        """Take one step. This is the hot loop: it should not wait on the device."""

    @abstractmethod
    def diverged(self) -> Tensor:
        """`[P]`: true for the configurations that are no longer finite."""

    @abstractmethod
    def save(self, row: int) -> dict[str, Any]:
        """One configuration's whole state but the meter, as CPU tensors and plain Python values."""

    @abstractmethod
    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        """Go on from saved configurations. They stand at one step, but may come from different packs."""

    def learned(self, row: int) -> dict[str, Any]:
        """What a final run keeps of one configuration: `v`, `theta`, and all else that its scores need."""
        return self.save(row)

    def diagnostics(self) -> Scores:
        """The method's own figures about the last step."""
        return {}

    def why_not_replayed(self) -> set[str]:
        """Why calls of the steps so far were not replayed, although the pack asks for that."""
        return {"its learner is not one bilevel problem"}

    def final_scores(self) -> Scores:
        """The method's own figures about a finished run, which a final run reports beside its test scores."""
        return {}


@dataclass(frozen=True)
class Predictor:
    """A trained `module` that takes raw inputs, with two or more example rows."""

    module: torch.nn.Module
    #: What the module is called with.
    example: Tensor | dict[str, Tensor]
    #: False stores the module's pickle, and not its graph with every weight in it.
    exports: bool = True


@dataclass(frozen=True)
class Preflight:
    """What trying a task out before a sweep has shown."""

    #: Why a method cannot run on the task, by the method's name.
    refused: Mapping[str, str] = field(default_factory=dict)
    #: They stay with the sweep's results.
    warnings: Sequence[str] = ()


@dataclass(frozen=True)
class Task(Settings, ABC):
    """Data, objectives and scores. The fields are the task's settings (`--set task.name=value`).

    A task is sent to every worker, so it loads its data when first needed, and not in its constructor.
    """

    #: The folder of search spaces that the task shares with its kin.
    family: ClassVar[str] = "generic"
    #: The key of `validate` on which winners are chosen.
    criterion: ClassVar[str] = "val2_loss"
    maximise: ClassVar[bool] = False
    #: The methods whose winner pruning has been shown to keep. A grid search of these prunes by default.
    prunes_safely: ClassVar[tuple[str, ...]] = ()
    #: Whether each winner gets a control with v frozen.
    has_frozen_control: ClassVar[bool] = True
    #: A stream sets its own length and is scored after every step: by `validate` in the search, and by
    #: `test` in final runs.
    is_stream: ClassVar[bool] = False
    #: False where a gradient is meant to differ from the slope, as with a detached weight. `preflight`
    #: then takes no finite differences.
    exact_gradients: ClassVar[bool] = True
    #: Whether a built-in task's problem has optional parts, for which `preflight` must refuse some methods.
    has_parts: ClassVar[bool] = False
    #: What the scores mean, and the task's own figures.
    display: ClassVar[Display] = Display()
    #: How many times a run is scored after its start, at even spaces.
    curve_points: ClassVar[int] = 30
    #: Extra curve points in a final run, spaced geometrically to resolve its start.
    early_points: ClassVar[int] = 20
    #: Settings for every method that has them, and then for single methods.
    shared_defaults: ClassVar[Mapping[str, Value]] = {}
    method_defaults: ClassVar[Mapping[str, Mapping[str, Value]]] = {}

    @classmethod
    def methods(cls) -> Mapping[str, type[Settings]]:
        """Everything that can be searched on this task."""
        return METHODS

    @classmethod
    def method(cls, name: str) -> type[Settings]:
        """The class of the method `name`."""
        if name not in cls.methods():
            raise UnknownName("method", name, cls.methods())
        return cls.methods()[name]

    @classmethod
    def configure(cls, method: str, values: Mapping[str, Any] | None = None) -> Settings:
        """The method with these settings, and this task's defaults for the rest."""
        kind = cls.method(method)
        specs = kind.specs()
        shared = {name: value for name, value in cls.shared_defaults.items() if name in specs}
        shared = {name: value for name, value in shared.items() if not specs[name].insist}
        own = cls.method_defaults.get(method, {})
        if is_built_in(cls) and not is_built_in(kind):  # they were meant for the method that it replaced
            own = {name: value for name, value in own.items() if name in specs}
        return kind.create({**shared, **own, **(values or {})})

    def controls(self) -> Mapping[str, Settings]:
        """Reference points by name. Each is run like a winner: `learner` gets it as a pack of one."""
        return {}

    def prepare(self) -> str:
        """Fetch and check the search's data, or raise `DataError`; return its checksum.

        This must work with the test split absent, and be quick the second time.
        """
        return ""

    def inputs(self, test: bool) -> Inputs:
        """Describe what a search reads, or with `test` the test split, under names fit for an error message.

        A resumed sweep is refused if this has changed. A `str` is an exact checksum. A list has figures that
        are compared within rounding, for what may differ in its last bits between processors.
        """
        return {}

    def fetch(self) -> Sequence[Path]:
        """After `prepare`: download the test split without opening it, or raise `DataError`.

        Returns the files, under the data folder, that spare another machine every download.
        """
        return ()

    def preflight(self, methods: Mapping[str, Settings]) -> Preflight:
        """Try the task out, after `prepare`. A fault that no method could live with is a `UsageError`."""
        # Tests hold the built-in closed forms to autograd, so they need not pay for it at every start.
        if not is_built_in(type(self)):
            return try_out(self, methods)
        learner: Any = self.learner(Pack([Retraining()])) if self.has_parts else None
        return Preflight(learner.refused(methods) if learner else {})

    @abstractmethod
    def learner(self, pack: Pack) -> Learner:
        """The `pack` at the start of its training, with train and validation 1."""

    @abstractmethod
    def validate(self, learner: Any) -> Scores:
        """Scores on validation 2, with the criterion among them."""

    def test(self, learner: Any) -> Scores:
        """Scores on test, such as `accuracy`. Called for final packs only."""
        return {}

    def retraining(self) -> Sequence[Retraining]:
        """The recipes by which θ may be trained afresh to judge a v; none if nothing is retrained.

        Of several, a sweep chooses one on validation 2, with v at its start.
        """
        return ()

    def retrained(self, learner: Any, recipe: Retraining) -> Learner:
        """A new learner with the same pack and v, whose θ was trained from its start on g alone.

        Its meter holds what that cost for one configuration. `learner` is left as it was.
        """
        return learner.retrained(recipe)

    def predictor(self, learner: Any, row: int) -> Predictor | None:
        """A final run's model, on the CPU, for MLflow."""
        return None

    def details(self, learner: Any, row: int) -> dict[str, Any]:
        """What else a final run keeps for the report, as JSON values."""
        return {}

    def gains_from_gpu(self) -> bool:
        """Whether `--device auto` should use a GPU. With small tensors, one mostly waits for launches."""
        return True

    def pack_size(self, method: Settings, device_type: str) -> int:
        """The most configurations that are worth packing on a `cpu` or `cuda` device."""
        return 16

    def memory(self, method: Settings, rows: int) -> int:
        """About how many bytes a pack of `rows` needs, its data included; 0 if unknown."""
        return 0

    def final_length(self) -> float:
        """How many times longer a final run is than a trial, for the estimates of time."""
        return 1.0


@singledispatch
def try_out(task: Any, methods: Mapping[str, Settings]) -> Preflight:
    """Make the checks that come before a sweep. `tasks.contract` registers them for each kind of task."""
    raise NotImplementedError


TASKS: Registry[Task] = Registry("task")
