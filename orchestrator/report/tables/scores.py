"""The tables of test scores: winners, controls, and the differences between them."""

import statistics
from collections.abc import Iterable, Iterator, Sequence
from itertools import combinations

from bisweep.orchestrator.report.data import Entry, Findings, scale, title
from bisweep.orchestrator.report.exhibits import Rows, Table
from bisweep.orchestrator.report.statistics import clear_best, paired
from bisweep.orchestrator.report.tables.cells import EMPTY, Cell, count, estimate, interval, number
from bisweep.tasks.continual.baselines import LEARNERS

_BOLD = (
    "Mean ± standard error over the seeds that finished. Bold marks a winner that beats every other winner "
    "beyond noise (paired 95% t intervals); a column with no bold has no such winner."
)
_INTERVALS = (
    "The mean difference over shared seeds, with its 95% t interval, which is bold if it excludes zero. "
    "There is no interval from one seed, or from seeds that all give the same difference."
)
_STREAM_SCORES = ("acc", "nbt", "ft")


def results(findings: Findings) -> Table:
    entries: list[Entry] = []
    for winner in findings.winners:
        entries += filter(None, (winner, findings.frozen.get(winner.name)))
    rules = [len(entries)]
    entries += findings.controls
    best = _clear_bests(findings)
    rows: Rows = [
        [
            entry.label,
            _selected_on(findings, entry),
            *(_score(entry, name, best) for name in findings.score_names),
            _seeds(entry),
            *(number(_mean(entry.last(spent)), 3) for spent in ("oracle_cost", "seconds")),
        ]
        for entry in entries
    ]
    columns = [
        "method",
        title(findings.criterion),
        *_test_titles(findings),
        "seeds",
        "oracle cost",
        "seconds",
    ]
    caption = (
        f"Winners, each with its v-frozen control if it has one, then the task's controls. {_BOLD} "
        f"The {title(findings.criterion)} is that of seed 0, on which the search ran."
    )
    return Table("results", caption, columns, rows, rules)


def table_2(findings: Findings) -> Iterator[Table]:
    """In the layout of the BOME paper's table 2."""
    if not findings.is_stream or "acc" not in findings.score_names:
        return
    baselines = {kind.name for kind in LEARNERS}
    best = _clear_bests(findings)
    plain = [*findings.controls, *(entry for entry in findings.winners if entry.method in baselines)]
    bilevel = [entry for entry in findings.winners if entry.method not in baselines]
    rows: Rows = [
        [prefix + entry.label, *(_score(entry, name, best) for name in _STREAM_SCORES), _seeds(entry)]
        for prefix, entries in (("", plain), ("CTN + ", bilevel))
        for entry in entries
    ]
    caption = f"Continual learning, on test. Higher ACC and FT, and lower NBT, are better. {_BOLD}"
    yield Table("continual", caption, ["method", *map(title, _STREAM_SCORES), "seeds"], rows, [len(plain)])


def differences(findings: Findings) -> Iterator[Table]:
    scored = [entry for entry in findings.ranked if entry.finished]
    if not scored or not findings.score_names:
        return
    # The reference is chosen before test is looked at, so its intervals need no allowance for the choice.
    leader, *others = scored
    if rivals := [*others, *findings.controls]:
        caption = f"The best winner on {title(findings.criterion)}, minus each other winner and each control."
        yield _differences(findings, "differences", caption, [(leader, rival) for rival in rivals])
    pairs = [*combinations(scored, 2), *((entry, each) for entry in scored for each in findings.controls)]
    if len(pairs) > len(rivals):
        caption = "Every pair, with no correction for their number: 1 in 20 may exclude zero by chance."
        table = _differences(findings, "differences_all", caption, pairs)
        table.folded = True
        yield table


def frozen_v(findings: Findings) -> Iterator[Table]:
    pairs = [
        (entry, findings.frozen[entry.name]) for entry in findings.winners if entry.name in findings.frozen
    ]
    rows: Rows = [
        [winner.label, *_gaps(findings, winner, frozen), _gain_kept(findings, winner, frozen)]
        for winner, frozen in pairs
        if winner.finished and frozen.finished
    ]
    if rows:
        caption = (
            f"What learning v is worth: each winner minus the same settings with v frozen. {_INTERVALS} "
            f"The last column is the share of the winner's gain in {title(findings.criterion)}, from step 0, "
            "that remains with v frozen."
        )
        yield Table("frozen_v", caption, ["method", *_test_titles(findings), "seeds", "gain kept (%)"], rows)


def _differences(findings: Findings, stem: str, caption: str, pairs: Iterable[tuple[Entry, Entry]]) -> Table:
    rows: Rows = [[first.label, second.label, *_gaps(findings, first, second)] for first, second in pairs]
    return Table(stem, f"{caption} {_INTERVALS}", ["method", "minus", *_test_titles(findings), "seeds"], rows)


def _gaps(findings: Findings, first: Entry, second: Entry) -> list[Cell]:
    shared = {run.seed for run in first.finished} & {run.seed for run in second.finished}
    gaps = (interval(paired(first.scores(name), second.scores(name))) for name in findings.score_names)
    return [*gaps, count(len(shared))]


def _gain_kept(findings: Findings, winner: Entry, frozen: Entry) -> Cell:
    name = findings.criterion
    sign = scale(name) * (1 if findings.plan["maximise"] else -1)
    gains = []
    for entry in (winner, frozen):
        ends = {
            run.seed: (curve[0][1].get(name), curve[-1][1].get(name))
            for run, curve in zip(entry.finished, entry.curves, strict=False)
        }
        gains.append(
            {seed: sign * (b - a) for seed, (a, b) in ends.items() if a is not None and b is not None}
        )
    whole, kept = (sum(each[seed] for seed in gains[0].keys() & gains[1].keys()) for each in gains)
    return (
        Cell(f"{kept / whole * 100:z.0f}".replace("-", "−"), {"": kept / whole * 100}) if whole > 0 else EMPTY
    )


def _clear_bests(findings: Findings) -> dict[str, Entry | None]:
    contenders = {entry.name: entry for entry in findings.ranked}
    best = {}
    for name in findings.score_names if findings.results.complete else ():
        higher = findings.higher_is_better(name)
        # A winner that ran, yet has no such score (`offline` has no NBT), is not in this contest.
        scores = {key: entry.scores(name) for key, entry in contenders.items()}
        scores = {key: found for key, found in scores.items() if found or not contenders[key].finished}
        if higher is not None:
            best[name] = contenders.get(clear_best(scores, higher, findings.plan["seeds"]) or "")
    return best


def _score(entry: Entry, name: str, best: dict[str, Entry | None]) -> Cell:
    return estimate(list(entry.scores(name).values()), bold=best.get(name) is entry)


def _selected_on(findings: Findings, entry: Entry) -> Cell:
    if entry.chosen is None:
        return Cell("no trial finished")
    if entry.provisional and entry.chosen.status == "unfinished":
        return Cell(f"{number(findings.value(entry.chosen)).text} at step {entry.chosen.steps}")
    return number(findings.final_value(entry.chosen))


def _seeds(entry: Entry) -> Cell:
    finished, tried = len(entry.finished), len(entry.runs)
    return Cell(str(tried) if finished == tried else f"{finished} of {tried}", {"": finished, "tried": tried})


def _test_titles(findings: Findings) -> list[str]:
    return [title(f"test_{name}") for name in findings.score_names]


def _mean(values: Sequence[float]) -> float | None:
    return statistics.fmean(values) if values else None
