"""Rewrites the tables and the figure of leaderboard.md from the stored results.

python docs/leaderboard_tables.py
"""

import re
from collections.abc import Iterator
from pathlib import Path
from statistics import geometric_mean
from tempfile import TemporaryDirectory

import pandas as pd
from generated import table

from bisweep.orchestrator import Results
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.wording import digits
from bisweep.orchestrator.commands.archive import unpack
from bisweep.orchestrator.commands.leaderboard import entries
from bisweep.orchestrator.report.figures import canvas, curves
from bisweep.orchestrator.report.tables.cells import EMPTY, estimate, gap, mean_of
from bisweep.search_spaces.shortlist import kind_of
from bisweep.tasks import TASKS

PAGE = Path(__file__).with_name("leaderboard.md")
FIGURE = Path(__file__).with_name("quadratic.png")
PROBLEMS = {
    "rows": "A linear model, with a weight for each row or feature",
    "networks": "A network, or any other `ModuleTask`",
    "quadratic": "A well-conditioned sum over rows, to be solved precisely",
    "penalty": "A penalty that is not smooth",
    "constraints": "Constraints that couple v and θ",
    "training run": "A start or a schedule for training",
}
Board = dict[str, TaskComparison]


def load(folder: Path) -> Board:
    return {name: TaskComparison([Results(unpack(path, folder / name))]) for name, path in entries().items()}


def overview(board: Board) -> Iterator[str]:
    def row(name: str, task: TaskComparison) -> list[object]:
        first, spec = task.standings[0], task.spec
        assert spec.budget
        return [
            f"[`{name}`](#{name})",
            f"{spec.trials} × {spec.budget.amount:g}",
            first.title,
            f"{len(first.tied_with)} of {len(task.winners) - 1}",
        ]

    heading = ("Task", "Trials × passes", "First", "Tied with it")
    yield table(heading, (row(*entry) for entry in board.items()))


def shortlists(board: Board) -> Iterator[str]:
    rows = [
        [PROBLEMS[kind], ", ".join(f"`{name}`" for name in names)] for kind, names in leaders(board).items()
    ]
    yield table(("Your problem", "Try first"), rows)


def leaders(board: Board) -> dict[str, tuple[str, ...]]:
    """For each kind of problem, the three best by mean rank on validation 2 that ran on all its tasks."""
    found = {}
    for kind in PROBLEMS:
        kin = [task for task in board.values() if kind_of(TASKS[task.spec.task]) == kind]
        scores = pd.DataFrame([_on_validation(task) for task in kin]).dropna(axis=1)
        found[kind] = tuple(scores.rank(axis=1).mean().nsmallest(3).index)
    return found


def _on_validation(task: TaskComparison) -> dict[str, float]:
    """Each method's geometric mean over the searches that all have."""
    shared, criterion = min(len(winner.searches) for winner in task.winners), task.spec.criterion
    return {
        winner.name: geometric_mean(
            criterion.of(search.trial) for search in winner.searches[:shared] if search.trial
        )
        for winner in task.winners
    }


def tasks(board: Board) -> Iterator[str]:
    for name, task in board.items():
        # Where every score is of v alone, the two columns would be the same.
        columns = {
            tuple(_score(task, own, key) for own in task.winners): key for key in task.both_scores[::-1]
        }
        keys = [*columns.values()][::-1]
        heading = (
            "Method",
            *map(task.display.title, keys),
            "ratio to the first",
            "searches",
            "seconds",
            "MiB",
        )
        yield f"### {name}"
        yield table(heading, [*_methods(task, keys), *_controls(task)])


def _methods(task: TaskComparison, keys: list[str]) -> Iterator[list[object]]:
    first = task.standings[0]
    for standing, winner in zip(task.standings, task.contestants, strict=True):
        leads = standing is first or standing.name in first.tied_with
        memory = [run.peak_memory / 2**20 for run in winner.finished if run.peak_memory]
        yield [
            f"**{standing.title}**" if leads else standing.title,
            *(_score(task, winner, key) for key in keys),
            gap(standing.gap).text,
            standing.searches,
            mean_of(winner.by_seed("seconds").values()).text,
            digits(max(memory), 2) if memory else EMPTY.text,
        ]


def _controls(task: TaskComparison) -> Iterator[list[object]]:
    for control in task.controls:
        yield [f"*{control.title}*", _score(task, control)]  # Markdown leaves the other cells empty


def _score(task: TaskComparison, result: MethodResult, key: str = "") -> str:
    return estimate(task.estimate(result, key)).text


def filled(text: str, board: Board) -> str:
    parts = {part.__name__: "\n\n".join(part(board)) for part in (overview, shortlists, tasks)}
    pattern = r"(<!-- begin (\w+) -->\n).*?(<!-- end \2 -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n{parts[found[2]]}\n\n{found[3]}", text, flags=re.S)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, canvas.style():
        stored = load(Path(scratch))
        PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), stored), encoding="utf-8")
        pictures = next(curves.overview(stored["quadratic"])).files()
        FIGURE.write_bytes(pictures["figures/curves_oracle_cost.png"])
