"""A sweep's results as the JSON that `bisweep sweep --json` prints."""

from collections.abc import Mapping, Sequence
from typing import Any

from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.searches import Search
from bisweep.orchestrator.analysis.statistics import estimate
from bisweep.orchestrator.model.run import Run


def summary(results: Results, models: Mapping[str, str] | None = None) -> dict[str, Any]:
    """`models` maps a run's key to its model's URI."""
    spec = results.spec

    def entry(chosen: Run, runs: Sequence[Run]) -> dict[str, Any]:
        scores: dict[str, list[float]] = {}
        for run in (run for run in runs if run.status == "finished"):
            for name, value in run.test.items():
                if value is not None:
                    scores.setdefault(name, []).append(value)
        return {
            "settings": chosen.settings,
            # A stream's control is scored on test alone, and those figures belong under "test".
            "metrics": {name: value for name, value in chosen.metrics.items() if not name.startswith("test")},
            "test": {name: estimate(values)._asdict() for name, values in scores.items()},
            "seeds": [_seed(run, (models or {}).get(run.key), spec.display.printed) for run in runs],
        }

    def winner_entry(winner: Run) -> dict[str, Any]:
        searches = [_search(*pair) for pair in enumerate(results.searches(winner.group))]
        return (
            entry(winner, results.finals(winner.group))
            | {"searches": searches}
            | _confirmation(results, winner)
        )

    return {
        "task": spec.task,
        "criterion": spec.criterion.name,
        "trials": [run.as_trial(spec.task) for run in results.trials],
        "winners": {group: winner and winner_entry(winner) for group, winner in results.winners().items()},
        "controls": {name: entry(runs[0], runs) for name, runs in results.controls().items()},
        "retraining": spec.retraining,
        "left_out": spec.left_out,
        "test_openings": results.test_openings(),
        "earlier_winners": {
            group: [entry(runs[0], runs) for runs in earlier]
            for group in spec.groups
            if (earlier := results.earlier_winners(group))
        },
        "failures": [{"role": run.role, **run.as_trial(spec.task)} for run in results.failures()],
        "warnings": results.warnings(),
        "training_seconds": sum(run.seconds for run in results.runs),
        "out": str(results.folder),
    }


def _seed(run: Run, model: str | None, printed: Sequence[str]) -> dict[str, Any]:
    details = {name: value for name, value in run.details.items() if name in printed}
    return {
        "seed": run.seed,
        "status": run.status,
        "test": run.test,
        "seconds": run.seconds,
        "peak_memory": run.peak_memory,
        "model": model,
    } | details


def _search(number: int, search: Search) -> dict[str, Any]:
    return {
        "search": number,
        "settings": search.trial and search.trial.settings,
        "metrics": search.trial.metrics if search.trial else {},
        "test": search.scored.test if search.scored else {},
    }


def _confirmation(results: Results, winner: Run) -> dict[str, Any]:
    """The criterion over the seeds that chose the winner."""
    repeats = [
        run for run in results.confirmations(winner.group) if run.repeats(winner) and run.status == "finished"
    ]
    runs = repeats if results.spec.is_repeated else [winner, *repeats]
    return (
        {"confirmation": estimate([results.spec.criterion.of(run) for run in runs])._asdict()}
        if repeats
        else {}
    )
