"""Findings as the columns that are written and the summary that is printed."""

from dataclasses import asdict
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from bisweep.labels.cleaner import Findings
from bisweep.labels.encoding.dataset import Dataset
from bisweep.labels.options import ADDED_COLUMNS
from bisweep.labels.reading.table import some

ESTIMATE = "An estimated {wrong_share:.1%} of the labels are wrong (plausibly {0:.1%} to {1:.1%})."
RANGE = "There is no estimate: anything from {0:.0%} to {1:.0%} of the labels may be wrong."
NEXT_STEP = "\nTo settle it, correct the labels in {sample}, a random sample, and pass it as --trusted."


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


def as_json(findings: Findings, trusted_rows: int, out: Path, sample: Path | None) -> dict[str, Any]:
    return {
        "format": 1,
        "out": str(out),
        "sample": sample and str(sample),
        "rows": len(findings.flagged),
        "trusted_rows": trusted_rows,
        "flagged": int(findings.flagged.sum()),
        "wrong_share": findings.wrong_share,
        "wrong_share_interval": findings.wrong_share_interval,
        "systematic": findings.systematic,
        "classes": findings.by_class.reset_index().replace({np.nan: None}).to_dict("records"),
        "columns": [asdict(column) for column in findings.columns],
        "sweep": None,
        "notes": list(findings.notes),
    }


def as_text(summary: dict[str, Any]) -> str:
    lines = ["Columns"]
    for (use, detail), columns in pd.DataFrame(summary["columns"]).groupby(["use", "detail"]):
        filled = columns["filled"].sum()
        how = "; ".join(filter(None, [detail, filled and f"{filled:,} missing cell(s) filled"]))
        use = "left out, as an identifier" if use == "identifier" else use
        lines.append(f"  {use}: {some(columns['name'])}" + (f" ({how})" if how else ""))

    classes = pd.DataFrame(summary["classes"]).set_axis(["Given label", "rows", "flagged", "wrong"], axis=1)
    forms = {"Given label": lambda label: some([label]), "wrong": "{:.1%} (estimated)".format}
    lines += ["", classes.dropna(axis=1).to_string(index=False, formatters=forms, col_space=9), ""]
    verdict = RANGE if summary["wrong_share"] is None else ESTIMATE
    ending = "Flagged {flagged:,} of {rows:,} rows. Wrote {out}.\n" + verdict
    ending += NEXT_STEP if summary["sample"] else ""
    return "\n".join([*lines, *summary["notes"], ending.format(*summary["wrong_share_interval"], **summary)])
