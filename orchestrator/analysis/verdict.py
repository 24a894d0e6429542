"""Which method is best, in plain sentences that claim no more than the tests have shown."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bisweep.orchestrator.analysis.caveats import unequal_cost, unequal_trials
from bisweep.orchestrator.analysis.comparison import Comparison, Gap, Standing, TaskComparison
from bisweep.orchestrator.analysis.control_findings import control_findings, score_of
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.results import Results
from bisweep.orchestrator.analysis.wording import MOST_NAMES, counted, digits, is_or_are, joined

#: The verdict gives the gaps of so many methods of each kind, and leaves the others to the table.
_MOST_GAPS = 4
#: A method's own θ flatters its v if it scores better than the retrained one by this factor.
_FLATTERY = 1.5


@dataclass(frozen=True)
class Verdict:
    #: A paragraph to a line. The first says who is best, and the last what the evidence leaves out.
    text: str
    #: Best first: each `method` with its `rank`, its `searches`, and the methods that it is `tied_with`.
    ranking: list[dict[str, Any]]


def judge(
    results: Sequence[Results], methods: Sequence[str] | None = None, metric: str | None = None
) -> Verdict:
    """The verdict as `text`, and the `ranking`. Nothing is drawn.

    Args:
        results: One folder or several.
        methods: Those to keep; by default all.
        metric: The score to rank on; by default the criterion's counterpart on test.
    """
    return verdict(
        Comparison([sweep for folder in results for sweep in folder.tasks.values()], methods, metric)
    )


def verdict(comparison: Comparison) -> Verdict:
    tasks = comparison.tasks
    paragraphs = [_overall(comparison)] if len(tasks) > 1 else []
    for task in tasks:
        parts = [_best(task), _missing(task), control_findings(task), _disagreement(task), _fairness(task)]
        paragraphs += [(sentence for part in parts for sentence in part)] if len(tasks) > 1 else parts
    lines = (" ".join(sentences) for sentences in (*paragraphs, _limits(tasks)))
    return Verdict("\n".join(filter(None, lines)), comparison.ranking())


def places(comparison: Comparison, methods: Sequence[str]) -> Iterator[str]:
    """Where these methods stand on each task. Among many, the verdict may only count them as others."""
    for task in comparison.tasks:
        names = {winner.name for winner in task.winners if winner.method in methods}
        for own in task.standings:
            if own.name in names and own.value is not None:
                place = f"ranks {own.rank} of {len(task.standings)}"
                yield f"On {task.name}, {own.title} {place}, with {_named_score(task, own.value)}."


def _overall(comparison: Comparison) -> Iterator[str]:
    tasks, standings = comparison.tasks, comparison.standings
    first = [own for own in standings if own.rank == 1 and own.value is not None]
    if not first or len(standings) < 2:
        return
    if all(len(task.winners) < 2 for task in tasks):
        yield "No task has two methods, so there is no ranking over the tasks."
        return
    best, verb = first[0], "has" if len(first) == 1 else "share"
    yield f"Over {len(tasks)} tasks, {_listed(first)} {verb} the best mean rank, {best.value:.1f}."
    tied = [own for own in standings if own.name in best.tied_with and own not in first]
    if tied and any(task.is_tested for task in tasks):
        yield f"{_listed(tied)} cannot be told apart from {'it' if len(first) == 1 else 'them'}."
    if behind := [own for own in standings if own.value is not None and own not in (*first, *tied)]:
        yield f"{_listed(behind)} {is_or_are(behind)} clearly behind on most tasks."
    ran = [{winner.name for winner in task.contestants} for task in tasks]
    if partly := [own for own in standings if not all(own.name in names for names in ran)]:
        yield f"{_listed(partly)} ran on only some of the tasks, and {is_or_are(partly)} ranked on those."
    if never := [own for own in standings if own.value is None]:
        yield f"{_listed(never, None)} had no result on any task, and {is_or_are(never)} ranked last."


def _best(task: TaskComparison) -> Iterator[str]:
    standings = [own for own in task.standings if own.value is not None]
    if not standings:
        yield f"On {task.name}, no method has a result{' yet' if task.unfinished else ''}."
        return
    best, *others = standings
    score = _named_score(task, best.value)
    if not others:
        yield f"On {task.name}, {best.title} is the only method with a result: {score}."
    elif task.is_tested:
        yield from _best_method(task, best, others)
    else:
        first, rest = [own for own in standings if own.rank == 1], [own for own in standings if own.rank > 1]
        place = "lead so far" if task.unfinished else "score best"
        yield f"On {task.name}, the settings found for {_listed(first)} {place}, with {score}."
        if rest:
            yield (
                "Next come those for "
                f"{joined([f'{own.title} ({score_of(task, own.value)})' for own in rest])}."
            )


def _best_method(task: TaskComparison, best: Standing, others: Sequence[Standing]) -> Iterator[str]:
    tied = [own for own in others if own.name in best.tied_with]
    lost = {winner.name for winner in task.contestants if task.lost(winner)}  # `_missing` speaks of those
    behind = [own for own in others if own not in tied and own.name not in lost]
    score = _named_score(task, best.value)
    if tied:
        yield (
            f"On {task.name}, {best.title} is ahead, with {score}, but {_listed(tied)} cannot be told "
            "apart from it."
        )
    else:
        yield f"On {task.name}, {best.title} is best, with {score}."
    # Methods may differ in their searches: one is dropped early, or comes from another folder.
    fewer = [own for own in tied if own.searches < best.searches]
    if ahead := [own for own in fewer if own.gap and own.gap.value < own.gap.parity]:
        yield (
            f"{_listed(ahead)} scored better than {best.title} in the searches that they share, but had "
            "fewer searches."
        )
    dropped = [own for own in behind if own.gap and own.gap.low < own.gap.parity]
    if behind := [own for own in behind if own not in dropped]:
        yield f"{_listed(behind)} {is_or_are(behind)} clearly behind."
    if dropped:
        yield f"{_listed(dropped)} fell clearly behind an earlier leader, and had no more searches."
    shown = tied[: _MOST_GAPS - bool(behind)]
    if gaps := [(own.title, own.gap) for own in (*shown, *behind)[:_MOST_GAPS] if own.gap]:
        kind = f"ratio to {best.title}" if gaps[0][1].is_ratio else f"shortfall from {best.title}"
        listed = joined([f"{_interval(task, gap)} for {title}" for title, gap in gaps])
        yield f"The {kind}, with its 95% interval, is {listed}."
    if not (least := task.resolution):
        yield f"So few searches could not have shown any difference{' among the leaders' if behind else ''}."
    elif least.is_ratio:
        size = (
            f"{digits(100 * (least.value - 1), 2)}%"
            if least.value < 2
            else f"a factor of {digits(least.value, 2)}"
        )
        yield (
            "The smallest difference that could have been seen is "
            f"{size if least.value > 1.001 else 'under 0.1%'}."
        )
    else:
        yield f"The smallest difference that could have been seen is {_amount(task, least.value)}."


def _missing(task: TaskComparison) -> Iterator[str]:
    ranked = task.contestants
    if task.unfinished:
        yield task.unfinished
    else:
        never = [winner for winner in ranked if all(run.status != "finished" for run in winner.trials)]
        if never:
            yield f"{_listed(never, None)} never finished a trial, and {is_or_are(never)} ranked last."
        for winner in (winner for winner in ranked if winner not in never):
            yield from _losses(task, winner)
    if without := [winner for winner in task.winners if winner not in ranked]:
        yield (
            f"{_listed(without, None)} {is_or_are(without)} not ranked, having no "
            f"{task.display.title(task.measure)}."
        )
    yield from _left_out(task)


def _left_out(task: TaskComparison) -> Iterator[str]:
    """The methods that cannot run on the task, with the first sentence of each reason."""
    reasons = {name: reason.partition(". ")[0].rstrip(".") for name, reason in task.left_out.items()}
    if len(reasons) > MOST_NAMES:
        name, reason = next(iter(reasons.items()))
        yield f"{len(reasons)} other methods are left out, such as {name} ({reason})."
        return
    for reason in dict.fromkeys(reasons.values()):
        yield f"Left out: {', '.join(name for name in reasons if reasons[name] == reason)} ({reason})."


def _losses(task: TaskComparison, winner: MethodResult) -> Iterator[str]:
    """What went wrong in some of a method's searches, or on some of its seeds."""
    if winner.chosen is None:
        yield f"{winner.title}'s best trials all failed on further seeds, so it is ranked last."
    elif task.scored and not winner.runs:
        yield f"{winner.title} was run on no seeds after its search, and is ranked last."
    elif lost := task.lost(winner):
        place = "after the methods that lost fewer" if task.scores(winner) else "last"
        if task.is_tested:
            share = f"in {lost} of {counted(len(winner.searches), 'search', 'searches')}"
        else:
            share = f"on {lost} of {counted(len(winner.runs), 'seed')}"
        yield f"{winner.title} has no finite score {share}, and is ranked {place}."
    elif task.is_tested and (empty := sum(not search.has_result for search in winner.searches)):
        yield (
            f"{winner.title} found nothing in {empty} of {len(winner.searches)} searches, which count "
            "as its starting point."
        )


def _disagreement(task: TaskComparison) -> Iterator[str]:
    """Where the methods' own θ tells another story than θ retrained on their v."""
    key, ranked = task.own_measure, [winner for winner in task.contestants if task.scores(winner)]
    own = {winner: score.mean for winner in ranked if key and (score := task.estimate(winner, key))}
    if not key or len(own) < len(ranked) or not ranked:
        return
    sign = -1 if task.higher_is_better(key) else 1
    first = min(own, key=lambda winner: sign * own[winner])
    is_reordered = first is not ranked[0]
    retrained = {winner: score.mean for winner in ranked if (score := task.estimate(winner))}

    def is_flattered(winner: MethodResult) -> bool:
        if sign > 0 and retrained[winner] > _FLATTERY * own[winner] > 0:
            return True
        return sign * own[winner] < sign * retrained[winner] and any(
            (other.name, winner.name) in task.leads and sign * own[winner] < sign * own[other]
            for other in ranked
        )

    flattered = sorted(
        filter(is_flattered, ranked),
        key=lambda winner: (
            winner is not first or not is_reordered,
            sign * (own[winner] - retrained[winner]),
        ),
    )
    if is_reordered or flattered:
        yield "The retrained and the own scores disagree."
    if is_reordered:
        yield (
            f"By each method's own θ, {first.title} would be first, with {score_of(task, own[first])} "
            f"against {score_of(task, own[ranked[0]])} for {ranked[0].title}."
        )
    if flattered:
        named, *others = flattered
        afresh = score_of(task, retrained[named])
        if is_reordered and named is first:
            yield f"But a θ retrained on {named.title}'s v scores only {afresh}."
        else:
            yield (
                f"{named.title}'s own θ scores {score_of(task, own[named])}, but a θ retrained on its v "
                f"only {afresh}."
            )
        if others:
            yield f"Retraining also worsens the score of {_listed(others)}."


def _fairness(task: TaskComparison) -> Iterator[str]:
    specs = [winner.sweep.spec for winner in task.winners]
    trials = {
        winner.name: spec.groups[winner.group].trials
        for winner, spec in zip(task.winners, specs, strict=True)
    }
    costs = {winner.name: winner.at_selection("oracle_cost") for winner in task.winners}
    budget = task.spec.budget
    by_steps = bool(budget and not budget.charges_for_work and not task.unfinished)
    unequal = ["numbers of trials"] if unequal_trials(trials) else []
    if len({spec.budget for spec in specs}) > 1 or (by_steps and unequal_cost(budget, costs)):
        unequal.append("oracle costs")
    if budget and budget.is_timed and any(spec.replaying != specs[0].replaying for spec in specs):
        unequal.append("ways of running their steps (see --compile)")
    if unequal:
        yield f"The methods had different {' and '.join(unequal)}, so this is not a like-for-like comparison."
    openings = {sweep: sweep.test_openings() for sweep in task.sweeps}
    counts = {winner.title: openings[winner.sweep][winner.group] for winner in task.winners}
    if again := [f"{count} times for {title}" for title, count in counts.items() if count > 1]:
        yield f"Test was opened {joined(again, None)}, so the later choices may have been led by it."
    if budget and budget.is_timed:
        devices = dict.fromkeys(run.provenance.get("device") for sweep in task.sweeps for run in sweep.trials)
        yield (
            f"Each configuration had {budget} on {joined(list(filter(None, devices)))}; another "
            "machine may rank them otherwise."
        )


def _limits(tasks: Sequence[TaskComparison]) -> Iterator[str]:
    def where(some: Sequence[TaskComparison]) -> str:
        return f" on {joined([task.name for task in some])}" if len(some) < len(tasks) else ""

    if closed := [task for task in tasks if not task.scored and task.by_criterion]:
        yield (
            f"The figures{where(closed)} are those that chose the winners, so they flatter, and prove "
            "no lead."
        )
    if once := [task for task in tasks if task.scored and not task.is_repeated]:
        yield (
            f"Each method was searched only once{where(once)}, and another search may find better or "
            "worse settings. "
            "To compare the methods themselves, repeat the search, as `bisweep compare` and --searches do."
        )
    if counts := sorted({own.searches for task in tasks if task.is_tested for own in task.standings}):
        span = " to ".join(map(str, dict.fromkeys((counts[0], counts[-1]))))
        yield (
            f"Differences are judged at 95% confidence, over {span} independent searches of each method. "
            "That leaves out the luck of the test set, and says nothing of other tasks or budgets."
        )


def _named_score(task: TaskComparison, value: float | None) -> str:
    return f"{task.display.title(task.measure).removesuffix(' (%)')} {score_of(task, value)}"


def _interval(task: TaskComparison, gap: Gap) -> str:
    value = digits(gap.value, 3) if gap.is_ratio else _amount(task, gap.value)
    return (
        f"{value} ({digits(gap.low, 3 if gap.is_ratio else 2)} to "
        f"{digits(gap.high, 3 if gap.is_ratio else 2)})"
    )


def _amount(task: TaskComparison, value: float) -> str:
    return digits(value, 2) + (" points" if task.display.score(task.measure).per_cent else "")


def _listed(methods: Iterable[Standing | MethodResult], most: int | None = MOST_NAMES) -> str:
    return joined([method.title for method in methods], most)
