"""Keeps what the installed bisweep writes and offers, in a folder named after its version.

Install the release, not a checkout, in an environment under /tmp, since MLflow's models record the paths
of the code that made them. Then, with that environment's Python:

    scripts/isolated python tests/release/pin.py

It works in /tmp/sweeps, and goes on where it was stopped; given names of sweeps, it makes only those.
"""

import json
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
from contextlib import closing, suppress
from importlib.metadata import version
from pathlib import Path

HERE = Path(__file__).parent
WORK = Path("/tmp/sweeps")
BISWEEP = [sys.executable, "-m", "bisweep"]

TABLE = "cleaning-table --set task.file=doubtful.csv --set task.label=kind --set task.trusted=trusted.csv"
CLEAN = "clean doubtful.csv --label kind --trusted trusted.csv --out clean.csv --json"
PLUGIN = (
    "sweep clouds --plugin plugin.py --methods averaged,soba --space pairs.toml --set inner_steps=2"
    " --set outer_lr=0.1,30 --steps 20 --seeds 1 --prune"
)
ADAM = "--set outer_optimizer=adam --set inner_optimizer=adam"
MODULES = (
    f"sweep normalised --plugin modules.py --methods bome,itd,soba --space pairs.toml {ADAM}"
    " --set inner_steps=2 --set inner_lr=0.02 --set theta_lr=0.02 --steps 20 --seeds 1 --prune"
)
PICKLED = "--plugin modules.py --methods aid_fp --space pairs.toml --set inner_steps=2 --steps 10 --seeds 1"
COMPARE = "compare cleaning-digits --methods bome,stocbio --cost 30 --trials 12 --seeds 2"
EVERY_METHOD = f"sweep {TABLE} --space pairs.toml --steps 20 --prune --set penalty.inner_lr=0.001,0.01"
FINISHED = {
    "finished": "sweep cleaning-digits --space space.toml --out finished",
    "plugin": f"{PLUGIN} --out plugin",
    "table": f"sweep {TABLE} --space quick --methods bome --by eta --set outer_lr=1,100 --set momentum=0.9"
    " --cost 30 --seeds 1 --no-controls --out table",
    "modules": f"{MODULES} --out modules",
    "frozen": f"sweep frozen-backbone {PICKLED} --no-controls --out frozen",
    "branching": f"sweep branching {PICKLED} --no-controls --out branching",
    "compare": COMPARE,
}


def _past_a_rung(runs):
    return runs and all(run["rungs"] for run in runs)


def _in_the_second_round(runs):
    return any(run["round"] == 1 and run["steps"] > 1 for run in runs)


#: The command, and when to stop it.
STOPPED = {
    "stopped-grid": (
        "sweep cleaning-digits --space pairs.toml --methods bome,stocbio --set outer_lr=0.1,1,10,100"
        " --set inner_steps=1 --seeds 1 --no-controls --prune --out stopped-grid",
        lambda runs: _past_a_rung(runs) and any(run["steps"] > 5 for run in runs),
    ),
    "stopped-tpe": (
        "sweep cleaning-digits --space ranges.toml --search tpe --trials 24 --out stopped-tpe",
        _in_the_second_round,
    ),
    "stopped-plugin": (f"{PLUGIN} --out stopped-plugin", _past_a_rung),
    "stopped-modules": (f"{MODULES} --out stopped-modules", _past_a_rung),
    "stopped-methods": (f"{EVERY_METHOD} --methods EVERY --out stopped-methods", _past_a_rung),
    "stopped-adam": (
        f"{EVERY_METHOD} --methods WITH_ADAM {ADAM} --set outer_lr=0.003,0.03 --out stopped-adam",
        _past_a_rung,
    ),
    "stopped-compare": (f"{COMPARE} --out stopped-compare", _in_the_second_round),
}


def command_of(name):
    from bisweep.methods import METHODS, UsageError

    with_adam = []
    for method, kind in METHODS.items():
        with suppress(UsageError):
            kind(inner_optimizer="adam", outer_optimizer="adam")
            with_adam.append(method)
    line = FINISHED.get(name) or STOPPED[name][0]
    return shlex.split(line.replace("EVERY", ",".join(METHODS)).replace("WITH_ADAM", ",".join(with_adam)))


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
    result = json.loads(bisweep(*arguments, "--json"))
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
    result = json.loads(bisweep(*arguments, "--json", "--out", undisturbed))
    shutil.rmtree(folder, ignore_errors=True)
    command = [*BISWEEP, *arguments, "--workers", "1", "--checkpoint-seconds", "0.001"]
    with subprocess.Popen(command, cwd=WORK) as sweep:
        while not is_time(stored_runs(folder)):
            assert sweep.poll() is None, f"{name} ended before it could be stopped"
            time.sleep(0.01)
        sweep.send_signal(signal.SIGINT)
    assert list(folder.glob("**/storage/*/checkpoints/*/*.pt")), f"{name} was stopped with no checkpoint"
    return folder, result


def stored_runs(folder):
    try:
        (path,) = folder.glob("**/ledger.db")
        with closing(sqlite3.connect(f"file:{path}?mode=ro", uri=True)) as ledger:
            return [json.loads(text) for (text,) in ledger.execute("SELECT run FROM runs")]
    except (ValueError, OSError, sqlite3.OperationalError):  # not there yet
        return []


def interface():
    commands = re.findall(r"^    (\w+) ", bisweep("--help"), re.MULTILINE)
    return {
        "flags": {name: sorted(set(re.findall(r"--[a-z-]+", bisweep(name, "--help")))) for name in commands},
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
            arguments = command_of(name)
            folder, result = (
                finish(arguments) if name in FINISHED else stop_midway(name, arguments, STOPPED[name][1])
            )
            kept = {"command": arguments[0], "arguments": arguments[1:], "result": result}
            record.write_text(json.dumps(kept | {"folder": str(folder.relative_to(WORK))}))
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
