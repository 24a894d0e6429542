"""Repeated searches and retraining, on a task that is quick and has a known answer."""

from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar

import pytest
import torch

from bisweep.methods import METHODS, Problem
from bisweep.orchestrator import Results, compare
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.report import judge
from bisweep.tasks import TASKS, BilevelLearner, Retraining, Task


@pytest.fixture(autouse=True)
def follower(registries):
    @TASKS.register("follower")
    @dataclass(frozen=True)
    class Follower(Task):
        """θ follows v, and should reach `goal`. The least loss grows with the seed."""

        goal: float = 1.0
        candidates: bool = False

        shared_defaults: ClassVar = {
            "inner_lr": 0.3,
            "outer_lr": 0.3,
            "theta_lr": 0.3,
            "inner_steps": 2,
            "solver_steps": 1,
        }

        def learner(self, pack):
            problem = Problem.from_functions(
                lambda v, theta: (theta - self.goal).square().sum(),
                lambda v, theta: (theta - v).square().sum(),
            )
            return BilevelLearner(pack, problem, torch.zeros(1), torch.full((1,), -0.5))

        def retraining(self):
            if self.candidates:
                return [Retraining(optimizer="sgd", lr=rate, passes=20) for rate in (1e30, 0.3)]
            return [Retraining(optimizer="lbfgs")]

        def validate(self, learner):
            return {f"val2_{name}": score for name, score in self.test(learner).items()}

        def test(self, learner):
            return {
                "loss": (learner.state.theta - self.goal).square().sum(1) + 0.1 + learner.pack.seed % 7 / 100
            }

    @METHODS.register("cheat")
    @dataclass(frozen=True)
    class Cheat(METHODS["bsg1"]):
        """Trains θ on f, and leaves v alone."""

        def step(self, problem, state):
            return state.update(theta=state.theta - problem.outer.at(state.v, state.theta).grad_theta / 2)

    @METHODS.register("twin")
    @dataclass(frozen=True)
    class Twin(METHODS["aid_cg"]):
        """AID-CG under another name."""


def plan_for(methods, **options):
    asked = {"methods": methods, "cost": 30, "trials": 3, "seeds": 1, "controls": False}
    return make_plan("follower", Options(**asked | options), comparing=True)


def test_v_is_judged_by_retraining_and_only_those_in_doubt_are_searched_further(carried_out, tmp_path):
    carried_out(plan_for(["cheat", "aid_cg", "twin"]), tmp_path)
    verdict = judge([results := Results(tmp_path)])
    assert {own["method"]: own["searches"] for own in verdict.ranking} == {
        "aid_cg": 16,
        "twin": 16,
        "cheat": 4,
    }
    assert "cheat is clearly behind" in verdict.text and "disagree" in verdict.text
    for number, search in enumerate(results.searches("cheat")):
        assert search.trial.seed == search.final.seed == number
        least = 0.1 + number / 100
        assert search.final.test == pytest.approx({"loss": least, "retrained_loss": 1 + least})
    rates = results.frame().query("role == 'search' and outer_lr != 0.3 and search > 0")["outer_lr"]
    assert rates.is_unique


def outcome(folder):
    results = Results(folder)
    return judge([results]), {
        run.key: (run.metrics.get("val2_retrained_loss"), run.winner) for run in results.runs
    }


def test_stopping_anywhere_or_adding_to_it_gives_the_same_verdict(carried_out, tmp_path):
    jobs = []
    carried_out(plan_for(["aid_cg", "cheat"], searches=3), tmp_path / "whole", log=jobs)
    for _ in range(len(jobs)):
        carried_out(plan_for(["aid_cg", "cheat"], searches=3), tmp_path / "stopped", stop_after=3, order=-1)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")

    carried_out(plan_for(["aid_cg"], searches=2), tmp_path / "grown")
    carried_out(plan_for(["aid_cg", "cheat"], searches=3), tmp_path / "grown", log=(added := []))
    assert {
        run.search for job in added for run in job.runs if (run.role, run.method) == ("search", "aid_cg")
    } == {2}
    assert outcome(tmp_path / "grown")[0] == outcome(tmp_path / "whole")[0]


def test_all_searches_of_a_round_wait_together_and_test_stays_closed_without_seeds(carried_out, tmp_path):
    ledger = carried_out(plan_for(["aid_cg", "cheat"], seeds=0), tmp_path, stop_after=0)
    assert len({(run.group, run.search) for run in ledger.runs()}) == 8
    assert not any(
        run.sees_test for run in carried_out(plan_for(["aid_cg", "cheat"], seeds=0), tmp_path).runs()
    )


def test_a_recipe_is_chosen_once_and_the_controls_use_it(carried_out, tmp_path):
    plan = plan_for(
        ["aid_cg"], searches=2, controls=True, settings={"task.candidates": True}, cost=1000, trials=1
    )
    carried_out(plan, tmp_path)
    results = Results(tmp_path)
    assert results.spec.retraining["lr"] == 0.3
    frozen, black_box = (results.controls()[name] for name in ("frozen_v", "black_box"))
    assert [run.test["retrained_loss"] for run in frozen] == pytest.approx([1.1, 1.11], abs=1e-3)
    assert all(run.test["retrained_loss"] < 1 and run.metrics["oracle_cost"] <= 1020 for run in black_box)


def test_compare_gives_both_scores_each_search_and_one_comparison_for_each_value(
    trained, unrendered, tracked
):
    asked = {"methods": "aid_cg", "cost": 30, "trials": 2, "seeds": 1, "searches": 2, "out": "out"}
    result = compare("follower", settings={"task.goal": "1,2"}, **asked)
    assert list(result["tasks"]) == list(Results("out").tasks) == ["follower[goal=1]", "follower[goal=2]"]
    assert set(Results("out").frame()["task"]) == set(result["tasks"])
    first = result["tasks"]["follower[goal=1]"]
    winner = first["winners"]["aid_cg"]
    assert first["criterion"] == "val2_retrained_loss" and [trial["search"] for trial in first["trials"]] == [
        0,
        0,
        1,
        1,
    ]
    assert winner["settings"] in [search["settings"] for search in winner["searches"]]
    assert set(winner["test"]) == set(winner["searches"][1]["test"]) == {"loss", "retrained_loss"}
    assert set(first["controls"]) == {"frozen_v", "black_box"}
    results = Results(first["out"])
    assert len(results.study("aid_cg").trials) == 4 and "retrained_theta" in results.learned("aid_cg")
    assert not any("MLflow" in warning for warning in first["warnings"])
    assert all("val2_retrained_loss" in run.data.metrics for run in tracked(first["out"])[1])

    former = compare("follower", **asked | {"searches": 1, "score": "own", "out": "former"})
    assert "frozen_v:aid_cg" in former["tasks"]["follower"]["controls"] and Path(former["report"]).exists()
    assert Results("former").spec.criterion.name == "val2_loss"


def test_asking_for_one_search_does_not_enlarge_the_searches_that_are_stored():
    stored = make_plan("follower", Options(methods=["aid_cg"]), comparing=True).spec
    for searches in (1, None):
        options = Options(methods=["aid_cg"], searches=searches)
        plan = make_plan("follower", options, comparing=True, stored=stored)
        assert plan.spec.trials == stored.trials
