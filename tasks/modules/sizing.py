"""How much memory a pack takes, from the activations of one small batch and the method's forecast."""

from typing import TYPE_CHECKING

from bisweep.methods import Settings
from bisweep.tasks.modules.learner import Draws
from bisweep.tasks.modules.randomness import CPU
from bisweep.tasks.modules.workbench import workbench

if TYPE_CHECKING:
    from bisweep.tasks.modules.task import ModuleTask

#: Copies of v and θ that a step holds: the method's variables, their updates and the gradients.
STATE_COPIES = 12
#: The graph of a gradient, with its own backward pass, takes about so many times the activations.
CURVED = 3
LARGEST_PACK, PACK_BYTES = 16, 2**29


def pack_bytes(task: "ModuleTask", method: Settings, rows: int) -> int:
    frozen = workbench(task, 0, CPU).networks.frozen()
    return sum(each.numel() * each.element_size() for each in frozen) + rows * _bytes_each(task, method)


def pack_size(task: "ModuleTask", method: Settings) -> int:
    """A large network keeps a device busy alone, so packing it would only cost memory."""
    return max(1, min(LARGEST_PACK, PACK_BYTES // _bytes_each(task, method)))


def _bytes_each(task: "ModuleTask", method: Settings) -> int:
    bench = workbench(task, 0, CPU)
    sizes = bench.reader.rows("val1"), bench.reader.rows("train")
    forecast = next(Draws(task, method, 0, ("val1", "train"), sizes).forecasts(0))
    drawn = (sizes[role == "inner"] if chosen is None else len(chosen) for role, chosen in forecast.draws)
    rows = max(drawn, default=sizes[1])
    curved = sum(bool(needs.products) for needs in forecast.needs["inner"])
    # Only a method that goes back over its path, as ITD does, holds several graphs. It uses one batch.
    holds_all = rows <= task.chunk_rows and len(forecast.draws) <= 2
    graphs = 1 + CURVED * (curved if holds_all else min(curved, 2))
    entries = sum(each.numel() for each in bench.networks.trainable.tensors)
    state = (STATE_COPIES + 2 * curved) * entries * bench.networks.dtype.itemsize
    return int(state + graphs * bench.bytes_per_row * min(rows, task.chunk_rows))
