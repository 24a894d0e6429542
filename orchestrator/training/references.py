"""The runs in which no bilevel method takes a step: θ is retrained on v's start, or on a given v."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

from torch import Tensor

from bisweep.orchestrator.model.criterion import retrained_name
from bisweep.orchestrator.model.run import Run, Update
from bisweep.orchestrator.training.scores import as_retrained, by_config, validation_scores
from bisweep.orchestrator.training.setup import Setup
from bisweep.orchestrator.training.stopwatch import Stopwatch
from bisweep.settings import Settings
from bisweep.tasks import Learner, Pack, Retraining, Scores
from bisweep.watchdog import Watchdog


@dataclass(frozen=True)
class FrozenV(Settings):
    """θ retrained with v at its start."""

    def search(self, setup: Setup, pack: Pack, recipe: Retraining) -> Iterator[tuple[Tensor, float]]:
        """Yield better values of v as they are found, each with the passes spent so far."""
        return iter(())


@dataclass(frozen=True)
class StartingPoint(FrozenV):
    """v and θ as they start. Its scores stand in for those of a search that found nothing."""


def is_reference(kind: type[Settings]) -> bool:
    return issubclass(kind, FrozenV | Retraining)


def train_reference(
    setup: Setup, run: Run, recipe: Retraining | None, watchdog: Watchdog
) -> Iterator[list[Update]]:
    """Make a control of this kind, or try out a recipe."""
    task, reference, stopwatch = (
        setup.task,
        setup.kinds[run.method].create(run.settings),
        Stopwatch(setup.device),
    )
    recipe = reference if isinstance(reference, Retraining) else recipe
    method = recipe or setup.plain_method
    assert method
    pack = Pack([method], run.seed, setup.device, run.sees_test, replaying=setup.replaying)
    learner, passes = task.learner(pack), 0.0

    def scores(scored: Learner) -> tuple[Scores, Scores]:
        watchdog.begin("scoring")
        return validation_scores(task, scored), task.test(scored) if run.sees_test else {}

    validation, test = scores(learner) if isinstance(reference, StartingPoint) else ({}, {})
    if recipe:
        watchdog.begin("retraining")
        if isinstance(reference, FrozenV):
            for v, passes in reference.search(setup, replace(pack, final=False), recipe):
                learner.set_v(v)  # type: ignore[attr-defined]
                yield [Update(run.key, {"progress": min(passes / run.settings["passes"], 1.0)})]  # type: ignore[operator]
                watchdog.begin("retraining")
        learner = task.retrained(learner, recipe)
        passes += learner.meter.total / learner.rows_per_pass
        seconds = stopwatch.seconds()
        for own, retrained in zip((validation, test), scores(learner), strict=True):
            own |= as_retrained(task, retrained)
    else:
        seconds = 0.0

    figures = by_config(validation, 1)[0] | {"oracle_cost": passes, "seconds": seconds}
    is_finite = figures[retrained_name(task.criterion) if recipe else task.criterion] is not None
    changes = {
        "status": "finished" if is_finite else "diverged",
        "stop_reason": "ran to its end" if is_finite else "its score is not finite",
        "progress": 1.0,
        "seconds": seconds,
        "metrics": figures,
        "oracle_calls": asdict(learner.meter),
        "test": by_config(test, 1)[0],
    }
    yield [Update(run.key, changes, [(0, figures)])]
