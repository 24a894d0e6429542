"""Rewrites the tables and the figure of leaderboard.md from the stored results.

python docs/leaderboard_tables.py
"""

import re
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

from generated import table

from bisweep.orchestrator import Results
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.commands.archive import unpack
from bisweep.orchestrator.commands.leaderboard import entries
from bisweep.orchestrator.report.figures import canvas, curves
from bisweep.orchestrator.report.tables.cells import interval, mean_of, number

PAGE = Path(__file__).with_name("leaderboard.md")
FIGURE = Path(__file__).with_name("quadratic.png")
Board = dict[str, TaskComparison]


def load(folder: Path) -> Board:
    return {name: TaskComparison([Results(unpack(path, folder / name))]) for name, path in entries().items()}


def overview(board: Board) -> Iterator[str]:
    def row(name: str, task: TaskComparison) -> list[object]:
        first, outline = task.standings[0], task.spec
        assert outline.budget
        plain = [task.estimate(each).mean for each in task.controls if each.name not in task.display.oracles]
        return [
            f"[`{name}`](#{name})",
            f"{outline.trials} × {outline.budget.amount:g}",
            outline.seeds,
            first.title,
            f"{len(first.tied_with)} of {len(task.winners) - 1}",
            number(first.value, 3).text,
            number(min((each for each in plain if each is not None), default=None), 3).text,
        ]

    heading = ("Task", "Trials × passes", "Seeds", "First", "Tied with it", "Its score", "Best plain control")
    yield table(heading, (row(*entry) for entry in board.items()))


def tasks(board: Board) -> Iterator[str]:
    for name, task in board.items():
        keys = [task.measure, *(key for key in task.test_keys if key == "test_accuracy")]

        def scores(each: MethodResult, keys: list[str] = keys, task: TaskComparison = task) -> list[str]:
            lost = f" ({task.lost(each)} of {len(each.runs)} diverged)" * bool(task.lost(each))
            texts = [mean_of(each.by_seed(key).values()).text for key in keys]
            return [texts[0] + lost, *texts[1:]]

        standings, winners = task.standings, {each.name: each for each in task.winners}
        rows = []
        for each in standings:
            leads = each is standings[0] or each.name in standings[0].tied_with
            frozen = task.frozen.get(each.name)
            title, own = f"**{each.title}**" if leads else each.title, winners[each.name]
            gain = [interval(frozen and task.differences([(own, frozen)])[own, frozen]).text] * bool(
                task.frozen
            )
            rows.append([each.rank, title, *scores(own), *gain])
        rows += [["", f"*{each.title}*", *scores(each), *[""] * bool(task.frozen)] for each in task.controls]
        yield f"### {name}"
        last = ["loss minus frozen v's"] * bool(task.frozen)
        yield table(("Rank", "Method", *map(task.display.title, keys), *last), rows)


def filled(text: str, board: Board) -> str:
    parts = {part.__name__: "\n\n".join(part(board)) for part in (overview, tasks)}
    pattern = r"(<!-- begin (\w+) -->\n).*?(<!-- end \2 -->)"
    return re.sub(pattern, lambda found: f"{found[1]}\n{parts[found[2]]}\n\n{found[3]}", text, flags=re.S)


if __name__ == "__main__":
    with TemporaryDirectory() as scratch, canvas.style():
        stored = load(Path(scratch))
        PAGE.write_text(filled(PAGE.read_text(encoding="utf-8"), stored), encoding="utf-8")
        pictures = next(curves.overview(stored["quadratic"])).files()
        FIGURE.write_bytes(pictures["figures/curves_oracle_cost.png"])
