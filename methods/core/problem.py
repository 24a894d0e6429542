"""All that a method sees: f, g and how v may move."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from bisweep.methods.core.functions import UserFunction, lift_objective, lift_projection
from bisweep.methods.core.objective import Objective
from bisweep.methods.core.rowwise import PerRow, sub_scaled
from bisweep.methods.core.scattered import is_scattered
from bisweep.methods.core.shapes import Shape
from bisweep.settings import Spec


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Box:
    """The projection that holds every entry between `low` and `high`. Steps are quicker for knowing that."""

    low: float
    high: float

    def __call__(self, v: Tensor) -> Tensor:
        return v.clamp(self.low, self.high)


@dataclass(frozen=True)
class Problem:
    """Minimise `outer` (f) over v and θ, where θ must minimise `inner` (g)."""

    outer: Objective
    inner: Objective
    #: Maps a pack's v back into the feasible set.
    project: Callable[[Tensor], Tensor] = _unchanged
    #: Applied to the direction of every outer step, for instance to clip it.
    condition: Callable[[Tensor], Tensor] = _unchanged
    _with_shapes: Callable[[Shape, Shape], "Problem"] | None = None

    @staticmethod
    def from_functions(
        outer: Callable[..., Tensor],
        inner: Callable[..., Tensor],
        project: Callable[[Any], Any] | None = None,
        *,
        outer_rows: int | None = None,
        inner_rows: int | None = None,
    ) -> "Problem":
        """From ordinary PyTorch functions of one configuration.

        Args:
            outer: f, as `(v, theta) -> scalar`.
            inner: g, likewise.
            project: Maps v back into its feasible set.
            outer_rows: f's number of data rows, to let methods draw batches. f is then called as
                `(v, theta, rows)`, and should average over `data[rows]`.
            inner_rows: The same for g.
        """

        outer_rows, inner_rows = (
            None if rows is None else int(Spec(name, int, None, bounds={"at_least": 1}).check(rows))
            for name, rows in (("outer_rows", outer_rows), ("inner_rows", inner_rows))
        )

        def with_shapes(v_shape: Shape, theta_shape: Shape) -> Problem:
            shapes = (v_shape, theta_shape)
            return Problem(
                lift_objective(UserFunction("outer function", outer), outer_rows, *shapes),
                lift_objective(UserFunction("inner function", inner), inner_rows, *shapes),
                lift_projection(UserFunction("projection", project), v_shape) if project else _unchanged,
                _with_shapes=with_shapes,
            )

        return with_shapes((-1,), (-1,))

    def shaped(self, v_shape: Shape, theta_shape: Shape) -> "Problem":
        """This problem, with a user's functions receiving v and θ in these shapes rather than flat."""
        if self._with_shapes is None:
            return self
        return replace(self._with_shapes(v_shape, theta_shape), condition=self.condition)

    def moved(self, v: Tensor, rate: PerRow, direction: Tensor) -> Tensor:
        """project(v − rate · direction)."""
        box = self.project
        if not isinstance(box, Box):
            return self.project(sub_scaled(v, rate, direction))
        if not is_scattered(direction):
            return sub_scaled(v, rate, direction).clamp_(box.low, box.high)
        touched = self.moved(v.index_select(1, direction.columns), rate, direction.entries)
        return box(v).index_copy_(1, direction.columns, touched)

    def with_v_frozen(self, v: Tensor) -> "Problem":
        """This problem with v held at `v`, whatever a method does."""
        return replace(self, project=lambda moved: v.expand_as(moved), _with_shapes=None)
