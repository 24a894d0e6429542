"""The smallest whole sweep, against importing its libraries and starting Ray.

python benchmarks/startup.py
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from tempfile import TemporaryDirectory

LIBRARIES = """
import torch, mlflow, optuna, ray, ray.tune
ray.init(address="local", include_dashboard=False, object_store_memory=2**28)
"""
SWEEP = (
    "-m bisweep sweep cleaning-digits --methods bome --trials 1 --steps 1 --seeds 1 --no-controls --out out"
)
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "MLFLOW_DISABLE_TELEMETRY": "true",
}


def seconds(arguments: list[str]) -> float:
    with TemporaryDirectory() as folder:
        began = time.perf_counter()
        command = [sys.executable, *arguments]
        subprocess.run(command, cwd=folder, env=os.environ | QUIET, check=True, capture_output=True)
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = [(seconds(["-c", LIBRARIES]), seconds(SWEEP.split())) for _ in range(parser.parse_args().rounds)]
    libraries, sweep = map(statistics.median, zip(*rounds, strict=True))
    print(f"The libraries take {libraries:.1f} s, and the sweep {sweep:.1f} s: {sweep / libraries:.2f} times")


if __name__ == "__main__":
    main()
