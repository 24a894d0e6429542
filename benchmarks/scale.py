"""Time and driver memory of a sweep of 2000 toy configurations, against one of 200.

python benchmarks/scale.py [--steps N] [--sizes SMALL LARGE]
"""

import argparse
import json
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

#: How much quicker than the number of configurations a cost may grow.
SLACK = 1.2


def measure(configurations: int, steps: int, folder: Path) -> dict[str, float]:
    space, out = folder / "space.toml", folder / "out"
    axis = f"theta_lr = {{ low = 0.001, high = 0.05, points = {configurations} }}"
    space.write_text(f'format = 1\nmethods = ["bome"]\nseeds = 1\nsteps = {steps}\n[shared]\n{axis}\n')
    command = [sys.executable, "-m", "bisweep", "sweep", "toy-coreset", "--search", "grid"]
    started, memory, processor = time.monotonic(), 0, 0.0
    driver = psutil.Popen([*command, "--space", space, "--out", out], stdout=subprocess.DEVNULL)
    while driver.poll() is None:
        with suppress(psutil.NoSuchProcess):
            memory, processor = max(memory, driver.memory_info().rss), sum(driver.cpu_times()[:2])
        time.sleep(0.1)
    seconds = time.monotonic() - started
    if driver.returncode or len(json.loads((out / "result.json").read_text())["trials"]) != configurations:
        sys.exit(f"the sweep of {configurations} configurations did not finish")
    return {"wall seconds": seconds, "driver's CPU seconds": processor, "driver's peak MiB": memory / 2**20}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--sizes", type=int, nargs=2, default=(200, 2000), metavar=("SMALL", "LARGE"))
    arguments, measured = parser.parse_args(), []
    few, many = arguments.sizes
    for size in (few, many):
        with TemporaryDirectory() as folder:
            measured.append(measure(size, arguments.steps, Path(folder)))
    small, large = measured
    print(f"{'configurations':<22}{few:>8}{many:>8}{'ratio':>8}")
    for name in small:
        print(f"{name:<22}{small[name]:8.0f}{large[name]:8.0f}{large[name] / small[name]:8.1f}")
    return int(any(large[name] > SLACK * many / few * small[name] for name in small))


if __name__ == "__main__":
    sys.exit(main())
