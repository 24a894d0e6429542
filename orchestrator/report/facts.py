"""How a comparison was made, in a few lines."""

from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.wording import counted
from bisweep.search_spaces.method_space import show


def facts(task: TaskComparison) -> dict[str, str]:
    settings = ", ".join(f"{name} = {show(value)}" for name, value in task.spec.task_settings.items())
    made_with: dict[str, dict[str, None]] = {}
    for run in (run for sweep in task.sweeps for run in sweep.runs):
        for name, value in run.provenance.items():
            made_with.setdefault(name, {})[value] = None
    software = (name for name in made_with if name.startswith("version.") or name == "commit")
    names = [f"{sweep.folder.name}: " if len(task.sweeps) > 1 else "" for sweep in task.sweeps]
    return {
        "Task": task.spec.task + (f" ({settings})" if settings else ""),
        "Search": " ".join(name + _search(sweep) for name, sweep in zip(names, task.sweeps, strict=True)),
        "Selection": " ".join(
            name + _selection(sweep) for name, sweep in zip(names, task.sweeps, strict=True)
        ),
        "Retraining": ", ".join(
            f"{name} = {show(value)}" for name, value in (task.spec.retraining or {}).items()
        ),
        "Devices": ", ".join(made_with.get("device", ())),
        "Software": ", ".join(
            f"{name.removeprefix('version.')} {' / '.join(made_with[name])}" for name in software
        ),
        "Data checksum": task.sweeps[0].spec.data_checksum,
    }


def _search(sweep: Results) -> str:
    spec = sweep.spec
    seeds = "search r on seed r" if spec.is_repeated else "on seed 0"
    return (
        f"{spec.sampler['class'] if spec.sampler else spec.search}, over the space {spec.space}, {seeds}; "
        f"{spec.budget or 'one pass'} a trial; {'pruned' if spec.prune else 'not pruned'}."
    )


def _selection(sweep: Results) -> str:
    spec = sweep.spec
    how = [f"The {'highest' if spec.criterion.maximise else 'lowest'} {spec.criterion.name}"]
    if spec.is_repeated:
        how.append(
            "in each search; the settings recommended are those of the best winner on two further seeds"
        )
    elif spec.auto:
        how.append("as a mean over further seeds for the best few trials")
    if spec.by:
        how.append(f"for each {spec.by}")
    return f"{', '.join(how)}. Only winners and controls see test, on {counted(spec.seeds, 'seed')}."
