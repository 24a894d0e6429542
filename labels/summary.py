"""Findings as the columns that are written and the summary that is printed."""

from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa

from bisweep.labels.cleaner import Findings
from bisweep.labels.encoding.dataset import Dataset
from bisweep.labels.options import ADDED_COLUMNS
from bisweep.labels.reading.table import some

VERDICT = """Flagged {flagged:,} of {rows:,} rows. Wrote {out}.
An estimated {wrong_share:.1%} of the labels are wrong (plausibly {0:.1%} to {1:.1%})."""


def added_columns(findings: Findings, data: Dataset) -> dict[str, pa.Array]:
    labels = findings.suggested_label.tolist()
    try:
        suggested = pa.array(labels, data.classes.as_given.type)
    except (pa.ArrowException, OverflowError):
        # A class that only the trusted table has may be of another type.
        suggested = pa.array(map(str, labels), pa.string())
    # Significant digits, not decimals, so that the least suspect rows keep their order.
    suspicion = [float(f"{value:.9g}") for value in findings.suspicion]
    return dict(zip(ADDED_COLUMNS, (pa.array(suspicion), pa.array(findings.flagged), suggested), strict=True))


def as_json(findings: Findings, trusted_rows: int, out: Path) -> dict[str, Any]:
    return {
        "format": 1,
        "out": str(out),
        "rows": len(findings.flagged),
        "trusted_rows": trusted_rows,
        "flagged": int(findings.flagged.sum()),
        "wrong_share": findings.wrong_share,
        "wrong_share_interval": findings.wrong_share_interval,
        "systematic": findings.systematic,
        "classes": findings.by_class.reset_index().to_dict("records"),
        "columns": [asdict(column) for column in findings.columns],
        "sweep": findings.sweep,
        "notes": list(findings.notes),
    }


def as_text(summary: dict[str, Any]) -> str:
    lines = ["Columns"]
    uses = sorted(summary["columns"], key=lambda column: (column["use"], column["detail"]))
    for (use, detail), same in groupby(uses, key=lambda column: (column["use"], column["detail"])):
        columns = list(same)
        filled = sum(column["filled"] for column in columns)
        how = [detail] * bool(detail) + [f"{filled:,} missing cell(s) filled"] * bool(filled)
        use = "left out, as an identifier" if use == "identifier" else use
        listed = some(column["name"] for column in columns)
        lines.append(f"  {use}: {listed}" + (f" ({'; '.join(how)})" if how else ""))

    classes = pd.DataFrame(summary["classes"]).set_axis(["Given label", "rows", "flagged", "wrong"], axis=1)
    forms = [lambda label: some([label]), "{:,}".format, "{:,}".format, "{:.1%} (estimated)".format]
    lines += ["", classes.to_string(index=False, formatters=forms, col_space=9), "", *summary["notes"]]
    return "\n".join([*lines, VERDICT.format(*summary["wrong_share_interval"], **summary)])
