"""How much memory a pack takes, from the activations of one small batch and the method's footprint."""

from typing import TYPE_CHECKING

from bisweep.methods import Settings, StochasticMethod
from bisweep.methods.core.footprint import Sizes
from bisweep.methods.core.method import footprint_of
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
    networks, reader = bench.networks, bench.reader
    sizes = Sizes(reader.rows("train"), reader.rows("val1"), sum(networks.v.sizes), sum(networks.theta.sizes))
    footprint = footprint_of(method, sizes)
    rows = footprint.rows
    if task.step_rows and (task.paired_rows or not isinstance(method, StochasticMethod)):
        rows = min(rows, task.step_rows)
    # Points that span several chunks keep no graph.
    graphs = 1 + footprint.points * (rows <= task.chunk_rows)
    numbers = (STATE_COPIES + 2 * footprint.points) * (sizes.v + sizes.theta) + footprint.numbers
    activations = CURVED * graphs * bench.bytes_per_row * min(rows, task.chunk_rows)
    return int(numbers * networks.dtype.itemsize + activations)
