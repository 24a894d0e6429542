from pathlib import Path

from bisweep.orchestrator import Results
from bisweep.orchestrator.commands.compare import plan_comparison
from bisweep.orchestrator.model.options import Options
from bisweep.search_spaces.shortlist import SHORTLISTS

PLUGIN = """
from dataclasses import dataclass
from bisweep.methods import METHODS

@METHODS.register("wild")
@dataclass(frozen=True)
class Wild(METHODS["bome"]):
    def step(self, problem, state):
        return super().step(problem, state).update(v=state.v / 0 * 0)
"""
COMPARE = ["compare", "toy-coreset,toy-minimax", "--cost", 30, "--trials", 3, "--seeds", 2, "--no-controls"]
COMPARE += ["--searches", 2]


def test_it_ranks_reports_and_runs_only_a_method_that_is_added(trained, unrendered, command):
    first = command(*COMPARE, "--methods", "bome", "--json").json
    assert list(first["tasks"]) == ["toy-coreset", "toy-minimax"]
    assert all(len(Results(Path(first["out"], task)).trials) == 6 for task in first["tasks"])

    trained.clear()
    Path("mine.py").write_text(PLUGIN)
    printed = command(*COMPARE, "--methods", "wild,bome", "--plugin", "mine.py", "--json")
    second = printed.json
    assert second["out"] == first["out"]
    assert {run.method for job in trained for run in job.runs} == {"wild", "starting_point"}
    assert second["tasks"]["toy-coreset"]["winners"] == first["tasks"]["toy-coreset"]["winners"] | {
        "wild": None
    }
    assert [(entry["method"], entry["rank"]) for entry in second["ranking"]] == [("bome", 1), ("wild", 2)]
    assert "wild" in second["verdict"] and second["verdict"][:40] in printed.stderr
    assert Path(second["report"]) == Path(second["out"], "report/index.html")
    assert "wild" in Path(second["report"]).read_text()


def test_a_method_that_a_task_lacks_is_left_out_with_the_reason(trained, unrendered, command):
    arguments = [
        "compare",
        "toy-coreset",
        "--methods",
        "bome,er_ring",
        "--cost",
        9,
        "--trials",
        1,
        "--seeds",
        0,
    ]
    printed = command(*arguments, "--json")
    assert "er_ring is left out: it is not a method of toy-coreset" in printed.stderr
    assert [entry["method"] for entry in printed.json["ranking"]] == ["bome"]


def test_a_method_whose_step_the_budget_cannot_hold_is_left_out_before_any_work(trained, unrendered, command):
    flags = ["--cost", 20, "--trials", 2, "--searches", 1, "--seeds", 0, "--no-controls", "--json"]
    found = command("compare", "lasso", "--methods", "meha,replay", *flags).json
    assert {run.method for job in trained for run in job.runs} == {"meha"}
    assert "Left out: replay (its shortest step would overrun" in found["verdict"]
    assert "raise --cost" in command("compare", "lasso", "--methods", "replay", *flags, expect=2).stderr


def test_a_search_passes_over_the_steps_that_the_budget_cannot_hold(trained, command):
    flags = ["--space", "auto", "--cost", 20, "--trials", 12, "--seeds", 0, "--set", "task.inner_rows=256"]
    trials = command("sweep", "quadratic", "--methods", "vrbo", *flags, "--json").json["trials"]
    assert len(trials) == 12 and max(trial["metrics"]["oracle_cost"] for trial in trials) <= 100


def test_the_shortlist_follows_each_tasks_kind_and_takes_more_methods():
    _, plans = plan_comparison("quadratic,lasso", Options(methods="shortlist,meha"))
    assert list(plans["quadratic"].spaces) == [*SHORTLISTS["quadratic"], "meha"]
    assert set(plans["lasso"].spaces) == {*SHORTLISTS["penalty"], "meha"}
