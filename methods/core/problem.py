"""All that a method sees: f, g and how v may move."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from torch import Tensor

from bisweep.methods.core.functions import UserFunction, lift_objective, lift_parts, lift_projection
from bisweep.methods.core.objective import Objective
from bisweep.methods.core.proximal import Box
from bisweep.methods.core.rowwise import PerRow, sub_scaled
from bisweep.methods.core.scattered import is_scattered
from bisweep.methods.core.shapes import Shape
from bisweep.settings import Spec

#: The optional parts of a problem.
PARTS = ("penalty", "prox", "constraints", "start", "rates")
Prox = Callable[[Tensor, Tensor, PerRow], Tensor]


def _unchanged(tensor: Tensor) -> Tensor:
    return tensor


@dataclass(frozen=True)
class Problem:
    """Minimise `outer` (f) over v and θ, where θ must minimise `inner` (g).

    The optional parts, from `penalty` on, are differentiable functions of a pack's flat v and θ.
    """

    outer: Objective
    inner: Objective
    #: Maps a pack's v back into the feasible set.
    project: Callable[[Tensor], Tensor] = _unchanged
    #: Applied to the direction of every outer step, for instance to clip it.
    condition: Callable[[Tensor], Tensor] = _unchanged
    #: h(v, θ), `[P, 1]`: the part of the inner objective that is not smooth.
    penalty: Callable[[Tensor, Tensor], Tensor] | None = None
    #: (v, θ, step) → the x that minimises step · h(v, x) + ½‖x − θ‖². With no penalty, a projection.
    prox: Prox | None = None
    #: c(v, θ), `[P, k]`, which the inner problem holds at or below 0.
    constraints: Callable[[Tensor, Tensor], Tensor] | None = None
    #: v → the θ from which training starts in every outer step.
    start: Callable[[Tensor], Tensor] | None = None
    #: (v, k) → `[P, 1]`, a factor on the step size of inner step k, counted from 0.
    rates: Callable[[Tensor, int], Tensor] | None = None
    _with_shapes: Callable[[Shape, Shape], "Problem"] | None = None

    @staticmethod
    def from_functions(
        outer: Callable[..., Tensor],
        inner: Callable[..., Tensor],
        project: Callable[[Any], Any] | None = None,
        *,
        outer_rows: int | None = None,
        inner_rows: int | None = None,
        penalty: Callable[[Any, Any], Tensor] | None = None,
        prox: Callable[..., Any] | None = None,
        constraints: Callable[[Any, Any], Any] | None = None,
        start: Callable[[Any], Any] | None = None,
        rates: Callable[[Any, int], Any] | None = None,
    ) -> "Problem":
        """A problem made of ordinary PyTorch functions of one configuration.

        Args:
            outer: f, as `(v, theta) -> scalar`.
            inner: g, likewise.
            project: Maps v back into its feasible set.
            outer_rows: f's number of data rows, to let methods draw batches. f is then called as
                `(v, theta, rows)`, and should average over `data[rows]`.
            inner_rows: The same for g.
            penalty: `(v, theta) -> scalar`, the part of the inner objective that is not smooth.
            prox: `(v, theta, step) -> theta`, the penalty's proximal map; alone, a projection of θ.
            constraints: `(v, theta) -> vector`, which the inner problem holds at or below 0.
            start: `v -> theta`, from which training starts in every outer step.
            rates: `(v, k) -> scalar`, a factor on the step size of inner step k, counted from 0.
        """
        parts = dict(zip(PARTS, (penalty, prox, constraints, start, rates), strict=True))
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
                **lift_parts(parts, *shapes),
                _with_shapes=with_shapes,
            )

        return with_shapes((-1,), (-1,))

    def shaped(self, v_shape: Shape, theta_shape: Shape) -> "Problem":
        """This problem, with a user's functions receiving v and θ in these shapes rather than flat."""
        if self._with_shapes is None:
            return self
        return replace(self._with_shapes(v_shape, theta_shape), condition=self.condition)

    def with_objectives(self, outer: Objective, inner: Objective) -> "Problem":
        """This problem with another f and g."""
        # Several times quicker than `dataclasses.replace`, which a replayed step would feel.
        problem = object.__new__(type(self))
        vars(problem).update(vars(self), outer=outer, inner=inner)
        return problem

    def parts(self) -> list[str]:
        """The names of the optional parts that this problem has."""
        return [name for name in PARTS if getattr(self, name) is not None]

    def proximal(self, v: Tensor, theta: Tensor, step: PerRow) -> Tensor:
        """The prox of θ after a step of this size; θ itself if the problem has no prox."""
        return theta if self.prox is None else self.prox(v, theta, step)

    def violation(self, v: Tensor, theta: Tensor) -> dict[str, Tensor]:
        """The score `violation`, `[P, 1]`: the most by which a constraint is above 0. Empty with none."""
        if self.constraints is None:
            return {}
        return {"violation": self.constraints(v, theta).amax(dim=1, keepdim=True).relu()}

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
