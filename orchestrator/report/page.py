"""Renders the report's one page, which holds all that it needs and may fetch nothing."""

import base64
import gzip
import hashlib
from functools import cache
from importlib.resources import files
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from plotly.offline import get_plotlyjs

from bisweep.search_spaces.method_space import show

_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True
)
_TEMPLATES.filters["setting"] = show
_TEMPLATES.tests["a"] = lambda item, kind: type(item).__name__ == kind


def page(**contents: Any) -> str:
    """Fill `templates/page.html`, whose first lines say what it takes."""
    return _TEMPLATES.get_template("page.html").render(**contents, **_scripts())


@cache
def _scripts() -> dict[str, Any]:
    """Return the page's two scripts, and the hashes by which its policy lets them, and no other, run."""
    ours, plotly = files(__package__).joinpath("templates/page.js").read_text("utf-8"), get_plotlyjs()
    digests = [hashlib.sha256(script.encode()).digest() for script in (ours, plotly)]
    return {
        "script": ours,
        # MLflow keeps a copy of the page with each winner, and this saves 3 MB on each.
        "plotly": base64.b64encode(gzip.compress(plotly.encode(), compresslevel=5, mtime=0)).decode(),
        "hashes": [base64.b64encode(digest).decode() for digest in digests],
    }
