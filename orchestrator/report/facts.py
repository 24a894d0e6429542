"""How a comparison was made, in a few lines."""

from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.report.data import Contest
from bisweep.search_spaces.method_space import show


def facts(task: Contest) -> dict[str, str]:
    settings = ", ".join(f"{name} = {show(value)}" for name, value in task.outline.task_settings.items())
    made_with: dict[str, dict[str, None]] = {}
    for run in (run for sweep in task.sweeps for run in sweep.runs):
        for name, value in run.provenance.items():
            made_with.setdefault(name, {})[value] = None
    software = (name for name in made_with if name.startswith("version.") or name == "commit")
    names = [f"{sweep.folder.name}: " * (len(task.sweeps) > 1) for sweep in task.sweeps]
    return {
        "Task": task.outline.task + (f" ({settings})" if settings else ""),
        "Search": " ".join(name + _search(sweep) for name, sweep in zip(names, task.sweeps, strict=True)),
        "Selection": " ".join(
            name + _selection(sweep) for name, sweep in zip(names, task.sweeps, strict=True)
        ),
        "Devices": ", ".join(made_with.get("device", ())),
        "Software": ", ".join(
            f"{name.removeprefix('version.')} {' / '.join(made_with[name])}" for name in software
        ),
        "Data checksum": task.sweeps[0].manifest.data_checksum,
    }


def _search(sweep: Results) -> str:
    plan = sweep.outline
    return (
        f"{plan.sampler or plan.search}, over the space {plan.space}, on seed 0; "
        f"{plan.budget or 'one pass'} a trial; {'pruned' if plan.prune else 'not pruned'}."
    )


def _selection(sweep: Results) -> str:
    plan = sweep.outline
    return (
        f"The {'highest' if plan.maximise else 'lowest'} {plan.criterion}"
        + ", as a mean over further seeds for the best few trials" * plan.confirm
        + f", for each {plan.by}" * bool(plan.by)
        + f". Only winners and controls see test, on {plan.seeds} seed{'s' * (plan.seeds != 1)}."
    )
