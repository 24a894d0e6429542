"""A replayed run is the plain run, whatever the method and the task do. Few of these need a compiler."""

import gc
import itertools
import math
import os
import random
import time
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

from bisweep.errors import ObjectiveError
from bisweep.methods import METHODS, Problem, StochasticMethod
from bisweep.methods.core import scattered
from bisweep.tasks import TASKS, BilevelLearner, ModuleTask, Pack, Retraining
from bisweep.tasks.base import CPU, Replaying
from bisweep.tasks.modules import passes
from bisweep.tasks.modules.cache import forget
from bisweep.tasks.tracing import backends, replays

TRACED, COMPILED = Replaying(selective=False), Replaying(compiled=True, selective=False)
X = torch.randn(40, 5, generator=torch.Generator().manual_seed(0))
Y = torch.arange(40) % 3


@dataclass(frozen=True)
class Small(ModuleTask):
    noisy: bool = False

    def modules(self):
        middle = [nn.BatchNorm1d(6), nn.Dropout(0.3)] if self.noisy else []
        theta = nn.Sequential(nn.Linear(5, 6), *middle, nn.Tanh(), nn.Linear(6, 3))
        return nn.ParameterDict({"w": torch.zeros(40)}), theta

    def dataset(self, split, seed):
        return TensorDataset(X, Y, torch.arange(40))

    def inner(self, v, theta, batch):
        losses = nn.functional.cross_entropy(theta(batch[0]), batch[1], reduction="none")
        return (v["w"][batch[2]].sigmoid() * self.changed(losses)).mean()

    def outer(self, v, theta, batch):
        return nn.functional.cross_entropy(theta(batch[0]), batch[1])

    def changed(self, losses):
        return losses


@pytest.fixture(autouse=True)
def afresh(monkeypatch):
    forget()
    monkeypatch.setattr(passes, "MARGIN", math.inf)  # so that no timing chooses between vmap and a loop


def pack_of(kind, size=1, **settings):
    settings |= {"batch_size": 8} if "batch_size" in kind.specs() else {}
    return [kind.create({"inner_lr": 0.05 + 0.01 * row, "outer_lr": 0.5} | settings) for row in range(size)]


def advanced(learner, steps, between=lambda step: None):
    for _ in range(steps):
        between(learner.state.step)
        learner.progress = learner.state.step / 20
        learner.advance()
    return learner


def assert_same(found, expected):
    assert found.meter == expected.meter
    for row in range(len(found.pack.rows)):
        torch.testing.assert_close(found.save(row), expected.save(row), rtol=1e-3, atol=1e-5)


def replayed(task, rows, how=TRACED, steps=3, device=CPU, between=lambda step: None):
    """The replayed learner, once it has been held against a plain one."""
    plain, learner = (
        advanced(task.learner(Pack(rows, device=device, replaying=way)), steps, between)
        for way in (None, how)
    )
    assert_same(learner, plain)
    return learner


def test_every_method_on_a_network():
    task = Small(step_rows=8)
    for name, kind in METHODS.items():
        short = {
            setting: 2 for setting in ("inner_steps", "solver_steps", "period") if setting in kind.specs()
        }
        assert not replayed(task, pack_of(kind, **short)).why_not_replayed(), name


def test_a_replay_runs_none_of_the_users_python(monkeypatch):
    learner = advanced(Small().learner(Pack(pack_of(METHODS["soba"]), replaying=TRACED)), 3)
    monkeypatch.setattr(nn.Linear, "forward", None)
    assert advanced(learner, 5).state.step == 8


def test_what_the_garbage_collector_calls_is_not_taken_for_the_loss():
    thresholds = gc.get_threshold()
    gc.callbacks.append(lambda *_: time.monotonic())
    gc.set_threshold(10, 10**6)
    try:
        assert not replayed(Small(), pack_of(METHODS["soba"], 1), steps=3).why_not_replayed()
    finally:
        gc.set_threshold(*thresholds)
        gc.callbacks.pop()


@pytest.mark.parametrize(("size", "vectorised"), [(1, False), (3, True), (3, False)])
def test_dropout_has_its_masks_and_batch_norm_its_statistics(size, vectorised, monkeypatch):
    monkeypatch.setattr(passes, "MARGIN", math.inf if vectorised else 0)
    learner = replayed(Small(noisy=True), pack_of(METHODS["soba"], size), steps=5)
    assert not learner.why_not_replayed() and learner.buffers[0].abs().sum() > 0


def test_chunks_and_weighted_means():
    @dataclass(frozen=True)
    class Counted(Small):
        def dataset(self, split, seed):
            return [{"x": x, "y": y, "row": row} for row, (x, y) in enumerate(zip(X, Y, strict=True))]

        def inner(self, v, theta, batch):
            return super().inner(v, theta, (batch["x"], batch["y"], batch["row"])), len(batch["y"])

        def outer(self, v, theta, batch):
            return super().outer(v, theta, (batch["x"], batch["y"]))

    rows = pack_of(METHODS["aid_cg"], inner_steps=2, solver_steps=2)
    assert not replayed(Counted(chunk_rows=16), rows).why_not_replayed()


@dataclass(frozen=True)
class Moody(StochasticMethod):
    """It does all that a trace of a whole step would freeze."""

    def step(self, problem, state):
        generator, theta = state.generator(), state.theta
        size = self.batch_size + 2 * (state.step > 9)
        g = problem.inner.sample(size, generator).at(state.v, theta)
        f = problem.outer.sample(size, generator).at(state.v, theta)
        u = f.grad_theta + 0.1 * torch.randn(theta.shape[1], generator=generator)
        if state.step == 12 or g.value.max().item() > 0.58:
            u = g.hvp(u)
        rate = self.inner_lr * math.log(state.step + 2) * (1 - state.progress)
        state = state.update(theta=self.move_theta(theta, g.grad_theta, rate))
        return self.move_v(problem, state, f.grad_v - g.mixed(u))


@pytest.mark.parametrize("task", [Small(), TASKS["cleaning-digits"]()])
def test_a_methods_own_python_still_runs(task):
    rows = pack_of(Moody, inner_optimizer="adam", outer_optimizer="adam", schedule="cosine")
    assert not replayed(task, rows, steps=15).why_not_replayed()


@pytest.mark.parametrize("name", ["cleaning-digits", "quadratic", "toy-coreset"])
@pytest.mark.parametrize("method", ["saba", "ttsa", "bome"])
def test_closed_forms(name, method, monkeypatch):
    monkeypatch.setattr(scattered, "LEAST_ENTRIES", 0)
    task = TASKS[name]()
    assert not replayed(task, [task.configure(method)] * 2).why_not_replayed()


def test_a_resumed_run_ends_on_the_same_bits():
    task, pack = Small(noisy=True), Pack(pack_of(METHODS["mrbo"], 2), replaying=TRACED)
    first = advanced(task.learner(pack), 3)
    forget()
    (resumed := task.learner(pack)).load([first.save(0), first.save(1)])
    assert advanced(resumed, 3).state.theta.equal(advanced(first, 3).state.theta)


def test_retraining_is_replayed_too():
    task, recipe = Small(), Retraining("adam", 0.01, 2, 8)
    plain, learner = (
        task.retrained(task.learner(Pack([recipe], replaying=how)), recipe) for how in (None, TRACED)
    )
    assert_same(learner, plain)
    assert learner.cache.passes["inner"].loss.replays and not learner.why_not_replayed()


def with_losses(change):
    return dataclass(frozen=True)(type("Changed", (Small,), {"changed": staticmethod(change)}))()


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda x: x * 2 if x.mean() > 1.1 else x, "reads a tensor's value"),
        (lambda x: x / float(x.detach().numpy().max()), r"`.numpy()`"),
        (lambda x: x / max(x.tolist()), r"`.tolist()`"),
        (lambda x: x + x[x > 1].sum(), "depends on a tensor's values"),
        (lambda x: x * np.random.beta(2, 2), "`numpy.random`"),
        (lambda x: x * (1 + (random.random() < 0.1)), "`random`"),
        (lambda x: x * torch.rand(1, generator=torch.Generator().manual_seed(1)), "generator of its own"),
        (lambda x: checkpoint(lambda y: y * (2 + torch.rand(8)), x, use_reentrant=False), "seeds the gen"),
    ],
)
def test_a_loss_that_a_trace_would_freeze_runs_plainly(change, reason):
    (found,) = replayed(with_losses(change), pack_of(METHODS["soba"])).why_not_replayed()
    assert reason in found


def test_one_hot_labels_and_a_transposition_in_place():
    def change(losses):
        ones = nn.functional.one_hot(losses.argsort() % 3, num_classes=3)
        return losses * ones.transpose_(0, 1)[0]

    assert not replayed(with_losses(change), pack_of(METHODS["soba"], 2)).why_not_replayed()


CALLS, TABLE = 0, {"scale": 1.0}


def counts_in_a_global(losses):
    global CALLS
    CALLS += 1
    return losses * (1 + (CALLS > 10**6))


def counting_in_a_closure():
    calls = 0

    def change(losses):
        nonlocal calls
        calls += 1
        return losses * (1 + (calls > 10**6))

    return change


def counts_in_a_default(losses, calls=[]):  # noqa: B006
    calls.append(0)
    return losses * (1 + (len(calls) > 10**6))


@pytest.mark.parametrize(
    "change",
    [
        counts_in_a_global,
        counting_in_a_closure(),
        counts_in_a_default,
        (lambda calls: lambda losses: losses * (1 + (next(calls) > 10**6)))(itertools.count()),
        (lambda calls: lambda losses: losses * (1 + (calls.add_(1) > 10**6)))(torch.zeros(())),
    ],
)
def test_a_loss_that_counts_its_calls_runs_plainly_long_before_that_shows(change):
    assert replayed(with_losses(change), pack_of(METHODS["soba"])).why_not_replayed()


class Schedule:
    scale = 1.0


@pytest.mark.parametrize("kind", ["item", "class", "attribute", "array", "tensor"])
def test_a_value_that_changes_late_is_followed(kind):
    held, array, tensor = Schedule(), np.ones(1), torch.ones(1)
    read, write = {
        "item": (lambda: TABLE["scale"], lambda x: TABLE.update(scale=x)),
        "class": (lambda: Schedule.scale, lambda x: setattr(Schedule, "scale", x)),
        "attribute": (lambda: held.scale, lambda x: setattr(held, "scale", x)),
        "array": (lambda: float(array[0]), array.fill),
        "tensor": (lambda: tensor, tensor.fill_),
    }[kind]
    task, rows = with_losses(lambda losses: losses * read()), pack_of(METHODS["soba"])
    learner = replayed(task, rows, steps=9, between=lambda step: write(3.0 if step > 6 else 1.0))
    assert bool(learner.why_not_replayed()) == (kind != "tensor")


def test_a_change_that_no_guard_sees_fails_the_run(monkeypatch):
    monkeypatch.setattr(replays, "RECHECK", 5)
    task = with_losses(lambda losses: losses * float(os.getenv("SCALE", "1")))
    learner = advanced(task.learner(Pack(pack_of(METHODS["soba"]), replaying=TRACED)), 3)
    monkeypatch.setenv("SCALE", "2")
    with pytest.raises(ObjectiveError, match="--compile never"):
        advanced(learner, 3)


def test_a_back_end_that_is_wrong_is_not_used(monkeypatch):
    right = backends.interpreted
    monkeypatch.setattr(backends, "interpreted", lambda trace: lambda x: [1.01 * y for y in right(trace)(x)])
    reasons = replayed(Small(), pack_of(METHODS["soba"])).why_not_replayed()
    assert len(reasons) == 2 and all("another result" in reason for reason in reasons)


def test_batches_of_changing_length_run_plainly():
    @dataclass(frozen=True)
    class Ragged(Small):
        def collate(self, items):
            return [*super().collate(items), torch.zeros(int(items[0][2]))]

    assert "differ in their shapes" in str(replayed(Ragged(), pack_of(METHODS["soba"])).why_not_replayed())


def test_auto_leaves_alone_what_is_bound_by_arithmetic():
    task = with_losses(lambda losses: losses + (losses[:, None] * torch.ones(200_000)).sin().mean())
    (reason,) = replayed(task, pack_of(METHODS["soba"]), Replaying(), steps=1).why_not_replayed()
    assert "`inner`" in reason and "arithmetic" in reason


def test_a_diverged_member_leaves_the_others_replayed():
    rows = [*pack_of(METHODS["soba"]), METHODS["soba"](inner_lr=1e38, batch_size=8)]
    learner = advanced(Small().learner(Pack(rows, replaying=TRACED)), 4)
    assert learner.diverged().tolist() == [False, True] and not learner.why_not_replayed()


def test_functions_with_draws_of_their_own_run_plainly():
    def noisy(v, theta):
        return (theta - v + torch.randn(2)).square().sum()

    problem = Problem.from_functions(lambda v, theta: (theta - 1).square().sum(), noisy)
    pack = Pack(pack_of(METHODS["itd"]), replaying=TRACED)
    learner = advanced(BilevelLearner(pack, problem, torch.zeros(2), torch.zeros(2)), 2)
    assert learner.why_not_replayed() == {"g runs plainly, since it draws random numbers with no seed"}


def test_a_cuda_graphs_fixed_buffers_on_a_cpu(monkeypatch):
    launches = []

    def capture(run):
        outputs = [output.clone() for output in run()]

        def launch():
            launches.append([output.copy_(new) for output, new in zip(outputs, run(), strict=True)])

        return launch, outputs

    monkeypatch.setattr(backends, "capture", capture)
    monkeypatch.setattr(replays, "_backend", lambda *arguments: backends.captured)
    rows = pack_of(METHODS["itd"], 2, inner_steps=3)  # it holds several results of one graph at once
    assert not replayed(Small(noisy=True, step_rows=8), rows).why_not_replayed() and launches


@pytest.mark.parametrize("task", [Small(noisy=True, step_rows=8), TASKS["cleaning-digits"]()])
@pytest.mark.parametrize("method", ["soba", "itd"])
def test_cuda_graphs(task, method, cuda, monkeypatch):
    captures, capture = [], backends.capture
    monkeypatch.setattr(backends, "capture", lambda run: captures.append(run) or capture(run))
    learner = replayed(task, pack_of(METHODS[method], 3), steps=5, device=cuda)
    assert captures and not learner.why_not_replayed()


def test_with_no_compiler_the_steps_run_plainly(monkeypatch):
    monkeypatch.setattr(backends, "compiler", lambda: None)
    assert "no C++ compiler" in str(replayed(Small(), pack_of(METHODS["soba"]), COMPILED).why_not_replayed())


@pytest.mark.slow
@pytest.mark.skipif(not backends.compiler(), reason="there is no C++ compiler")
def test_inductor_compiles_once_for_all_seeds_and_for_smaller_packs(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    task, rows = Small(noisy=True), pack_of(METHODS["soba"], 4)
    assert not replayed(task, rows, COMPILED, steps=5).why_not_replayed()
    assert len(list(tmp_path.glob("bisweep/compiled/*.so"))) == 3

    monkeypatch.setattr(backends, "_build", None)
    plain, learner = (advanced(task.learner(Pack(rows[:3], 1, replaying=x)), 5) for x in (None, COMPILED))
    assert_same(learner, plain)
    assert not learner.why_not_replayed()
