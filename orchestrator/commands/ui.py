"""`ui`: sets a sweep's verdict beside its runs in MLflow, and serves MLflow's UI over them."""

from collections.abc import Callable, Iterator
from pathlib import Path

from bisweep.errors import UsageError
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.wording import counted
from bisweep.orchestrator.store.folder import SPEC, sweep_folders
from bisweep.orchestrator.store.secrets import is_database
from bisweep.orchestrator.tracking.store import Store, check_answers, named_uri, quiet_mlflow
from bisweep.orchestrator.tracking.ui import readable, serve
from bisweep.orchestrator.tracking.views import Entry, prepare
from bisweep.search_spaces.space import blaming


def ui(folder: Path | None, port: int | None, uri: str | None, announce: Callable[[str], None]) -> None:
    """Serve the sweep's runs until interrupted, unless a server has tracked them already."""
    folder, *others = sweep_folders((folder or _latest_sweep()).expanduser().resolve()).values()
    if others:
        raise UsageError(f"{folder.parent} holds several sweeps; name one, such as {folder}")
    task = TaskComparison([Results(folder)])
    store = Store(folder, task.spec, named_uri(uri))
    is_served = not is_database(store.shown) and "://" in store.shown
    if is_served:
        announce(f"This sweep is the experiment {store.spec.experiment!r} on the server {store.shown}")
        if not store.is_named:
            announce("Name that server with --tracking-uri to have bisweep's views prepared there.")
            return
    with quiet_mlflow():
        if store.is_local:
            store = readable(store)
        else:
            with blaming(f"this sweep's runs are at {store.shown}"):
                check_answers(store.uri)
        entries = list(_entries(task))
        try:
            experiment, views = prepare(store, entries, task.measure, task.curve_key)
        except Exception as error:  # each kind of store fails in its own way
            raise UsageError(f"cannot save the views at {store.shown}: {store.explain(error)}") from None
        if is_served:
            page = f"#/experiments/{experiment}/runs?workflowType=machine_learning"
            announce(f"Its winners are at {store.shown}/{page}&viewStateShareKey={next(iter(views))}")
        else:
            serve(store, port, experiment, views, announce)


def _entries(task: TaskComparison) -> Iterator[Entry]:
    """The methods that have a score, in the verdict's order, and then the controls."""
    ranks = {standing.name: standing.rank for standing in task.standings}
    for result in (*task.contestants, *task.controls, *task.frozen.values()):
        run = next(iter(result.finished or result.runs), None if task.scored else result.chosen)
        if not (run and (score := task.estimate(result))):
            continue
        error = "" if score.se is None else f" ± {score.se:.2g}"
        by_search = task.is_repeated and not result.is_control
        over = counted(score.n, "search", "searches") if by_search else counted(score.n, "seed")
        note = f"{score.mean:.4g}{error} " + (f"over {over}" if task.scored else "at selection")
        if result.is_control:
            note += ", a control"
        elif task.is_tested and ranks[result.name] > 1:
            is_behind = (task.standings[0].name, result.name) in task.leads
            note += ", clearly behind" if is_behind else ", tied with the best"
        yield Entry(
            run.key, score.mean, None if result.is_control else ranks[result.name], note + result.note
        )


def _latest_sweep() -> Path:
    found = [
        path for pattern in (SPEC, f"sweeps/*/{SPEC}", f"sweeps/*/*/{SPEC}") for path in Path().glob(pattern)
    ]
    if not found:
        raise UsageError("there is no sweep here or under sweeps/; name its folder")
    return max(found, key=lambda path: path.stat().st_mtime).parent
