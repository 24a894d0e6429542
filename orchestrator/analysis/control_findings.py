"""What the controls show: whether v was learned, and whether a bilevel method was needed."""

import math
import statistics
from collections.abc import Iterator, Mapping, Sequence

from bisweep.orchestrator.analysis.caveats import COST_TOLERANCE
from bisweep.orchestrator.analysis.comparison import TaskComparison
from bisweep.orchestrator.analysis.method_result import MethodResult
from bisweep.orchestrator.analysis.statistics import Difference
from bisweep.orchestrator.analysis.wording import counted, digits, joined
from bisweep.orchestrator.model.run import BLACK_BOX, FROZEN_V

_NEGLIGIBLE = 1e-3
_DOUBT = ", though that could be noise"


def score_of(task: TaskComparison, value: float | None) -> str:
    """A value of the ranking's score, as a sentence gives it."""
    return digits(value or 0.0, 3) + ("%" if task.display.score(task.measure).per_cent else "")


def control_findings(task: TaskComparison) -> Iterator[str]:
    methods = [winner for winner in task.contestants if task.scored and task.scores(winner)]
    controls = [control for control in task.controls if methods and task.scores(control)]
    references = {control.name: control for control in controls if control.name in (FROZEN_V, BLACK_BOX)}
    if frozen := references.get(FROZEN_V):
        found = task.differences([(method, frozen) for method in methods])
        yield f"With v left at its start, the score is {_mean(task, frozen)}."
        yield from _gains(task, {method: difference for (method, _), difference in found.items()})
    else:
        yield from _frozen_twins(task, methods)
    if black_box := references.get(BLACK_BOX):
        yield _black_box(task, methods, black_box, frozen)
    if plain := [control for control in controls if control.name not in (*references, *task.display.oracles)]:
        yield from _plain_controls(task, methods, plain)


def _frozen_twins(task: TaskComparison, methods: Sequence[MethodResult]) -> Iterator[str]:
    """Set each winner against its own settings with v frozen, unless those do harm and flatter any v."""
    twins = {
        method: twin
        for method in methods
        if (twin := task.frozen.get(method.name)) and twin.by_seed(task.measure)
    }
    broken = [method for method, twin in twins.items() if _ends_worse_than_it_starts(task, twin)]
    pairs = [(method, twin) for method, twin in twins.items() if method not in broken]
    if found := task.differences(pairs, by_seed=True):
        yield f"With v frozen, {pairs[0][0].title}'s settings score {_mean(task, pairs[0][1])}."
        yield from _gains(task, {method: difference for (method, _), difference in found.items()})
    if broken:
        yield f"With v frozen, the settings for {_listed(broken)} do harm, so that control shows nothing."


def _ends_worse_than_it_starts(task: TaskComparison, twin: MethodResult) -> bool:
    criterion = task.spec.criterion.without_retraining()
    starts = [(run.start, criterion.of(run)) for run in twin.finished if run.start is not None]
    return sum(criterion.sign * (end - start) - 0.1 * abs(start) for start, end in starts) > 0


def _gains(task: TaskComparison, differences: Mapping[MethodResult, Difference | None]) -> Iterator[str]:
    known = {method: difference for method, difference in differences.items() if difference}
    # A gain in a digit that no table shows is none.
    better = [
        method
        for method, gain in known.items()
        if task.is_better(gain)
        and abs(gain.mean) > _NEGLIGIBLE * abs(statistics.fmean(task.scores(method).values()))
    ]
    helped = [method for method in better if known[method].significant]
    unclear = [method for method in better if method not in helped]
    no_better = [method for method in known if method not in better]
    subject = "the settings found for " if not task.is_tested else ""
    if helped:
        yield (
            "Learning v clearly helps "
            f"{subject}{'every method' if len(helped) == len(task.winners) > 2 else _listed(helped)}."
        )
    if unclear:
        yield f"The gain of {_listed(unclear)} from learning v could be noise."
    if no_better:
        yield f"The v of {_listed(no_better)} does no better than a frozen one."


def _black_box(
    task: TaskComparison, methods: Sequence[MethodResult], control: MethodResult, frozen: MethodResult | None
) -> str:
    # All are tested, since the best is known only after looking.
    difference = task.differences([(method, control) for method in methods])[methods[0], control]
    # Its first round of candidates is tried even if that costs more than it may spend.
    run = control.finished[0]
    share = (run.metrics.get("oracle_cost") or 0.0) / float(run.settings.get("passes", math.inf))
    passes = f"{digits(share, 2)} times" if share > COST_TOLERANCE else "at most"
    opening = (
        f"A black-box search of v, with {passes} the passes of one search, scores {_mean(task, control)}"
    )
    best = methods[0].title if task.is_tested else f"the settings found for {methods[0].title}"
    if not (difference and difference.significant):
        if frozen and task.is_better(difference) and _is_nearer(task, control, frozen, than=methods[0]):
            return f"{opening}, worse than {best}{_DOUBT}."
        return f"{opening}, which cannot be told apart from {best}: a bilevel method may not be needed here."
    if task.is_better(difference):
        return f"{opening}, clearly worse than {best}."
    return f"{opening}, clearly better than {best}: no bilevel method is needed here."


def _is_nearer(task: TaskComparison, result: MethodResult, other: MethodResult, than: MethodResult) -> bool:
    own, near, far = (statistics.fmean(task.scores(each).values()) for each in (result, other, than))
    return abs(own - near) < abs(own - far)


def _plain_controls(
    task: TaskComparison, methods: Sequence[MethodResult], plain: Sequence[MethodResult]
) -> Iterator[str]:
    means = {control: score.mean for control in plain if (score := task.estimate(control))}
    control = (max if task.higher_is_better(task.measure) else min)(means, key=means.__getitem__)
    found = task.differences([(rival, method) for rival in plain for method in methods])
    beaten = [method for method in methods if task.is_better(found[control, method])]
    deciding = methods if beaten == methods else [next(method for method in methods if method not in beaten)]
    is_clear = all((difference := found[control, method]) and difference.significant for method in deciding)
    named, seeds = f"“{control.title}” ({_mean(task, control)})", len(task.scores(control))
    # The means in the tables are then over different seeds, and may lie the other way round.
    scope = f" on the control's {counted(seeds, 'seed')}" if seeds < len(task.scores(deciding[0])) else ""
    ending = scope + ("" if is_clear else _DOUBT)
    if beaten == methods:
        yield f"A plain control, {named}, beats every method{ending}."
    else:
        yield f"The best plain control, {named}, scores worse than {deciding[0].title}{ending}."


def _mean(task: TaskComparison, result: MethodResult) -> str:
    score = task.estimate(result)
    return score_of(task, score and score.mean)


def _listed(methods: Sequence[MethodResult]) -> str:
    return joined([method.title for method in methods])
