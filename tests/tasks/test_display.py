import json
import subprocess
import sys

import pytest
import torch
from sklearn.metrics import f1_score, roc_auc_score

from bisweep.errors import UsageError
from bisweep.tasks import TASKS, Pack
from bisweep.tasks.cleaning.display import rows_found
from bisweep.tasks.display import Curves, Display, Score


@pytest.mark.parametrize("task", ["toy-coreset", "cleaning-digits", "continual-pmnist"])
def test_a_display_survives_json(task):
    stored = json.dumps(TASKS[task].display.to_json())
    assert json.dumps(Display.from_json(json.loads(stored)).to_json()) == stored


def test_titles_name_the_split_and_the_unit():
    display = Display(scores={"hit": Score("hit rate", True, per_cent=True)})
    titles = [display.title(key) for key in ("val2_hit", "test_loss", "test_odd", "f")]
    assert titles == ["validation 2 hit rate (%)", "test loss", "test odd", "outer objective f"]
    assert display.score("test_odd").higher_is_better is None


@pytest.mark.parametrize(
    ("declare", "cause"),
    [
        (lambda: Curves("../up", "", ["f"]), "cannot name"),
        (lambda: Curves("a", "", ["f"], against=["second"]), "seconds"),
        (lambda: Display(views=[print]), "must be one of Curves"),
        (lambda: Score("gap", floor=0), "above 0"),
    ],
)
def test_a_mistaken_declaration_is_named(declare, cause):
    with pytest.raises(UsageError, match=cause):
        declare()


def test_f1_and_auroc_are_scikit_learns_with_ties():
    generator = torch.Generator().manual_seed(0)
    wrong = torch.rand(200, generator=generator) < 0.3
    weights = (torch.rand(2, 200, generator=generator) * 1.5 - 0.4 * wrong).clamp(0, 1)
    found = rows_found(weights, wrong)
    assert found["f1"].tolist() == pytest.approx([f1_score(wrong, row < 0.5) for row in weights])
    assert found["auroc"].tolist() == pytest.approx([roc_auc_score(wrong, -row) for row in weights])
    assert rows_found(weights, torch.zeros(200, dtype=torch.bool)) == {}


def test_only_a_final_run_records_f_g_and_the_rows_found_and_none_is_charged():
    task = TASKS["cleaning-digits"]()
    trial, final = (task.learner(Pack([task.configure("itd")], final=final)) for final in (False, True))
    for learner in (trial, final):
        learner.advance()
    assert not {"f", "g", "f1", "auroc"} & {*trial.diagnostics(), *task.validate(final)}
    recorded, problem, now = final.diagnostics(), task.problem(0), (final.state.v, final.state.theta)
    assert recorded["f"].item() == pytest.approx(problem.outer.at(*now).value.item())
    assert recorded["g"].item() == pytest.approx(problem.inner.at(*now).value.item(), rel=0.05)
    assert task.test(final)["auroc"] > 0.6
    assert final.meter == trial.meter


def test_neither_tasks_nor_the_verdict_load_matplotlib():
    program = "import sys, bisweep.tasks; sys.exit('matplotlib' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
