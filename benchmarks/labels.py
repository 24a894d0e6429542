"""`bisweep clean` beside cleanlab, a plain regression and tuned hyper-cleaning; and its time and memory.

python benchmarks/labels.py quality [SET ...] [--data FOLDER] [--trusted KIND]  # needs the `benchmark` extra
python benchmarks/labels.py bilevel [SET ...] --data FOLDER
python benchmarks/labels.py scale [ROWS ...]
"""

import argparse
import os
import subprocess
import sys
import tempfile
import warnings
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.csv
import torch
from label_sets import IMAGE_SETS, REAL_SETS, TABLE_SETS, Sample, corrupt, images, redrawn
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, precision_recall_curve, roc_auc_score
from sklearn.model_selection import GridSearchCV, StratifiedKFold

from bisweep.labels.cleaner import Findings, clean
from bisweep.labels.task import deal
from bisweep.tasks import Pack
from bisweep.tasks.cleaning.data import Split, Splits
from bisweep.tasks.cleaning.task import CleaningTask

FILTERS = ("prune_by_noise_rate", "prune_by_class", "both", "confident_learning")
#: Hyper-cleaning's grid: the ridge, `outer_lr` for each row, and the model's rate times the widest variance.
RIDGES, WEIGHT_RATES, MODEL_RATES = (0.001, 0.01, 0.1), (0.02, 0.2, 2.0), (0.3, 1.5)
STEPS, SCORE_EVERY = 200, 25
CHECKED_ROWS, TUNING_ROWS = 200, 3000


def cleaned(sample: Sample, given: np.ndarray, trusted: np.ndarray) -> Findings:
    checked = (sample.rows.take(trusted, axis=0), sample.truth[trusted]) if len(trusted) else ()
    return clean(sample.rows[: len(given)], given, *checked)


def trusted_rows(sample: Sample, kind: str) -> np.ndarray:
    """The set's own trusted rows, which are `apart` from the table; a random `sample` of it; or `none`."""
    if kind == "apart":
        return np.arange(sample.doubtful, len(sample.truth))
    count = min(CHECKED_ROWS, sample.doubtful // 2) if kind == "sample" else 0
    return np.random.default_rng(0).permutation(sample.doubtful)[:count]


def tuned_regression(features: np.ndarray, labels: np.ndarray) -> LogisticRegression:
    variance = features.var(axis=0).sum() if isinstance(features, np.ndarray) else 1
    strengths = {"C": np.array([1, 10, 100, 1000]) / variance}
    search = GridSearchCV(LogisticRegression(), strengths, scoring="neg_log_loss", cv=3)
    return search.fit(features, labels).best_estimator_


def rival_probabilities(
    sample: Sample, given: np.ndarray, judged: np.ndarray, trusted: np.ndarray
) -> Iterator[np.ndarray]:
    """For each view, a regression's probabilities: from the trusted rows alone, and out of fold on all."""
    rows, labels = np.append(judged, trusted), np.append(given[judged], sample.truth[trusted])
    for view in sample.views:
        if len(trusted):
            model = tuned_regression(view[trusted], sample.truth[trusted])
            yield model.predict_proba(view[judged])
        else:
            model = tuned_regression(view[judged[:TUNING_ROWS]], labels[:TUNING_ROWS])
        crossed = np.empty((len(judged), labels.max() + 1))
        for _, held in StratifiedKFold(5, shuffle=True, random_state=0).split(judged, given[judged]):
            rest = np.delete(np.arange(len(rows)), held)
            crossed[held] = model.fit(view[rows[rest]], labels[rest]).predict_proba(view[judged[held]])
        yield crossed


def quality(name: str, samples: Iterator[Sample], trust: str) -> None:
    """F1 on the unchecked rows, or the share flagged if none is wrong. Rivals get their best in hindsight."""
    from cleanlab.filter import find_label_issues

    cells = defaultdict(list)
    for sample in samples:
        trusted = trusted_rows(sample, trust)
        judged = np.setdiff1d(np.arange(sample.doubtful), trusted)
        for kind, given in sample.given.items():
            ours, wrong = cleaned(sample, given, trusted), given != sample.truth[: len(given)]
            rivals = list(rival_probabilities(sample, given, judged, trusted))
            issues = partial(find_label_issues, given[judged], n_jobs=1)
            flags = [
                [ours.flagged[judged]],
                [issues(probabilities, filter_by=by) for probabilities in rivals for by in FILTERS],
                [probabilities.argmax(axis=1) != given[judged] for probabilities in rivals],
            ]
            score, best = (partial(f1_score, wrong[judged]), max) if wrong.any() else (np.mean, min)
            share = np.nan if ours.wrong_share is None else ours.wrong_share
            summary = wrong.mean(), share, *ours.wrong_share_interval
            cells[kind].append([*summary, *(best(map(score, tries)) for tries in flags)])
    for kind, draws in cells.items():
        wrong, share, low, high, *scores = np.mean(draws, axis=0)
        estimate = f"{'none' if np.isnan(share) else f'{share:.1%}'} ({100 * low:.0f}–{100 * high:.0f})"
        figures = map(("{:.3f}" if wrong else "flags {:.1%}").format, scores)
        print(f"| {name} | {kind} | {wrong:.1%} | {estimate} | {' | '.join(figures)} |", flush=True)


@dataclass(frozen=True)
class GivenRows(CleaningTask):
    rows: Splits = field(kw_only=True)
    ridge: float = field(kw_only=True)

    def splits(self, seed: int) -> Splits:
        return self.rows


def hyper_cleanings(sample: Sample, given: np.ndarray) -> Iterator[tuple[float, np.ndarray, np.ndarray]]:
    """For each configuration and stopping point: its loss on validation 2, probabilities and row weights."""
    view = sample.views[isinstance(sample.rows, np.ndarray) - 1]  # the dense one
    features, rows = torch.tensor(view - view.mean(axis=0)).float(), len(given)
    train, trusted, truth = features[:rows], features[rows:], torch.tensor(sample.truth[rows:])
    *first, second = deal(truth, 4, seed=0)
    parts = (Split(trusted[part], truth[part]) for part in (torch.cat(first), second))
    splits = Splits(Split(train, torch.tensor(given).long()), *parts, int(truth.max()) + 1)
    spread = float(torch.linalg.eigvalsh(train.T @ train)[-1] / rows / train.var())
    grid = [
        {"outer_lr": weights * rows, "theta_lr": model / spread, "inner_lr": model / spread}
        for weights, model in product(WEIGHT_RATES, MODEL_RATES)
    ]
    for ridge in RIDGES:
        task = GivenRows(rows=splits, ridge=ridge)
        learner = task.learner(Pack([task.configure("bome", settings) for settings in grid], 0))
        for step in range(1, STEPS + 1):
            learner.advance()
            if step % SCORE_EVERY == 0:
                losses = task.validate(learner)["val2_loss"]
                for row in losses.isfinite().nonzero()[:, 0]:
                    logits = task.predictor(learner, int(row)).module(train).detach()
                    weights = learner.state.v[row].numpy().copy()
                    yield float(losses[row]), logits.softmax(dim=1).numpy(), weights


def bilevel(name: str, samples: Iterator[Sample]) -> None:
    sample = next(samples)
    given = list(sample.given.values())[1]
    wrong, ours = given != sample.truth[: len(given)], cleaned(sample, given, trusted_rows(sample, "apart"))
    runs = list(hyper_cleanings(sample, given))
    _, probabilities, weights = min(runs, key=lambda run: run[0])
    precision, recall, _ = precision_recall_curve(wrong, -weights)
    blend = 0.75 * ours.suspicion + 0.25 * (1 - probabilities[np.arange(len(given)), given])
    scores = [
        f1_score(wrong, ours.flagged),
        f1_score(wrong, probabilities.argmax(axis=1) != given),
        max(f1_score(wrong, run[1].argmax(axis=1) != given) for run in runs),
        np.max(2 * precision * recall / (precision + recall + 1e-12)),
        f1_score(wrong, blend > 0.5),
        roc_auc_score(wrong, ours.suspicion),
        roc_auc_score(wrong, blend),
    ]
    print(f"| {name} | {' | '.join(f'{score:.3f}' for score in scores)} |", flush=True)


def scale(sizes: list[int]) -> None:
    """The whole command on a CSV file of MNIST's pixels, with a tenth as many trusted rows."""
    pixels, truth = images("mnist")
    given = corrupt(pixels, truth, "uniform", 0.2, seed=0)
    print("| Rows | CPU seconds | Peak memory | F1 |\n| --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as folder:
        table, trusted, out = (Path(folder, f"{name}.csv") for name in ("table", "trusted", "out"))
        for size in sizes:
            files = [(table, slice(size), given), (trusted, slice(-size // 10, None), truth)]
            for path, rows, labels in files:
                # As fractions with eight digits: the file is as large as one of embeddings.
                columns = {
                    f"x{place}": (pixel + 0.5) / np.float32(257) for place, pixel in enumerate(pixels[rows].T)
                }
                pyarrow.csv.write_csv(pa.table({**columns, "digit": labels[rows]}), path)
            command = [sys.executable, "-m", "bisweep", "clean", table, "--label", "digit"]
            child = subprocess.Popen(
                [*command, "--trusted", trusted, "--out", out], stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(child.pid, 0)
            if status:
                sys.exit("bisweep clean failed")
            only_flags = pyarrow.csv.ConvertOptions(include_columns=["flagged"])
            flagged = pyarrow.csv.read_csv(out, convert_options=only_flags)["flagged"].to_numpy()
            f1 = f1_score((given != truth)[:size], flagged)
            seconds, gibibytes = usage.ru_utime + usage.ru_stime, usage.ru_maxrss / 2**20
            print(f"| {size} | {seconds:.0f} | {gibibytes:.2f} GiB | {f1:.3f} |", flush=True)


HEADINGS = {
    quality: "Set | Mistakes | Wrong | Estimated | bisweep | cleanlab | Regression",
    bilevel: "Set | bisweep | Winner | Best run | Winner's weights | Blend | AUROC, bisweep | AUROC, blend",
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("what", choices=("quality", "bilevel", "scale"))
    parser.add_argument("which", nargs="*")
    parser.add_argument("--data", type=Path, help=f"the folder that holds {', '.join(REAL_SETS)}")
    parser.add_argument("--trusted", choices=("apart", "sample", "none"), default="apart", help="for quality")
    arguments = parser.parse_args()
    warnings.simplefilter("ignore", ConvergenceWarning)
    if arguments.what == "scale":
        sys.exit(scale([int(size) for size in arguments.which] or [5000, 50000]))
    if not arguments.data and set(arguments.which) & set(REAL_SETS):
        parser.error("the sets with real mistakes need --data")
    measure = quality if arguments.what == "quality" else bilevel
    print(f"| {HEADINGS[measure]} |\n{'| --- ' * (HEADINGS[measure].count('|') + 1)}|")
    for name in arguments.which or (REAL_SETS if arguments.data else IMAGE_SETS + TABLE_SETS):
        samples = iter([REAL_SETS[name](arguments.data)]) if name in REAL_SETS else redrawn(name)
        if measure is quality:
            quality(name, samples, arguments.trusted)
        else:
            bilevel(name, samples)
