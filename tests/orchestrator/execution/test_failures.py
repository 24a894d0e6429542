"""A user's step that hangs, exits or crashes fails its own run, by name, and no other."""

import time
from pathlib import Path

import pytest

from bisweep import watchdog
from bisweep.orchestrator import sweep
from bisweep.watchdog import STEP, Stalled, Watchdog

PLUGIN = """
import ctypes, signal, sys, time
from dataclasses import dataclass
from bisweep.methods import METHODS

@METHODS.register("faulty")
@dataclass(frozen=True)
class Faulty(METHODS["bome"]):
    fault: str = "sleep"
    calls: int = 1

    def step(self, problem, state):
        for _ in range(self.calls):
            problem.inner.at(state.v, state.theta).grad_theta
        if state.step == 2 and (self.outer_lr == 0.5).any():
            print("last words", self.fault)
            if self.fault == "deaf":
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGALRM])
                ctypes.CDLL(None).pause()
            faults = {"sleep": time.sleep, "exit": sys.exit, "segfault": ctypes.string_at}
            faults[self.fault](999 if self.fault == "sleep" else 0)
        return super().step(problem, state)
"""


@pytest.fixture(autouse=True)
def plugin(tmp_path, monkeypatch, registries):
    monkeypatch.chdir(tmp_path)
    Path("faulty.py").write_text(PLUGIN)


def run(fault, rates=(0.1, 0.5), **options):
    settings = {"outer_lr": rates, "inner_lr": 0.05, "momentum": 0, "inner_steps": 1, "fault": fault}
    asked = {
        "methods": ["faulty"],
        "space": "quick",
        "steps": 4,
        "seeds": 0,
        "workers": 1,
        "stall_seconds": 0.5,
    }
    return sweep("toy-coreset", settings=settings, plugins=["faulty.py"], out="out", **asked | options)


@pytest.mark.parametrize(
    ("fault", "words"), [("sleep", "made no progress for 0.5 s"), ("exit", "sys.exit(0)")]
)
def test_a_hang_or_an_exit_fails_one_run_and_says_where(shared_migrations, fault, words):
    good, bad = run(fault, executor="local")["trials"]
    assert (good["status"], bad["status"]) == ("finished", "failed")
    assert words in bad["stop_reason"] and "faulty.py:" in bad["stop_reason"] and "in step" in bad["error"]


def test_run_reports_an_exit_as_a_failure(command):
    flags = ["--plugin", "faulty.py", "--set", "fault=exit", "--set", "outer_lr=0.5", "--json"]
    assert command("run", "toy-coreset", "faulty", *flags, expect=1).json["status"] == "failed"


def test_a_step_that_would_cost_many_budgets_is_cut_short(command):
    flags = ["--plugin", "faulty.py", "--set", "calls=1e9", "--cost", 10, "--json"]
    assert (
        "one step costs more than"
        in command("run", "toy-coreset", "faulty", *flags, expect=1).json["stop_reason"]
    )


def test_the_limit_follows_from_earlier_steps(monkeypatch):
    monkeypatch.setattr(watchdog, "LEAST_SECONDS", 0.1)
    dog = Watchdog()
    with pytest.raises(Stalled, match="its step made no progress"), dog.watching():
        for seconds in (0.001, 0.001, 999):
            dog.begin(STEP)
            time.sleep(seconds)


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("segfault", "its worker crashed (Segmentation fault), in step at"),
        pytest.param("deaf", "made no progress for 0.5 s", marks=pytest.mark.slow),
    ],
)
def test_a_worker_that_dies_leaves_its_cause_and_its_last_prints(shared_ray, fault, words):
    (bad,) = run(fault, rates=0.5)["trials"]
    assert bad["status"] == "failed" and words in bad["stop_reason"] and "faulty.py" in bad["error"]
    assert Path("out/output.log").read_text().count(f"last words {fault}") == 1


@pytest.mark.slow
def test_the_neighbours_of_a_crash_finish(shared_ray):
    assert [trial["status"] for trial in run("segfault")["trials"]] == ["finished", "failed"]
