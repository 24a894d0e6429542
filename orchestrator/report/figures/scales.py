"""Which scale an axis gets, its limits and its ticks."""

import math
from collections.abc import Iterable

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import FixedLocator, MaxNLocator, NullLocator

from bisweep.tasks.display import Score

#: Values that span more than this factor get a logarithmic axis.
WIDE_SPAN = 5
#: The least span of a y axis, as a share of its values.
_NARROWEST = 0.02
#: How far a spike may rise above the lines' ends before it is cropped, in multiples of their span.
_TALLEST_SPIKE = 3
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def log_floor(score: Score, values: Iterable[float]) -> float | None:
    """The least value to draw if a logarithmic axis reads better; otherwise None."""
    finite = [value for value in values if math.isfinite(value)]
    if score.per_cent or not finite or min(finite) < 0:
        return None
    return score.floor or (min(finite) / WIDE_SPAN if max(finite) > WIDE_SPAN * min(finite) > 0 else None)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def log_ticks(axis: Axis, most: int) -> None:
    """A few round ticks in plain text. Matplotlib's own can be missing or crowded, and are slow to set."""
    low, high = sorted(axis.get_view_interval())
    powers = range(math.floor(math.log10(low)), min(math.ceil(math.log10(high)), 307) + 1)
    choices = [
        [float(f"{d}e{power}") for power in powers for d in digits] for digits in ((1, 2, 3, 5), (1, 3))
    ]
    choices += [
        [10.0**power for power in powers if power % stride == 0] for stride in (1, 2, 3, 5, 10, 20, 50, 200)
    ]
    inside = ([tick for tick in ticks if low <= tick <= high] for ticks in choices)
    ticks = next(ticks for ticks in inside if len(ticks) <= most)
    if len(ticks) < 2 and high < 10 * low:
        ticks = [tick for tick in MaxNLocator(most - 1).tick_values(low, high) if low <= tick <= high]
    plain = all(1e-3 <= tick <= 1e4 for tick in ticks)
    axis.set_major_locator(FixedLocator(ticks))
    axis.set_major_formatter(lambda tick, _: f"{tick:g}" if plain else _power_of_ten(tick))
    axis.set_minor_locator(NullLocator())


def _power_of_ten(value: float) -> str:
    digits, power = f"{value:.2e}".split("e")
    return f"{float(digits):g}×".removeprefix("1×") + "10" + str(int(power)).translate(_RAISED)


def widen(axes: Axes) -> None:
    """Scaled to fit, a change in the fifth digit would style like a cliff."""
    low, high = axes.get_ylim()
    middle = (low + high) / 2
    if high - low < (least := _NARROWEST * abs(middle)):
        axes.set_ylim(middle - least / 2, middle + least / 2)


def crop_spikes(axes: Axes, higher_is_better: bool | None = False) -> bool:
    """Fits the y axis to where the lines start and end, if a spike for the worse would flatten them."""
    heights = [np.asarray(line.get_ydata(), dtype=float) for line in axes.lines]
    heights = [finite for y in heights if len(finite := y[np.isfinite(y)])]
    if not heights:
        return False
    scale, sign = axes.yaxis.get_transform(), -1 if higher_is_better else 1
    heights = [sign * scale.transform(y) for y in heights]
    low, high = min(y.min() for y in heights), max(max(y[0], y[-1]) for y in heights)
    span = high - low
    # A logarithmic axis has room for a few powers of ten.
    tallest = max(_TALLEST_SPIKE * span, 2 * (axes.get_yscale() == "log"))
    if span <= 0 or max(y.max() for y in heights) - high <= tallest:
        return False
    ends = sign * np.array([low - 0.1 * span, high + 0.5 * span])
    axes.set_ylim(*sorted(scale.inverted().transform(ends)))
    return True
