import math
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from bisweep.errors import UsageError
from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.method import METHODS
from bisweep.methods.core.objective import Objective
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import sub_scaled
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod
from bisweep.settings import inherited

#: The most that one configuration's tables may take, in bytes.
TABLE_LIMIT = 2 * 2**30


@METHODS.register("saba")
@dataclass(frozen=True)
class Saba(StochasticMethod):
    """SOBA with SAGA's variance reduction and constant steps (Dagréou, Ablin, Vaiter, Moreau, 2022).

    The rows are cut into fixed batches. Each of g_θ, H u, J u, f_θ and f_v has a table of its last value on
    every batch, and is estimated as: its value on this batch − the batch's entry + the table's mean.
    """

    title = "SABA"

    # A narrow span, since the tables grow as the batches shrink.
    batch_size: int = inherited(StochasticMethod, "batch_size", 64, span=4)

    def table_entries(self, inner_rows: int, outer_rows: int, v_size: int, theta_size: int) -> int:
        """The numbers that one configuration's tables hold once every batch has been seen."""
        inner, outer = (self._batches(rows) + 1 for rows in (inner_rows, outer_rows))
        return inner * (2 * theta_size + v_size) + outer * (theta_size + v_size)

    def footprint(self, sizes: Sizes) -> Footprint:
        usual = super().footprint(sizes)
        tables = self.table_entries(sizes.inner_rows, sizes.outer_rows, sizes.v, sizes.theta)
        return replace(usual, numbers=usual.numbers + tables)

    def init(self, problem: Problem, state: State) -> State:
        sizes = (problem.inner.rows, problem.outer.rows, state.v.shape[1], state.theta.shape[1])
        needed = self.table_entries(*sizes) * state.theta.element_size()
        if needed > TABLE_LIMIT:
            raise UsageError(
                f"saba's tables would take {needed / 2**30:.1f} GiB a configuration at batch_size "
                f"{self.batch_size}, and the limit is {TABLE_LIMIT / 2**30:g} GiB: raise batch_size"
            )
        return state.update(u=torch.zeros_like(state.theta))

    def step(self, problem: Problem, state: State) -> State:
        v, theta, u, generator = state.v, state.theta, state["u"], state.generator()
        f_batch, g_batch = self._draw(problem.outer, generator), self._draw(problem.inner, generator)
        f, g = f_batch.objective.at(v, theta), g_batch.objective.at(v, theta)

        tables = dict(state.memory)
        g_theta = g_batch.saga(tables, "g_theta", g.grad_theta)
        d_u = g_batch.saga(tables, "hvp", g.hvp(u)) + f_batch.saga(tables, "f_theta", f.grad_theta)
        d_v = g_batch.saga(tables, "mixed", g.mixed(u)) + f_batch.saga(tables, "f_v", f.grad_v)

        theta, u = self.move_theta(theta, g_theta), sub_scaled(u, self.inner_lr, d_u)
        return self.move_v(problem, state.update(**{**tables, "theta": theta, "u": u}), d_v)

    def _batches(self, rows: int) -> int:
        return math.ceil(rows / self.batch_size)

    def _draw(self, objective: Objective, generator: torch.Generator) -> "_Batch":
        count = self._batches(objective.rows)
        index = int(torch.randint(count, (), generator=generator))
        # Strided, so that data sorted by class still gives mixed batches.
        rows = torch.arange(index, objective.rows, count)
        batch = objective.batch(rows) if count > 1 else objective
        return _Batch(batch, index, count, len(rows) / objective.rows)


@dataclass(frozen=True)
class _Batch:
    objective: Objective
    index: int
    count: int
    #: Its fraction of the rows. Batches may differ in size by one.
    share: float

    def saga(self, tables: dict[str, Tensor], name: str, value: Tensor) -> Tensor:
        """The estimate from `value`, which takes its place in `tables`.

        Each entry is a tensor of its own, so that a step does not copy the table. One not yet written is 0.
        """
        entry, mean = f"{name}_{self.index}", tables.get(f"{name}_mean", 0.0)
        change = value - tables.get(entry, 0.0)
        tables[entry], tables[f"{name}_mean"] = value, mean + self.share * change
        return mean + self.share * self.count * change
