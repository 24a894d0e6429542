"""Which scale an axis gets, its limits and its ticks."""

import math
from collections.abc import Iterable, Sequence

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
_MOST_LISTED = 8
_RAISED = str.maketrans("-0123456789", "⁻⁰¹²³⁴⁵⁶⁷⁸⁹")


def log_floor(score: Score, values: Iterable[float]) -> float | None:
    """Return the least value to draw if a logarithmic axis reads better; otherwise None."""
    finite = [value for value in values if math.isfinite(value)]
    if score.per_cent or not finite or min(finite) < 0:
        return None
    return score.floor or (min(finite) / WIDE_SPAN if max(finite) > WIDE_SPAN * min(finite) > 0 else None)


def whole_ticks(axis: Axis) -> None:
    axis.set_major_locator(MaxNLocator("auto", integer=True, steps=[1, 2, 5, 10]))


def listed_ticks(axes: Axes, names: Sequence[str]) -> None:
    """Name evenly spaced places on the x axis, or some of them if they are many."""
    ticks = range(0, len(names), math.ceil(len(names) / _MOST_LISTED))
    shown = [names[tick] for tick in ticks]
    axes.set_xticks(ticks, shown, rotation=45 if sum(map(len, shown)) > 20 else 0)
    axes.set_xlim(-0.5, len(names) - 0.5)


def log_ticks(axis: Axis, most: int) -> None:
    """Set a few round ticks in plain text. Matplotlib's own can be missing or crowded, and are slow."""
    low, high = sorted(axis.get_view_interval())
    powers = range(math.floor(math.log10(low)), min(math.ceil(math.log10(high)), 307) + 1)
    leading_digits, strides = ((1, 2, 3, 5), (1, 3)), (1, 2, 3, 5, 10, 20, 50, 200)
    choices = [[float(f"{d}e{power}") for power in powers for d in digits] for digits in leading_digits]
    choices += [[10.0**power for power in powers if power % stride == 0] for stride in strides]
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
    """Keep the y axis from being so narrow that a change in the fifth digit looks like a cliff."""
    low, high = axes.get_ylim()
    middle = (low + high) / 2
    if high - low < (least := _NARROWEST * abs(middle)):
        axes.set_ylim(middle - least / 2, middle + least / 2)


def without_spikes(
    lines: Iterable[np.ndarray], log: bool, higher_is_better: bool
) -> tuple[float, float] | None:
    """Return limits that fit where the lines start and end, if a spike for the worse would flatten them."""
    sign = -1 if higher_is_better else 1
    heights = [sign * (np.log10(y) if log else y) for line in lines if len(y := line[np.isfinite(line)])]
    if not heights:
        return None
    low, high = min(y.min() for y in heights), max(max(y[0], y[-1]) for y in heights)
    span = high - low
    # A logarithmic axis has room for two more powers of ten.
    if span <= 0 or max(y.max() for y in heights) - high <= max(_TALLEST_SPIKE * span, 2 if log else 0):
        return None
    ends = np.sort(sign * np.array([low - 0.1 * span, high + 0.5 * span]))
    return tuple((10**ends if log else ends).tolist())
