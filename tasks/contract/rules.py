"""What the checks of methods and of tasks share."""

import inspect
import io
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import torch
from torch import Tensor

from bisweep.methods import Settings, UsageError
from bisweep.tasks.base import Learner, Scores


def check_packing(
    cls: type,
    start: Callable[[Sequence[Settings]], Learner],
    read: Callable[[Any], Scores],
    rows: Sequence[Settings],
    steps: int,
    tolerance: float,
) -> None:
    with rule(cls, "draw all randomness from the seed (in a method, from state.generator())"):
        together = read(advance(start(rows), steps))
        require_close(read(advance(start(rows), steps)), together, tolerance)
    with rule(cls, "give each row of a pack what it would get alone (reduce with dot, or over dim=1)"):
        for index, row in enumerate(rows):
            require_close(read(advance(start([row]), steps)), rows_of(together, [index]), tolerance)
    with rule(cls, "go on from saved rows in a new pack as if undisturbed (keep everything in the state)"):
        first, order, file = advance(start(rows), steps // 2), [2, 0], io.BytesIO()
        torch.save([first.save(index) for index in order], file)
        second = start([rows[index] for index in order])
        second.load(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
        require_close(read(advance(second, steps - steps // 2)), rows_of(together, order), tolerance)


def variations(first: Settings) -> list[Settings]:
    """Three configurations that differ in every float setting whose limits allow it."""
    rows = [first]
    for factor in (0.8, 0.6):
        values = first.values()
        for name in values.keys() - first.shared_values().keys():
            with suppress(UsageError):
                values[name] = first.spec(name).check(factor * float(values[name]) or 1 - factor)
        rows.append(first.create(values))
    return rows


@contextmanager
def rule(cls: type, rule: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        explains_itself = isinstance(error, AssertionError | UsageError)
        cause = error if explains_itself else f"{type(error).__name__}: {error}"
        raise AssertionError(f"{cls.__name__} must {rule}: {cause}") from error


def advance(learner: Any, steps: int) -> Any:
    for _ in range(steps):
        learner.advance()
    return learner


def rows_of(scores: Scores, rows: list[int]) -> Scores:
    return {name: tensor[rows] for name, tensor in scores.items()}


def require(holds: bool, otherwise: str) -> None:
    if not holds:
        raise AssertionError(otherwise)


def require_fields(cls: type) -> None:
    undecorated = inspect.get_annotations(cls) and "__dataclass_fields__" not in vars(cls)
    require(not undecorated, "it lacks @dataclass(frozen=True), so its settings would be ignored")


def require_scores(scores: Mapping[str, Tensor], rows: int) -> None:
    for name, score in scores.items():
        require(score.shape == (rows,), f"{name} has shape {tuple(score.shape)}, not ({rows},)")


def require_close(found: Scores, expected: Scores, tolerance: float) -> None:
    for name, tensor in expected.items():
        close = torch.allclose(found[name], tensor, rtol=tolerance, atol=tolerance / 100, equal_nan=True)
        require(close, f"{name} differs by {float((found[name].double() - tensor.double()).abs().max()):.3g}")
