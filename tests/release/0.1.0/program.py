"""A user's program, written against 0.1.0. It runs in the folder of stored.tar.xz, and is never updated."""

import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pandas as pd
import torch
from ray import tune

from bisweep.labels import Findings, clean
from bisweep.methods import (
    METHODS,
    AutogradObjective,
    DescendingMethod,
    Meter,
    Method,
    Objective,
    ObjectiveError,
    Point,
    Problem,
    Result,
    Settings,
    State,
    StochasticMethod,
    UsageError,
    add_scaled,
    dot,
    setting,
    solve,
)
from bisweep.methods.bome import Bome
from bisweep.orchestrator import Results, run, sweep, trainable
from bisweep.search_spaces import (
    Axis,
    Choices,
    MethodSpace,
    Multiple,
    Range,
    Space,
    built_in_spaces,
    load_space,
    parse_axis,
)
from bisweep.tasks import (
    TASKS,
    BilevelLearner,
    DataError,
    Learner,
    NetworkTask,
    Pack,
    Predictor,
    Scores,
    Task,
)
from bisweep.tasks.cleaning import CleaningTask
from bisweep.tasks.cleaning_data import Split, Splits
from bisweep.tasks.contract import check_convergence, check_method, check_task


def raises(error, function, *arguments):
    try:
        function(*arguments)
    except error:
        return True
    return False


def near(found, expected, tolerance=1e-2):
    return bool((torch.as_tensor(found) - expected).abs().max() < tolerance)


# One problem, with no sweep.
problem = Problem.from_functions(
    lambda v, theta: (theta - 1).square().sum(),
    lambda v, theta: (theta - v).square().sum(),
    lambda v: v.clamp(0, 2),
)
zeros = torch.zeros(3)
result = solve(METHODS["aid_cg"](inner_lr=0.25, outer_lr=0.2), problem, zeros, zeros, 30, 0)
assert isinstance(result, Result) and near(result.v, 1) and near(result.theta, 1)
assert (result.steps, result.diverged) == (30, False) and result.oracle_calls.hessian > 0
assert Result(zeros, zeros, 1, False, Meter(1, 2, 3)).oracle_calls.total == 6
assert raises(ObjectiveError, solve, Bome(), Problem.from_functions(torch.add, torch.add), zeros, zeros, 1)

# Settings, by position too.
bome = Bome(0.2, 1.5, 0.9, 3)
assert (bome.name, bome.inner_lr, bome.outer_lr, bome.momentum, bome.inner_steps) == (
    "bome",
    0.2,
    1.5,
    0.9,
    3,
)
assert isinstance(bome, Settings) and Bome.create(bome.values()) == bome
assert bome.shared_values()["inner_steps"] == 3 and Bome.summary()
assert Bome.spec("eta").parse("0.25") == 0.25 and Bome.specs()["momentum"].default == 0
assert raises(UsageError, Bome.create, {"momentum": 2}) and raises(UsageError, METHODS.__getitem__, "bom")


# Methods of one's own. Their settings follow those of their bases, by position.
@METHODS.register("one-step")
@dataclass(frozen=True)
class OneStep(DescendingMethod):
    """Stands a multiple of I in for the inverse Hessian."""

    scale: float = setting(0.5, "the multiple", above=0)

    def step(self, problem, state):
        theta = self.descend(problem.inner, state.v, state.theta)
        f, g = problem.outer.at(state.v, theta), problem.inner.at(state.v, theta)
        direction = add_scaled(f.grad_v, -self.scale, g.mixed(f.grad_theta))
        state = state.update(theta=theta).logged(size=dot(direction, direction))
        return self.move_v(problem, state, direction)


@dataclass(frozen=True)
class Tracking(StochasticMethod):
    def init(self, problem, state):
        return state.update(u=torch.zeros_like(state.theta))

    def step(self, problem, state):
        generator = state.generator()
        theta = self.sgd(problem.inner, state.v, state.theta, 2, generator)
        f = problem.outer.sample(self.batch_size, generator).at(state.v, theta)
        g = problem.inner.sample(self.batch_size, generator).at(state.v, theta)
        u = state["u"] - self.inner_lr * (g.hvp(state["u"]) - f.grad_theta)
        rate = self.outer_lr * self.decay(state, 0.1)
        return self.move_v(problem, state.update(theta=theta, u=u), f.grad_v - g.mixed(u), rate)


assert OneStep(0.25, 0.2, 0.0, 5, 0.0, 0.75).scale == 0.75 and Tracking(0.25, 0.2, 0.0, 8).batch_size == 8
assert near(solve(OneStep(0.25, 0.2, 0.0, 5), problem, zeros, zeros, 30).v, 1)
check_method(OneStep, {"inner_steps": 2})
check_method(Tracking)
check_convergence(Tracking(0.5, 0.2), 80, 0.05)


# Objectives of one's own, and a pack stepped by hand.
class Gap(Objective):
    def at(self, v, theta):
        return GapPoint(theta - v)


@dataclass
class GapPoint(Point):
    gap: torch.Tensor
    value = property(lambda self: dot(self.gap, self.gap))
    grad_v = property(lambda self: -2 * self.gap)
    grad_theta = property(lambda self: 2 * self.gap)

    def hvp(self, u):
        return 2 * u

    def mixed(self, u):
        return -2 * u


def closed_form():
    outer = AutogradObjective(lambda v, theta, rows: (theta - 1).square().sum(dim=1), 1, None, "f")
    return Problem(outer, Gap(), lambda v: v.clamp(0, 2), lambda direction: direction.clamp(-5, 5))


meter, pair = Meter(), torch.zeros(2, 3)
watched = meter.watch(closed_form().shaped((3,), (3,)))
pack = OneStep.stack([OneStep(0.25, rate, 0.0, 2) for rate in (0.0, 0.2)], pair)
state = pack.advance(watched, pack.start(watched, pair, pair, 7))
assert isinstance(pack, Method) and (state.step, state.seed, meter.gradient, meter.mixed) == (1, 7, 3, 1)
assert near(state.v, torch.tensor([[0.0], [0.4]])) and near(state.log["size"], 12)
assert near(state.memory["v_velocity"], -2) and not state.diverged().any()
assert State.load([state.save(1)], torch.device("cpu")).v.equal(state.v[1:])
assert State(pair, pair, 3, 1, {"z": pair}, {})["z"] is pair
assert [near(theta, 0.5) for _, theta in pack.descent(Gap(), pair + 1, pair)] == [True, False]
assert watched.with_v_frozen(pair).project(pair + 1).equal(pair) and Gap().batch(torch.tensor([0])).rows == 1


# Tasks of one's own.
@TASKS.register("bowl")
@dataclass(frozen=True)
class Bowl(Task):
    """v should reach 1."""

    size: int = setting(3, "entries of v", at_least=1)
    criterion = "distance"
    shared_defaults = {"inner_lr": 0.25}  # noqa: RUF012
    method_defaults = {"one-step": {"inner_steps": 3}}  # noqa: RUF012

    def learner(self, pack):
        start = torch.zeros(self.size, device=pack.device)
        return BilevelLearner(pack, closed_form(), start, start)

    def validate(self, learner) -> Scores:
        return {"distance": (learner.state.v - 1).norm(dim=1)}

    def test(self, learner):
        return self.validate(learner)

    def details(self, learner, row):
        return {"v": learner.state.v[row].tolist()}


@dataclass(frozen=True)
class Blobs(CleaningTask):
    def splits(self, seed):
        labels = torch.arange(140) % 3
        x = 3 * torch.eye(3)[labels] + torch.randn(140, 3, generator=torch.Generator().manual_seed(seed))
        labels[:20] = (labels[:20] + 1) % 3
        return Splits(*map(Split, x.split([100, 20, 20]), labels.split([100, 20, 20])), 3)

    def test_split(self):
        return Split(3 * torch.eye(3), torch.arange(3))


@dataclass(frozen=True)
class Decay(NetworkTask):
    def network(self):
        return torch.nn.Linear(3, 1)

    def split(self, name, seed):
        return torch.eye(3), torch.arange(3.0)

    def losses(self, outputs, targets):
        return (outputs[:, 0] - targets).square()

    def initial_v(self, parameters, train_rows):
        return torch.zeros(len(parameters))

    def inner(self, v, parameters, losses, rows):
        return losses.mean() + v.exp() @ torch.stack([each.square().sum() for each in parameters.values()])

    def project(self, v):
        return v.clamp(-9, 0)


check_task(Bowl(2), "one-step", 2)
assert Bowl.method("bome") is Bowl.methods()["bome"] and issubclass(DataError, UsageError)
assert Bowl.configure("one-step", {"scale": 2}) == OneStep(0.25, inner_steps=3, scale=2)
for task in (Blobs(), Decay()):
    method = task.configure("bome")
    assert task.prepare() and task.pack_size(method, "cpu") > 0 and task.memory(method, 2) >= 0
    learner = task.learner(Pack([method], 0, torch.device("cpu"), True, False))
    learner.advance()
    learner.load([learner.save(0)])
    assert isinstance(learner, Learner) and learner.pack.final and learner.length is None
    assert learner.meter.total > learner.rows_per_pass and not learner.diverged().any()
    assert "val2_loss" in task.validate(learner) | learner.diagnostics() and "loss" in task.test(learner)
    predictor = task.predictor(learner, 0)
    assert isinstance(predictor, Predictor) and len(predictor.module(predictor.example)) >= 2
    assert (task.maximise, task.is_stream, task.final_length()) == (False, False, 1)
assert "no_cleaning" in Blobs().controls() and Blobs().problem(0).inner.rows == 100

# Search spaces.
digits = TASKS["cleaning-digits"]
axes = [Choices((0.0, 0.9)), Range(1, 100, True, 3), Multiple("theta_lr", (0.5, 2.0))]
assert all(isinstance(axis, Axis) and parse_axis(axis.written()) == axis for axis in axes)
assert axes[1].fitted(Bome.spec("outer_lr")).spaced(Bome.spec("outer_lr")).values == (1, 10, 100)
assert load_space(digits, built_in_spaces(digits)["quick"]).steps == 200
space = Space("mine", "fewer steps", ("bome",), 5).over(load_space(digits, "space.toml"))
assert (space.steps, space.seeds, space.task) == (5, 2, {"noise": 0.4})
space = space.with_axis("bome", "momentum", space.entries("bome", bome)["eta"])
grid = space.for_method("bome", digits.configure("bome"), grid=True)
assert not space.needs_sampling("bome", bome) and grid.size() == 3
assert [grid.settings(point)["momentum"] for point in grid.grid()] == [0.5] * 3
assert list(MethodSpace("bome", bome, {"momentum": axes[0]}).split("momentum")) == [
    "bome[momentum=0]",
    "bome[momentum=0.9]",
]

# One run, a sweep with every keyword, and a Tune experiment.
trial = run("bowl", "one-step", {"outer_lr": 0.2, "task.size": 2}, steps=20, seed=1)
assert (trial["status"], trial["seed"]) == ("finished", 1) and trial["metrics"]["distance"] < 0.01
Path("bowl.toml").write_text("[shared]\nmomentum = 0.0\n")
summary = sweep(
    "bowl",
    methods=["one-step"],
    space="bowl.toml",
    settings={"outer_lr": [0.01, 0.2]},
    steps=10,
    cost=None,
    seeds=1,
    search="grid",
    trials=2,
    prune=False,
    by=None,
    controls=True,
    plugins=[],
    out="bowl",
    name="Bowl",
    tracking_uri=None,
    address=None,
    storage="checkpoints",
    device="cpu",
    workers=1,
    threads=1,
    checkpoint_seconds=60.0,
    command="python program.py",
)
assert summary["winners"]["one-step"]["settings"]["outer_lr"] == 0.2
results = Results(summary["out"])
winner, (final,) = results.winners()["one-step"], results.finals("one-step")
assert results.complete and results.folder.name == "bowl" and results.manifest.name == "Bowl"
assert (results.plan["task"], results.plan["criterion"], results.plan["seeds"]) == ("bowl", "distance", 1)
assert list(results.plan["groups"]) == ["one-step"] and (len(results.runs), len(results.trials)) == (4, 2)
assert (winner.role, winner.method, winner.status, winner.steps) == ("search", "one-step", "finished", 10)
assert near(final.details["v"], 1) and near(final.test["distance"], winner.metrics["distance"], 1e-6)
assert [step for step, _ in results.curves([winner])[0]] == list(range(11))
assert list(results.controls()) == ["frozen_v:one-step"] and results.failures() == []
assert results.summary()["trials"] == summary["trials"] and isinstance(results.warnings(), list)

analysis = tune.run(
    trainable("toy-minimax", "bome", 5, cost=None, seed=0, settings={"momentum": 0.0}, plugins=[]),
    config={"outer_lr": 0.05},
    metric="distance",
    mode="min",
    storage_path=str(Path("tune").resolve()),
    verbose=0,
)
assert (analysis.best_result["step"], analysis.best_result["status"]) == (5, "finished")
alone = run("toy-minimax", "bome", {"outer_lr": 0.05, "momentum": 0.0}, steps=5)
assert near(analysis.best_result["distance"], alone["metrics"]["distance"], 1e-6)

# Wrong labels: the first 15 are.
table, trusted = pd.read_csv("doubtful.csv"), pd.read_csv("trusted.csv")
findings = clean(table, "kind", trusted, None, seed=0, exclude=[], exact_labels=True)
assert (
    isinstance(findings, Findings) and findings.flagged[:15].mean() > 0.7 > 0.2 > findings.flagged[15:].mean()
)
assert list(findings.table.columns[-3:]) == ["suspicion", "flagged", "suggested_label"]
assert findings.suspicion.shape == findings.suggested_label.shape == (60,)
assert list(findings.by_class.columns) == ["rows", "flagged", "wrong_share"]
assert len(findings.columns) >= 3 and all(isinstance(note, str) for note in findings.notes)
assert findings.sweep is None or {"settings", "metrics"} <= findings.sweep.keys()

assert b"sweep" in subprocess.check_output([sys.executable, "-m", "bisweep.orchestrator", "--help"])
print("Every name works.")
