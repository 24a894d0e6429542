"""Times whole sweeps, from command to result: bisweep against plain Ray Tune, in one run.

    python benchmarks/sweeps.py cleaning-mnist bome --steps 300

All sides stop at the winner. `lean` runs no Tune at all: it times a few steps of each configuration by hand,
and spreads the grid over the cores, with nothing charged for starting, scoring or tracking. A shared
machine's speed drifts, so `--rounds` takes the sides in turn several times, and gives the median ratios.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from bisweep.allocator import keep_freed_memory
from bisweep.orchestrator import run
from bisweep.orchestrator.training.devices import usable_cores

SIDES = ("pruned", "unpruned", "lean", "plain", "plain-asha")
RATIOS = (("lean", "unpruned"), ("lean", "pruned"), ("plain", "unpruned"), ("plain-asha", "pruned"))
TIMED_STEPS = 2


@dataclass(frozen=True)
class Timing:
    seconds: float
    peak_bytes: int
    criterion: float
    settings: dict[str, float]
    #: The share of the workers' time, from command to result, that went on steps.
    arithmetic: float | None = None


def timed(command: list[str], folder: Path) -> tuple[float, int]:
    """Seconds, and the peak memory of the whole process tree, with shared pages counted once."""
    started, peak = time.perf_counter(), 0
    with (folder.parent / f"{folder.name}.log").open("w+") as log:
        process = psutil.Popen(
            [sys.executable, *command, "--out", str(folder)], cwd=folder.parent, stdout=log, stderr=log
        )
        while True:
            try:
                status = process.wait(timeout=3)
                break
            except psutil.TimeoutExpired:
                peak = max(peak, sum(map(proportional_bytes, [process, *process.children(recursive=True)])))
        if status:
            log.seek(0)
            raise subprocess.SubprocessError(log.read())
    return time.perf_counter() - started, peak


def proportional_bytes(process: psutil.Process) -> int:
    try:
        return int(process.memory_full_info().pss)
    except psutil.NoSuchProcess:
        return 0


def time_plain(task: str, method: str, steps: int, side: str, folder: Path) -> Timing:
    script = str(Path(__file__).resolve().with_name("plain_tune.py"))
    command = [script, task, method, "--steps", str(steps), *(["--asha"] if side == "plain-asha" else [])]
    seconds, peak = timed(command, folder)
    return Timing(seconds, peak, **json.loads((folder / "winner.json").read_text()))


def lean_seconds(task: str, method: str, steps: int) -> float:
    from plain_tune import grid, lean_class, lean_data

    torch.set_num_threads(1)
    keep_freed_memory()
    data, total = lean_data(task, method), 0.0
    for settings in grid(task, method):
        learner = lean_class(task, method)(*data, **settings)
        learner.step()
        began = time.process_time()
        for _ in range(TIMED_STEPS):
            learner.step()
        total += (time.process_time() - began) * steps / TIMED_STEPS
    return total / usable_cores()


def time_bisweep(task: str, method: str, steps: int, side: str, folder: Path) -> Timing:
    command = ["-m", "bisweep", "sweep", task, "--methods", method, "--space", "quick", "--steps", str(steps)]
    command += ["--seeds", "0", "--no-controls", "--prune" if side == "pruned" else "--no-prune"]
    seconds, peak = timed(command, folder)
    result = json.loads((folder / "result.json").read_text())
    winner = result["winners"][method]
    share = result["training_seconds"] / (usable_cores() * seconds)
    return Timing(seconds, peak, winner["metrics"][result["criterion"]], winner["settings"], share)


def seconds_of(side: str, task: str, method: str, steps: int) -> float:
    if side == "lean":
        print(f"lean: {(seconds := lean_seconds(task, method, steps)):.1f} s")
        return seconds
    with tempfile.TemporaryDirectory() as scratch:
        time_side = time_plain if side.startswith("plain") else time_bisweep
        found = time_side(task, method, steps, side, Path(scratch) / side)
    arithmetic = f", {found.arithmetic:.0%} arithmetic" if found.arithmetic else ""
    print(f"{side}: {found.seconds:.1f} s, {found.peak_bytes / 2**30:.1f} GiB{arithmetic}")
    print(f"  winner {found.criterion:.5f} at {found.settings}", flush=True)
    return found.seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("task")
    parser.add_argument("method", choices=("bome", "aid_cg"))
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--rounds", type=int, default=1)
    arguments = parser.parse_args()
    run(arguments.task, arguments.method, steps=1)  # fills the data cache, for both sides

    grid = (arguments.task, arguments.method, arguments.steps)
    rounds = [{side: seconds_of(side, *grid) for side in arguments.sides} for _ in range(arguments.rounds)]
    for slow, quick in RATIOS:
        if slow in arguments.sides and quick in arguments.sides:
            ratio = statistics.median(seconds[slow] / seconds[quick] for seconds in rounds)
            print(f"{slow} / {quick}: {ratio:.2f}")


if __name__ == "__main__":
    main()
