"""What each command does with its flags. Each imports only what it needs, and returns its exit status."""

import json
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import AbstractContextManager, redirect_stdout
from dataclasses import fields
from functools import partial
from typing import Any

from bisweep.log import logger
from bisweep.orchestrator.analysis.wording import duration
from bisweep.orchestrator.cli.console import (
    assignments,
    figure,
    make_console,
    make_table,
    print_problems,
    print_summary,
    print_verdict,
    progress_bar,
)
from bisweep.orchestrator.model.options import Options, names_in
from bisweep.orchestrator.planning.overrides import build_task, parse_assignments
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.planning.plugins import load_plugins

_STEPS = {
    "plain": "not traced",
    "traced": "replayed from traces",
    "compiled": "compiled, and so quicker than this estimate, which compiles nothing",
}


def list_everything(arguments: Namespace) -> int:
    from bisweep.orchestrator.commands.catalogue import catalogue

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
    from bisweep.orchestrator.commands.run import run

    flags = {
        name: getattr(arguments, name)
        for name in ("steps", "cost", "seconds", "seed", "device", "plugins", "stall_seconds", "compile")
    }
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
        print(trial["stop_reason"], trial["error"], sep="\n", file=sys.stderr)
    return int(trial["status"] == "failed")


def fetch_data(arguments: Namespace) -> int:
    from bisweep.tasks import TASKS
    from bisweep.tasks.cache import data_folder

    checksums = {}
    with redirect_stdout(sys.stderr):
        load_plugins(arguments.plugins)
        settings = parse_assignments(arguments.settings)
        for task in [build_task(TASKS[name], settings, {}) for name in names_in(arguments.task) or [""]]:
            checksums[task.name] = task.prepare()
            task.fetch()
    if arguments.json:
        return _print_json({"folder": str(data_folder()), "checksums": checksums})
    print(f"{data_folder()} has all that {', '.join(checksums)} will need.")
    return 0


def sweep_options(arguments: Namespace) -> dict[str, Any]:
    options = {
        entry.name: getattr(arguments, entry.name) for entry in fields(Options) if entry.name in arguments
    }
    return options | {
        "settings": parse_assignments(options.get("settings", ())),
        "command": arguments.command_line,
    }


def run_sweep(arguments: Namespace) -> int:
    from bisweep.orchestrator.commands.sweep import plan_sweep, sweep

    options = sweep_options(arguments)
    if arguments.dry_run:
        with redirect_stdout(sys.stderr):
            found = _dry_run(plan_sweep(arguments.task, Options(**options)), leave_out=False)
        return _print_json(found) if arguments.json else _print_estimate(found)

    with _long_running():
        summary = sweep(arguments.task, **options)
    errors, out = make_console(stderr=True), shlex.quote(summary["out"])
    print_summary(summary, errors if arguments.json else make_console())
    print_problems(summary, errors)
    errors.print(f"Next: bisweep report {out}\n      bisweep ui {out}")
    if arguments.json:
        _print_json(summary)
    return _exit_status(summary)


def run_comparison(arguments: Namespace) -> int:
    from bisweep.orchestrator.commands.compare import compare, plan_comparison

    options = sweep_options(arguments)
    if arguments.dry_run:
        with redirect_stdout(sys.stderr):
            _, plans = plan_comparison(arguments.task, Options(**options))
            found = {task: _dry_run(plan, leave_out=True) for task, plan in plans.items()}
        if arguments.json:
            return _print_json({"tasks": found})
        return max(_print_estimate(estimate, listed=False) for estimate in found.values())

    with _long_running():
        return _print_comparison(compare(arguments.task, **options), arguments.json, with_tables=True)


def run_leaderboard(arguments: Namespace) -> int:
    from bisweep.orchestrator.commands.leaderboard import leaderboard

    with _long_running():
        result = leaderboard(
            Options(**sweep_options(arguments)), arguments.tasks, arguments.scale, not arguments.stored
        )
    return _print_comparison(result, arguments.json, with_tables=False)


def _long_running() -> AbstractContextManager[None]:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as cleanly as on Ctrl-C
    return progress_bar()


def _print_comparison(result: dict[str, Any], as_json: bool, with_tables: bool) -> int:
    errors = make_console(stderr=True)
    console = errors if as_json else make_console()
    print_verdict(result["verdict"], console)
    for task, summary in result["tasks"].items():
        if with_tables:
            console.print(f"\nThe recommended settings on {task}:")
            print_summary(summary, console, order=[standing["method"] for standing in result["ranking"]])
        print_problems(summary, errors)
    errors.print(f"\nThe report is {result['report']}")
    if as_json:
        _print_json(result)
    return max(map(_exit_status, result["tasks"].values()), default=0)


def _exit_status(summary: dict[str, Any]) -> int:
    return int(bool(summary["failures"]) or not any(summary["winners"].values()))


def _dry_run(plan: Plan, leave_out: bool) -> dict[str, Any]:
    from bisweep.orchestrator.commands.estimate import estimate
    from bisweep.orchestrator.commands.progress import announcement

    logger.info(announcement(plan))
    return estimate(plan, leave_out)


def _print_estimate(found: dict[str, Any], listed: bool = True) -> int:
    if listed:
        for configuration in found["configurations"]:
            print(configuration["group"], assignments(configuration["settings"]))
        if unknown := found["trials"] - len(found["configurations"]):
            print(f"... and {unknown} more, which the sampler will choose from these results")
    times = " to ".join(dict.fromkeys(duration(found[key]) for key in ("seconds", "most_seconds")))
    print(
        f"Estimate for {found['task']} on this machine's {found['workers']} workers: "
        f"{times} of training, and {found['memory_bytes'] / 2**30:.1f} GiB"
    )
    steps = found["compile"]
    print(f"The steps are {_STEPS[steps['steps']]}.")
    for reason in steps["reasons"]:
        print(f"Not compiled: {reason}.")
    return 0


def report(arguments: Namespace) -> int:
    from bisweep.orchestrator.report.writer import write_report

    flags = (arguments.out, arguments.methods, arguments.metric, arguments.tracking_uri)
    verdict, files = write_report(arguments.folders, *flags)
    print_verdict(verdict.text, make_console(stderr=True))
    if arguments.json:
        return _print_json({"files": [str(path) for path in files]})
    print(files[0])
    return 0


def serve_ui(arguments: Namespace) -> int:
    from bisweep.orchestrator.commands.ui import ui

    ui(arguments.folder, arguments.port, arguments.tracking_uri, partial(print, flush=True))
    return 0


def _print_json(value: Any) -> int:
    print(json.dumps(value, allow_nan=False))
    return 0


COMMANDS: dict[str, Callable[[Namespace], int]] = {
    "list": list_everything,
    "run": run_one,
    "fetch": fetch_data,
    "sweep": run_sweep,
    "compare": run_comparison,
    "leaderboard": run_leaderboard,
    "report": report,
    "ui": serve_ui,
}
