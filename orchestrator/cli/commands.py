"""What each command does with its flags. Each imports only what it needs, and returns its exit status."""

import json
import shlex
import signal
import sys
from argparse import Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from dataclasses import fields
from typing import Any

from bisweep.orchestrator.cli.console import (
    announcement,
    assignments,
    duration,
    figure,
    make_console,
    make_table,
    print_problems,
    print_summary,
    print_verdict,
)
from bisweep.orchestrator.planning.options import Options, names_in
from bisweep.orchestrator.planning.overrides import build_task, parse_assignments
from bisweep.orchestrator.planning.plan import Plan, make_plan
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
    options = {each.name: getattr(arguments, each.name) for each in fields(Options) if each.metadata}
    return options | {"settings": parse_assignments(arguments.settings), "command": arguments.command_line}


def run_sweep(arguments: Namespace) -> int:
    options = sweep_options(arguments)
    if arguments.dry_run:
        with redirect_stdout(sys.stderr):
            found = _dry_run(make_plan(arguments.task, Options(**options)), Options(**options))
        return _print_json(found) if arguments.json else _print_estimate(found)

    from bisweep.orchestrator.driver import sweep

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # stop as cleanly as on Ctrl-C
    summary = sweep(arguments.task, **options)
    errors, out = make_console(stderr=True), shlex.quote(summary["out"])
    print_summary(summary, errors if arguments.json else make_console())
    print_problems(summary, errors)
    errors.print(f"Next: bisweep report {out}\n      bisweep ui {out}")
    if arguments.json:
        _print_json(summary)
    return _exit_status(summary)


def run_comparison(arguments: Namespace) -> int:
    from bisweep.orchestrator.comparison import compare, plans_of

    options = sweep_options(arguments)
    if arguments.dry_run:
        with redirect_stdout(sys.stderr):
            plans = plans_of(arguments.task, Options(**options))
            found = {task: _dry_run(plan, Options(**options)) for task, plan in plans.items()}
        if arguments.json:
            return _print_json({"tasks": found})
        return max(_print_estimate(each, listed=False) for each in found.values())

    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = compare(arguments.task, **options)
    errors = make_console(stderr=True)
    console = errors if arguments.json else make_console()
    print_verdict(result["verdict"], console)
    for task, summary in result["tasks"].items():
        console.print(f"\n{task}")
        print_summary(summary, console, order=[each["method"] for each in result["ranking"]])
        print_problems(summary, errors)
    errors.print(f"\nThe report is {result['report']}")
    if arguments.json:
        _print_json(result)
    return max(map(_exit_status, result["tasks"].values()))


def run_leaderboard(arguments: Namespace) -> int:
    from bisweep.orchestrator.leaderboard.board import leaderboard

    given = {each.name: getattr(arguments, each.name) for each in fields(Options) if each.name in arguments}
    options = Options(**given | {"command": arguments.command_line})
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    result = leaderboard(options, arguments.tasks, arguments.scale, not arguments.stored)
    errors = make_console(stderr=True)
    print_verdict(result["verdict"], errors if arguments.json else make_console())
    for summary in result["tasks"].values():
        print_problems(summary, errors)
    errors.print(f"\nThe report is {result['report']}")
    if arguments.json:
        _print_json(result)
    return max(map(_exit_status, result["tasks"].values()), default=0)


def _exit_status(summary: dict[str, Any]) -> int:
    return int(bool(summary["failures"]) or not any(summary["winners"].values()))


def _dry_run(plan: Plan, options: Options) -> dict[str, Any]:
    from bisweep.orchestrator.planning.dry_run import estimate

    print(announcement(plan))
    return estimate(plan, options)


def _print_estimate(found: dict[str, Any], listed: bool = True) -> int:
    for configuration in found["configurations"] if listed else ():
        print(configuration["group"], assignments(configuration["settings"]))
    if listed and (unknown := found["trials"] - len(found["configurations"])):
        print(f"... and {unknown} more, which the sampler will choose from these results")
    print(
        f"Estimate for {found['task']} on this machine's {found['workers']} workers: "
        f"{duration(found['seconds'])} of training, and {found['memory_bytes'] / 2**30:.1f} GiB"
    )
    return 0


def write_report(arguments: Namespace) -> int:
    from bisweep.orchestrator.report import write

    files = write(arguments.folders, out=arguments.out, methods=arguments.methods, metric=arguments.metric)
    print_verdict(files[1].read_text(encoding="utf-8"), make_console(stderr=True))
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
    "fetch": fetch_data,
    "sweep": run_sweep,
    "compare": run_comparison,
    "leaderboard": run_leaderboard,
    "report": write_report,
    "ui": serve_ui,
}
