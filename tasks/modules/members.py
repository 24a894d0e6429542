"""What the author of a `ModuleTask` writes. The rest of this package trains and scores it."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import KW_ONLY, dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset, default_collate

from bisweep.errors import ObjectiveError, UsageError
from bisweep.methods import setting
from bisweep.settings import Value
from bisweep.tasks.base import Task
from bisweep.tasks.modules.calls import tensors_of


class NoModel(ObjectiveError):
    """The task has no `predict`, and `outer` does not show what its model is."""

    def __str__(self) -> str:
        return f"{self.args[0]}. Write `predict` to say what the model returns."


@dataclass(frozen=True)
class Members(Task):
    """The settings of a `ModuleTask`, and the members that its author may write."""

    # Keyword-only, so that a subclass can add fields that have no default.
    _: KW_ONLY
    step_rows: int = setting(0, "rows that a full-batch method sees in one outer step; 0 for all", at_least=0)
    chunk_rows: int = setting(
        512, "rows that pass through the modules at once, where chunks change no result", at_least=1
    )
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
    #: True declares that the chunks of a batch may be averaged, so that this is never checked.
    plain_means: ClassVar[bool] = False
    #: The optional parts of the problem. Write any as a method, with the arguments that
    #: `Problem.from_functions` gives it. They are unannotated, so that a setting can still have such a name.
    penalty = prox = constraints = start = rates = cast(Any, None)

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if cls.family == "generic" and (callable(cls.start) or callable(cls.rates)):
            cls.family = "training-run"  # whose spaces leave `inner_steps` alone, as part of the problem

    @abstractmethod
    def modules(self) -> tuple[nn.Module, nn.Module]:
        """New modules for v and θ. The global generators have been seeded."""

    @abstractmethod
    def dataset(self, split: str, seed: int) -> Dataset:
        """The map-style `train`, `val1`, `val2` or `test`. The seed must not change test's rows."""

    @abstractmethod
    def inner(self, v: Any, theta: Any, batch: Any) -> Any:
        """g, averaged over a batch of train.

        A mean over something else than rows, such as tokens, may be returned as `(mean, count)`. So may
        those of `outer` and `metrics`.
        """

    @abstractmethod
    def outer(self, v: Any, theta: Any, batch: Any) -> Any:
        """f, averaged over a batch of validation 1."""

    def metrics(self, v: Any, theta: Any, batch: Any) -> dict[str, Any]:
        """Means over a batch of validation 2 or test, in evaluation mode."""
        return {"loss": self.outer(v, theta, batch)}

    def reduce_metrics(self, metrics: dict[str, Tensor]) -> dict[str, Any]:
        """The scores of a whole split. A tensor from `metrics` that has an entry a row arrives joined."""
        return metrics

    def collate(self, items: list[Any]) -> Any:
        return default_collate(items)

    def features(self, v: Any, batch: Any) -> Any:
        """The batch as the losses get it. Work on v alone that is done here is shared by the inner steps."""
        return batch

    def project(self, v: Any) -> None:
        """Move v's parameters back into their feasible set, in place."""

    def refit(self, v: Any, theta: Any) -> nn.Module:
        """The θ that is scored and saved. It is called at every point of a run's curves."""
        return theta

    def retrain(self, v: Any, theta: Any, train: Any, seed: int) -> nn.Module | None:
        """Train `theta`, which is at its start, on the data set `train`, in place of bisweep's retraining.

        It is called once for each v that is judged. It may also return another module to be scored.
        """
        return None

    def predict(self, v: Any, theta: Any, batch: Any) -> Tensor:
        """What the saved model returns. By default, it is what θ returns within `outer`."""
        return output_in_outer(self.outer, self.label("outer"), v, theta, batch)

    def variant(self, name: str) -> "Members":
        """The task on which a control `Baseline(variant=name)` trains."""
        raise UsageError(f"{type(self).__name__} has no variant {name!r}")

    def autocast(self, device: torch.device) -> AbstractContextManager:
        """The context in which the losses and metrics run."""
        return nullcontext() if self.precision == "float32" else torch.autocast(device.type, torch.bfloat16)

    def label(self, member: str) -> str:
        """How an error names a member."""
        return f"{type(self).__name__}'s `{member}`"

    def overrides(self, member: str) -> bool:
        """Whether the task has written `member`. A setting that happens to have its name does not count."""
        own = getattr(type(self), member)
        return callable(own) and own is not getattr(Members, member)


def output_in_outer(
    outer: Callable[..., Any], label: str, v: nn.Module, theta: nn.Module, batch: Any
) -> Tensor:
    """What θ returns within `outer`; or v, if that is called on θ's output."""
    outputs: list[Any] = []
    after: list[Any] = []
    with ExitStack() as hooks:
        hooks.enter_context(theta.register_forward_hook(lambda _, given, output: outputs.append(output)))
        hooks.enter_context(v.register_forward_hook(lambda _, given, output: after.append((given, output))))
        try:
            outer(v, theta, batch)
        except Exception:
            if not outputs:  # afterwards, it fails for lack of labels
                raise
    if len(outputs) != 1:
        raise NoModel(f"{label} calls theta {len(outputs)} times")
    output = next((made for given, made in after if any(x is outputs[0] for x in given)), outputs[0])
    found = [output["logits"]] if isinstance(output, Mapping) and "logits" in output else tensors_of(output)
    if not found or not found[0].dim():
        raise NoModel(f"theta returns no row for each input within {label}")
    return found[0]
