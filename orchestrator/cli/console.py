"""What the commands print for people. Users' names are printed as text, never read as markup."""

import logging
import textwrap
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from bisweep.log import StandardError, logger
from bisweep.orchestrator.analysis.wording import counted
from bisweep.orchestrator.model.run import FROZEN_PREFIX
from bisweep.search_spaces.method_space import short, show

ERRORS_SHOWN = 3


class _Terminal(StandardError):
    """Shows progress as a bar, with all other messages above it."""

    def __init__(self, console: Console) -> None:
        super().__init__()
        self._live = Live(console=console, auto_refresh=False, transient=True, redirect_stdout=False)

    def emit(self, record: logging.LogRecord) -> None:
        if not hasattr(record, "share"):
            self._live.console.print(self.format(record))
        elif record.share is None:
            self._live.stop()
        else:
            self._live.start()
            bar = ProgressBar(total=1, completed=record.share)
            self._live.update(Group(bar, Text(), Text(record.getMessage())), refresh=True)


@contextmanager
def progress_bar() -> Iterator[None]:
    """Show progress as a bar, if standard error is a terminal."""
    console, handlers = make_console(stderr=True), logger.handlers
    if console.is_terminal:
        logger.handlers = [_Terminal(console)]
    try:
        yield
    finally:
        logger.handlers = handlers


def make_console(*, stderr: bool = False) -> Console:
    console = Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
    if not console.is_terminal:
        console.width = 250  # a file has no edge at which to fold a table
    return console


def make_table(*headers: str) -> Table:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for header in headers:
        table.add_column(header, overflow="fold")
    return table


def assignments(values: Mapping[str, Any]) -> str:
    return " ".join(f"{name}={show(value)}" for name, value in values.items())


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4g}"


def print_verdict(text: str, console: Console) -> None:
    for paragraph in text.splitlines():
        console.print(textwrap.fill(paragraph, min(console.width, 100), break_on_hyphens=False))


def print_summary(summary: Mapping[str, Any], console: Console, order: Sequence[str] = ()) -> None:
    """The winners, in this `order`, and the controls, with their scores over seeds."""
    entries = {**summary["winners"], **summary["controls"]}
    scores = list(dict.fromkeys(name for entry in entries.values() if entry for name in entry["test"]))
    if summary["retraining"] is not None:  # twice as many would not fit a terminal
        scores = [name for name in scores if f"retrained_{name}" in scores or name.startswith("retrained_")]
    table = make_table("", summary["criterion"], *(f"test {name}" for name in scores), "seeds", "settings")
    for name in dict.fromkeys([*(name for name in order if name in summary["winners"]), *summary["winners"]]):
        if (winner := summary["winners"][name]) is None:
            finished = any(
                (trial["group"], trial["status"]) == (name, "finished") for trial in summary["trials"]
            )
            table.add_row(name, "its trials were lost on other seeds" if finished else "no trial finished")
        else:
            table.add_row(
                name, *_cells(winner, summary["criterion"], scores), _chosen(winner, summary["trials"], name)
            )
    table.add_section()
    for name, control in sorted(summary["controls"].items(), key=lambda pair: FROZEN_PREFIX not in pair[0]):
        table.add_row(name, *_cells(control, summary["criterion"], scores), "(control)")
    console.print(table, soft_wrap=False)
    statuses = Counter(trial["status"] for trial in summary["trials"])
    console.print(f"\nTrials: {', '.join(f'{count} {status}' for status, count in statuses.items())}.")


def print_problems(summary: Mapping[str, Any], console: Console) -> None:
    for warning in summary["warnings"]:
        console.print(f"warning: {warning}")
    reasons = Counter(failure["stop_reason"] for failure in summary["failures"])
    for reason, count in reasons.most_common(ERRORS_SHOWN):
        first = next(failure for failure in summary["failures"] if failure["stop_reason"] == reason)
        example = f"{first['role']} run {first['method']} {assignments(first['settings'])}"
        cause = first["error"] if reason in first["error"] else f"{reason}\n{first['error']}"
        console.print(f"error: {counted(count, 'run')} failed, such as the {example}:\n{cause}")
    if len(reasons) > ERRORS_SHOWN:
        console.print(f"error: {len(summary['failures'])} runs failed in all; result.json has every error")


def _cells(entry: Mapping[str, Any], criterion: str, scores: list[str]) -> list[str]:
    cells = [figure(entry["metrics"].get(criterion))]
    for name in scores:
        score = entry["test"].get(name, {})
        error = f" ± {score['se']:.2g}" if score.get("se") is not None else ""
        cells.append(figure(score.get("mean")) + error)
    finished, tried = sum(seed["status"] == "finished" for seed in entry["seeds"]), len(entry["seeds"])
    return [*cells, str(tried) if finished == tried else f"{finished} of {tried}"]


def _chosen(winner: Mapping[str, Any], trials: list[dict[str, Any]], group: str) -> str:
    """The settings in which the winner differs from some rival."""
    rivals = [trial["settings"] for trial in trials if trial["group"] == group]
    varied = {
        name: value
        for name, value in winner["settings"].items()
        if any(rival[name] != value for rival in rivals)
    }
    return assignments({name: short(value, 3) for name, value in varied.items()})
