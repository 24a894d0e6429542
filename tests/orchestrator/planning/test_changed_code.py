"""No stored run is reused after an edit of the code that made it, and no other run is made again."""

import json
import runpy
import sys
from dataclasses import replace
from pathlib import Path

import pytest

import bisweep
from bisweep.errors import UsageError
from bisweep.methods import METHODS, bome
from bisweep.orchestrator import Results, sweep
from bisweep.orchestrator.codehash.fingerprint import fingerprint as fingerprint_of
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.planning.plugins import load_plugins
from bisweep.tasks import TASKS

FILES = {
    "mine.py": '''
from dataclasses import dataclass
import torch
from bisweep.methods import METHODS, setting
from bisweep.tasks import TASKS
import damping
from offsets import offset

SCALE = 1.0
WEIGHTS = torch.tensor([1.0, 1.0])

def scaled(v):
    return v * SCALE * WEIGHTS[0]  # a comment

@dataclass(frozen=True)
class Base(METHODS["bome"]):
    def tidy(self, state):
        from package import late
        return state.update(v=scaled(state.v) * late.ONE, theta=state.theta * damping.factor())

@METHODS.register("mine")
@dataclass(frozen=True)
class Mine(Base):
    """A docstring."""

    outer_lr: float = setting(0.03, above=0)

    def step(self, problem, state):
        """Another."""
        return self.tidy(super().step(problem, state))

@TASKS.register("shifted")
@dataclass(frozen=True)
class Shifted(TASKS["toy-coreset"]):
    def validate(self, learner):
        return {name: score + offset() for name, score in super().validate(learner).items()}
''',
    "damping.py": "def factor():\n    return 1.0\n",
    "package/__init__.py": "",
    "package/late.py": "ONE = 1.0\n",
    "offsets.py": "def offset():\n    return 0.0\n",
}


@pytest.fixture
def edit(tmp_path, registries):
    (tmp_path / "package").mkdir()
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)

    def change(name, old, new):
        text = (tmp_path / name).read_text()
        assert old in text
        (tmp_path / name).write_text(text.replace(old, new))

    return change


@pytest.mark.parametrize(
    ("file", "old", "new", "changed"),
    [
        ("mine.py", "A docstring", "A longer\n    docstring", []),
        ("mine.py", '"""Another."""', "# no docstring\n", []),
        ("mine.py", "# a comment", "", []),
        ("damping.py", "    return", '    """Says why."""\n    return', []),
        ("mine.py", "0.03, above", '0.03, "a description", above', []),
        ("mine.py", "above=0", "above=0, span=10", ["method"]),
        ("mine.py", "SCALE = 1.0", "SCALE = 0.9", ["method"]),
        ("mine.py", "[1.0, 1.0]", "[0.9, 1.0]", ["method"]),
        ("mine.py", "v * SCALE", "v / SCALE", ["method"]),
        ("mine.py", "v=scaled(state.v)", "v=state.v", ["method"]),
        ("damping.py", "1.0", "0.9", ["method"]),
        ("package/late.py", "1.0", "0.95", ["method"]),
        ("offsets.py", "0.0", "0.1", ["task"]),
        ("mine.py", "score + offset", "score - offset", ["task"]),
    ],
)
def test_an_edit_changes_the_fingerprint_of_what_reaches_it(edit, tmp_path, file, old, new, changed):
    def fingerprints():
        load_plugins([tmp_path / "mine.py"])
        return {"method": fingerprint_of(METHODS["mine"]), "task": fingerprint_of(TASKS["shifted"])}

    before = fingerprints()
    edit(file, old, new)
    assert [name for name, after in fingerprints().items() if after != before[name]] == changed


@pytest.mark.parametrize(("old", "new"), [("nn.Tanh()", "nn.ReLU()"), ("pixels / 16", "pixels / 8")])
def test_an_edit_to_the_network_or_data_of_a_scripts_task_is_seen(tmp_path, registries, old, new):
    script, source = tmp_path / "script.py", (Path(__file__).parents[3] / "examples/new_task.py").read_text()
    found = []
    for text in (source, f"# A comment.\n{source}", source.replace(old, new)):
        script.write_text(text)
        found.append(fingerprint_of(runpy.run_path(str(script), run_name="__main__")["DecayDigits"]))
    assert found[0] == found[1] != found[2]


SCRIPT = """
from dataclasses import dataclass
from pathlib import Path
import numpy as np, pandas, scipy.sparse, torch
from bisweep.methods import METHODS
{top}

@dataclass(frozen=True)
class Mine(METHODS["bome"]):
    _cache = {{}}

    def memory(self):
        self._cache[0] = 1
        return X
"""


@pytest.mark.parametrize(
    ("top", "old", "new"),
    [
        ("X = {'scale': 1}\ndef main(): X['device'] = 'cpu'", "1", "2"),
        ("def load(n):\n  global X\n  X = torch.ones(n)\nload(1)", "load(1)", "load(2)"),
        ("N = 1\ndef X():\n  global N\n  N += 5", "N = 1", "N = 2"),
        ("X = Path('a.csv')", "a.csv", "b.csv"),
        ("X = scipy.sparse.eye(3) * 1", "1", "2"),
        ("X = pandas.DataFrame({'a': [1]})", "1", "2"),
        ("X = torch.distributions.Normal(0.0, 1.0)", "1.0", "2.0"),
        ("X = np.tanh", "tanh", "sin"),
        ("X = torch.nn.Identity()\nX.temperature = 1", "= 1", "= 2"),
        ("X = lambda x: x.clamp(min=0)", "min", "max"),
        ("class X:\n  @torch.no_grad()\n  def __call__(self): return 1", "1", "2"),
    ],
)
def test_values_of_many_kinds_are_compared_and_a_cache_is_not(tmp_path, registries, top, old, new):
    def fingerprint(text):
        (tmp_path / "script.py").write_text(SCRIPT.format(top=text))
        load_plugins([tmp_path / "script.py"])
        (module,) = (
            loaded
            for name, loaded in sys.modules.items()
            if name.startswith("bisweep_plugin") and loaded.__file__ == str(tmp_path / "script.py")
        )
        before = fingerprint_of(module.Mine)
        module.Mine().memory()
        (tmp_path / "script.py").write_text(f"# Moves every line.\n{SCRIPT.format(top=text)}")
        assert fingerprint_of(module.Mine) == before
        return before

    assert fingerprint(top) == fingerprint(top) != fingerprint(top.replace(old, new))


def test_a_plugin_may_import_another(edit, tmp_path):
    (tmp_path / "variant.py").write_text("from mine import Mine")
    load_plugins([tmp_path / "mine.py", tmp_path / "variant.py"])
    assert METHODS["mine"].__qualname__ == "Mine"


def run(task="shifted", **options):
    asked = {"methods": ["itd", "mine"], "plugins": ["mine.py"], "steps": 3, "seeds": 1, "controls": False}
    settings = {"outer_lr": 0.05, "inner_lr": 0.05, "inner_steps": 1, "momentum": 0}
    return sweep(task, **asked | {"space": "quick", "settings": settings} | options)


def methods_of(jobs):
    found = {made.method for job in jobs for made in job.runs}
    jobs.clear()
    return found


def distance(result, method):
    return result["winners"][method]["metrics"]["distance"]


def test_only_an_edited_method_runs_again_and_the_old_runs_stay(edit, trained, capsys):
    first = run()
    assert methods_of(trained) == {"itd", "mine"}
    edit("mine.py", "A docstring", "Another docstring")
    assert run()["winners"] == first["winners"] and not trained

    edit("damping.py", "1.0", "0.5")
    second = run()
    assert second["out"] == first["out"] and methods_of(trained) == {"mine"}
    assert "mine has changed (factor), so its runs are made again" in capsys.readouterr().err
    assert second["winners"]["itd"] == first["winners"]["itd"]
    assert distance(second, "mine") == distance(run(out="fresh"), "mine") != distance(first, "mine")

    old = [trial for trial in Results(first["out"]).superseded if trial.role == "search"]
    assert [trial.metrics["distance"] for trial in old] == [distance(first, "mine")]


def test_an_edited_task_is_refused_unless_results_are_kept(edit, trained):
    first = run(seeds=0)
    edit("offsets.py", "0.0", "1.0")
    edit("mine.py", "SCALE = 1.0", "SCALE = 0.5")
    with pytest.raises(UsageError, match=r"the task has changed \(offset\)"):
        run(seeds=0)

    trained.clear()
    kept = run(seeds=0, keep_results=True)
    assert kept["trials"] == first["trials"] and not trained
    assert sum("--keep-results" in warning for warning in kept["warnings"]) == 2
    with pytest.raises(UsageError, match="the task has changed"):
        run(seeds=0)


def test_a_built_in_is_compared_by_source_within_a_version_and_by_revision_across(
    trained, monkeypatch, capsys
):
    def again():
        return run("toy-coreset", methods=["itd", "bome"], plugins=[], seeds=0)

    out = Path(again()["out"])
    trained.clear()
    monkeypatch.setattr(bome, "dot", lambda a, b: (a * b).sum(1, keepdim=True) / 2)
    again()
    assert methods_of(trained) == {"bome"}

    monkeypatch.setattr(bisweep, "__version__", "9.0")
    monkeypatch.setattr(METHODS["itd"], "revision", 2)
    manifest = json.loads((out / "sweep.json").read_text())
    manifest["plan"]["groups"]["bome"]["code"]["built_in"] = "another version's source"
    (out / "sweep.json").write_text(json.dumps(manifest | {"version": "0.1.9"}))
    assert Path(again()["out"]) == out and methods_of(trained) == {"itd"}
    assert "made with bisweep 0.1.9, and goes on with" in capsys.readouterr().err


def test_a_tasks_default_outranks_a_methods_own_with_a_note_unless_it_insists(edit, tmp_path):
    def outer_lr():
        options = Options(methods=["mine"], plugins=[tmp_path / "mine.py"], space="auto")
        plan = make_plan("cleaning-digits", replace(options, cost=10))
        return plan.spaces["mine"].defaults.outer_lr, "takes the place of mine's own, 0.03" in "".join(
            plan.notes
        )

    assert outer_lr() == (1000, True)
    edit("mine.py", "above=0", "above=0, insist=True")
    assert outer_lr() == (0.03, False)
