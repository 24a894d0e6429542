"""Builds the manual: `sphinx-build docs site`."""

import sys
from pathlib import Path

import bisweep

sys.path.append(str(Path(__file__).parent))

project, release = "bisweep", bisweep.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "generated"]
myst_heading_anchors = 3
myst_enable_extensions = ["html_image"]
default_role = "code"

autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"

html_theme, html_title = "furo", f"bisweep {release}"
html_show_copyright = html_show_sourcelink = False
