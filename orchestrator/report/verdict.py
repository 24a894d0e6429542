"""Which method is best, in plain sentences, and how far that can be trusted. Needs no matplotlib."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bisweep.orchestrator.record.caveats import COST_TOLERANCE
from bisweep.orchestrator.record.results import Results
from bisweep.orchestrator.report.contender import Contender
from bisweep.orchestrator.report.data import Contest, contests
from bisweep.orchestrator.report.ranking import (
    Standing,
    contestants,
    favours_first,
    gap,
    mean_score,
    rank_task,
    rank_tasks,
)
from bisweep.orchestrator.report.statistics import beyond_noise
from bisweep.orchestrator.report.tables.cells import number

_MOST_NAMES = 8


@dataclass(frozen=True)
class Verdict:
    #: A paragraph to a line. The first says who is best, and the last what the evidence leaves out.
    text: str
    #: Best first: each `method` with its `rank`, and the methods that it is `tied_with`.
    ranking: list[dict[str, Any]]


def judge(
    results: Sequence[Results], methods: Sequence[str] | None = None, metric: str | None = None
) -> Verdict:
    """The verdict as `text`, and the `ranking`. Nothing is drawn.

    Args:
        results: One sweep or several.
        methods: Those to keep; by default all.
        metric: The score to rank on; by default the criterion's counterpart on test.
    """
    return verdict(contests(results, methods, metric))


def verdict(tasks: Sequence[Contest]) -> Verdict:
    standings = rank_tasks(tasks)
    paragraphs = [_overall(tasks, standings)] if len(tasks) > 1 else []
    for task in tasks:
        parts = [_best(task), _missing(task), _learning(task), _controls(task), _fairness(task)]
        paragraphs += [(each for part in parts for each in part)] if len(tasks) > 1 else parts
    lines = (" ".join(filter(None, sentences)) for sentences in (*paragraphs, _limits(tasks)))
    ranking = [{"method": each.name, "rank": each.rank, "tied_with": each.tied_with} for each in standings]
    return Verdict("\n".join(filter(None, lines)), ranking)


def places(tasks: Sequence[Contest], methods: Sequence[str]) -> Iterator[str]:
    """Where these methods stand on each task. Among many, the verdict may only count them as others."""
    for task in tasks:
        standings, names = rank_task(task), {each.name for each in task.winners if each.method in methods}
        for each in standings:
            if each.name in names and each.value is not None:
                score = _named_score(task, each.value)
                yield f"On {task.name}, {each.title} ranks {each.rank} of {len(standings)}, with {score}."


def _overall(tasks: Sequence[Contest], standings: Sequence[Standing]) -> Iterator[str]:
    first = [each for each in standings if each.rank == 1 and each.value is not None]
    if not first or len(standings) < 2:
        return
    if all(len(task.winners) < 2 for task in tasks):
        yield "No task has two methods, so there is no ranking over the tasks."
        return
    best, (low, high) = first[0], first[0].bounds
    verb = "has" if len(first) == 1 else "share"
    span = f" (the seeds allow {low:.1f} to {high:.1f})" * (low < high and len(first) == 1)
    yield f"Over {len(tasks)} tasks, {_listed(first)} {verb} the best mean rank, {best.value:.1f}{span}."
    if tied := [each for each in standings if each.name in best.tied_with and each not in first]:
        yield f"{_listed(tied)} cannot be told apart from {'it' if len(first) == 1 else 'them'}."
    if behind := [each for each in standings if each.value is not None and each not in (*first, *tied)]:
        yield f"{_listed(behind)} {_is(behind)} clearly behind."
    ran = [{each.name for each in contestants(task)} for task in tasks]
    if partly := [each for each in standings if not all(each.name in names for names in ran)]:
        yield f"{_listed(partly)} ran on only some of the tasks, and {_is(partly)} ranked on those."
    if never := [each for each in standings if each.value is None]:
        yield f"{_listed(never, None)} had no result on any task, and {_is(never)} ranked last."


def _best(task: Contest) -> Iterator[str]:
    standings = [each for each in rank_task(task) if each.value is not None]
    if not standings:
        yield f"On {task.name}, no method has a result{' yet' * bool(task.unfinished)}."
        return
    best, *others = standings
    first = [each for each in standings if each.rank == 1]
    seeds = max(len(task.scores(each)) for each in task.winners)
    score = "mean " * (seeds > 1) + _named_score(task, best.value)
    if not others:
        yield f"On {task.name}, {best.title} is the only method with a result: {score}."
        return
    tied = [each for each in others if each.name in best.tied_with and each not in first]
    behind = [each for each in others if each not in (*tied, *first)]
    place = "best" if not tied else "ahead"
    place = "ahead so far" if task.unfinished else "level at the top" if len(first) > 1 else place
    yield f"On {task.name}, {_listed(first)} {_is(first)} {place}, with {score}."
    if seeds < 2:
        yield f"Next {'comes' if len(tied) == 1 else 'come'} {_with_scores(task, tied)}." * bool(tied)
        return
    if tied:
        yield f"{_with_scores(task, tied)} cannot be told apart from {'it' if len(first) == 1 else 'them'}."
    if behind:
        yield f"{_with_scores(task, behind)} {_is(behind)} clearly behind."


def _missing(task: Contest) -> Iterator[str]:
    ranked = contestants(task)
    if task.unfinished:
        yield task.unfinished
    for each in ranked if not task.unfinished else ():
        if each.chosen is None and any(run.status == "finished" for run in each.trials):
            yield f"{each.title}'s best trials all failed on further seeds, so it is ranked last."
    never = [each for each in ranked if all(run.status != "finished" for run in each.trials)]
    if never and not task.unfinished:
        yield f"{_listed(never, None)} never finished a trial, and {_is(never)} ranked last."
    for each in ranked if task.scored else ():
        if each.lost:
            place = "after the methods that lost fewer" if each.finished else "last"
            seeds = f"{each.lost} of {_counted(len(each.runs), 'seed')}"
            yield f"{each.title} diverged or crashed on {seeds}, and is ranked {place}."
        elif each.chosen and not each.runs:
            yield f"{each.title} was run on no seeds after its search, and is ranked last."
    if without := [each for each in task.winners if each not in ranked]:
        measure = task.display.title(task.measure)
        yield f"{_listed(without, None)} {_is(without)} not ranked, having no {measure}."
    for reason in dict.fromkeys(task.left_out.values()):
        names = [name for name, why in task.left_out.items() if why == reason]
        yield f"Left out: {', '.join(names)} ({reason.rstrip('.')})."


def _learning(task: Contest) -> Iterator[str]:
    """Whether each winner does better than the same settings with v frozen."""
    pairs = ((each, task.frozen.get(each.name)) for each in contestants(task) if task.scored)
    gaps = {winner: found for winner, frozen in pairs if frozen and (found := gap(task, winner, frozen))}
    if not gaps:
        return
    best, clear = next(iter(gaps)), beyond_noise(gaps)
    shown = {
        each: [_shown(task, mean_score(task, one)) for one in (task.frozen[each.name], each)] for each in gaps
    }
    no_better = [each for each in gaps if not favours_first(task, gaps[each]) or len({*shown[each]}) == 1]
    helped = [each for each in gaps if each in clear and each not in no_better]
    unclear = [each for each in gaps if each not in (*helped, *no_better)]
    frozen, learned = shown[best]
    change = "all the same" if frozen == learned else f"instead of {learned}"
    yield f"With v frozen, {best.title} scores {frozen} {change}."
    if helped:
        yield f"Learning v clearly helps {_some(helped, len(gaps))}."
    if unclear:
        subject = "It" if helped else "Learning v"
        yield f"{subject} seems to help {_some(unclear, len(gaps))}, but that could be noise."
    if no_better:
        yield f"v learned nothing useful for {_listed(no_better)}: freezing it does as well or better."


def _controls(task: Contest) -> Iterator[str]:
    methods = [each for each in contestants(task) if task.scored and task.scores(each)]
    means = {each: mean for each in task.controls if methods and (mean := mean_score(task, each)) is not None}
    plain = [each for each in means if each.name not in task.display.oracles]
    if plain:
        control = (max if task.higher_is_better(task.measure) else min)(plain, key=means.__getitem__)
        gaps = {(each, method): gap(task, each, method) for each in plain for method in methods}
        clear, named = beyond_noise(gaps), f"“{control.title}” ({_shown(task, means[control])})"
        beaten = [each for each in methods if favours_first(task, gaps[control, each])]
        deciding = methods if beaten == methods else [next(each for each in methods if each not in beaten)]
        doubt = "" if all((control, each) in clear for each in deciding) else ", though that could be noise"
        if beaten == methods:
            yield f"A plain control, {named}, beats every method{doubt}."
        else:
            yield f"The best plain control, {named}, is behind {deciding[0].title}{doubt}."
            yield f"It is ahead of {_listed(beaten)}." * bool(beaten)
    for each in (each for each in means if each not in plain):
        score = _shown(task, means[each])
        yield f"The control “{each.title}”, which knows what no method can, scores {score}."


def _fairness(task: Contest) -> Iterator[str]:
    outlines = {each.sweep: each.sweep.outline for each in task.winners}
    trials = {outlines[each.sweep].groups[each.group].trials for each in task.winners}
    budgets = {outline.budget for outline in outlines.values()}
    costs = [cost for each in task.winners if (cost := each.at_selection("oracle_cost"))]
    by_steps = any(budget and budget.unit == "steps" for budget in budgets) and not task.unfinished
    dearer = len(budgets) > 1 or (by_steps and costs and max(costs) > COST_TOLERANCE * min(costs))
    unequal = ["numbers of trials"] * (len(trials) > 1) + ["oracle costs"] * bool(dearer)
    if unequal:
        yield f"The methods had different {' and '.join(unequal)}, so this is not a like-for-like comparison."
    openings = {each: each.sweep.test_openings().get(each.group, 0) for each in task.winners}
    if again := [f"{count} times for {each.title}" for each, count in openings.items() if count > 1]:
        yield f"Test was opened {_joined(again, None)}, so the later choices may have been led by it."


def _limits(tasks: Sequence[Contest]) -> Iterator[str]:
    scored = [task for task in tasks if task.scored]
    finished = [each for task in scored for each in task.winners if each.finished]
    seeds = sorted({max((len(each.finished) for each in task.winners), default=0) for task in scored} - {0})
    if any(not task.scored and task.by_criterion for task in tasks):
        where = f" of {_joined([task.name for task in tasks if not task.scored])}" * (len(tasks) > 1)
        yield f"The figures{where} are those that chose the winners, so they flatter, and prove no lead."
    if not seeds:
        return
    if seeds == [1]:
        yield "One seed cannot tell a lead from noise: use --seeds 3 or more."
    elif all(each.deterministic for each in finished):
        yield "Every seed gave the same result, so the differences are exact for the settings found."
    else:
        counts = " to ".join(map(str, dict.fromkeys((seeds[0], seeds[-1]))))
        yield (
            f"“Clearly” means at 95% confidence, paired over {counts} seeds and corrected for the number of "
            "comparisons. Methods that cannot be told apart may still differ: more seeds would show it."
        )
    yield (
        "Each method was searched only once, so the intervals leave out the luck of that search, "
        "as well as that of the test set and of the choice of task."
    )


def _named_score(task: Contest, value: float | None) -> str:
    return f"{task.display.title(task.measure).removesuffix(' (%)')} {_shown(task, value)}"


def _shown(task: Contest, value: float | None) -> str:
    return number(value, 3).text + "%" * task.display.score(task.measure).per_cent


def _with_scores(task: Contest, standings: Sequence[Standing]) -> str:
    return _joined([f"{each.title} at {_shown(task, each.value)}" for each in standings])


def _some(some: Sequence[Contender], of: int) -> str:
    return "every method" if len(some) == of > 2 else _listed(some)


def _listed(methods: Iterable[Standing | Contender], most: int | None = _MOST_NAMES) -> str:
    return _joined([each.title for each in methods], most)


def _joined(texts: Sequence[str], most: int | None = _MOST_NAMES) -> str:
    if most and len(texts) > most:
        texts = [*texts[: most - 1], f"{len(texts) - most + 1} others"]
    return " and ".join(filter(None, (", ".join(texts[:-1]), *texts[-1:])))


def _is(some: Sequence[object]) -> str:
    return "is" if len(some) == 1 else "are"


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"
