"""Keeps what the installed bisweep writes and offers, in a folder named after its version.

Install the release, not a checkout, in an environment under /tmp, since MLflow's models record the paths
of the code that made them. Then, with that environment's Python:

    scripts/isolated python tests/release/pin.py

It works in /tmp/sweeps, and goes on where it was stopped; given names of sweeps, it makes only those.
Add the release's new names to `MODULES`, and write a `program.py` in the new folder that uses them.
"""

import dataclasses
import inspect
import json
import pkgutil
import random
import re
import shlex
import shutil
import signal
import sqlite3
import subprocess
import sys
import tarfile
import time
from contextlib import closing
from importlib import import_module
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
WORK = Path("/tmp/sweeps")
BISWEEP = [sys.executable, "-m", "bisweep.orchestrator"]

#: Each module's public names: its `__all__`, or those that the manual uses.
MODULES = {
    "bisweep.labels": None,
    "bisweep.methods": None,
    "bisweep.orchestrator": None,
    "bisweep.orchestrator.report": None,
    "bisweep.search_spaces": None,
    "bisweep.tasks": None,
    "bisweep.tasks.contract": None,
    "bisweep.tasks.cleaning": ["CleaningTask"],
    "bisweep.tasks.cleaning_data": ["Split", "Splits"],
}

TABLE = "cleaning-table --set task.file=doubtful.csv --set task.label=kind --set task.trusted=trusted.csv"
CLEAN = "clean doubtful.csv --label kind --trusted trusted.csv --out clean.csv --json"
PLUGIN = (
    "clouds --plugin plugin.py --methods averaged,soba --space pairs.toml --set inner_steps=2"
    " --set outer_lr=0.1,30 --steps 20 --seeds 1 --prune"
)
EVERY_METHOD = "aid_cg,aid_fp,amigo,bome,bsg1,bvfsm,f2sa,itd,mrbo,penalty,saba,soba,stocbio,ttsa,vpbgd,vrbo"
FINISHED = {
    "finished": "cleaning-digits --space space.toml --out finished",
    "default": "cleaning-digits --space quick",
    "plugin": f"{PLUGIN} --out plugin",
    "table": f"{TABLE} --space quick --methods bome --by eta --set outer_lr=1,100 --set momentum=0.9"
    " --cost 30 --seeds 1 --no-controls --out table",
}


def _past_a_rung(runs):
    return runs and all(run["rungs"] for run in runs)


#: The command, and when to stop it.
STOPPED = {
    "stopped-grid": (
        "cleaning-digits --space pairs.toml --methods bome,stocbio --set outer_lr=0.1,1,10,100"
        " --set inner_steps=1 --seeds 1 --no-controls --prune --out stopped-grid",
        lambda runs: _past_a_rung(runs) and any(run["steps"] > 5 for run in runs),
    ),
    "stopped-tpe": (
        "cleaning-digits --space ranges.toml --search tpe --trials 24 --out stopped-tpe",
        lambda runs: any(run["round"] == 1 and run["steps"] > 1 for run in runs),
    ),
    "stopped-plugin": (f"{PLUGIN} --out stopped-plugin", _past_a_rung),
    "stopped-methods": (
        f"{TABLE} --space pairs.toml --methods {EVERY_METHOD} --steps 20 --prune"
        " --set penalty.outer_lr=3 --set penalty.inner_lr=0.001,0.01 --out stopped-methods",
        _past_a_rung,
    ),
}


def bisweep(*arguments):
    return subprocess.run(
        [*BISWEEP, *arguments], cwd=WORK, check=True, stdout=subprocess.PIPE
    ).stdout.decode()


def write_inputs():
    shutil.copytree(HERE / "inputs", WORK, dirs_exist_ok=True, ignore=shutil.ignore_patterns("__pycache__"))
    draw = random.Random(0)
    for name, rows, wrong in (("doubtful.csv", 60, 15), ("trusted.csv", 45, 0)):
        lines = ["x,y,z,kind"]
        for row in range(rows):
            point = [draw.randint(0, 9) + 7 * (axis == row % 3) for axis in range(3)]
            lines.append(",".join([*map(str, point), "abc"[(row + (row < wrong)) % 3]]))
        (WORK / name).write_text("\n".join(lines) + "\n")


def finish(arguments):
    result = json.loads(bisweep("sweep", *arguments, "--json"))
    folder = Path(result["out"])
    bisweep("report", folder)
    # Figures are drawn anew, and are most of a folder's size.
    for figure in (folder / "report/figures").iterdir():
        figure.unlink()
    for page in folder.rglob("index.html"):
        page.unlink()
    return folder, result


def stop_midway(name, arguments, is_time):
    folder, undisturbed = WORK / name, WORK / "undisturbed" / name
    result = json.loads(bisweep("sweep", *arguments, "--json", "--out", undisturbed))
    shutil.rmtree(folder, ignore_errors=True)
    command = [*BISWEEP, "sweep", *arguments, "--workers", "1", "--checkpoint-seconds", "0.001"]
    with subprocess.Popen(command, cwd=WORK) as sweep:
        while not is_time(stored_runs(folder)):
            assert sweep.poll() is None, f"{name} ended before it could be stopped"
            time.sleep(0.01)
        sweep.send_signal(signal.SIGINT)
    assert list(folder.glob("storage/*/checkpoints/*/*.pt")), f"{name} was stopped with no checkpoint"
    return folder, result


def stored_runs(folder):
    try:
        with closing(sqlite3.connect(f"file:{folder}/ledger.db?mode=ro", uri=True)) as ledger:
            return [json.loads(text) for (text,) in ledger.execute("SELECT run FROM runs")]
    except sqlite3.OperationalError:  # not there yet
        return []


def parameters(function):
    try:
        found = inspect.signature(function).parameters.values()
    except ValueError:  # a built-in's, such as an exception's
        return []
    return [f"{each.kind.name} {each.name}{'' if each.default is each.empty else '='}" for each in found]


def describe(thing):
    if not inspect.isclass(thing):
        if inspect.isfunction(thing):
            return {"parameters": parameters(thing)}
        return {}
    ours = [base for base in thing.__mro__ if base.__module__.startswith("bisweep.")]
    members = {name for base in ours for name in vars(base) if not name.startswith("_")}
    return {
        "parameters": parameters(thing),
        "fields": [each.name for each in dataclasses.fields(thing)]
        if dataclasses.is_dataclass(thing)
        else [],
        "abstract": sorted(getattr(thing, "__abstractmethods__", ())),
        "members": {
            name: parameters(member) if inspect.isroutine(member := getattr(thing, name)) else None
            for name in sorted(members)
        },
    }


def interface():
    from bisweep.methods import METHODS

    names = [f"{kind.__module__}:{kind.__name__}" for kind in METHODS.values()]
    for module, public in MODULES.items():
        names += [f"{module}:{name}" for name in public or import_module(module).__all__]
    commands = re.findall(r"^    (\w+) ", bisweep("--help"), re.MULTILINE)
    return {
        "names": {name: describe(pkgutil.resolve_name(name)) for name in names},
        "methods": {name: f"{kind.__module__}:{kind.__name__}" for name, kind in METHODS.items()},
        "flags": {each: sorted(set(re.findall(r"--[a-z-]+", bisweep(each, "--help")))) for each in commands},
        "list": json.loads(bisweep("list", "--json")),
        "run": json.loads(bisweep("run", "cleaning-digits", "bome", "--steps", "5", "--json")),
        "clean": json.loads(bisweep(*shlex.split(CLEAN))),
    }


def anonymous(member):
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


def main(only):
    write_inputs()
    (records := WORK / "expected").mkdir(exist_ok=True)
    for name in only or [*FINISHED, *STOPPED]:
        if not (record := records / f"{name}.json").exists():
            arguments = shlex.split(FINISHED.get(name) or STOPPED[name][0])
            folder, result = (
                finish(arguments) if name in FINISHED else stop_midway(name, arguments, STOPPED[name][1])
            )
            kept = {"arguments": arguments, "folder": str(folder.relative_to(WORK)), "result": result}
            record.write_text(json.dumps(kept))
    if only:
        return
    if not (record := records / "interface.json").exists():
        record.write_text(json.dumps(interface()))

    (pinned := HERE / version("bisweep")).mkdir(exist_ok=True)
    with tarfile.open(pinned / "stored.tar.xz", "w:xz", preset=9) as archive:
        for path in sorted(WORK.iterdir()):
            if path.name not in ("undisturbed", "__pycache__", "clean.csv"):
                archive.add(path, path.name, filter=anonymous)


if __name__ == "__main__":
    main(sys.argv[1:])
