"""The report's one page. It has no script, and its policy forbids the browser to fetch anything."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePosixPath
from string import Template

from bisweep.orchestrator.report.data import Findings
from bisweep.orchestrator.report.exhibits import Listing, Picture, Section, Table
from bisweep.search_spaces.method_space import show

#: Three one-column figures fit across the page.
_PIXELS_PER_INCH = 118


def page(findings: Findings, sections: Sequence[Section], linked: bool) -> str:
    """`linked`: whether the page will lie beside its exhibits' files, and can link to them."""
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    return template.substitute(
        name=escape(findings.results.manifest.name),
        banner=f'<p class="unfinished">{escape(findings.unfinished)}</p>' if findings.unfinished else "",
        facts="\n".join(
            f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in _facts(findings).items() if text
        ),
        sections="\n".join(_section(section, linked) for section in sections),
    )


def _facts(findings: Findings) -> dict[str, str]:
    plan = findings.plan
    settings = ", ".join(f"{name} = {show(value)}" for name, value in plan["task_settings"].items())
    made_with: dict[str, dict[str, None]] = {}
    for run in findings.results.runs:
        for name, value in run.provenance.items():
            made_with.setdefault(name, {})[value] = None
    software = (name for name in made_with if name.startswith("version.") or name == "commit")
    return {
        "Task": plan["task"] + (f" ({settings})" if settings else ""),
        "Search": f"{plan['search']}, over the space {plan['space']}, on seed 0; "
        f"{plan['budget'] or 'one pass'} a trial; {'pruned' if plan['prune'] else 'not pruned'}",
        "Selection": f"the {'highest' if plan['maximise'] else 'lowest'} {plan['criterion']}"
        + (f", for each {plan['by']}" if plan["by"] else "")
        + f". Only winners and controls see test, on {plan['seeds']} seed{'s' * (plan['seeds'] != 1)}",
        "Devices": ", ".join(made_with.get("device", ())),
        "Software": ", ".join(
            f"{name.removeprefix('version.')} {' / '.join(made_with[name])}" for name in software
        ),
        "Data checksum": findings.results.manifest.data_checksum,
    }


def _section(section: Section, linked: bool) -> str:
    warnings = "".join(f'<p class="warning">Warning: {escape(warning)}.</p>' for warning in section.warnings)
    figures = "\n".join(_figure(exhibit, linked) for exhibit in section.exhibits)
    return f"<h2>{escape(section.heading)}</h2>\n<section>\n{figures}\n</section>{warnings}"


def _figure(exhibit: Table | Picture | Listing, linked: bool) -> str:
    paths = exhibit.files() if linked else ()
    links = "".join(f' <a href="{path}">{PurePosixPath(path).suffix[1:]}</a>' for path in paths)
    width = f"{exhibit.inches * _PIXELS_PER_INCH:.0f}px" if isinstance(exhibit, Picture) else "100%"
    caption = f"<figcaption>{escape(exhibit.caption)}{links}</figcaption>"
    inside = exhibit.html() + caption if isinstance(exhibit, Picture) else caption + exhibit.html()
    return f'<figure style="width: {width}">{inside}</figure>'
