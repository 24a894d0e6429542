"""The order of a whole sweep: search, select on validation 2, and only then score on test.

A sweep is a sequence of phases. The stages of one phase run side by side, and the next phase is planned once
they have all ended.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from typing import NamedTuple

from bisweep.errors import SweepStopped
from bisweep.orchestrator.model.run import BLACK_BOX, FROZEN_PREFIX, FROZEN_V, START, Run
from bisweep.orchestrator.planning.plan import Plan
from bisweep.orchestrator.search import selection, stages
from bisweep.orchestrator.search.black_box import BlackBox
from bisweep.orchestrator.search.pruning import expected_share
from bisweep.orchestrator.search.stages import Stage
from bisweep.orchestrator.store.checkpoints import Checkpoints
from bisweep.orchestrator.store.folder import write_spec
from bisweep.orchestrator.store.ledger import Ledger
from bisweep.orchestrator.training.references import FrozenV, StartingPoint
from bisweep.orchestrator.training.setup import Setup
from bisweep.settings import Settings
from bisweep.tasks import Retraining
from bisweep.tasks.base import Replaying

Phases = Iterator[list[Stage]]
#: For the many short trials of the space `auto`. Scoring and storing more would cost more than they do.
FEW_CURVE_POINTS = 6
RECIPE = "retraining"
_REFERENCES: dict[str, type[Settings]] = {
    FROZEN_V: FrozenV,
    BLACK_BOX: BlackBox,
    START: StartingPoint,
    RECIPE: Retraining,
}


def setup_for(plan: Plan, checkpoints: Checkpoints | None = None) -> Setup:
    """What the workers need for any job of this protocol."""
    return Setup(
        plan.task,
        _REFERENCES | plan.kinds(),
        plan.budget,
        checkpoints=checkpoints,
        checkpoint_seconds=plan.options.checkpoint_seconds,
        trial_points=FEW_CURVE_POINTS if plan.spec.auto else None,
        plain_method=plan.plain_method(),
        sign=plan.spec.criterion.sign,
        data_checksum=plan.spec.data_checksum,
        replaying=Replaying(**plan.spec.replaying) if plan.spec.replaying else None,
        stall_seconds=plan.options.stall_seconds,
    )


class RunCounts(NamedTuple):
    """Numbers of whole runs, by their role. The final ones train alone."""

    search: float
    confirm: int
    final: int


def expected_runs(plan: Plan, group: str, searches: int) -> RunCounts:
    """What a group needs for so many searches."""
    spec, trials = plan.spec, plan.spec.groups[group].trials
    searched = searches * trials * (expected_share(trials) if spec.prune else 1)
    final = spec.seeds * (2 if _has_frozen_twins(plan) else 1)
    if spec.is_repeated:
        return RunCounts(searched, searches * len(selection.FRESH_SEEDS), final + searches * bool(spec.seeds))
    confirming = len(selection.CONFIRMING_SEEDS) * selection.candidates_at_once(trials) if spec.auto else 0
    return RunCounts(searched, confirming, final)


def control_runs(plan: Plan, searches: int, passes: float) -> list[Run]:
    """The controls that depend on no winner. `passes` is what `black_box` may spend."""
    spec, runs = plan.spec, list[Run]()
    if not (spec.controls and spec.seeds):
        return runs
    for name, control in plan.task.controls().items():
        runs += [Run("control", name, name, control.values(), seed) for seed in range(spec.seeds)]
    if spec.criterion.retrained:
        seeds = searches if spec.is_repeated else spec.seeds
        for name, settings in ((FROZEN_V, {}), (BLACK_BOX, {"passes": passes})):
            if name not in plan.kinds():
                runs += [Run("control", name, name, dict(settings), seed) for seed in range(seeds)]
    return runs


def _has_frozen_twins(plan: Plan) -> bool:
    """Whether each winner is also run with v held still. Under retraining, one control serves them all."""
    return plan.spec.controls and plan.task.has_frozen_control and not plan.spec.criterion.retrained


@dataclass(frozen=True)
class Protocol:
    plan: Plan
    ledger: Ledger
    #: The criterion of each finished run that selection looks at, as MLflow has it.
    read_scores: Callable[[], selection.Scores]
    #: The groups that the searches so far have not shown to be behind.
    in_doubt: Callable[[Mapping[str, int]], list[str]]
    #: Called before any run sees test.
    open_test: Callable[[], None]

    def phases(self) -> Phases:
        for phase in chain(self._choose_recipe(), self._select_and_score()):
            yield [self._with_recipe(stage, len(phase)) for stage in phase]

    def _select_and_score(self) -> Phases:
        winners: list[Run] = []
        yield from (self._repeated_searches if self.plan.spec.is_repeated else self._single_search)(winners)
        self._mark(winners)
        if self.plan.spec.seeds:
            self.open_test()
            yield [stages.train(self.ledger, self._final_runs(winners))]

    def _choose_recipe(self) -> Phases:
        """Settle how θ is retrained: as the task says, or at the rate that is best for v's start."""
        spec = self.plan.spec
        if not spec.criterion.retrained or spec.retraining is not None:
            return
        recipes = self.plan.task.retraining()
        chosen = recipes[0].values()
        if len(recipes) > 1:
            runs = self.ledger.add([Run("recipe", RECIPE, RECIPE, recipe.values()) for recipe in recipes])
            yield [stages.train(self.ledger, runs)]
            if failed := next((run for run in runs if run.status == "failed"), None):
                raise SweepStopped(
                    f"θ cannot be retrained on {spec.task}; --score own needs no retraining.\n{failed.error}"
                )
            if not (ranked := spec.criterion.ranked(runs)):
                raise SweepStopped(
                    f"retraining θ diverges at every rate tried; declare a recipe in {spec.task}"
                )
            chosen = ranked[0].settings
        spec.retraining = chosen
        write_spec(self.ledger.folder, spec)

    def _with_recipe(self, stage: Stage, stages_at_once: int) -> Stage:
        spec = self.plan.spec
        recipe = Retraining.create(spec.retraining) if spec.retraining is not None else None
        siblings = stages_at_once if spec.is_repeated else 1
        return (replace(job, recipe=recipe, siblings=siblings) for job in stage)

    def _single_search(self, winners: list[Run]) -> Phases:
        plan, ledger, criterion = self.plan, self.ledger, self.plan.spec.criterion
        self._count(dict.fromkeys(plan.spaces, 1))
        yield [
            chain(
                stages.search(plan, ledger, group),
                stages.confirm(plan, ledger, group) if plan.spec.auto else (),
            )
            for group in plan.spaces
        ]
        scores, repeats = self.read_scores(), self._of_role("confirm")
        for group in plan.spaces:
            trials = ledger.trials(group, 0)
            if plan.spec.auto:
                winner = selection.confirmed(trials, repeats, scores, criterion)
            else:
                winner = selection.best(trials, scores, criterion)
            winners += [winner] if winner else []

    def _repeated_searches(self, winners: list[Run]) -> Phases:
        plan, spec, ledger = self.plan, self.plan.spec, self.ledger
        best: dict[tuple[str, int], Run | None] = {}
        counts, groups = dict[str, int](), list(plan.spaces)
        for look in spec.looks:
            # With test closed nothing is tested, and the searches that an earlier command made still count.
            counts |= {
                group: look.searches if spec.seeds else max(look.searches, spec.groups[group].searches)
                for group in groups
            }
            self._count({group: max(count, spec.groups[group].searches) for group, count in counts.items()})
            # Search by search, so that all methods have their first results early.
            new = sorted(
                (
                    (group, number)
                    for group in groups
                    for number in range(counts[group])
                    if (group, number) not in best
                ),
                key=lambda pair: pair[1],
            )
            yield [stages.search(plan, ledger, *pair) for pair in new]
            scores = self.read_scores()
            best |= {pair: selection.best(ledger.trials(*pair), scores, spec.criterion) for pair in new}
            ledger.flag(
                "best_of_search",
                filter(None, best.values()),
                [run for pair in new for run in ledger.trials(*pair)],
            )
            if not spec.seeds:
                break
            yield from self._score_searches({pair: best[pair] for pair in new})
            if len(groups := self.in_doubt(counts)) < 2:
                break

        self._count(counts)
        candidates = list(filter(None, best.values()))
        yield [
            stages.train(
                ledger, [run.again("confirm", seed) for seed in selection.FRESH_SEEDS for run in candidates]
            )
        ]
        scores, repeats = self.read_scores(), self._of_role("confirm")
        for group in plan.spaces:
            own = sorted((run for run in candidates if run.group == group), key=lambda run: run.seed)
            winner = selection.recommended(own, repeats, scores, spec.criterion)
            winners += [winner] if winner else []

    def _score_searches(self, best: Mapping[tuple[str, int], Run | None]) -> Phases:
        """Take each search's best trial to test. One that found nothing gets the starting point's scores."""
        self.open_test()
        runs = self.ledger.add(
            [run.again("final", run.seed, search=run.search) for run in best.values() if run]
        )
        yield [stages.train(self.ledger, runs)]
        lost = {number for (_, number), run in best.items() if run is None}
        lost |= {run.seed for run in runs if run.status != "finished"}
        if not self.plan.task.is_stream:
            yield [
                stages.train(self.ledger, [Run("control", START, START, {}, seed) for seed in sorted(lost)])
            ]

    def _final_runs(self, winners: Sequence[Run]) -> list[Run]:
        plan, spec = self.plan, self.plan.spec
        runs = [winner.again("final", seed, winner=True) for winner in winners for seed in range(spec.seeds)]
        if _has_frozen_twins(plan):
            runs += [
                run.again("control", run.seed, group=FROZEN_PREFIX + run.group, frozen_v=True) for run in runs
            ]
        searches = max(group.searches for group in spec.groups.values())
        return runs + control_runs(plan, searches, self._passes_of_a_search())

    def _passes_of_a_search(self) -> float:
        """What the dearest method may spend in one search."""
        spec = self.plan.spec
        if passes := self.plan.budget.passes:
            return passes * max(group.trials for group in spec.groups.values())
        searches = (self.ledger.trials(group, 0) for group in spec.groups)
        return max(
            1.0, *(sum(run.metrics.get("oracle_cost") or 0.0 for run in trials) for trials in searches)
        )

    def _count(self, searches: Mapping[str, int]) -> None:
        """Store how many searches count. Another set of methods may have called for more before."""
        groups = self.plan.spec.groups
        if any(groups[name].searches != count for name, count in searches.items()):
            for name, count in searches.items():
                groups[name].searches = count
            write_spec(self.ledger.folder, self.plan.spec)

    def _mark(self, winners: Sequence[Run]) -> None:
        """Flag the chosen trials, and the other runs of their settings."""
        chosen, runs = {winner.group: winner for winner in winners}, self.ledger.runs()
        others = (
            run for run in runs if run.role != "search" and not run.scores_a_search and run.group in chosen
        )
        self.ledger.flag(
            "winner", [*winners, *(run for run in others if run.repeats(chosen[run.group]))], runs
        )

    def _of_role(self, role: str) -> list[Run]:
        return [run for run in self.ledger.runs() if run.role == role]
