"""Finds the wrong labels in a table."""

import logging
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
import scipy.sparse
import torch
from pandas.api.types import is_list_like

from bisweep.errors import UnknownName, UsageError
from bisweep.labels.encoding.columns import Column
from bisweep.labels.encoding.dataset import Dataset, encode
from bisweep.labels.options import ADDED_COLUMNS, COLUMN_OPTIONS, FORMER_LABEL, ReadingOptions
from bisweep.labels.reading.table import InputTable, check_size, from_frame
from bisweep.labels.scoring.judge import Judgement

OPTIONS = (*COLUMN_OPTIONS, "missing", "exact_labels", "absent_classes", "decimal")
ARRAY_LABEL = "(label)"
#: With no estimate, the share of the disputed rows that is flagged, and the size of the sample to check.
FLAGGED_IN_DOUBT, SAMPLE_ROWS = 1 / 30, 200

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Findings:
    """What `clean` found: the three added columns, and the summary's entries under their names in JSON."""

    suspicion: np.ndarray
    flagged: np.ndarray
    suggested_label: np.ndarray
    #: None if the evidence cannot tell a clean table from a dirty one.
    wrong_share: float | None
    wrong_share_interval: tuple[float, float]
    #: Where there is no estimate, the positions of the random rows whose checking would give one.
    sample: np.ndarray
    systematic: bool
    #: By given label: `rows`, `flagged` and `wrong_share`.
    by_class: pd.DataFrame
    columns: Sequence[Column]
    notes: Sequence[str]
    #: The input with the three columns added, if it was a DataFrame.
    table: pd.DataFrame | None = None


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
    if unknown := options.keys() - set(OPTIONS):
        raise UnknownName("option", min(unknown), OPTIONS)
    for name in options.keys() & {*COLUMN_OPTIONS, "missing"}:
        options[name] = [*map(str, options[name] if is_list_like(options[name]) else [options[name]])]
    is_name = isinstance(label, Hashable) and not is_list_like(label)
    if (trusted_labels is not None) != (trusted is not None and not is_name):
        raise UsageError("trusted_labels goes with trusted, when label is not a column's name.")

    doubtful = _table("data", data, None if is_name else label)
    sure = None if trusted is None else _table("trusted", trusted, trusted_labels)
    doubtful.check_names_free()
    dataset = encode(doubtful, sure, str(label) if is_name else ARRAY_LABEL, ReadingOptions(**options))
    findings = find(dataset, seed)
    for note in findings.notes:
        logger.log(logging.WARNING if findings.wrong_share is None else logging.INFO, note)
    if not isinstance(data, pd.DataFrame):
        return findings
    return replace(findings, table=data.copy().assign(**{key: vars(findings)[key] for key in ADDED_COLUMNS}))


def _table(source: str, data: Any, labels: Any) -> InputTable:
    data, labels = (part.numpy(force=True) if torch.is_tensor(part) else part for part in (data, labels))
    if scipy.sparse.issparse(data):
        check_size(source, *data.shape)
        data = data.toarray()
    if not isinstance(data, pd.DataFrame):
        if (array := np.asarray(data)).ndim < 2:
            raise UsageError(f"{source} must be a DataFrame, or an array of rows and columns.")
        data = pd.DataFrame(array.reshape(len(array), np.prod(array.shape[1:])), copy=False)
    if labels is not None and np.shape(labels) != (len(data),):
        raise UsageError(f"{source} has {len(data)} rows, but its labels have shape {np.shape(labels)}.")
    added = {} if labels is None else {ARRAY_LABEL: pd.Series(labels).array}
    return from_frame(source, data.assign(**added))


def find(data: Dataset, seed: int) -> Findings:
    if not 0 <= seed < 2**32:
        raise UsageError(f"--seed must be from 0 to {2**32 - 1}, not {seed}.")
    classes, given, judgement = data.classes, data.classes.given, Judgement(data, seed)
    labelled, sample = given >= 0, data.in_doubt[:0]
    others, prior = (judgement.of_table(tensor).numpy() for tensor in (judgement.posterior, judgement.prior))
    others[labelled, given[labelled]] = 0
    suspicion = np.where(labelled, others.sum(axis=1).clip(max=1), 1.0)
    if not judgement.decided:
        # Rank by how far the models prefer another class, which holds even if the labels know nothing.
        doubt = 1 - prior[np.arange(len(given)), given] / (prior.max(axis=1) + 1e-30)
        disputed = doubt[data.in_doubt][doubt[data.in_doubt] > 0]
        bar = max(np.quantile(disputed, 1 - FLAGGED_IN_DOUBT), 0.5) if len(disputed) else 1
        suspicion = np.maximum(suspicion, doubt / bar / 2)
        # A stream of its own, or it might retrace a shuffle that chose the user's rows.
        shuffled = np.random.default_rng([seed, len(given)]).permutation(data.in_doubt)
        sample = np.sort(shuffled[: min(SAMPLE_ROWS, len(shuffled) // 2)]) if len(shuffled) >= 20 else sample
    flagged = suspicion > 0.5
    suggested = np.array(classes.as_given.to_pylist(), dtype=object)
    suggested[flagged] = np.array(classes.names, dtype=object)[others.argmax(axis=1)[flagged]]
    if len({type(name) for name in classes.names}) == 1 and not isinstance(classes.names[0], str):
        suggested = pd.Series(suggested).infer_objects().to_numpy()

    judged = pd.DataFrame({"wrong": suspicion if judgement.decided else np.nan, "flags": flagged})[labelled]
    by_label = judged.groupby(given[labelled])
    by_class = by_label.agg(rows=("flags", "size"), flagged=("flags", "sum"), wrong_share=("wrong", "mean"))
    by_class.index = pd.Index([classes.names[place] for place in by_class.index], name="label")
    share = float(judged["wrong"].mean()) if judgement.decided else None
    estimate = share, judgement.interval, sample, judgement.systematic
    notes = [*data.notes, *_caveats(judgement)]
    return Findings(suspicion, flagged, suggested, *estimate, by_class, data.columns, notes)


def _caveats(judgement: Judgement) -> list[str]:
    lack = "The trusted rows are no random sample" if judgement.trusted.any() else "There are no trusted rows"
    lack = "A class has no trusted rows" if judgement.random_pairs or judgement.sample.any() else lack
    applies = {
        f"{lack}, so the result is weaker: it cannot see systematic mistakes, such as those of a rule or "
        "a model. Pass a checked random sample of the table as --trusted.": not judgement.anchored,
        "The evidence cannot tell a clean table from a dirty one. The rows that the models dispute rank "
        "first, but many more labels may be wrong than are flagged.": not judgement.decided,
        "All checked rows agree with the table. If you corrected them there too, mistakes may be missed: "
        f"give their old labels in a column {FORMER_LABEL!r} of the trusted rows.": judgement.agreeing.any(),
        "The mistakes are systematic: the trusted rows contradict what the other labels teach, so the flags "
        "follow the trusted rows. More of them would make the flags more exact.": judgement.systematic,
        f"The columns say little about the label (held-out accuracy {judgement.accuracy:.0%}, against "
        f"{judgement.commonest:.0%} for the commonest class), so do not rely on the flags.": judgement.weak,
    }
    return [note for note, holds in applies.items() if holds]
