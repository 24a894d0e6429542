"""The axes of the space `auto`, which follow from each setting's own declaration and its default."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from bisweep.errors import UsageError
from bisweep.search_spaces.axes import Axis, Choices, Range, tidy
from bisweep.settings import Settings, Spec

STEP_SIZE_SPAN = 1000.0
#: For a float that declares nothing, and whose name does not say that it is a step size.
OTHER_SPAN = 10.0
#: An outer step may hold so many inner ones that the budget still has room for this many outer steps:
#: at first, and once the range has widened.
FEWEST_OUTER_STEPS, FEWEST_AFTER_WIDENING = 20, 4

#: Adam's and normalised steps do not grow with the gradient, so a default for SGD says nothing about them.
SCALE_FREE_STEPS = (1e-5, 10.0)

_STEP_SIZE = re.compile(r"(^|_)(lr|rate|step|stepsize)($|_)")
_OPTIMIZER_OF = {"outer_lr": "outer_optimizer", "inner_lr": "inner_optimizer", "theta_lr": "inner_optimizer"}


def auto_axes(defaults: Settings, cost: float | None, given: Mapping[str, Axis]) -> dict[str, Axis]:
    """The axes of a method's settings, around its `defaults`.

    Without a `cost`, whole numbers stay at their defaults: more inner steps or rows would be free.
    """
    axes = {}
    for name in defaults.specs():
        spec = defaults.spec(name)
        if (cost or spec.kind is not int) and (axis := _axis(spec, defaults, cost or 0)):
            axes[name] = axis
    for name, setting in _OPTIMIZER_OF.items():
        axis, asked = axes.get(name), set(getattr(given.get(setting), "values", ()))
        if isinstance(axis, Range) and getattr(defaults, setting, None) == "sgd" and asked - {"sgd"}:
            ends = [*SCALE_FREE_STEPS, *([axis.low, axis.high] if "sgd" in asked else [])]
            least, most = limits(defaults.spec(name))
            axes[name] = replace(axis, low=max(min(ends), least), high=min(max(ends), most))
    return axes


def limits(spec: Spec) -> tuple[float, float]:
    """The least and the most that a search may try, a little inside a limit that is itself excluded."""
    bounds = spec.bounds
    low, high = bounds.get("above", -math.inf), bounds.get("below", math.inf)
    if spec.kind is int:
        low, high = low + 1, high - 1
    else:
        width = min(high, bounds.get("at_most", high)) - max(low, bounds.get("at_least", low))
        if width < math.inf:
            low, high = low + 1e-9 * width, high - 0.01 * width
        else:
            low, high = low * 1.01, high * 0.99
    return max(low, bounds.get("at_least", low)), min(high, bounds.get("at_most", high))


def widest(
    defaults: Settings, name: str, cost: float, outer_steps: int = FEWEST_AFTER_WIDENING
) -> tuple[float, float]:
    """The least and the most that a range may reach, where the budget must hold so many `outer_steps`."""
    spec, default = defaults.spec(name), getattr(defaults, name)
    low, high = limits(spec)
    if spec.kind is int and name.endswith("batch_size"):
        low = max(low, default)  # a smaller batch costs no more passes, but many times the seconds
    if spec.kind is int and name.endswith("steps"):
        high = min(high, max(default, cost / outer_steps))
    return low, high


def _axis(spec: Spec, defaults: Settings, cost: float) -> Axis | None:
    default, (low, high) = getattr(defaults, spec.name), widest(defaults, spec.name, cost, FEWEST_OUTER_STEPS)
    search, span = _declared(type(defaults), spec)
    if search is None and spec.kind is float:
        is_step_size = _STEP_SIZE.search(spec.name)
        search = "linear" if high - low < math.inf and not is_step_size else "log"
        span = span or (STEP_SIZE_SPAN if is_step_size else OTHER_SPAN)
    if not search:
        return None
    if not isinstance(search, str | bool):
        return Choices(tuple(search))
    if spec.kind not in (int, float) or (search == "linear" and high - low == math.inf):
        raise UsageError(f"{spec.name} has search={search!r}, which needs a number with limits")
    if search == "log":
        if default <= 0:  # it switches something off, and has no scale
            return None
        span = span or (STEP_SIZE_SPAN if spec.kind is float else OTHER_SPAN)
        low, high = max(low, tidy(default / span)), min(high, tidy(default * span))
    if spec.kind is int:
        low, high = math.ceil(low), math.floor(high)
    if low >= high:
        return None
    return Range(low, high, log=search == "log", widen=search == "log")


def _declared(kind: type[Settings], spec: Spec) -> tuple[str | bool | Sequence | None, float | None]:
    """A setting's `search` and `span`, which a subclass that only changes the default inherits."""
    bases = (base.specs().get(spec.name) for base in kind.__mro__ if issubclass(base, Settings))
    found = next((base for base in bases if base and base.search is not None), spec)
    return found.search, spec.span or found.span


def is_step_size(axis: Axis) -> bool:
    """Whether a range is as wide as a step size's, about which least is known in advance."""
    if not isinstance(axis, Range) or isinstance(axis.low, int):
        return False
    return axis.widen and axis.high >= axis.low * STEP_SIZE_SPAN**1.5
