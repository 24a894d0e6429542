"""MLflow's UI and the views that bisweep prepares in it."""

import json
import re
import subprocess
import sys
import urllib.error
import urllib.request
from contextlib import closing, contextmanager

import pytest

from bisweep.orchestrator import Results
from bisweep.orchestrator.commands import ui
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.tracking.store import Store
from bisweep.orchestrator.tracking.tracker import Tracker

ODD = "it's 5% \"</script>"


@pytest.fixture
def viewed(command, tracked, monkeypatch):
    """Tracks a sweep and runs `bisweep ui` with no server. Returns the runs of each view, by its name."""
    monkeypatch.setattr(ui, "serve", lambda *arguments: None)

    def view(sweep):
        with closing(Ledger(sweep.folder)) as ledger:
            Tracker(Store(sweep.folder, sweep.spec), ledger).flush()
        command("ui", sweep.folder)
        client, runs = tracked(sweep.folder)
        assert len(runs) == len(Results(sweep.folder).runs)
        experiment, found = client.get_experiment(runs[0].info.experiment_id), {}
        for saved in (json.loads(text) for tag, text in experiment.tags.items() if "ViewState" in tag):
            state = json.loads(saved["state"])
            order = f"{state['orderByKey']} {'ASC' if state['orderByAsc'] else 'DESC'}"
            found[saved["name"]] = client.search_runs(
                [experiment.experiment_id], state["searchFilter"], order_by=[order]
            )
        return found

    return view


def test_the_winners_view_has_the_verdicts_order_and_figures(viewed, repeated):
    losses = {"slow": [4.0, 4.1, 3.9, 4.0], ODD: [0.1, 0.4, 0.2, 0.2], "near": [0.3, 0.2, 0.2, 0.2]}
    views = viewed(repeated(losses, controls={"frozen_v": [1.0, 1.0]}).sweeps[0])
    winners = [run.data for run in views["Winners"]]
    assert [data.tags["bisweep.group"] for data in winners] == [ODD, "near", "slow", "frozen_v"]
    assert [data.metrics.get("verdict_rank") for data in winners] == [1, 2, 3, None]
    assert winners[0].metrics["mean_test_retrained_loss"] == pytest.approx(0.2)  # the geometric mean
    assert [data.tags["bisweep.verdict"].partition(" over ")[2] for data in winners] == [
        "4 searches",
        "4 searches, tied with the best",
        "4 searches, clearly behind",
        "2 seeds, a control",
    ]
    best = [run.data.metrics["test_retrained_loss"] for run in views["Best of each search"]]
    assert best == sorted(loss for own in losses.values() for loss in own)
    assert [run.data.params["method"] for run in views[f"Trials of {ODD}"]] == [ODD] * 4


def test_with_test_closed_the_winners_are_trials_and_one_that_is_displaced_leaves(viewed, invented):
    sweep = invented({"a": [("finished", 0.5), ("finished", 0.7), ("pruned", 0.1)]}).sweeps[0]
    views = viewed(sweep)
    assert [run.data.tags["bisweep.verdict"] for run in views["Winners"]] == ["0.5 at selection"]
    assert [run.data.metrics["val2_loss"] for run in views["Trials of a"]] == [0.5, 0.7]
    with closing(Ledger(sweep.folder)) as ledger:
        ledger.flag("winner", ledger.runs()[1:2], ledger.runs())
    assert [run.data.metrics["mean_val2_loss"] for run in viewed(sweep)["Winners"]] == [0.7]


@contextmanager
def serving(folder):
    command = [sys.executable, "-m", "bisweep", "ui", str(folder), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://\S+", server.stdout.readline())[0]
        finally:
            server.terminate()
        assert server.stderr.read() == ""


@pytest.fixture(scope="module")
def address(reported):
    with serving(reported) as printed:
        yield printed


def cell(page, run, column):
    """The grid keeps a row's pinned cells and its other cells apart."""
    index = page.get_by_role("row").filter(has_text=run).first.get_attribute("row-index")
    return page.locator(f'[row-index="{index}"] [col-id="{column}"]')


def test_the_server_keeps_names_as_text_and_answers_no_other_host_or_site(viewed, invented):
    """If this fails under a new MLflow, `tracking/ui.py` must follow its Flask app."""
    sweep = invented({"</script><b>": [("finished", 0.5)]}).sweeps[0]
    viewed(sweep)

    def status(**headers):
        search = server + "ajax-api/2.0/mlflow/runs/search"
        request = urllib.request.Request(search, b"{}", {"Content-Type": "application/json", **headers})
        try:
            return urllib.request.urlopen(request).status
        except urllib.error.HTTPError as refusal:
            return refusal.code

    with serving(sweep.folder) as printed:
        page = urllib.request.urlopen(server := printed.partition("#")[0]).read().decode()
        assert 'keepViews({"sweep"' in page and "<b>" not in page
        assert status() == 200
        assert status(Host="other.example") == status(Origin="http://other.example") == 403


@pytest.mark.slow
def test_the_prepared_views_show_the_winners_and_survive_back_and_reload(page, address, digits_sweep):
    losses = {name: winner["test"]["loss"]["mean"] for name, winner in digits_sweep.json["winners"].items()}
    best = min(losses, key=losses.get)

    def assert_winners():
        shown = cell(page, f"{best} winner, seed 0", "metrics.`mean_test_loss`")
        assert float(shown.inner_text()) == pytest.approx(losses[best])
        assert shown.locator("..").get_attribute("row-index") == "0"
        assert not page.get_by_text("outer_lr=").count()

    def assert_trials():
        assert float(cell(page, "itd outer_lr=1000", "params.`outer_lr`").inner_text()) == 1000

    page.goto(address)
    assert_winners()
    page.reload()
    assert_winners()
    page.get_by_role("link", name=f"{best} winner, seed 0").click()
    page.get_by_text("Run ID").wait_for()
    page.go_back()
    assert_winners()
    page.goto(address.removesuffix("/runs"))  # the experiment's own link
    assert_winners()

    page.get_by_test_id("saved-views-trigger").click()
    page.get_by_text("Trials of itd").click()
    assert_trials()
    page.reload()
    assert_trials()
    page.locator("label:has(input[value=CHART])").click()
    page.get_by_text("Log10_outer_lr").wait_for(state="attached")
    page.go_back()
    assert_trials()

    page.goto(address)
    assert_winners()
    page.locator("label:has(input[value=CHART])").click()
    page.locator(".xtitle", has_text="oracle_cost").first.wait_for()


@pytest.mark.slow
def test_mlflow_compares_runs_and_has_the_models_and_the_report(page, address, reported):
    spec, server = Results(reported).spec, address.partition("#")[0]
    page.goto(address)
    winners_page = page.get_by_role("link", name="bome winner, seed 0").get_attribute("href")

    page.goto(f"{address}?viewStateShareKey=bisweep-2")
    names = [f"itd outer_lr={rate} momentum=0.9" for rate in (500, 1000)]
    for name in names:
        page.get_by_role("row").filter(has_text=name).first.get_by_role("checkbox").first.click()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_text("Comparing 2 Runs").wait_for()
    for name in names:
        page.get_by_text(name).first.wait_for()
    # Parallel coordinates: the step size's axis has ticks between the two logarithms.
    axis = page.locator(".y-axis").filter(has_text="Log10_outer_lr")
    axis.get_by_text(re.compile(r"^2\.80*$")).wait_for(state="attached")

    page.goto(address.replace("/runs", "/models"))
    page.get_by_role("link", name="bome seed 1", exact=True).click()
    page.get_by_role("heading", name="bome seed 1").wait_for()
    page.get_by_text(f"bome-{spec.id[:8]}").first.wait_for()
    assert not page.get_by_text("Not registered").count()

    page.goto(f"{server}#/models")
    for method in ("bome", "itd"):
        page.get_by_role("row").filter(has_text=f"{method}-{spec.id[:8]}").get_by_text("Version 2").wait_for()

    page.goto(f"{server}{winners_page.lstrip('/')}/artifacts/report/index.html")
    report = page.frame_locator("iframe")
    assert report.locator("h1").inner_text() == spec.name
    report.locator(".chart").last.locator(".legend").wait_for()
    report.get_by_role("link", name="Curves").click()
    assert (
        abs(report.get_by_role("heading", name="Curves").evaluate("h => h.getBoundingClientRect().top")) < 5
    )
    assert all(url.startswith((server, "data:", "blob:")) for url in page.fetched)
