"""The score on which winners are chosen, and which way is better."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from bisweep.orchestrator.model.run import Run
from bisweep.tasks.display import RETRAINED, bare


def retrained_name(name: str) -> str:
    """The name of a score when θ is trained afresh on the learned v, such as `val2_retrained_loss`."""
    return name.removesuffix(bare(name)) + RETRAINED + bare(name)


@dataclass(frozen=True)
class Criterion:
    #: The task's own name for it: a key of `validate`.
    own: str
    maximise: bool = False
    #: Whether it is measured on a θ that was trained afresh on the learned v.
    retrained: bool = False

    @property
    def name(self) -> str:
        """Its key among a run's metrics."""
        return retrained_name(self.own) if self.retrained else self.own

    @property
    def on_test(self) -> str:
        """The name of its counterpart among a run's test scores."""
        return bare(self.name)

    @property
    def sign(self) -> int:
        """The factor that makes lower values better."""
        return -1 if self.maximise else 1

    @property
    def worst(self) -> float:
        return self.sign * math.inf

    @property
    def direction(self) -> Literal["minimize", "maximize"]:
        """Optuna's word for which way is better."""
        return "maximize" if self.maximise else "minimize"

    def without_retraining(self) -> "Criterion":
        """The same score of the method's own θ, which is what a run's curve follows."""
        return replace(self, retrained=False)

    def of(self, run: Run) -> float:
        """The run's latest value, or the worst possible one if it has none."""
        value = run.metrics.get(self.name)
        return self.worst if value is None else value

    def loss(self, run: Run) -> float:
        """The run's value as a key for sorting, with the best first."""
        return self.sign * self.of(run)

    def ranked(self, runs: Iterable[Run]) -> list[Run]:
        """The runs that finished, best first. A tie goes to the one proposed first."""
        return sorted((run for run in runs if run.status == "finished"), key=self.loss)

    def check_test(self, run: Run) -> None:
        """Mark a run as diverged, and so its seed as lost, if its score on test is not finite."""
        if run.status == "finished" and run.test.get(self.on_test, 0.0) is None:
            run.status, run.stop_reason = "diverged", f"its test {self.on_test} is not finite"
