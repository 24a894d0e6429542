"""The command line's flags. Nothing heavy is imported until a command runs."""

import argparse
import faulthandler
import gc
import shlex
import sys
import traceback
from collections.abc import Collection, Sequence
from dataclasses import MISSING, fields
from pathlib import Path
from typing import Any, NoReturn

import bisweep
from bisweep.errors import SweepStopped, UsageError
from bisweep.labels import command as clean
from bisweep.orchestrator.model.options import Options, names_in

INTERRUPTED = 130
_RESUMABLE = ("sweep", "compare", "leaderboard")
_WHERE_TO_RUN = (
    "out",
    "tracking_uri",
    "executor",
    "address",
    "storage",
    "device",
    "workers",
    "threads",
    "gpus",
)


def program() -> NoReturn:
    # torch, Ray and MLflow make a million lasting objects. Searching them for garbage, as they load and
    # again at exit, costs seconds.
    gc.set_threshold(200_000)
    faulthandler.enable()  # a crash in a user's native code then shows where it was
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = parser().parse_args(argv)
    arguments.command_line = shlex.join(["bisweep", *argv])
    resume = " Run the same command again to go on." if arguments.command in _RESUMABLE else ""
    try:
        from bisweep.orchestrator.cli.handlers import COMMANDS

        return {**COMMANDS, "clean": clean.run}[arguments.command](arguments)
    except UsageError as error:
        print(f"bisweep: {error}", file=sys.stderr)
        return 2
    except SweepStopped as error:
        print(f"bisweep: {error}\nWhat was saved so far is kept.{resume}", file=sys.stderr)
        return 1
    except SystemExit as error:  # whatever its status, the command has not done its work
        if arguments.command == "ui":  # the server's own
            raise
        print(f"bisweep: your code called sys.exit({error.code!r}):", file=sys.stderr)
        traceback.print_tb(error.__traceback__, limit=-1)
        return 2
    except KeyboardInterrupt:
        print(f"\nbisweep: interrupted.{resume}", file=sys.stderr)
        return INTERRUPTED


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="bisweep", description="Compare bilevel optimisation methods fairly.")
    root.add_argument("--version", action="version", version=f"bisweep {bisweep.__version__}")
    root.set_defaults(command_line=None)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    for name, subject, summary in (
        ("compare", "TASK[,TASK…]", "tune every method alike, rank them, and write the report"),
        ("sweep", "TASK", "search, select on validation 2, and score the winners on test"),
    ):
        searching = command(name, summary)
        searching.add_argument("task", metavar=subject, help="as `bisweep list` names it")
        searching.add_argument(
            "--dry-run", action="store_true", help="print the configurations and an estimate, and stop"
        )
        _add_options(searching, [entry.name for entry in fields(Options)])

    board = command("leaderboard", "repeat the stored comparisons, or set your own methods beside them")
    board.add_argument("--tasks", type=names_in, metavar="A,B", help="default: all that are stored")
    board.add_argument(
        "--methods",
        type=names_in,
        metavar="A,B",
        help="run only these, and report them beside the stored ones",
    )
    board.add_argument(
        "--scale", type=int, default=1, metavar="N", help="N times the trials, each with N times the passes"
    )
    board.add_argument("--stored", action="store_true", help="run nothing, and report the stored results")
    _add_options(board, ("seeds", "plugins", "compile", *_WHERE_TO_RUN))

    run = command("run", "run one configuration in this process")
    run.add_argument("task", metavar="TASK", help="as `bisweep list` names it")
    run.add_argument("method", metavar="METHOD", help="likewise")
    run.add_argument("--seed", type=int, default=0, metavar="S", help="default: 0")
    _add_options(
        run, ("settings", "steps", "cost", "seconds", "device", "plugins", "stall_seconds", "compile")
    )

    _add_options(
        command("list", "show the tasks, the methods with their settings, and the search spaces"), ["plugins"]
    )

    fetch = command("fetch", "download tasks' data, for a machine with no internet")
    fetch.add_argument("task", metavar="TASK[,TASK…]", help="as `bisweep list` names them")
    _add_options(fetch, ("settings", "plugins"))

    report = command("report", "write DIR/report/: a verdict, figures and tables")
    report.add_argument("folders", type=Path, nargs="+", metavar="DIR", help="a folder of sweep or compare")
    report.add_argument("--methods", type=names_in, metavar="A,B", help="default: all")
    report.add_argument(
        "--metric", metavar="NAME", help="the score to rank on (default: the criterion, on test)"
    )
    report.add_argument("--out", metavar="DIR", help="default: DIR/report, or ./report for several folders")
    report.add_argument("--json", action="store_true", help="print the files written as JSON")

    ui = command("ui", "serve the MLflow UI over a sweep, on loopback")
    ui.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="default: the latest under sweeps/")
    ui.add_argument("--port", type=int, help="default: 5000, or any free one")

    for reading in (report, ui):
        reading.add_argument(
            "--tracking-uri", metavar="URI", help="the sweep's MLflow store, if not the folder's own"
        )

    clean.add_arguments(command("clean", "rank a table's rows by how likely their label is wrong"))
    return root


def _add_options(parser: argparse.ArgumentParser, names: Collection[str]) -> None:
    for entry in (entry for entry in fields(Options) if entry.metadata and entry.name in names):
        about, spec = entry.metadata, entry.metadata["spec"]
        how: dict[str, Any] = {"default": None if entry.default is MISSING else entry.default}
        if about["flag"]:  # given once for each value
            how = {"action": "append", "default": [], "metavar": about["shown_as"]}
        elif about["shown_as"]:
            kind = names_in if entry.name == "methods" else spec.kind if spec else str
            how |= {"type": kind, "metavar": about["shown_as"]}
        else:
            how["action"] = "store_true" if entry.default is False else argparse.BooleanOptionalAction
        parser.add_argument(
            about["flag"] or f"--{entry.name.replace('_', '-')}", dest=entry.name, help=about["about"], **how
        )
    parser.add_argument("--json", action="store_true", help="print one JSON value on standard output")
