"""Gives the captions and notes of a report, whose words are all in `templates/captions.txt`."""

from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

#: For all but the page. A caption is plain text, which each format then escapes in its own way.
TEXT_TEMPLATES = Environment(
    loader=PackageLoader(__package__), undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)


def caption(name: str, *arguments: Any) -> str:
    """Call the macro of this name, and return its text as one line."""
    return " ".join(getattr(TEXT_TEMPLATES.get_template("captions.txt").module, name)(*arguments).split())
