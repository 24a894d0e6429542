"""Averages the chunks of a batch, and finds out whether that gives what the whole batch would."""

import warnings
from collections.abc import Callable, Mapping

import torch
from torch import Tensor

from bisweep.errors import ObjectiveError
from bisweep.tasks.modules.batches import Reader, Request
from bisweep.tasks.modules.graph import Chunk
from bisweep.tasks.modules.memory import Activations
from bisweep.tasks.modules.parameters import Networks

#: By name, a mean and what it counts for: its rows, or a weight for each configuration.
Means = Mapping[str, tuple[Tensor, Tensor | int]]

#: More rows than `chunk_rows` pass at once if they take at most the first number of bytes. Where chunks would
#: give a wrong result, they may take the second.
SPARE_BYTES, MOST_BYTES = 2**29, 2**31
#: In chunks of two, so few rows show most faults clearly. A rare class shows only among many.
FEW_ROWS, MANY_ROWS = 16, 8192
#: Relative errors that pass. A gradient's is larger, since rounding may carry a ReLU across its kink.
VALUE_TOLERANCE, GRADIENT_TOLERANCE, HALF_PRECISION_TOLERANCE = 1e-4, 3e-3, 3e-2
#: A random result may be off by the factor times its largest change over the repeats.
REPEATS, NOISE_FACTOR = 6, 5


class Average:
    """The weighted mean of the chunks' means, by name."""

    def __init__(self) -> None:
        self._sums: dict[str, tuple[Tensor, Tensor | int]] = {}

    def add(self, means: Means) -> None:
        for name, (mean, weight) in means.items():
            if isinstance(weight, Tensor):
                weight = weight.view([*weight.shape, *[1] * (mean.dim() - weight.dim())])
                part = torch.where(weight == 0, 0, mean * weight)  # a mean over nothing is NaN
            else:
                part = mean * weight
            total, weights = self._sums.get(name, (None, 0))
            self._sums[name] = part if total is None else total + part, weights + weight

    def result(self) -> dict[str, Tensor]:
        return {name: total / weights for name, (total, weights) in self._sums.items()}


def chunks_agree(
    evaluate: Callable[[Chunk], Means],
    reader: Reader,
    networks: Networks,
    request: Request,
    chunk_rows: int,
    counts_rows: bool = False,
) -> bool:
    """Whether `evaluate` gives the same of the request's rows in chunks as it does of them whole.

    With `counts_rows`, one row among many may differ, as a tie that rounding breaks does in an accuracy.
    """
    rows = len(request.rows)
    count = max(2, -(-rows // chunk_rows))
    parts = [slice(None), *(slice(index, None, count) for index in range(count))]
    whole, *chunks = (
        Chunk(reader.on_device(batch), len(request.rows[part]), key=0)
        for batch, part in zip(reader.read_parts(request, parts), parts, strict=True)
    )
    has_half_weights = any(x.element_size() == 2 for x in networks.both.parameters())
    is_half = has_half_weights or reader.task.precision != "float32"
    slack = 1.01 / rows if counts_rows and (is_half or rows > FEW_ROWS) else 1e-7

    def of_whole(key: int) -> dict[str, Tensor]:
        means = evaluate(Chunk(whole.batch, rows, key))
        return {name: mean for name, (mean, weight) in means.items() if weight}

    def excess(found: Tensor, expected: Tensor) -> float:
        tolerance = GRADIENT_TOLERANCE if expected.dim() else VALUE_TOLERANCE
        allowed = (HALF_PRECISION_TOLERANCE if is_half else tolerance) * expected.norm() + slack
        return float(((found - expected).norm() - allowed).nan_to_num(torch.inf, torch.inf))

    average = Average()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            expected = of_whole(0)
            for chunk in chunks:
                average.add(evaluate(chunk))
    except ObjectiveError:  # such as an AUROC of one class
        return False
    found = average.result()
    misses = {
        name: excess(found[name], mean) if name in found else torch.inf for name, mean in expected.items()
    }
    for key in range(1, REPEATS + 1):
        if not (misses := {name: miss for name, miss in misses.items() if miss > 0}):
            return True
        again = of_whole(key)
        noise = {name: float((again.get(name, 0) - expected[name]).norm().nan_to_num(0)) for name in misses}
        if not all(noise.values()):
            return False
        misses = {name: miss for name, miss in misses.items() if miss > NOISE_FACTOR * noise[name]}
    return not misses


def check_size(label: str, rows: int, activations: Activations, remedy: str) -> None:
    """Raises if so many rows, which must pass at once, would take too much memory."""
    if activations.of(rows) > MOST_BYTES:
        raise ObjectiveError(
            f"{label} is no plain mean over rows, so chunks of task.chunk_rows would change it. All {rows} "
            f"rows at once would take about {activations.of(rows) / 2**30:.3g} GiB, and the limit is "
            f"{MOST_BYTES / 2**30:.3g}. {remedy} Where there is room for them, set task.chunk_rows={rows}."
        )
