"""What users stored with a release opens whole."""

import csv
import io
import re
import zlib

import mlflow
import pytest
import torch
from sklearn.datasets import load_digits
from torch.nn import functional as F

from bisweep.orchestrator import Results
from bisweep.orchestrator.analysis.summary import summary
from bisweep.orchestrator.report import write
from bisweep.search_spaces import load_space
from bisweep.tasks import TASKS


def pinned(first="", second="", both=""):
    """The folders with these names in 0.1.0, in 0.2.0, and in both."""
    names = {"0.1.0": f"{first} {both}", "0.2.0": f"{second} {both}"}
    return [(version, name) for version, text in names.items() for name in text.split()]


FINISHED = pinned("default", "modules frozen branching compare", both="finished plugin table")
STOPPED = pinned(
    second="stopped-modules stopped-adam stopped-compare",
    both="stopped-grid stopped-tpe stopped-plugin stopped-methods",
)
MARK = 1000  # seconds
UNSTABLE = 10  # a loss far above the 2.3 of an untrained model


def of_the_sweep(result):
    """In a comparison, the result on its one task."""
    return next(iter(result["tasks"].values())) if "tasks" in result else result


def curves(folder):
    results = Results(folder)
    return dict(zip((run.key for run in results.runs), results.curves(results.runs), strict=True))


def seconds(folder):
    return {run.key: run.seconds for run in Results(folder).runs}


@pytest.mark.parametrize(("version", "name"), FINISHED)
def test_a_finished_sweep_is_read_and_repeated_with_no_new_run(
    release, name, command, assert_holds, unrendered
):
    expected, folder = of_the_sweep(release.expected(name)["result"]), release.sweep_folder(name)
    spent = seconds(folder)
    assert Results(folder).complete
    assert_holds(summary(Results(folder))["trials"], expected["trials"], rel=0)

    result = of_the_sweep(command(*release.command(name), "--json").json)
    assert result["out"] == str(folder)
    assert_holds(result, expected, rel=0)
    assert seconds(folder) == spent
    client = mlflow.MlflowClient(result["tracking_uri"])
    experiment = client.get_experiment_by_name(Results(folder).spec.experiment)
    assert len(client.search_runs([experiment.experiment_id])) == len(spent)


@pytest.mark.parametrize(("version", "name"), STOPPED)
def test_a_stopped_sweep_goes_on_from_its_checkpoints(
    release, name, command, assert_holds, without_ray, unrendered
):
    expected, folder = of_the_sweep(release.expected(name)["result"]), release.sweep_folder(name)
    assert not Results(folder).complete
    before = curves(folder)
    # A checkpoint holds its run's clock, so a run that started again would lose this mark.
    marked = [mark_clock(path) for path in list(folder.glob("storage/*/checkpoints/*/*.pt"))]

    result = of_the_sweep(command(*release.command(name), "--workers", 1, "--json").json)
    # An unstable run magnifies rounding: a release itself ends at 40 on one processor, and at 95 on another.
    for found, released in zip(result["trials"], expected["trials"], strict=True):
        if (released["metrics"].get("val2_loss") or 0) > UNSTABLE:
            assert found["metrics"]["val2_loss"] > UNSTABLE
            del released["metrics"]["val2_loss"], released["metrics"]["val2_accuracy"]
    assert_holds(result, expected)
    after = curves(folder)
    assert {key: after[key][: len(curve)] for key, curve in before.items()} == before
    resumed = [run for run in Results(folder).runs if run.key in marked and run.status == "finished"]
    assert resumed and min(run.seconds for run in resumed) > MARK


def mark_clock(path):
    """Returns the key of the checkpoint's run."""
    contents = torch.load(path, weights_only=True)
    contents["clock"]["seconds"] += MARK
    path.unlink()
    torch.save(contents, buffer := io.BytesIO())
    step = path.name.partition("-")[0]
    path.with_name(f"{step}-{zlib.crc32(buffer.getvalue()):08x}.pt").write_bytes(buffer.getvalue())
    return path.parent.name


@pytest.mark.parametrize(("version", "name"), FINISHED + STOPPED)
def test_it_reports_and_replaces_its_old_report(release, name, unrendered):
    expected = release.expected(name)
    report = release.home / expected["folder"] / "report"
    written = write(report.parent)
    assert written[0] == report / "index.html"
    body = written[0].read_text(encoding="utf-8").partition("<body")[2]
    assert ("unfinished" in body.lower()) == name.startswith("stopped")
    assert not list(report.rglob("*.yours-*"))
    for group, winner in of_the_sweep(expected["result"])["winners"].items():
        assert group in (report / "tables/trials.csv").read_text(encoding="utf-8")
        if not name.startswith("stopped"):
            rows = csv.reader((report / "tables/results.csv").read_text(encoding="utf-8").splitlines())
            figures = [float(cell) for row in rows for cell in row if re.fullmatch(r"\d+\.\d+", cell)]
            assert pytest.approx(100 * winner["test"]["accuracy"]["mean"]) in figures


@pytest.mark.parametrize("name", ["finished", "plugin"])
def test_its_models_load_and_predict(release, name, command, monkeypatch):
    result = command("sweep", *release.expected(name)["arguments"], "--json").json
    if name == "plugin":
        inputs, labels = TASKS["clouds"]().split("test", 0)
    else:
        pixels, digits = load_digits(return_X_y=True)
        inputs, labels = torch.tensor(pixels, dtype=torch.float32), torch.tensor(digits)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", result["tracking_uri"])
    registered = mlflow.MlflowClient().search_model_versions()
    seeds = [seed for winner in result["winners"].values() for seed in winner["seeds"]]
    assert len(registered) == len(seeds)
    first = seeds[0]
    accuracies = [
        (mlflow.pytorch.load_model(uri)(inputs).argmax(dim=1) == labels).float().mean().item()
        for uri in (first["model"], f"models:/{registered[0].name}/1")
    ]
    assert accuracies[0] == pytest.approx(first["test"]["accuracy"], abs=0.1)
    assert accuracies[1] > 0.5


@pytest.mark.parametrize(("version", "name"), pinned(second="modules frozen branching"))
def test_its_graphs_and_pickles_of_modules_score_as_they_did(release, name, command, monkeypatch):
    result = command(*release.command(name), "--json").json
    points, labels, _ = TASKS["normalised"]().dataset("test", 0).tensors
    monkeypatch.setenv("MLFLOW_TRACKING_URI", result["tracking_uri"])
    for winner in result["winners"].values():
        (seed,) = winner["seeds"]
        logits = torch.tensor(mlflow.pyfunc.load_model(seed["model"]).predict(points.numpy()))
        assert F.cross_entropy(logits, labels).item() == pytest.approx(seed["test"]["loss"], rel=1e-4)


@pytest.mark.parametrize(("version", "name"), pinned("finished", "compare stopped-adam"))
def test_each_view_that_the_ui_prepares_of_it_has_runs(release, name, command, monkeypatch):
    served = []
    monkeypatch.setattr("bisweep.orchestrator.commands.ui.serve", lambda *arguments: served.extend(arguments))
    command("ui", release.sweep_folder(name))
    store, _, _, views, _ = served
    winners, *trials = (store.runs(*store.open(), view["searchFilter"]) for view in views.values())
    assert winners and trials and (all(trials) or name.startswith("stopped"))


def test_the_spaces_that_its_report_wrote_still_load(release):
    task, winners = TASKS["cleaning-digits"], release.expected("finished")["result"]["winners"]
    report = release.home / "finished/report"
    for method, winner in winners.items():
        defaults = task.configure(method)
        whole, best = (
            load_space(task, report / file).for_method(method, defaults, grid=True)
            for file in ("space.toml", f"winners/{method}.toml")
        )
        (point,) = best.grid()
        assert winner["settings"].items() <= best.configuration(point).values().items()
        assert whole.size() == 3
