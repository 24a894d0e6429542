"""Records what a user's task and methods compute on small fixed inputs.

No list of sources is complete: code may read a file, an environment variable or a mutated object. Whatever
it reads shows in these figures, which are compared within the rounding that another processor brings.
"""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stdout, suppress
from typing import Any

import torch
from torch import Tensor

from bisweep.methods import Method, Problem, Settings, solve
from bisweep.methods.core.problem import PARTS
from bisweep.orchestrator.model.evidence import START_SCORE, Evidence, agree
from bisweep.orchestrator.model.run import finite
from bisweep.registry import is_built_in
from bisweep.tasks import BilevelLearner, Learner, ModuleTask, Pack, Scores, Task
from bisweep.watchdog import Stalled, Watchdog

#: A method is probed in float64, and only as far as a nudge of 1e-13 grows to less than the second.
METHOD_TOLERANCE, STABLE = 1e-6, 1e-9
#: A `ModuleTask` is probed on this many rows, since its `inputs` cover the rest.
SAMPLE_ROWS = 64
#: A model too large for the driver's cores is probed only as far as it gets in this time.
TASK_SECONDS = 60
METHOD_STEPS = 10
#: A step on the small problem that takes this long is taken to hang.
METHOD_SECONDS = 20

Figures = list[float | None]


def task_evidence(task: Task, method: Settings, *, test: bool) -> Evidence:
    """What the task reads in the search, or on test; and for a user's task, what it computes from that.

    `method` is any that the task can build a learner for. It takes no step.
    """
    # A task of 0.2.0 may have a setting named `inputs`, which hides the member.
    inputs = next(member for kind in type(task).__mro__ if callable(member := vars(kind).get("inputs")))
    found: Evidence = dict(inputs(task, test))
    if is_built_in(type(task)):
        return found
    with suppress(Stalled), _quietly(), Watchdog(TASK_SECONDS).watching():
        learner = task.learner(Pack([method], final=test))
        if not test:
            with suppress(Exception):
                found |= _objectives(task, learner)
        if not task.is_stream:
            found |= _named_scores(task.test(learner) if test else task.validate(learner))
    return found


def method_probe(method: Settings, steps: int) -> dict[str, Any]:
    """A method's first iterates on a small problem, for as long as they do not amplify rounding."""
    path, nudged = (_iterates(method, min(steps, METHOD_STEPS), nudge) or [] for nudge in (0.0, 1e-13))
    stable = 0
    while stable < min(len(path), len(nudged)) and agree(path[stable], nudged[stable], STABLE):
        stable += 1
    return {"settings": method.values(), "iterates": path[:stable]}


def repeats_probe(kind: type[Settings], probe: Mapping[str, Any]) -> bool:
    """Whether the method still computes what `method_probe` recorded."""
    settings = {name: value for name, value in probe["settings"].items() if name in kind.specs()}
    stored = probe["iterates"]
    now = _iterates(kind.create(settings), len(stored), 0.0) or [] if stored else []
    return len(now) == len(stored) and all(
        agree(*pair, METHOD_TOLERANCE) for pair in zip(stored, now, strict=True)
    )


def returns_from_its_steps(method: Settings) -> bool:
    """Whether a method's first steps neither hang nor exit."""
    return is_built_in(type(method)) or _iterates(method, 3, 0.0) is not None


def _iterates(method: Settings, steps: int, nudge: float) -> list[Figures] | None:
    """v and θ after each step, as far as the method gets; None if it hangs or exits."""
    generator = torch.Generator().manual_seed(0)
    x, y = torch.rand(2, 200, 4, generator=generator, dtype=torch.float64) - 0.4
    problem = Problem.from_functions(
        lambda v, theta, rows: (y[rows] @ theta - 1).square().mean() + v.square().sum() / 100,
        lambda v, theta, rows: (x[rows] @ theta - y[rows] @ v).square().mean() + theta.square().sum() / 10,
        outer_rows=len(y),
        inner_rows=len(x),
    )
    points = [torch.cat([x[0], y[0]]) * (1 + nudge)]
    watchdog = Watchdog(METHOD_SECONDS)

    def record(reached: Any) -> None:
        points.append(torch.cat([reached.v, reached.theta]))
        watchdog.begin("step")

    try:
        with _quietly(), watchdog.watching():
            if isinstance(method, Method):
                solve(method, problem, points[0][:4], points[0][4:], steps=steps, callback=record)
    except (SystemExit, Stalled):
        return None
    return [_figures(point) for point in points[1:]]


def _objectives(task: Task, learner: Learner) -> Iterator[tuple[str, Figures]]:
    """f, g and the optional parts away from the start, where a penalty or a weight may have no effect."""
    if not isinstance(learner, BilevelLearner):
        return
    problem, state = learner.unmetered, learner.state
    v, theta = problem.project(state.v + _pattern(state.v) / 100), state.theta + _pattern(state.theta) / 100
    yield "its starting point", _summary(state.v) + _summary(state.theta)
    yield "its projection", _summary(problem.project(state.v + 1000 * _pattern(state.v)))
    for name, objective in (("f", problem.outer), ("g", problem.inner)):
        if isinstance(task, ModuleTask):
            objective = objective.sample(SAMPLE_ROWS, torch.Generator().manual_seed(0))
        point = objective.at(v, theta)
        yield f"the value of {name}", _figures(point.value)
        yield f"the gradient of {name}", _summary(point.grad_theta) + _summary(point.grad_v)
    yield "which optional parts it has", [float(name in problem.parts()) for name in PARTS]
    calls: dict[str, list[tuple[Any, ...]]] = {
        "prox": [(v, theta, 0.01), (v, theta + 1000 * _pattern(theta), 0.01)],
        "start": [(v,)],
        "rates": [(v, 0), (v, 1)],
    }
    for name in problem.parts():
        for number, arguments in enumerate(calls.get(name, [(v, theta)])):
            again = " at a second point" if number else ""
            yield f"its {name}{again}", _summary(getattr(problem, name)(*arguments).detach())


def _named_scores(scores: Scores) -> Evidence:
    # One row near a boundary can tip a count on another processor, so a loss is preferred.
    smooth = {key: score for key, score in scores.items() if "loss" in key} or scores
    return {START_SCORE.format(key): _figures(score) for key, score in smooth.items()}


def _pattern(like: Tensor) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(-1, 2, like.shape, generator=generator, dtype=torch.int8).to(like)


def _summary(tensor: Tensor) -> Figures:
    tensor = tensor.to_dense()
    return _figures(torch.stack([tensor.norm(dtype=torch.float64), (tensor * _pattern(tensor)).sum()]))


def _figures(tensor: Tensor) -> Figures:
    return [finite(number) for number in tensor.detach().double().flatten().tolist()]


@contextmanager
def _quietly() -> Iterator[None]:
    """Keep what could be computed. Code may need another device, and training names any fault."""
    with suppress(Exception), redirect_stdout(io.StringIO()), torch.random.fork_rng(devices=[]):
        yield
