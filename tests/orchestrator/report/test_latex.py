import re
import shutil
import subprocess
from pathlib import Path

import pytest

from bisweep.orchestrator.report import markup, write
from bisweep.orchestrator.report.tables.cells import Cell
from bisweep.orchestrator.report.tables.table import ReportTable

MANUAL = Path(__file__).parents[3] / "docs/report.md"
needs_latex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="pdflatex is not installed")


def assert_fit(tables, folder):
    """Compiles each table in the manual's own snippet, on a page of 6.75 by 9 inches."""
    (snippet,) = re.findall("```latex\n(.*?)```", MANUAL.read_text(encoding="utf-8"), re.S)
    packages, float_ = snippet.split("\n...\n")
    lines = [r"\documentclass{article}", packages, r"\textwidth=6.75in \textheight=9in \begin{document}"]
    for number, text in enumerate(tables):
        (folder / f"{number}.tex").write_bytes(text)
        lines += [float_.replace("report/tables/results", str(number)), r"\clearpage"]
    (folder / "paper.tex").write_text("\n".join([*lines, r"\end{document}"]), encoding="utf-8")
    command = ["pdflatex", "-halt-on-error", "-interaction=nonstopmode", "-draftmode", "paper.tex"]
    compiled = subprocess.run(command, cwd=folder, capture_output=True, text=True, errors="replace")
    assert compiled.returncode == 0, compiled.stdout
    assert not re.search("Overfull|Float too large", compiled.stdout), compiled.stdout


def test_latex_escapes():
    assert markup.latex("=A1+<b>&_5%$\\x$") == r"=A1+\textless{}b\textgreater{}\&\_5\%\$\textbackslash{}x\$"
    assert markup.latex("[η]\n--") == r"{[}$\eta$] -{}-"


@needs_latex
def test_every_table_of_a_report_compiles_and_fits_the_page(hostile, swept, unrendered, tmp_path):
    small = {"methods": ["bome", "itd"], "cost": 15.0, "trials": 1, "searches": 2, "seeds": 2}
    swept(tmp_path / "real", "cleaning-digits", comparing=True, **small)
    files = write([hostile.folder, tmp_path / "real"], out=tmp_path / "both")
    tables = [path.read_bytes() for path in files if path.suffix == ".tex"]
    assert len(tables) >= 18
    assert_fit(tables, tmp_path)


@needs_latex
@pytest.mark.parametrize(
    "name", ["W" * 90, "method[inner_steps=10,momentum=0.9], v frozen", "mmm%@" * 9, "i"]
)
def test_a_table_too_wide_and_too_long_is_cut_up_and_loses_nothing(name, tmp_path):
    numbers = [
        [Cell(f"−{row}.{place:03} ± 1.0e-05", {"": 1}, row == 3) for place in range(9)] for row in range(40)
    ]
    rows = [[name, *cells, f"{name} = 0.0123, " * 3] for cells in numbers]
    files = ReportTable("wide", "", ["method", *[f"test {name} (%)"] * 9, "settings"], rows).files()
    tables = [text for path, text in files.items() if path.endswith(".tex")]
    assert {"tables/wide.tex", "tables/wide-2.tex"} <= files.keys()
    assert len(set(re.findall(rb"\d+\.00\d", b"".join(tables)))) == 40 * 9
    assert_fit(tables, tmp_path)


@needs_latex
def test_a_table_a_little_too_wide_is_set_smaller_in_one_piece(tmp_path):
    def table(columns):
        row = ["bome", *[Cell("0.12", {"": 1}, False)] * columns]
        return ReportTable("wide", "", ["method", *["loss"] * columns], [row]).files()["tables/wide.tex"]

    tables = [table(columns) for columns in range(14, 24)]
    settings = [(text.count(rb"\begin{tabular}"), rb"\footnotesize" in text) for text in tables]
    assert list(dict.fromkeys(settings)) == [(1, False), (1, True), (2, False)]
    assert_fit(tables, tmp_path)
