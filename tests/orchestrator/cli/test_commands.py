"""The commands that need no Ray, and every mistake that is caught before it starts."""

import json
import subprocess
import sys
from dataclasses import replace

import pytest

from bisweep.orchestrator.analysis.caveats import caveats
from bisweep.orchestrator.cli.parser import main
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.planning.resume import merge_with_stored
from bisweep.orchestrator.store import folder

SWEEP = "sweep cleaning-digits --space quick --methods bome"


@pytest.fixture
def call(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def invoke(line, expect=0):
        status = main(line.split())
        printed = capsys.readouterr()
        assert status == expect, printed.err
        return printed

    return invoke


@pytest.mark.parametrize("command", ["--help", "list"])
def test_looking_around_imports_neither_ray_nor_mlflow(command):
    line = [sys.executable, "-X", "importtime", "-m", "bisweep", command]
    result = subprocess.run(line, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "bisweep.orchestrator.cli.parser" in imported
    assert not imported & {"ray", "mlflow", *(["torch"] if command == "--help" else [])}


def test_list(call):
    listed = json.loads(call("list --json").out)
    names = {kind: {entry["name"] for entry in entries} for kind, entries in listed.items()}
    assert {"cleaning-mnist", "toy-coreset", "cleaning-table"} <= names["tasks"]
    assert {"bome", "saba"} <= names["methods"]
    assert {"paper", "quick", "alpha"} <= names["spaces"]
    assert "theta_lr" in call("list").out


def test_run_gives_complete_settings_no_test_figure_and_the_same_result_twice(call):
    line = "run cleaning-digits bome --set outer_lr=1e3 --set task.noise=0.2 --steps 20 --seed 1 --json"
    trial = json.loads(call(line).out)
    assert (trial["status"], trial["steps"], trial["seed"]) == ("finished", 20, 1)
    assert trial["settings"]["outer_lr"] == 1000.0 and trial["settings"]["barrier"] == "gap"
    assert 0.5 < trial["metrics"]["val2_accuracy"] <= 1
    assert "test" not in json.dumps(trial)
    assert json.loads(call(line).out) == trial


def test_a_diverged_run_is_strict_json(call):
    printed = call("run cleaning-digits bome --set theta_lr=1e30 --steps 20 --json").out
    assert json.loads(printed, parse_constant=pytest.fail)["status"] == "diverged"


def test_a_dry_run_lists_and_estimates_and_writes_nothing(call, tmp_path):
    found = json.loads(call(f"{SWEEP} --dry-run --json").out)
    assert len(found["configurations"]) == found["trials"] == 30
    assert found["seconds"] > 0 and found["memory_bytes"] > 2**20
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run cleaning-mnst bome", "Did you mean 'cleaning-mnist'"),
        ("run cleaning-digits boem", "Did you mean 'bome'"),
        ("run cleaning-digits bome --set outerlr=1", "Did you mean 'outer_lr'"),
        ("run cleaning-digits bome --set outer_lr", "name=value"),
        ("run cleaning-digits bome --set outer_lr=1,2", "must be a finite number"),
        ("run cleaning-digits bome --set eta=1 --set eta=2", "twice"),
        ("run cleaning-digits bome --set barrier=gapp", "Did you mean 'gap'"),
        ("run cleaning-digits bome --set task.nois=0", "Did you mean 'noise'"),
        ("run cleaning-digits bome --seed -1", "seed must be at least 0"),
        ("run cleaning-digits bome --plugin absent.py", "absent.py"),
        (f"{SWEEP} --set momentum=0,1.5", "momentum must be at least 0 and below 1"),
        (f"{SWEEP} --set inner_steps=0", "at least 1"),
        (f"{SWEEP} --set outer_lr=inf", "finite"),
        (f"{SWEEP} --set coefficient=1", "unknown bome setting 'coefficient'"),
        (f"{SWEEP} --set itd.momentum=0", "'itd'"),
        (f"{SWEEP} --steps 0", "steps must be at least 1"),
        (f"{SWEEP} --steps 5 --cost 5", "not both"),
        (f"{SWEEP} --by etaa", "Did you mean 'eta'"),
        (f"{SWEEP} --space quik", "Did you mean 'quick'"),
        (f"{SWEEP} --space absent.toml", "absent.toml"),
        (f"{SWEEP} --methods ,", "no method"),
        (f"{SWEEP} --search random --trials 200000", "limit is 100,000"),
        (f"{SWEEP} --threads 5000", "this machine has"),
        (f"{SWEEP} --workers 100000", "allow at most"),
        (f"{SWEEP} --cost 10 --set inner_steps=1,10000000", "one step of bome costs at least 1e+07 passes"),
        ("run cleaning-digits stocbio --cost 10 --set solver_steps=1e9", "Lower solver_steps"),
        ("compare cleaning-digits --cost 10 --set inner_steps=1e9", "Lower inner_steps"),
        (f"{SWEEP} --executor local --address auto", "address is for Ray"),
        ("compare quadratic --score retrained", "no inner problem to solve again"),
        ("compare quadratic --searches 1000", "at most 100"),
        ("compare cleaning-digits --set task.noise=0.2,7", "noise must be"),
        (f"{SWEEP} --address nowhere", "HOST:PORT"),
        (f"{SWEEP} --tracking-uri nonsense://x", "MLflow"),
        (f"{SWEEP} --set eta=1,2,3 --by eta --search random --space auto --trials 40000", "limit is 100,000"),
        (f"{SWEEP} --seeds 1000000000", "at most 1000"),
        (f"{SWEEP} --cost 1e300 --dry-run", "cost must be"),
        (f"{SWEEP} --steps {'9' * 400}", "steps must be"),
        (f"{SWEEP} --set eta={'9' * 400}", "eta must be"),
        (f"{SWEEP} --set inner_steps={'9' * 400}", "inner_steps must be"),
        ("compare cleaning-digits,cleaning-digits", "named twice"),
        ("compare cleaning-digits,quadratik", "Did you mean 'quadratic'"),
        ("compare ,", "at least one task"),
        ("compare cleaning-digits --methods bome,boem", "Did you mean 'bome'"),
        ("compare cleaning-digits --search grid", "has no grid"),
        ("compare cleaning-digits --trials 0", "trials must be at least 1"),
        ("compare cleaning-digits,quadratic --set task.nois=0", "Did you mean 'noise'"),
        ("report .", "holds no sweep"),
        ("ui", "no sweep here"),
    ],
)
def test_a_mistake_exits_2_and_writes_nothing(call, tmp_path, line, words):
    printed = call(line, expect=2)
    assert words in printed.err and not printed.out
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("seeds = 1000000000", "at most 1000"),
        (f"[shared]\neta = {'[' * 2000}{']' * 2000}", "space.toml"),
        (f"[shared]\neta = {'9' * 400}", "eta must be"),
        (f"[shared]\neta = {{ low = 1, high = {'9' * 400} }}", "high must be"),
        ("[shared]\nouter_lr = 1e300\ntheta_lr = { of = 'outer_lr', times = 1e300 }", "theta_lr must be"),
        (
            "[shared]\nouter_lr = 1e300\ninner_steps = { of = 'outer_lr', times = 1e300 }",
            "inner_steps must be",
        ),
    ],
    ids=lambda line: line[:20],
)
def test_a_space_past_a_limit_is_refused(call, tmp_path, text, words):
    (tmp_path / "space.toml").write_text(text)
    assert words in call("sweep cleaning-digits --methods bome --space space.toml", expect=2).err


def test_a_long_budget_is_stored_exactly(begun, call, tmp_path):
    plan = make_plan("cleaning-digits", Options(methods=["bome"], space="quick", steps=1234567))
    folder.write_spec(tmp_path / "out", replace(begun, budget=plan.spec.budget))
    assert "was 1234567 steps, and is now 1234568" in call(f"{SWEEP} --out out --steps 1234568", expect=2).err


def test_address_auto_with_no_cluster_leaves_no_folder(call, tmp_path, monkeypatch):
    def find_none(**options):
        raise ConnectionError("Could not find any running Ray instance.")

    # Ray itself would find the cluster of a test that runs beside this one.
    monkeypatch.setattr("ray.is_initialized", lambda: False)
    monkeypatch.setattr("ray.init", find_none)
    monkeypatch.setattr("ray.shutdown", lambda: None)
    for command in ("sweep", "compare"):
        assert "cannot join" in call(f"{command} toy-coreset --methods bome --address auto", expect=2).err
    assert not list(tmp_path.iterdir())


def test_missing_data_says_where_it_goes(call, tmp_path, monkeypatch, offline):
    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path / "data"))
    assert str(tmp_path / "data" / "MNIST") in call("sweep cleaning-mnist --out out", expect=2).err
    assert not (tmp_path / "out").exists()


def test_an_out_that_holds_something_else_is_left_alone(call, tmp_path):
    (tmp_path / "thesis.tex").write_text("precious")
    assert "thesis.tex" in call(f"{SWEEP} --out .", expect=2).err
    assert "is a file" in call(f"{SWEEP} --out thesis.tex", expect=2).err
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("thesis.tex", "precious")]


@pytest.fixture
def begun(tmp_path):
    plan = make_plan("cleaning-digits", Options(methods=["bome"], space="quick"))
    manifest = replace(plan.spec, name="out", data_checksum=plan.task.prepare())
    (tmp_path / "out").mkdir()
    folder.write_spec(tmp_path / "out", manifest)
    return manifest


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--steps 100", "was 200 steps, and is now 100 steps"),
        ("--set task.noise=0.1", "task.noise was 0.5, and is now 0.1"),
        ("--set eta=0.5", "bome's eta was [0.1, 0.5, 0.9], and is now [0.5]"),
        ("--set inner_momentum=0.5", "inner_momentum"),
        ("--methods itd", "bome was among the methods"),
        ("--no-prune", "--prune was True"),
        ("--search tpe", "--search was grid"),
        ("--no-controls", "it has controls"),
        ("--trials 30 --set eta=0.1,0.5,0.9,2", "bome's eta was"),
        ("--seeds 1", "--seeds was 3"),
        ("--trials 5", "number of trials was 30"),
    ],
)
def test_a_changed_sweep_is_refused_with_the_difference(call, begun, tmp_path, flags, words):
    before = (tmp_path / "out/sweep.json").read_bytes()
    assert words in call(f"{SWEEP} --out out {flags}", expect=2).err
    assert (tmp_path / "out/sweep.json").read_bytes() == before


def test_additions_are_accepted(begun, tmp_path):
    options = Options(methods=["itd", "bome"], space="quick", seeds=9, settings={"eta": "2,0.1,0.5,0.9"})
    plan = make_plan("cleaning-digits", options)
    plan.spec.data_checksum = begun.data_checksum
    assert merge_with_stored(tmp_path / "out", plan) == (replace(plan.spec, id=begun.id, name="out"), [])


def test_other_data_or_a_newer_format_is_refused(call, begun, tmp_path):
    folder.write_spec(tmp_path / "out", replace(begun, data_checksum="other"))
    assert "checksum was other" in call(f"{SWEEP} --out out", expect=2).err
    folder.write_json(tmp_path / "out/sweep.json", begun.to_json() | {"format": folder.FORMAT + 1})
    assert "newer bisweep" in call(f"{SWEEP} --out out", expect=2).err


def test_two_sweeps_cannot_write_one_folder(call, begun, tmp_path):
    with folder.locked(tmp_path / "out"):
        assert "another sweep" in call(f"{SWEEP} --out out", expect=2).err


def test_by_makes_a_group_for_each_value_and_set_may_name_a_method():
    options = Options(methods=["bome", "itd"], by="eta", settings={"momentum": "0", "bome.momentum": "0.5"})
    groups = make_plan("cleaning-digits", options).spaces
    assert list(groups) == ["bome[eta=0.1]", "bome[eta=0.5]", "bome[eta=0.9]", "itd"]
    assert [groups[name].axes["momentum"].values for name in ("bome[eta=0.1]", "itd")] == [(0.5,), (0.0,)]


def test_warnings_of_unequal_budgets_and_grid_edges():
    plan = make_plan("cleaning-digits", Options(methods=["bome", "itd"], space="quick"))

    def winner(method, cost, **settings):
        values = plan.task.configure(method, settings).values()
        return Run("search", method, method, values, winner=True, metrics={"oracle_cost": cost})

    winners = [winner("bome", 440, outer_lr=1000, eta=0.5, momentum=0.9), winner("itd", 2000, outer_lr=100)]
    trials, cost, edge = caveats(plan.spec, winners)
    assert "bome 30, itd 10" in trials and "bome 440, itd 2000" in cost
    assert edge == "bome's winner is on the upper edge of its grid, at outer_lr = 1000"


def test_by_takes_several_settings():
    options = Options(methods=["bome", "itd"], by="eta,momentum", settings={"eta": "0.1,1"})
    assert list(make_plan("cleaning-digits", options).spaces) == [
        *(f"bome[eta={eta},momentum={momentum}]" for eta in (0.1, 1) for momentum in (0, 0.9)),
        *(f"itd[momentum={momentum}]" for momentum in (0, 0.9)),
    ]


@pytest.mark.parametrize(
    ("options", "prunes"),
    [({}, True), ({"steps": 50}, False), ({"methods": ["bome", "saba"]}, False), ({"search": "tpe"}, False)],
)
def test_pruning_is_the_default_only_where_it_was_shown_safe(options, prunes):
    assert make_plan("cleaning-digits", Options(**options)).spec.prune is prunes
