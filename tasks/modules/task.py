"""The base class of a task that is two PyTorch modules, a data set and two losses."""

import hashlib
from abc import abstractmethod
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from bisweep.errors import UsageError
from bisweep.methods import Settings, setting
from bisweep.settings import Value
from bisweep.tasks.base import Pack, Predictor, Preflight, Scores, Task
from bisweep.tasks.modules.batches import Reader
from bisweep.tasks.modules.inputs import describe_rows, describe_weights
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.networks import build
from bisweep.tasks.modules.randomness import CPU
from bisweep.tasks.modules.saving import NoModel, output_in_outer, saved_model
from bisweep.tasks.modules.scoring import score
from bisweep.tasks.modules.sizing import pack_bytes, pack_size
from bisweep.tasks.modules.workbench import forget, workbench
from bisweep.tasks.retraining import Baseline


@dataclass(frozen=True)
class ModuleTask(Task):
    """v and θ are the trainable parameters of two modules.

    Write `modules`, `dataset`, `inner` and `outer`. The modules that a member is given hold one
    configuration's values for the length of that call.
    """

    _: KW_ONLY
    step_rows: int = setting(0, "rows that a full-batch method sees in one outer step; 0 for all", at_least=0)
    chunk_rows: int = setting(512, "the most rows that pass through the modules at once", at_least=1)
    precision: str = setting(
        "float32", "bfloat16 runs the losses under autocast", choices=("float32", "bfloat16")
    )
    loader_workers: int = setting(0, "processes that read batches ahead", at_least=0, at_most=64)

    shared_defaults: ClassVar[Mapping[str, Value]] = {"inner_lr": 0.1, "theta_lr": 0.1, "outer_lr": 0.1}
    #: Row i of validation 1 belongs with row i of train, as an episode's queries do with its support.
    #: `step_rows` then picks the same rows of both, for every method.
    paired_rows: ClassVar[bool] = False
    #: False runs `inner` and `outer` in evaluation mode.
    training_mode: ClassVar[bool] = True
    #: The optional parts of the problem. Write any as a method, with the arguments that
    #: `Problem.from_functions` gives it. They are unannotated, so that a setting can still have such a name.
    penalty = prox = constraints = start = rates = cast(Any, None)

    @abstractmethod
    def modules(self) -> tuple[nn.Module, nn.Module]:
        """New modules for v and θ. The global generators have been seeded."""

    @abstractmethod
    def dataset(self, split: str, seed: int) -> Dataset:
        """The map-style `train`, `val1`, `val2` or `test`. The seed must not change test's rows."""

    @abstractmethod
    def inner(self, v: Any, theta: Any, batch: Any) -> Tensor:
        """g, averaged over a batch of train."""

    @abstractmethod
    def outer(self, v: Any, theta: Any, batch: Any) -> Tensor:
        """f, averaged over a batch of validation 1."""

    def metrics(self, v: Any, theta: Any, batch: Any) -> dict[str, Tensor]:
        """Means over a batch of validation 2 or test, in evaluation mode."""
        return {"loss": self.outer(v, theta, batch)}

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)

    def features(self, v: Any, batch: Any) -> Any:
        """The batch as the losses get it. Work on v alone that is done here is shared by the inner steps."""
        return batch

    def project(self, v: Any) -> None:
        """Move v's parameters back into their feasible set, in place."""

    def refit(self, v: Any, theta: Any) -> nn.Module:
        """The θ that is scored and saved. To judge v alone, train a θ on it here."""
        return theta

    def predict(self, v: Any, theta: Any, batch: Any) -> Tensor:
        """What the saved model returns. By default, it is what θ returns within `outer`."""
        return output_in_outer(self, v, theta, batch)

    def variant(self, name: str) -> "ModuleTask":
        """The task on which a control `Baseline(variant=name)` trains."""
        raise UsageError(f"{type(self).__name__} has no variant {name!r}")

    def prepare(self) -> str:
        forget()
        reader = workbench(self, 0, CPU).reader
        return hashlib.sha256(b"".join(map(reader.checksum, ("train", "val1", "val2")))).hexdigest()[:16]

    def inputs(self, test: bool) -> dict[str, str | list[float]]:
        reader, found = Reader(self, seed=0), dict[str, str | list[float]]()
        for split in ["test"] if test else ["train", "val1", "val2"]:
            found |= describe_rows(reader, split)
        if not test:
            forget()  # a large backbone must not be in memory twice
            found |= describe_weights(build(self, seed=0))
        return found

    def preflight(self, methods: Mapping[str, Settings]) -> Preflight:
        from bisweep.tasks.contract.preflight import try_out  # which imports this module

        return try_out(self, methods)

    def learner(self, pack: Pack) -> ModuleLearner:
        method = pack.rows[0]
        is_varied = isinstance(method, Baseline) and method.variant
        return ModuleLearner(self.variant(method.variant) if is_varied else self, pack)  # type: ignore[attr-defined]

    def validate(self, learner: ModuleLearner) -> Scores:
        return {f"val2_{name}": each for name, each in _scores(learner, "val2", self.chunk_rows).items()}

    def test(self, learner: ModuleLearner) -> Scores:
        return _scores(learner, "test", self.chunk_rows)

    def predictor(self, learner: ModuleLearner, row: int) -> Predictor | None:
        try:
            return saved_model(learner, row)
        except NoModel:  # `preflight` has said why
            return None

    def pack_size(self, method: Settings, device_type: str) -> int:
        return pack_size(self, method)

    def memory(self, method: Settings, rows: int) -> int:
        return pack_bytes(self, method, rows)

    def autocast(self, device: torch.device) -> AbstractContextManager:
        """The context in which the losses and metrics run."""
        return nullcontext() if self.precision == "float32" else torch.autocast(device.type, torch.bfloat16)

    def label(self, member: str) -> str:
        """How an error names a member."""
        return f"{type(self).__name__}'s `{member}`"

    def overrides(self, member: str) -> bool:
        return getattr(type(self), member) is not getattr(ModuleTask, member)


def _scores(learner: ModuleLearner, split: str, chunk_rows: int) -> Scores:
    violation = learner.unmetered.violation(learner.state.v, learner.state.theta)
    return score(learner, split, chunk_rows) | {name: figure[:, 0] for name, figure in violation.items()}
