"""A report's page, as a user meets it in a browser."""

import pytest

from bisweep.orchestrator import Results
from bisweep.orchestrator.report import write, writer
from bisweep.orchestrator.store.folder import read_spec

#: As MLflow's artifact viewer shows a page.
SANDBOX = """text => {
  const frame = document.createElement("iframe");
  Object.assign(frame, { sandbox: "allow-scripts", width: 900, height: 500 });
  frame.src = URL.createObjectURL(new Blob([text], { type: "text/html" }));
  document.body.append(frame);
}"""


@pytest.fixture
def page(page):
    """It must end with no error in its console, as a script that the page's policy blocked would leave."""
    errors = []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: errors.append(message.text) if message.type == "error" else None)
    yield page
    assert errors == []


def first_chart(page):
    """The first chart, once all are drawn."""
    page.locator(".chart").last.locator(".legend").wait_for()
    return page.locator(".chart").first


def test_the_page_is_attached_to_each_winners_first_run_and_adds_no_run(reported, tracked, digits_sweep):
    client, runs = tracked(reported)
    assert len(runs) == len(Results(reported).runs)
    having = {
        run.data.tags["bisweep.key"] for run in runs if client.list_artifacts(run.info.run_id, "report")
    }
    assert having == {Results(reported).finals(method)[0].key for method in ("bome", "itd")}
    assert not list(digits_sweep.out.rglob("index.html"))  # the copy's report stays in the copy


def test_the_report_shows_the_sweeps_figures_and_fetches_nothing(page, reported, digits_sweep):
    location = (reported / "report" / "index.html").as_uri()
    page.goto(location)
    first_chart(page)
    assert page.locator("h1").inner_text() == read_spec(reported).name
    assert all(page.locator("img").evaluate_all("images => images.map(image => image.naturalWidth)"))
    assert (
        page.locator("figure a[href$='.pdf']").count()
        == len(list(reported.glob("report/figures/*.pdf")))
        >= 12
    )
    assert page.get_by_alt_text("from BOME on seed 0").is_visible()

    name, _, accuracy, *_ = page.locator("#results tr").nth(1).locator("td").all_inner_texts()
    expected = 100 * digits_sweep.json["winners"][name.lower()]["test"]["accuracy"]["mean"]
    assert float(accuracy.split()[0]) == pytest.approx(expected, abs=0.05)
    assert [url for url in page.fetched if not url.startswith("data:")] == [location]
    assert page.locator("#verdict").inner_text().startswith("On cleaning-digits, ")


def test_a_curve_can_be_hidden_read_zoomed_and_drawn_against_seconds(page, reported):
    page.goto((reported / "report" / "index.html").as_uri())
    chart = first_chart(page)
    lines, ticks = chart.locator(".scatterlayer .trace"), chart.locator(".xtick")
    drawn = lines.count()
    chart.locator(".legend .traces").filter(has_text="ITD").click()
    lines.nth(drawn - 1).wait_for(state="detached")
    left = lines.count()

    chart.get_by_label("seconds").check()
    chart.locator(".xtitle").get_by_text("seconds").wait_for()
    assert lines.count() == left
    chart.get_by_label("outer steps").check()
    chart.locator(".xtitle").get_by_text("outer steps").wait_for()

    chart.locator(".point").nth(2).hover(force=True)
    assert chart.locator(".hovertext").text_content().startswith("BOME0.")
    assert " ± " in chart.locator(".hovertext").text_content()

    before, box = ticks.all_text_contents(), chart.locator(".nsewdrag").bounding_box()
    page.mouse.move(box["x"] + 40, box["y"] + 40)
    page.mouse.down()
    page.mouse.move(box["x"] + 140, box["y"] + 140, steps=3)
    page.mouse.up()
    ticks.get_by_text(before[-1], exact=True).wait_for(state="detached")


def test_tables_sort_and_a_phone_keeps_the_names_and_the_verdicts_score(page, reported):
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto((reported / "report" / "index.html").as_uri())
    first_chart(page)
    assert page.evaluate("document.documentElement.scrollWidth") == 390
    table = page.locator("#results")
    heading, name = table.locator("th").nth(1), table.locator("td").first
    assert heading.inner_text() == "test loss"
    assert heading.bounding_box()["x"] + heading.bounding_box()["width"] < 390

    def losses():
        return [float(text.split()[0]) for text in table.locator("td:nth-child(2)").all_inner_texts()]

    first = losses()
    for expected in (sorted(first), sorted(first, reverse=True), first):
        heading.click()
        assert losses() == expected
    assert first != sorted(first)

    place = name.bounding_box()["x"]
    assert table.evaluate(
        "table => { table.parentNode.scrollLeft = 999; return table.parentNode.scrollLeft }"
    )
    assert name.bounding_box()["x"] == pytest.approx(place, abs=1)


def test_in_a_sandbox_the_contents_lead_somewhere_and_names_stay_text(page, hostile, unrendered, monkeypatch):
    attached = []
    monkeypatch.setattr(writer, "attach", lambda store, keys, text: attached.append(text) or [])
    page.goto(write(hostile.folder)[1].as_uri())
    page.evaluate(SANDBOX, attached[0])
    frame = page.frame_locator("iframe")
    assert first_chart(frame).locator(".legendtext").all_text_contents() == list(hostile.spec.groups)
    assert frame.locator("a:not([href^='#'])[href]").count() == 0
    frame.get_by_role("link", name="Reproduce").click()
    assert (
        0
        <= frame.get_by_role("heading", name="Reproduce").evaluate("h => h.getBoundingClientRect().bottom")
        < 100
    )
