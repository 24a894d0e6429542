"""MLflow's UI over a real sweep, as a user meets it."""

import os
import re
import shutil
import signal
import subprocess
import sys
import time
import urllib.request
from contextlib import suppress

import pytest

from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.store.folder import read_spec
from bisweep.orchestrator.tracking.store import Store

PATIENCE_SECONDS = 120
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def reported(command, digits_sweep, tmp_path_factory):
    out = shutil.copytree(digits_sweep.out, tmp_path_factory.mktemp("reported") / digits_sweep.out.name)
    result = command("report", out, "--json")
    assert "warning" not in result.stderr
    assert result.json["files"][0] == str(out / "report" / "index.html")
    return out


@pytest.fixture
def address(browser, reported):
    command = [sys.executable, "-m", "bisweep", "ui", str(reported), "--port", "0"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as server:
        try:
            printed = re.search(r"http://\S+", server.stdout.readline())[0]
            deadline = time.monotonic() + PATIENCE_SECONDS
            while server.poll() is None and time.monotonic() < deadline:
                with suppress(OSError), urllib.request.urlopen(printed.partition("#")[0] + "health"):
                    break
                time.sleep(0.2)
            yield printed
        finally:
            os.killpg(server.pid, signal.SIGTERM)


def test_the_page_is_attached_to_the_winners_final_runs_and_adds_no_run(reported, digits_sweep):
    client, experiment = Store(reported, read_spec(reported)).open()
    runs = client.search_runs([experiment])
    assert len(runs) == len(Results(reported).runs)
    for run in runs:
        attached = [artifact.path for artifact in client.list_artifacts(run.info.run_id, "report")]
        assert attached == ["report/index.html"] * (run.data.tags["bisweep.role"] == "final")
    assert not list(digits_sweep.out.rglob("index.html"))  # the copy's report stays in the copy


def test_mlflow_lists_groups_and_compares_runs_and_has_the_models_and_the_report(page, address, reported):
    results, server = Results(reported), address.partition("#")[0]
    page.goto(address)
    page.get_by_text("bisweep.group: bome, bisweep.role: final").wait_for()
    page.get_by_role("link", name=results.spec.experiment).first.wait_for()

    def row(name):
        """The grid keeps a row's pinned cells and its other cells apart."""
        index = page.get_by_role("row").filter(has_text=name).first.get_attribute("row-index")
        return page.locator(f'[row-index="{index}"]')

    winner = "bome winner, seed 0"
    assert row(winner).locator('[col-id="tags.`bisweep.winner`"]').inner_text() == "true"
    winners_page = page.get_by_role("link", name=winner).get_attribute("href")

    names = [f"itd outer_lr={rate} momentum=0.9" for rate in (500, 1000)]
    for name in names:
        row(name).get_by_role("checkbox").first.click()
    page.get_by_role("button", name="Compare", exact=True).click()
    page.get_by_text("Comparing 2 Runs").wait_for()
    for name in names:
        page.get_by_text(name).first.wait_for()
    # Parallel coordinates: a numeric axis has ticks between the two runs' values.
    axis = page.locator(".y-axis").filter(has_text="outer_lr")
    axis.get_by_text(re.compile(r"^700(\.0*)?$")).wait_for(state="attached")

    page.goto(f"{server}#/models")
    for method in ("bome", "itd"):
        model = page.get_by_role("row").filter(has_text=f"{results.spec.id[:8]}-{method}")
        model.get_by_text("Version 2").wait_for()

    page.goto(f"{server}{winners_page.lstrip('/')}/artifacts/report/index.html")
    assert page.frame_locator("iframe").locator("h1").inner_text() == results.spec.name
    assert all(url.startswith((server, "data:", "blob:")) for url in page.fetched)
