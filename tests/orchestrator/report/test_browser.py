"""A real sweep's report, as a user meets it."""

import shutil

import pytest

from bisweep.orchestrator.store.folder import read_spec


@pytest.fixture(scope="module")
def reported(command, digits_sweep, tmp_path_factory):
    out = shutil.copytree(digits_sweep.out, tmp_path_factory.mktemp("reported") / digits_sweep.out.name)
    result = command("report", out, "--json")
    assert "warning" not in result.stderr
    assert result.json["files"][0] == str(out / "report" / "index.html")
    return out


def test_the_report_shows_the_sweeps_figures_and_fetches_nothing(page, reported, digits_sweep):
    location = (reported / "report" / "index.html").as_uri()
    page.goto(location)
    assert page.locator("h1").inner_text() == read_spec(reported).name
    widths = page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)")
    assert len(widths) == len(list(reported.glob("report/figures/*.pdf"))) >= 12
    assert all(widths)
    assert page.get_by_alt_text("from BOME on seed 0").is_visible()

    name, _, accuracy, *_ = page.locator("#results tr").nth(1).locator("td").all_inner_texts()
    expected = 100 * digits_sweep.json["winners"][name.lower()]["test"]["accuracy"]["mean"]
    assert float(accuracy.split()[0]) == pytest.approx(expected, abs=0.05)
    assert [url for url in page.fetched if not url.startswith("data:")] == [location]

    assert page.locator("#verdict").inner_text().startswith("On cleaning-digits, ")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") == 390
