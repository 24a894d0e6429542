import math
from dataclasses import replace

import pytest
import torch

from bisweep.tasks import TASKS
from bisweep.tasks.continual.rows import Rows

EVERY_METHOD = sorted(TASKS["continual-pmnist"].methods())
THE_TABLE = ["offline", "ewc", "mer", "gem", "er_ring", "itd", "bvfsm", "penalty", "bome"]
ONLINE = THE_TABLE[1:]


@pytest.mark.parametrize(
    ("stream", "method"), [*(("pmnist", m) for m in EVERY_METHOD), *(("cifar", m) for m in THE_TABLE)]
)
def test_every_method_runs_and_resumes_exactly(request, start, finish, through_a_file, stream, method):
    task = request.getfixturevalue(stream)()
    learner, resumed = start(task, method), start(task, method)
    first_v, first_theta = learner.v, learner.theta
    learner.advance()
    task.validate(learner)
    resumed.load([through_a_file(learner.save(0))])
    if learner.length > 1:
        assert finish(task, resumed) == finish(task, learner)
    assert torch.equal(resumed.theta, learner.theta) and torch.equal(resumed.v, learner.v)
    assert task.details(resumed, 0) == task.details(learner, 0)
    assert not learner.diverged().item() and learner.meter.total > 0
    assert not torch.equal(learner.theta, first_theta)
    assert not first_v.numel() or not torch.equal(learner.v, first_v)


@pytest.mark.parametrize("method", ONLINE)
def test_memories_fill_and_never_exceed_their_size(pmnist, start, finish, method):
    task = pmnist(rows=45)
    learner = start(task, method)
    memories = [learner.episodic, *([learner.semantic] if hasattr(learner, "semantic") else [])]
    observe, held = learner.observe, []

    def observe_and_count(batch):
        observe(batch)
        held.append(Rows.join([memory.all() for memory in memories]).tasks.bincount(minlength=3))

    learner.observe = observe_and_count
    finish(task, learner)
    assert torch.stack(held).max() == 12
    assert held[-1].tolist() == [12, 12, 12]


@pytest.mark.parametrize("method", ONLINE)
def test_no_row_is_used_before_it_arrives(pmnist, start, method):
    """Spoiling every row from the middle of the second task on changes nothing until then."""
    task = pmnist()

    def thetas(spoil):
        learner, seen = start(task, method), []
        stream, observe = learner.stream, learner.observe

        def training_rows(index):
            assert index == learner.steps_done
            rows = stream.training_rows(index)
            if spoil and index:
                rows.inputs[20:] = math.nan
            return rows

        learner.stream = replace(stream, training_rows=training_rows)
        learner.observe = lambda batch: (observe(batch), seen.append(learner.theta))
        learner.advance()
        learner.advance()
        return seen

    same = [torch.equal(*pair) for pair in zip(thetas(False), thetas(True), strict=True)]
    assert same == [True] * 6 + [False] * 2


def test_replay_and_consolidation_forget_less_than_plain_sgd(pmnist, start, finish):
    task = pmnist(validation_tasks=6, rows=200, memory_rows=30, replay_rows=20)
    plain = finish(task, start(task, "ewc", strength=0.0, lr=0.2))
    assert plain["val2_nbt"] > 0.15
    for method, settings in {
        "er_ring": {"lr": 0.2},
        "gem": {"lr": 0.2},
        "mer": {"lr": 0.2},
        "ewc": {"lr": 0.2, "strength": 1000.0},
        "bome": {},
    }.items():
        scores = finish(task, start(task, method, **settings))
        assert scores["val2_nbt"] < 0.75 * plain["val2_nbt"], method
        assert scores["val2_acc"] > plain["val2_acc"], method


def test_ewc_steps_down_the_sum_of_every_earlier_tasks_penalty(pmnist, start):
    learner = start(pmnist(), "ewc", lr=0.1, strength=30.0)
    penalties = []
    for task in (0, 1):
        learner.advance()
        kept = learner.episodic.past.take(learner.episodic.past.tasks == task)
        squares = [learner.gradient(row, learner.theta) ** 2 for row in kept.batches(1)]
        penalties.append((torch.cat(squares).mean(dim=0), learner.theta))
    before, batch = learner.theta, learner.stream.training_rows(2).take(slice(10))
    learner.observe(batch)
    pull = sum(30 * fisher * (learner.theta - optimum) for fisher, optimum in penalties)
    torch.testing.assert_close(learner.theta, before - 0.1 * (learner.gradient(batch, before) + pull))


def test_mer_takes_a_reptile_step_over_replayed_and_new_rows(pmnist, start):
    learner = start(pmnist(), "mer", lr=0.1, within_rate=0.5, across_rate=0.4, replay_steps=1)
    old, new, *_ = learner.stream.training_rows(0).batches(10)
    learner.episodic.add(old)
    before = reached = learner.theta
    for rows in (old, new):
        reached = reached - 0.1 * learner.gradient(rows, reached)
    learner.observe(new)
    torch.testing.assert_close(learner.theta, before + 0.5 * 0.4 * (reached - before))


@pytest.mark.parametrize("method", ["gem", "itd"])
def test_a_wild_step_size_diverges_without_an_error(pmnist, start, finish, method):
    task = pmnist()
    learner = start(task, method, **{"lr" if method == "gem" else "inner_lr": 1e30})
    finish(task, learner)
    assert learner.diverged().tolist() == [True]


@pytest.mark.parametrize("method", [*THE_TABLE, "soba"])
@pytest.mark.parametrize("stream", ["pmnist", "cifar"])
def test_cuda_equals_the_cpu(request, check_on_cuda, stream, method):
    task = request.getfixturevalue(stream)()
    check_on_cuda(task, [task.configure(method)], tolerance=0.05)
