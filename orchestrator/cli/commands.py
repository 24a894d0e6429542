"""What each command does with its flags. Each imports only what it needs, and returns its exit status."""

import json
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields
from datetime import timedelta
from typing import Any

from bisweep.orchestrator.cli.console import (
    announcement,
    assignments,
    figure,
    make_console,
    make_table,
    print_problems,
    print_summary,
)
from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.overrides import parse_assignments
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.planning.plugins import load_plugins


def list_everything(arguments: Namespace) -> int:
    from bisweep.orchestrator.cli.catalogue import catalogue

    with redirect_stdout(sys.stderr):
        load_plugins(arguments.plugins)
    listed = catalogue()
    if arguments.json:
        return _print_json(listed)
    console = make_console()
    for kind in ("task", "method"):
        table = make_table(kind, "what it is", "settings")
        for entry in listed[f"{kind}s"]:
            table.add_row(entry["name"], entry["description"], ", ".join(entry["settings"]))
        console.print(table, "", soft_wrap=False)
    table = make_table("task", "space", "what it searches")
    for space in listed["spaces"]:
        table.add_row(space["task"], space["name"], space["description"])
    console.print(table, soft_wrap=False)
    return 0


def run_one(arguments: Namespace) -> int:
    from bisweep.orchestrator.training.single import run

    flags = {name: getattr(arguments, name) for name in ("steps", "cost", "seed", "device", "plugins")}
    with redirect_stdout(sys.stderr):
        trial = run(arguments.task, arguments.method, parse_assignments(arguments.settings), **flags)
    if arguments.json:
        _print_json(trial)
    else:
        print(f"{trial['method']} on {trial['task']}: {trial['status']} after {trial['steps']} steps")
        print(f"settings: {assignments(trial['settings'])}")
        for name, value in trial["metrics"].items():
            print(f"{name}: {figure(value)}")
    if trial["status"] == "failed":
        print(trial["error"], file=sys.stderr)
    return int(trial["status"] == "failed")


def sweep_options(arguments: Namespace) -> dict[str, Any]:
    options = {each.name: getattr(arguments, each.name) for each in fields(Options)}
    return options | {"settings": parse_assignments(arguments.settings), "command": arguments.command_line}


def run_sweep(arguments: Namespace) -> int:
    options = sweep_options(arguments)
    if arguments.dry_run:
        return _dry_run(arguments, Options(**options))

    from bisweep.orchestrator.driver import sweep

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as cleanly as on Ctrl-C
    summary = sweep(arguments.task, **options)
    errors = make_console(stderr=True)
    print_summary(summary, errors if arguments.json else make_console())
    print_problems(summary, errors)
    out = shlex.quote(summary["out"])
    errors.print(f"Next: bisweep report {out}\n      bisweep ui {out}")
    if arguments.json:
        _print_json(summary)
    return int(bool(summary["failures"]) or not any(summary["winners"].values()))


def _dry_run(arguments: Namespace, options: Options) -> int:
    from bisweep.orchestrator.planning.dry_run import estimate

    with redirect_stdout(sys.stderr):
        plan = make_plan(arguments.task, options)
        print(announcement(plan))
        found = estimate(plan, options)
    if arguments.json:
        return _print_json(found)
    for configuration in found["configurations"]:
        print(configuration["group"], assignments(configuration["settings"]))
    if unknown := found["trials"] - len(found["configurations"]):
        print(f"... and {unknown} more, which TPE will choose from these results")
    print(
        f"Estimate for this machine's {found['workers']} workers: "
        f"{timedelta(seconds=round(found['seconds']))} of training, "
        f"and {found['memory_bytes'] / 2**30:.1f} GiB"
    )
    return 0


def write_report(arguments: Namespace) -> int:
    from bisweep.orchestrator.report import write

    files = write(arguments.folder)
    if arguments.json:
        return _print_json({"files": [str(path) for path in files]})
    print(files[0])
    return 0


def serve_ui(arguments: Namespace) -> int:
    from bisweep.orchestrator.tracking.ui import serve

    serve(arguments.folder, arguments.port)
    return 0


def _print_json(value: Any) -> int:
    print(json.dumps(value, allow_nan=False))
    return 0


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "list": list_everything,
    "run": run_one,
    "sweep": run_sweep,
    "report": write_report,
    "ui": serve_ui,
}
