"""The report's one page. It has no script, and its policy forbids the browser to fetch anything."""

from collections.abc import Sequence
from html import escape
from importlib.resources import files
from pathlib import PurePosixPath
from string import Template

from bisweep.orchestrator.analysis.verdict import Verdict
from bisweep.orchestrator.report.items import Chapter, Picture, ReportItem, Section
from bisweep.orchestrator.report.tables.table import ReportTable

#: Three one-column figures fit across the page.
_PIXELS_PER_INCH = 118


def page(name: str, banner: str, verdict: Verdict, chapters: Sequence[Chapter], linked: bool) -> str:
    """`linked`: whether the page will lie beside its items' files, and can link to them."""
    template = Template(files(__package__).joinpath("page.html").read_text(encoding="utf-8"))
    several = len(chapters) > 1
    headings = [each.heading for each in (chapters if several else chapters[0].sections)]
    parts = [_chapter(each, linked) for each in chapters] if several else _sections(chapters[0], linked, "h2")
    return template.substitute(
        name=escape(name),
        banner=f'<p class="unfinished">{escape(banner)}</p>' if banner else "",
        verdict="\n".join(f"<p>{escape(line)}</p>" for line in verdict.text.splitlines()),
        contents=" ".join(
            f'<a href="#part{place}">{escape(text)}</a>' for place, text in enumerate(headings)
        ),
        parts="\n".join(f'<div id="part{place}">{part}</div>' for place, part in enumerate(parts)),
    )


def _chapter(chapter: Chapter, linked: bool) -> str:
    return f"<h2>{escape(chapter.heading)}</h2>\n" + "\n".join(_sections(chapter, linked, "h3"))


def _sections(chapter: Chapter, linked: bool, tag: str) -> list[str]:
    parts = [_section(each, chapter.prefix, linked, tag) for each in chapter.sections]
    facts = "\n".join(
        f"<dt>{name}</dt><dd>{escape(text)}</dd>" for name, text in chapter.facts.items() if text
    )
    return [*parts, f"<{tag}>How it was made</{tag}>\n<dl>{facts}</dl>"] if facts else parts


def _section(section: Section, prefix: str, linked: bool, tag: str) -> str:
    note = f'<p class="note">{escape(section.note)}</p>' if section.note else ""
    warnings = "".join(f'<p class="warning">Warning: {escape(warning)}.</p>' for warning in section.warnings)
    figures = "\n".join(_figure(item, prefix, linked) for item in section.items)
    return f"<{tag}>{escape(section.heading)}</{tag}>{note}\n<section>\n{figures}\n</section>{warnings}"


def _figure(item: ReportItem, prefix: str, linked: bool) -> str:
    paths = item.files() if linked else ()
    links = "".join(f' <a href="{prefix}{path}">{PurePosixPath(path).suffix[1:]}</a>' for path in paths)
    caption = f"<figcaption>{escape(item.caption)}{links}</figcaption>"
    if isinstance(item, Picture):
        width = round(item.inches * _PIXELS_PER_INCH)
        return f'<figure style="width: {width}px">{item.html()}{caption}</figure>'
    if isinstance(item, ReportTable):
        place = "beside" if item.stem == "ranking" else "wide"
        return f'<figure class="{place}">{caption}{item.html(prefix)}</figure>'
    return f'<figure class="wide">{caption}{item.html()}</figure>'
