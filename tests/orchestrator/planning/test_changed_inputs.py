"""Whatever a task or a method reads, old results never pass for new after it has changed."""

import os
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from bisweep.errors import UsageError
from bisweep.methods import METHODS, Problem
from bisweep.orchestrator import Results, sweep
from bisweep.orchestrator.codehash.probe import task_evidence
from bisweep.orchestrator.model.evidence import changed
from bisweep.orchestrator.planning.direction import criterion_of
from bisweep.orchestrator.report import judge
from bisweep.tasks import TASKS, BilevelLearner, ModuleTask, Task
from bisweep.tasks.display import Display, Score
from bisweep.tasks.retraining import Baseline

SPLITS = ["train", "val1", "val2", "test"]


def write(split, rows=60, noise=1.0):
    x, error = torch.randn(rows, 6, generator=torch.Generator().manual_seed(SPLITS.index(split))).split(
        5, dim=1
    )
    torch.save((x.clone(), x.sum(1, keepdim=True) + noise * error), f"{split}.pt")


def number(name):
    return float(Path(name).read_text())


@pytest.fixture(autouse=True)
def from_files(trained):
    torch.save(torch.eye(5), "frozen.pt")
    for split in SPLITS:
        write(split, rows=5000 if split == "train" else 60)
    for name in ("target", "scale", "test-scale"):
        Path(name).write_text("1.7")

    @TASKS.register("ridge")
    @dataclass(frozen=True)
    class Ridge(ModuleTask):
        def modules(self):
            frozen = nn.Linear(5, 5, bias=False).requires_grad_(False)
            frozen.weight.copy_(torch.load("frozen.pt"))
            return nn.ParameterDict({"decay": torch.full((5,), -3.0)}), nn.Sequential(frozen, nn.Linear(5, 1))

        def dataset(self, split, seed):
            rows = TensorDataset(*torch.load(f"{split}.pt"))
            return Subset(rows, range(len(rows)))

        def inner(self, v, theta, batch):
            strength = float(os.environ.get("STRENGTH", 1))
            return (
                self.outer(v, theta, batch) + strength * (v["decay"].exp() * theta[1].weight.square()).sum()
            )

        def outer(self, v, theta, batch):
            return (theta(batch[0]) - batch[1]).square().mean()

    @TASKS.register("chase")
    @dataclass(frozen=True)
    class Chase(Task):
        criterion = "distance"

        def learner(self, pack):
            target = number("target")
            problem = Problem.from_functions(
                lambda v, theta: (theta - target).square().sum(), lambda v, theta: (theta - v).square().sum()
            )
            return BilevelLearner(pack, problem, torch.zeros(3), torch.zeros(3))

        def validate(self, learner):
            return {"distance": number("scale") * (learner.state.v - 1).norm(dim=1)}

        def test(self, learner):
            lost = torch.inf if learner.pack.rows[0].name == "itd" and learner.pack.seed == 1 else 1
            return {"distance": lost * number("test-scale") * (learner.state.v - 1).norm(dim=1)}

    @METHODS.register("damped")
    @dataclass(frozen=True)
    class Damped(METHODS["bome"]):
        def step(self, problem, state):
            state = super().step(problem, state)
            return state.update(theta=state.theta * float(os.environ.get("DAMPING", 1)))


def run(task, **options):
    asked = {"methods": ["bome"], "space": "auto", "trials": 1, "steps": 2, "seeds": 1, "controls": False}
    return sweep(task, **asked | {"out": "out", "settings": {"inner_steps": 1}} | options)


def edit_some_rows():
    x, y = torch.load("train.pt")
    y[3301:3304] += 0.01
    torch.save((x, y), "train.pt")


def test_a_task_of_modules_is_refused_after_any_change_and_accepted_once_that_is_undone(monkeypatch):
    first = run("ridge")
    for name, change, words in [
        ("test.pt", lambda: write("test", noise=5.0), "the test split has changed"),
        ("frozen.pt", lambda: torch.save(torch.zeros(5, 5), "frozen.pt"), "the frozen weights"),
        ("train.pt", edit_some_rows, "the rows of train|checksum"),
        ("train.pt", lambda: monkeypatch.setenv("STRENGTH", "2"), "the value of g"),
    ]:
        before = Path(name).read_bytes()
        change()
        with pytest.raises(UsageError, match=words):
            run("ridge")
        Path(name).write_bytes(before)
    monkeypatch.delenv("STRENGTH")
    assert run("ridge")["winners"] == first["winners"]


@pytest.mark.parametrize(
    ("file", "words"),
    [("target", "the value of f"), ("scale", "its distance at the start"), ("test-scale", "test split")],
)
def test_a_file_that_a_plain_task_reads(file, words):
    run("chase")
    Path(file).write_text("1.7000001")  # as another processor may round
    run("chase")
    Path(file).write_text("1700")
    with pytest.raises(UsageError, match=words):
        run("chase")
    run("chase", out="other")
    with pytest.raises(UsageError, match="cannot be ranked together"):
        judge([Results("out"), Results("other")])


@pytest.mark.parametrize("part", ["penalty", "prox", "constraints", "start", "rates"])
def test_a_file_that_only_an_optional_part_reads(part):
    parts = {
        "penalty": lambda v, theta: number("target") * theta.abs().sum(),
        "prox": lambda v, theta, step: theta.clamp(max=number("target")),
        "constraints": lambda v, theta: theta - number("target"),
        "start": lambda v: v + number("target"),
        "rates": lambda v, k: v[0].exp() * number("target") ** k,
    }

    class Parted(TASKS["chase"]):
        def learner(self, pack):
            def distance(v, theta):
                return (theta - v).square().sum()

            given = {name: parts[name] for name in (part, *(["prox"] if part == "penalty" else []))}
            problem = Problem.from_functions(distance, distance, **given)
            return BilevelLearner(pack, problem, torch.zeros(3), torch.zeros(3))

    before = task_evidence(Parted(), METHODS["bome"](), test=False)
    assert not changed(before, task_evidence(Parted(), METHODS["bome"](), test=False))
    Path("target").write_text("17")
    assert f"its {part}" in changed(before, task_evidence(Parted(), METHODS["bome"](), test=False))


def test_a_control_whose_settings_have_changed_is_not_mixed_with_its_old_runs(monkeypatch):
    for rate in (0.1, 0.2, 0.1):
        monkeypatch.setattr(
            TASKS["chase"], "controls", lambda self, lr=rate: {"plain": Baseline(inner_lr=lr)}
        )
        control = run("chase", controls=True, keep_results=True)["controls"]["plain"]
        assert (control["settings"]["inner_lr"], len(control["seeds"])) == (rate, 1)


def test_test_may_change_until_it_is_opened():
    run("chase", seeds=0)
    Path("test-scale").write_text("1700")
    assert run("chase")["winners"]["bome"]["test"]["distance"]["mean"] > 1000


def test_a_method_that_reads_the_environment_is_run_again_when_that_changes(trained, monkeypatch, capsys):
    run("chase", methods=["bome", "damped"])
    trained.clear()
    run("chase", methods=["bome", "damped"])
    assert not trained
    monkeypatch.setenv("DAMPING", "0.99")
    run("chase", methods=["bome", "damped"])
    assert {run.method for job in trained for run in job.runs} == {"damped"}
    assert "damped has changed (its steps on a small fixed problem" in capsys.readouterr().err


def test_a_seed_whose_test_score_is_not_finite_is_lost():
    winner = run("chase", methods=["itd", "bsg1"], seeds=3)["winners"]["itd"]
    assert [seed["status"] for seed in winner["seeds"]] == ["finished", "diverged", "finished"]
    verdict = judge([Results("out")])
    assert verdict.ranking[0]["method"] == "bsg1" and "no finite score on 1 of 3 seeds" in verdict.text


def test_a_damaged_file_of_v_and_theta_is_made_again():
    run("chase")
    learned = Results("out").learned("bome")
    (path,) = Path("out/learned").iterdir()
    os.truncate(path, path.stat().st_size // 2)
    with pytest.raises(UsageError, match="is damaged"):
        Results("out").learned("bome")
    assert any("is made again" in warning for warning in run("chase")["warnings"])
    torch.testing.assert_close(Results("out").learned("bome"), learned)


@pytest.mark.parametrize(
    ("base", "members", "outcome"),
    [
        ("ridge", {"criterion": "val2_accuracy"}, True),
        ("ridge", {"criterion": "val2_rmse"}, False),
        ("ridge", {"criterion": "val2_recall", "maximise": True}, True),
        (
            "ridge",
            {"criterion": "val2_recall", "display": Display(scores={"recall": Score("recall", True)})},
            True,
        ),
        ("continual-pmnist", {"criterion": "val2_loss"}, False),
        ("ridge", {"criterion": "val2_recall"}, "does not say which way"),
        ("ridge", {"criterion": "val2_f1", "maximize": True}, "does not say which way"),
        ("ridge", {"criterion": "val2_accuracy", "maximise": False}, "higher val2_accuracy is better"),
    ],
)
def test_a_criterions_direction_is_known_or_asked_for(base, members, outcome):
    task = type("Mine", (TASKS[base],), members)
    if isinstance(outcome, bool):
        assert criterion_of(task).maximise is outcome
    else:
        with pytest.raises(UsageError, match=outcome):
            criterion_of(task)
