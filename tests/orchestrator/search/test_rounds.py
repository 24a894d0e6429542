"""Proposals, pruning and resuming, with jobs run in this process."""

import optuna
import pytest

from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.search.pruning import HalvingPruner, expected_share
from bisweep.orchestrator.search.selection import best
from bisweep.orchestrator.search.study import rung_step

RANGES = """
[shared]
outer_lr = { low = 1, high = 3000, log = true }
momentum = [0.0, 0.9]
inner_steps = 1
"""


def plan_for(task="cleaning-digits", **options):
    return make_plan(task, Options(**{"methods": ["bome"], "space": "quick", "steps": 30, **options}))


def outcome(ledger):
    return {run.key: (run.status, run.steps, run.metrics) for run in ledger.runs()}


@pytest.fixture
def ranges(tmp_path):
    (tmp_path / "ranges.toml").write_text(RANGES)
    return tmp_path / "ranges.toml"


def test_pruned_rows_leave_and_survivors_regroup_and_end_as_they_would_have(searched):
    jobs = []
    pruned = searched(plan_for(prune=True), "pruned", log=jobs)
    full = searched(plan_for(prune=False), "full")
    assert [run.status for run in full.runs()] == ["finished"] * 30
    sizes = {
        until: sum(len(job.runs) for job in jobs if job.until == until)
        for until in {job.until for job in jobs}
    }
    assert [sizes[until] for until in sorted(sizes)] == [30, 15, 4]
    assert sum(run.steps for run in pruned.runs()) / (30 * 30) == pytest.approx(expected_share(30))
    for run in pruned.runs():
        curve = pruned.points(run.key)
        assert curve[-1][0] == run.steps
        for (step, _, figures), (full_step, _, full_figures) in zip(
            curve, full.points(run.key), strict=False
        ):
            assert (step, figures["oracle_cost"]) == (full_step, full_figures["oracle_cost"])
            assert figures["val2_loss"] == pytest.approx(full_figures["val2_loss"], rel=1e-4)


def test_methods_are_not_pruned_against_each_other_and_order_does_not_matter(searched):
    plan = plan_for(methods=["bome", "bsg1"], settings={"inner_steps": 1}, prune=True)
    forwards, backwards = searched(plan, "forwards"), searched(plan, "backwards", order=-1)
    assert outcome(forwards) == outcome(backwards)
    assert {run.method for run in forwards.runs() if run.status == "finished"} == {"bome", "bsg1"}


@pytest.mark.parametrize("stop_after", [1, 3, 5])
def test_a_resumed_tpe_search_proposes_and_prunes_as_an_undisturbed_one(searched, ranges, stop_after):
    plan = plan_for(space=ranges, trials=25, prune=True)
    assert plan.spec.search == "tpe"
    undisturbed = searched(plan, "undisturbed")
    assert len(searched(plan, "resumed", stop_after=stop_after).runs()) < 25
    assert outcome(searched(plan, "resumed")) == outcome(undisturbed)
    assert len(undisturbed.runs()) == 25


def test_tpe_learns_from_its_first_round(searched, ranges):
    runs = searched(plan_for(space=ranges, trials=40, prune=False)).runs()
    drawn, learned = ([run.metrics["val2_loss"] for run in part] for part in (runs[:14], runs[14:]))
    assert sum(learned) / len(learned) < sum(drawn) / len(drawn)


@pytest.mark.parametrize("search", ["grid", "random", "tpe"])
def test_each_method_gets_the_same_number_of_distinct_trials(searched, search):
    plan = plan_for(methods=["bome", "itd"], search=search, trials=10, steps=1)
    runs = searched(plan).runs()
    for method in ("bome", "itd"):
        assert len({tuple(run.settings.items()) for run in runs if run.method == method}) == 10
    assert len(runs) == 20


def test_a_sampler_cannot_have_more_trials_than_the_space_has_points(searched):
    assert len(searched(plan_for(search="tpe", trials=500, steps=1)).runs()) == 30


def test_a_widened_grid_runs_only_its_new_points(searched):
    before = outcome(searched(plan_for(settings={"outer_lr": [10, 100]}, prune=True)))
    jobs = []
    after = searched(plan_for(settings={"outer_lr": [10, 100, 1000]}, prune=True), log=jobs)
    assert {run.settings["outer_lr"] for job in jobs for run in job.runs} == {1000}
    assert len(after.runs()) == 18
    assert before.items() <= outcome(after).items()


def test_a_cost_budget_gives_inner_steps_no_free_work(searched):
    settings = {"outer_lr": 100, "momentum": 0, "eta": 0.5, "inner_steps": [1, 20]}
    few, many = searched(plan_for(settings=settings, steps=None, cost=100)).runs()
    # Gradients of g at T + 1 points, and one of f on a fifth as many rows.
    assert (few.steps, many.steps) == (int(100 / 2.2), int(100 / 21.2))
    assert few.metrics["oracle_cost"] <= 100 and many.metrics["oracle_cost"] <= 100


def test_a_diverged_row_is_marked_never_wins_and_leaves_its_mates_alone(searched):
    settings = {"outer_lr": 100, "momentum": 0, "eta": 0.5}
    mixed = searched(plan_for(settings=settings | {"theta_lr": [1e30, 0.01]}), "mixed", slots=1).runs()
    (alone,) = searched(plan_for(settings=settings | {"theta_lr": 0.01}), "alone").runs()
    assert [run.status for run in mixed] == ["diverged", "finished"]
    assert mixed[0].steps < 30 and "finite" in mixed[0].stop_reason
    assert mixed[1].metrics == pytest.approx(alone.metrics, rel=1e-3, abs=1e-6)


def test_selection_takes_the_best_score_and_the_first_of_a_tie():
    runs = [Run("search", "m", "m", {"x": float(x)}) for x in range(4)]
    scores = {runs[1].key: 0.5, runs[2].key: 0.5, runs[3].key: 0.9}
    assert best(runs, scores, Criterion("x")) is runs[1]
    assert best(runs, scores, Criterion("x", maximise=True)) is runs[3]


@pytest.mark.parametrize(("direction", "stopped"), [("minimize", range(6, 12)), ("maximize", range(6))])
def test_the_pruner_stops_the_worse_half(direction, stopped):
    study = optuna.create_study(direction=direction, pruner=HalvingPruner())
    trials = [study.ask() for _ in range(12)]
    for trial in trials:
        trial.report(trial.number, rung_step(0))
    assert [trial.number for trial in trials if trial.should_prune()] == list(stopped)


def test_a_huge_grid_can_be_sampled(searched):
    many = [1.0 + index for index in range(100)]
    settings = {"outer_lr": many, "eta": many, "theta_lr": [value / 1000 for value in many]}
    assert len(searched(plan_for(settings=settings, trials=10, steps=1)).runs()) == 10
