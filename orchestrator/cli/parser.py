"""The command line's flags. Nothing heavy is imported until a command runs."""

import argparse
import gc
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

from bisweep.labels import command as clean

INTERRUPTED = 130


def program() -> NoReturn:
    # torch, Ray and MLflow make a million lasting objects. Searching them for garbage, as they load and
    # again at exit, costs seconds.
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    argv = sys.argv[1:] if argv is None else argv
    arguments = parser().parse_args(argv)
    arguments.command_line = shlex.join(["bisweep", *argv])
    resume = " Run the same command again to go on." if arguments.command == "sweep" else ""

    from bisweep.errors import SweepStopped
    from bisweep.methods import UsageError
    from bisweep.orchestrator.cli.commands import COMMANDS

    try:
        return {**COMMANDS, "clean": clean.run}[arguments.command](arguments)
    except UsageError as error:
        print(f"bisweep: {error}", file=sys.stderr)
        return 2
    except SweepStopped as error:
        print(f"bisweep: {error}\nNothing is lost.{resume}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"\nbisweep: interrupted.{resume}", file=sys.stderr)
        return INTERRUPTED


def parser() -> argparse.ArgumentParser:
    root = argparse.ArgumentParser(prog="bisweep", description="Compare bilevel optimisation methods fairly.")
    root.set_defaults(command_line=None)
    commands = root.add_subparsers(dest="command", required=True, metavar="COMMAND")

    def command(name: str, summary: str) -> argparse.ArgumentParser:
        return commands.add_parser(name, help=summary, description=summary, allow_abbrev=False)

    _add_common(command("list", "show the tasks, the methods with their settings, and the search spaces"))

    run = command("run", "run one configuration in this process")
    run.add_argument("task", metavar="TASK")
    run.add_argument("method", metavar="METHOD")
    run.add_argument("--seed", type=int, default=0, metavar="S")
    _add_training(run, "NAME=VALUE", "a setting of the method; task.NAME for one of the task")

    _add_sweep(command("sweep", "search, select on validation 2, and score the winners on test"))

    report = command("report", "write DIR/report/: a page, figures and tables")
    report.add_argument("folder", type=Path, metavar="DIR")
    report.add_argument("--json", action="store_true", help="print the files written as JSON")

    ui = command("ui", "serve the MLflow UI over a sweep, on loopback")
    ui.add_argument("folder", type=Path, nargs="?", metavar="DIR", help="default: the latest under sweeps/")
    ui.add_argument("--port", type=int, help="default: 5000, or any free one")

    clean.add_arguments(command("clean", "rank a table's rows by how likely their label is wrong"))
    return root


def _add_common(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "--plugin",
        dest="plugins",
        action="append",
        default=[],
        metavar="FILE",
        help="your own methods or tasks",
    )
    add("--json", action="store_true", help="print one JSON value on standard output")


def _add_training(parser: argparse.ArgumentParser, set_form: str, set_help: str) -> None:
    add = parser.add_argument
    add("--set", dest="settings", action="append", default=[], metavar=set_form, help=set_help)
    add("--steps", type=int, metavar="N", help="outer steps for each configuration (default: the space's)")
    add("--cost", type=float, metavar="PASSES", help="budget by oracle cost instead, in passes over train")
    add("--device", default="auto", choices=("auto", "cpu", "cuda"))
    _add_common(parser)


def _add_sweep(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("task", metavar="TASK")
    add("--methods", type=_names, metavar="A,B", help="default: the space's")
    add(
        "--space",
        default="paper",
        metavar="NAME|FILE",
        help="a built-in space or a TOML file (default: paper)",
    )
    _add_training(
        parser, "NAME=V1,V2", "replace an axis; METHOD.NAME for one method's, task.NAME for the task"
    )
    add("--seeds", type=int, metavar="N", help="seeds for each winner and control; 0 leaves test unopened")
    add("--search", choices=("grid", "tpe", "random"), help="default: grid, or tpe if the space has ranges")
    add("--trials", type=int, metavar="N", help="the same number of trials for every method")
    add("--prune", action=argparse.BooleanOptionalAction, help="stop poor trials early (default: where safe)")
    add("--by", metavar="SETTING", help="a winner for each value of this setting")
    add("--no-controls", dest="controls", action="store_false", help="skip the controls")
    add("--dry-run", action="store_true", help="print the configurations and an estimate, and stop")

    add = parser.add_argument_group("where it runs").add_argument
    add(
        "--out",
        metavar="DIR",
        help="the sweep's folder; the same command resumes it (default: under sweeps/)",
    )
    add("--name", help="its name in MLflow and in the report (default: the folder's)")
    add("--tracking-uri", metavar="URI", help="default: $MLFLOW_TRACKING_URI, else DIR/mlflow.db")
    add("--address", metavar="RAY", help="join this Ray cluster: auto, or HOST:PORT")
    add(
        "--storage",
        metavar="URI",
        help="for checkpoints, where every node can reach it (default: DIR/storage)",
    )
    add("--workers", type=int, metavar="N", help="the most packs at once (default: all cores or GPUs)")
    add("--threads", type=int, default=1, metavar="N", help="cores for each pack (default: 1)")
    add(
        "--checkpoint-seconds",
        type=float,
        default=60.0,
        metavar="S",
        help="between checkpoints (default: 60)",
    )


def _names(text: str) -> list[str]:
    return [name.strip() for name in text.split(",") if name.strip()]
