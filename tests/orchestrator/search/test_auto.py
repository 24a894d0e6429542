"""The space `auto`, on a task whose score is a known function of the settings."""

import math
from collections import Counter
from dataclasses import dataclass

import optuna
import pytest
import torch

from bisweep.errors import UsageError
from bisweep.methods import METHODS, Method, setting
from bisweep.orchestrator import Results, sweep
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.orchestrator.search.strategies import strategy_for
from bisweep.orchestrator.search.widening import widen
from bisweep.tasks import TASKS

TPE = optuna.samplers.TPESampler


@pytest.fixture(autouse=True)
def bowl(registries):
    @METHODS.register("walk")
    @dataclass(frozen=True)
    class Walk(Method):
        """Keeps its two step sizes in v, for the task to score."""

        inner_lr: float = setting(0.05, above=0)
        repeats: int = setting(2, at_least=1, search=(1, 2, 3))

        def step(self, problem, state):
            problem.inner.at(state.v, state.theta).grad_theta  # noqa: B018
            return state.update(v=torch.cat([self.outer_lr, self.inner_lr, state.v[:, 2:]], dim=1))

    @TASKS.register("bowl")
    @dataclass(frozen=True)
    class Bowl(TASKS["toy-coreset"]):
        """Best where both step sizes are `shift` times their defaults. A little above that, it diverges."""

        shift: float = 1.0
        fragile: bool = False

        def learner(self, pack):
            learner = super().learner(pack)
            learner.seed = pack.seed
            return learner

        def validate(self, learner):
            if not learner.meter.total:
                return {"distance": torch.ones(len(learner.state.v))}
            defaults = self.configure("walk")
            share = learner.state.v[:, :2] / torch.tensor([defaults.outer_lr, defaults.inner_lr]) / self.shift
            score = 1 - 0.9 * share.clamp(max=1).prod(1).pow(0.25) + share.clamp(min=1).log().sum(1) / 4
            limit = 0.5 if self.fragile and learner.seed == 2 else 5
            return {"distance": score.where(share.amax(1) < limit, math.nan)}


def plan_for(trials=None, cost=1, **settings):
    settings = {f"task.{name}": value for name, value in settings.items()}
    return make_plan(
        "bowl", Options(methods=["walk"], space="auto", cost=cost, trials=trials, settings=settings)
    )


def winner(plan, runs):
    return next(run for run in runs if run.winner)


@pytest.mark.parametrize(
    ("asked", "ends"), [("sgd", (1, 1e6)), ("adam", (1e-5, 10)), ("sgd,adam", (1e-5, 1e6))]
)
def test_a_step_size_is_searched_where_its_optimiser_needs_it(asked, ends):
    options = Options(methods=["aid_cg"], space="auto", settings={"outer_optimizer": asked})
    axes = make_plan("cleaning-digits", options).spaces["aid_cg"].axes
    assert (axes["outer_lr"].low, axes["outer_lr"].high) == ends
    assert (axes["inner_lr"].low, axes["inner_lr"].high) == (1e-5, 10)


@pytest.mark.parametrize("shift", [1e-5, 1, 1e5])
def test_step_sizes_far_from_the_defaults_are_found(searched, shift):
    plan = plan_for(shift=shift)
    runs = searched(plan).runs()
    assert sum(run.role == "search" for run in runs) == 96
    assert winner(plan, runs).metrics["distance"] < 0.3  # the best is 0.1; a tenth of it gives 0.7


def test_ranges_stay_where_the_best_lies_inside_them_although_no_trial_does_harm():
    plan = plan_for()
    runs = strategy_for(plan, "walk").propose([])
    for run in runs:  # an accuracy, which falls back to chance
        near = all(0.001 < run.settings[name] < 1 for name in ("outer_lr", "inner_lr"))
        run.status, run.start, run.metrics = "finished", 1.0, {"distance": 0.2 if near else 1.0}
    assert widen(plan.spaces["walk"], runs, plan.spec.criterion).axes == plan.spaces["walk"].axes


def test_a_point_that_the_method_refuses_is_passed_over(searched):
    @METHODS.register("picky")
    @dataclass(frozen=True)
    class Picky(METHODS["walk"]):
        beta: float = 0.9

        def __post_init__(self):
            super().__post_init__()
            assert self.beta < 1

    runs = searched(make_plan("bowl", Options(methods=["picky"], space="auto", cost=1, trials=12))).runs()
    assert len({run.settings["beta"] for run in runs}) == 12


def test_rounds_follow_from_the_trials_alone_and_share_their_whole_numbers(searched):
    plan, jobs = plan_for(trials=48), []
    one, many = (
        searched(plan, "one", slots=1, log=jobs).runs(),
        searched(plan, "many", slots=16, order=-1).runs(),
    )
    assert [run.key for run in one] == [run.key for run in many]
    assert list(Counter(run.round for run in one if run.role == "search").values()) == [16, 8, 8, 8, 8]
    assert min(len(job.runs) for job in jobs if job.runs[0].role == "search") >= 4


def test_a_range_of_whole_numbers_widens_too(searched):
    @METHODS.register("counted")
    @dataclass(frozen=True)
    class Counted(METHODS["walk"]):
        """Its best `depth` is 40, four times the end of its first range."""

        inner_lr: float = setting(0.05, above=0, search=False)
        outer_lr: float = setting(0.05, above=0, search=False)
        depth: int = setting(2, at_least=1, search="log", span=5)

        def step(self, problem, state):
            state = super().step(problem, state)
            return state.update(v=state.v * self.depth / 40)

    plan = make_plan("bowl", Options(methods=["counted"], space="auto", cost=1, trials=48))
    assert plan.spaces["counted"].axes["depth"].high == 10
    assert winner(plan, searched(plan).runs()).settings["depth"] > 20


@pytest.mark.parametrize(
    "task", ["cleaning-digits", "quadratic", "regularization-20news", "continual-pmnist"]
)
def test_a_copy_of_a_method_gets_the_same_space(task):
    for name, kind in list(METHODS.items()):
        METHODS.register(f"copy-{name}")(dataclass(frozen=True)(type(f"Copy{name}", (kind,), {})))
    spaces = make_plan(task, Options(space="auto")).spaces
    for name in spaces.keys() & {name.removeprefix("copy-") for name in spaces if "copy-" in name}:
        original, copy = spaces[name], spaces[f"copy-{name}"]
        assert (original.axes, original.defaults.values()) == (copy.axes, copy.defaults.values())


def test_a_rate_of_theta_with_no_shared_default_is_searched_around_the_inner_one():
    plan = make_plan("regularization-20news", Options(space="auto", methods=["bome"]))
    assert plan.spaces["bome"].defaults.theta_lr == plan.task.shared_defaults["inner_lr"] > 1


@pytest.mark.parametrize("stop_after", [1, 4, 7])
def test_a_resumed_search_ends_as_an_undisturbed_one(searched, stop_after):
    plan = plan_for(trials=24, shift=1e3)
    undisturbed = searched(plan, "undisturbed").runs()
    assert "unfinished" in {run.status for run in searched(plan, "resumed", stop_after=stop_after).runs()}
    resumed = searched(plan, "resumed").runs()
    assert [(run.key, run.metrics) for run in resumed] == [(run.key, run.metrics) for run in undisturbed]


def test_a_configuration_that_diverges_on_another_seed_cannot_win(searched):
    plan = plan_for(trials=48, fragile=True)
    runs = searched(plan).runs()
    best = min((run for run in runs if run.role == "search"), key=lambda run: run.metrics["distance"] or 9)
    chosen = winner(plan, runs)
    assert chosen is not best
    assert [run.status for run in runs if run.repeats(chosen)] == ["finished"] * 3


def run(**options):
    return sweep(
        "bowl", **{"methods": ["walk"], "space": "auto", "cost": 1, "seeds": 0, "out": "out"} | options
    )


def test_the_study_is_stored_and_the_winner_is_confirmed(trained, tracked):
    result = run(trials=12)
    study = Results("out").study("walk")
    stored = optuna.storages.JournalStorage(optuna.storages.journal.JournalFileBackend("out/optuna.log"))
    assert optuna.load_study(study_name="walk", storage=stored).trials == study.trials
    for trial, entry in zip(study.trials, result["trials"], strict=True):
        assert trial.params.items() <= entry["settings"].items()
        assert trial.value == (entry["metrics"]["distance"] or math.inf)
    assert set(optuna.importance.get_param_importances(study)) >= {"outer_lr", "inner_lr"}

    chosen = result["winners"]["walk"]
    assert chosen["confirmation"] == pytest.approx({"mean": chosen["metrics"]["distance"], "se": 0, "n": 3})
    assert Counter(copy.data.tags["bisweep.role"] for copy in tracked("out")[1]) == {
        "search": 12,
        "confirm": 6,
    }


def test_a_users_sampler_proposes_every_round_and_their_pruner_decides(trained):
    class Middle(optuna.samplers.RandomSampler):
        def sample_independent(self, study, trial, name, distribution):
            found = super().sample_independent(study, trial, name, distribution)
            return 0.01 if name == "inner_lr" else 0.001 * (1 + trial.number) if name == "outer_lr" else found

    class Odd(optuna.pruners.BasePruner):
        def prune(self, study, trial):
            return trial.number % 2 == 1

    trials = run(trials=8, cost=30, sampler=Middle, pruner=Odd())["trials"]
    assert {trial["settings"]["inner_lr"] for trial in trials} == {0.01}
    assert [trial["status"] for trial in trials] == ["finished", "pruned"] * 4
    assert [trial.state.name for trial in Results("out").study("walk").trials] == ["COMPLETE", "PRUNED"] * 4


@pytest.mark.filterwarnings("ignore:QMCSampler is experimental")
def test_a_samplers_state_outlasts_a_stop(trained):
    asked = {
        "sampler": lambda seed: optuna.samplers.QMCSampler(warn_independent_sampling=False),
        "trials": 12,
    }
    rates = [trial["settings"]["outer_lr"] for trial in run(**asked)["trials"]]
    assert len(set(rates)) == 12
    assert Results("out").trials[-1].optuna_attrs["study"]


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (
            {"sampler": lambda seed: TPE(seed=seed)},
            {"sampler": lambda seed: TPE(seed=seed, n_startup_trials=3)},
            "n_startup_trials was 10",
        ),
        (
            {"sampler": lambda seed: TPE(seed=seed)},
            {"sampler": lambda seed: TPE(seed=seed + 1)},
            "the sampler's",
        ),
        (
            {"pruner": optuna.pruners.PercentilePruner(25)},
            {"pruner": optuna.pruners.PercentilePruner(75)},
            "percentile was 25",
        ),
    ],
)
def test_other_arguments_of_a_sampler_or_pruner_are_refused(trained, first, second, words):
    assert run(trials=2, **first)["trials"] == run(trials=2, **first)["trials"]
    with pytest.raises(UsageError, match=words):
        run(trials=2, **second)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"sampler": optuna.samplers.RandomSampler()}, "function from a seed"),
        ({"sampler": lambda seed: "tpe"}, "it gave str"),
        ({"pruner": "median"}, "Optuna pruner"),
        ({"callbacks": [print], "executor": "local"}, "callbacks is for Ray"),
    ],
)
def test_a_bad_keyword_is_refused_before_any_work(trained, tmp_path, options, words):
    with pytest.raises(UsageError, match=words):
        run(**options)
    assert not list(tmp_path.iterdir())
