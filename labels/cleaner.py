"""Finds the wrong labels in a table."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch

from bisweep.errors import UnknownName, UsageError
from bisweep.labels.encoding.columns import Column
from bisweep.labels.encoding.dataset import Dataset, encode
from bisweep.labels.options import ADDED_COLUMNS, COLUMN_OPTIONS, ReadingOptions
from bisweep.labels.reading.table import InputTable, check_size, from_frame
from bisweep.labels.scoring.judge import Diagnosis, judge

OPTIONS = (*COLUMN_OPTIONS, "missing", "exact_labels", "absent_classes", "decimal")
ARRAY_LABEL = "(label)"
#: An interval that reaches this far above the estimate gets a warning.
WIDE = 0.2


@dataclass(frozen=True)
class Findings:
    """What `clean` found. The first three have one entry for each input row, in order."""

    #: The estimated probability that the row's label is wrong.
    suspicion: np.ndarray
    #: Whether it is more likely wrong than right.
    flagged: np.ndarray
    #: The likeliest other class for a flagged row; else the label as given.
    suggested_label: np.ndarray
    #: By given label: `rows`, `flagged`, and `wrong_share`, the estimated share of wrong labels.
    by_class: pd.DataFrame
    #: How each column was used.
    columns: Sequence[Column]
    #: Warnings about the table and the estimate.
    notes: Sequence[str]
    #: None: no sweep is run.
    sweep: dict[str, Any] | None = None
    #: The input with the three columns added, if it was a DataFrame.
    table: pd.DataFrame | None = None
    _: KW_ONLY
    #: The range of `wrong_share` that the evidence allows.
    wrong_share_interval: tuple[float, float] = (0.0, 1.0)
    #: Whether the trusted rows contradict what the doubtful ones teach.
    systematic: bool = False

    @property
    def wrong_share(self) -> float:
        return float(np.average(self.by_class["wrong_share"], weights=self.by_class["rows"]))


def clean(
    data: Any, label: Any, trusted: Any = None, trusted_labels: Any = None, *, seed: int = 0, **options: Any
) -> Findings:
    """Rank a table's rows by how likely their labels are wrong. The inputs are not changed.

    Args:
        data: A DataFrame or an array.
        label: The name of a column, or else the labels themselves, which pair with rows by position.
        trusted: Rows whose labels someone has checked, in the same form as `data`.
        trusted_labels: Their labels, if `label` is not a column's name.
        seed: Fixes the sampling inside the models.
        **options: Those of `bisweep clean` that are not about files, such as `exclude`.
    """
    for name in options.keys() - set(OPTIONS):
        raise UnknownName("option", name, OPTIONS)
    for name in options.keys() & {*COLUMN_OPTIONS, "missing"}:
        values = options[name]
        options[name] = [str(each) for each in (values if pd.api.types.is_list_like(values) else [values])]
    is_name = isinstance(label, Hashable) and not pd.api.types.is_list_like(label)
    if (trusted_labels is not None) != (trusted is not None and not is_name):
        raise UsageError("trusted_labels goes with trusted, when label is not a column's name.")

    doubtful = _table("data", data, None if is_name else label)
    sure = None if trusted is None else _table("trusted", trusted, trusted_labels)
    doubtful.check_names_free()
    dataset = encode(doubtful, sure, str(label) if is_name else ARRAY_LABEL, ReadingOptions(**options))
    findings = find(dataset, seed)
    if not isinstance(data, pd.DataFrame):
        return findings
    return replace(findings, table=data.assign(**{name: getattr(findings, name) for name in ADDED_COLUMNS}))


def _untensored(values: Any) -> Any:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else values


def _table(source: str, data: Any, labels: Any) -> InputTable:
    if not isinstance(data, pd.DataFrame):
        if scipy.sparse.issparse(data):
            check_size(source, *data.shape)
            data = data.toarray()
        array = np.asarray(_untensored(data))
        if array.ndim < 2:
            raise UsageError(f"{source} must be a DataFrame, or an array of rows and columns.")
        data = pd.DataFrame(array.reshape(len(array), math.prod(array.shape[1:])), copy=False)
    table = from_frame(source, data)
    if labels is None:
        return table
    labels = _untensored(labels)
    if np.shape(labels) != (len(data),):
        raise UsageError(f"{source} has {len(data)} rows, but its labels have shape {np.shape(labels)}.")
    column = from_frame(source, pd.Series(labels).to_frame()).cells.column(0)
    return InputTable(source, table.cells.append_column(ARRAY_LABEL, column))


def find(data: Dataset, seed: int) -> Findings:
    if not 0 <= seed < 2**32:
        raise UsageError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
    classes, given, diagnosis = data.classes, data.classes.given, judge(data, seed)
    others, labelled = diagnosis.posterior.numpy(), given >= 0
    others[labelled, given[labelled]] = 0
    suspicion = np.where(labelled, others.sum(axis=1).clip(max=1), 1.0)
    flagged = suspicion > 0.5
    suggested = np.array(classes.as_given.to_pylist(), dtype=object)
    suggested[flagged] = np.array(classes.names, dtype=object)[others.argmax(axis=1)[flagged]]
    if len({type(name) for name in classes.names}) == 1 and not isinstance(classes.names[0], str):
        suggested = pd.Series(suggested).infer_objects().to_numpy()

    judged = pd.DataFrame({"suspicion": suspicion, "flags": flagged})[labelled].groupby(given[labelled])
    by_class = judged.agg(rows=("flags", "size"), flagged=("flags", "sum"), wrong_share=("suspicion", "mean"))
    by_class.index = pd.Index([classes.names[place] for place in by_class.index], name="label")
    notes = [*data.notes, *_caveats(data, diagnosis, suspicion[labelled].mean())]
    findings = Findings(suspicion, flagged, suggested, by_class, data.columns, notes)
    return replace(findings, wrong_share_interval=diagnosis.interval, systematic=diagnosis.systematic)


def _caveats(data: Dataset, diagnosis: Diagnosis, share: float) -> Iterator[str]:
    classes = data.classes
    if diagnosis.systematic:
        yield (
            "The mistakes are systematic: the trusted rows contradict what the other labels teach, so the "
            "flags follow the trusted rows. More trusted rows would make the flags more exact."
        )
    if not len(classes.trusted):
        yield (
            "With no trusted rows the result is weaker: it cannot see systematic mistakes, such as those of "
            "a rule or a model, so the true share may be far above the interval. --trusted adds checked rows."
        )
    elif not classes.all_trusted:
        yield "A class has no trusted rows, so the result is weaker: it cannot see systematic mistakes."
    elif not diagnosis.systematic and diagnosis.interval[1] > share + WIDE:
        yield (
            "Many more labels may be wrong than are flagged: mistakes that look right to the models cannot "
            "be ruled out. To settle it, check a random sample of this table's rows and pass it as --trusted."
        )
    checked = classes.trusted if len(classes.trusted) else classes.given[data.in_doubt]
    commonest = np.bincount(checked).max() / len(checked)
    if 1 - diagnosis.accuracy > 0.8 * (1 - commonest):
        yield (
            f"The columns say little about the label (held-out accuracy {diagnosis.accuracy:.0%}, against "
            f"{commonest:.0%} for always naming the commonest class), so do not rely on these figures."
        )
