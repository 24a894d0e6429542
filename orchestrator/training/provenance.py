"""What a run was made with."""

import json
import platform
import re
import subprocess
from functools import cache
from importlib.metadata import distribution, version
from pathlib import Path

import torch

import bisweep
from bisweep.orchestrator.training.setup import Setup

_PACKAGES = ("torch", "ray", "optuna", "mlflow")


def provenance(setup: Setup) -> dict[str, str]:
    on_gpu = setup.device.type == "cuda"
    return _software() | {
        "device": torch.cuda.get_device_name(setup.device) if on_gpu else f"cpu ({_processor()})",
        "threads": str(torch.get_num_threads()),
        "data_checksum": setup.data_checksum,
    }


@cache
def _processor() -> str:
    """Its model's name. On Linux, `platform` knows only the architecture."""
    listing = Path("/proc/cpuinfo")
    found = listing.exists() and re.search(r"model name\s*: (.+)", listing.read_text(encoding="utf-8"))
    return found[1] if found else platform.processor() or platform.machine()


@cache
def _software() -> dict[str, str]:
    versions = {f"version.{package}": version(package) for package in _PACKAGES}
    return versions | {
        "version.bisweep": bisweep.__version__,
        "version.python": platform.python_version(),
        "commit": _commit(),
    }


def _commit() -> str:
    """bisweep's own commit: known in a checkout and after an install from a git URL, but not in a wheel."""
    checkout = Path(__file__).resolve().parents[2]
    if (checkout / ".git").exists():
        describe = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
        return (
            subprocess.run(describe, cwd=checkout, capture_output=True, text=True).stdout.strip() or "unknown"
        )
    origin = json.loads(distribution("bisweep").read_text("direct_url.json") or "{}")
    return str(origin.get("vcs_info", {}).get("commit_id", "unknown"))
