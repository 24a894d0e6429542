"""The values that one setting may take in a search."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

from bisweep.errors import UnknownName, UsageError
from bisweep.settings import Spec, Value

MAX_POINTS = 10_000


def tidy(number: float) -> float:
    """The number without a product's rounding noise, so that 3 × 0.1 is the 0.3 that a user types."""
    return float(f"{number:.12g}")


@dataclass(frozen=True)
class Choices:
    """An axis whose `values` are listed."""

    values: tuple[Value, ...]

    def fitted(self, spec: Spec) -> "Choices":
        """This axis, checked against the setting's `spec`."""
        return Choices(tuple(dict.fromkeys(spec.check(value) for value in self.values)))

    def to_json(self) -> Any:
        """Its form in a TOML file."""
        return list(self.values)


@dataclass(frozen=True)
class Range:
    """An axis from `low` to `high`, ends included, on a `log` scale or a linear one."""

    low: float
    high: float
    log: bool = False
    #: How many evenly spaced values a grid takes. TPE and random search use the whole range.
    points: int | None = None
    #: Whether a search may move its ends when the best trials lie there.
    widen: bool = False

    def fitted(self, spec: Spec) -> "Range":
        """This axis, checked against the setting's `spec`."""
        return replace(self, low=spec.check(self.low), high=spec.check(self.high))  # type: ignore[arg-type]

    def spaced(self, spec: Spec) -> Choices:
        """The range as `points` values of the setting that `spec` declares."""
        if self.points is None:
            raise UsageError("a grid needs `points` in a range; or search it with --search tpe or random")
        values = [self.at(index / (self.points - 1)) for index in range(self.points)]
        rounded = round if spec.kind is int else tidy
        return Choices(tuple(map(rounded, values))).fitted(spec)

    def to_json(self) -> Any:
        """Its form in a TOML file."""
        return {key: value for key, value in asdict(self).items() if value or key not in ("points", "widen")}

    def place(self, value: float) -> float:
        """Where a value lies, from 0 at the low end to 1 at the high end."""
        scale = math.log if self.log else float
        return (scale(value) - scale(self.low)) / (scale(self.high) - scale(self.low))

    def at(self, place: float) -> float:
        """The inverse of `place`."""
        if self.log:
            return math.exp((1 - place) * math.log(self.low) + place * math.log(self.high))
        return self.low + (self.high - self.low) * place


@dataclass(frozen=True)
class Multiple:
    """An axis whose `values` are factors on the setting `of`."""

    of: str
    values: tuple[float, ...]

    def fitted(self, spec: Spec) -> "Multiple":
        """This axis, checked against the setting's `spec`."""
        if spec.kind not in (int, float):
            raise UsageError(f"{spec.name} is not a number, so it cannot be a multiple")
        return self

    def to_json(self) -> Any:
        """Its form in a TOML file."""
        return {"of": self.of, "times": list(self.values)}


Axis = Choices | Range | Multiple


def parse_axis(written: Any) -> Axis:
    """An axis from its form in a TOML file, which `to_json()` gives back."""
    if not isinstance(written, Mapping):
        return Choices(_listed(written))
    if "of" in written or "times" in written:
        return _parse_multiple(written)
    return _parse_range(written)


def is_varied(axis: Axis) -> bool:
    return isinstance(axis, Range) or len(axis.values) > 1


def _listed(written: Any) -> tuple[Any, ...]:
    values = tuple(written) if isinstance(written, list | tuple) else (written,)
    if not values:
        raise UsageError("the list is empty")
    return values


def _check_keys(written: Mapping[str, Any], required: set[str], optional: set[str]) -> None:
    if unknown := written.keys() - required - optional:
        raise UnknownName("key", min(unknown), required | optional)
    if missing := required - written.keys():
        raise UsageError(f"`{min(missing)}` is missing")


def _parse_multiple(written: Mapping[str, Any]) -> Multiple:
    _check_keys(written, {"of"}, {"times"})
    factors = Choices(_listed(written.get("times", 1))).fitted(Spec("times", float, None))
    return Multiple(str(written["of"]), tuple(map(float, factors.values)))


def _parse_range(written: Mapping[str, Any]) -> Range:
    _check_keys(written, {"low", "high"}, {"log", "points", "widen"})
    log, widen = (bool(Spec(key, bool, None).check(written.get(key, False))) for key in ("log", "widen"))
    if widen and not log:
        raise UsageError("only a range with `log = true` can widen")
    low = float(Spec("low", float, None, bounds={"above": 0} if log else {}).check(written["low"]))
    high = float(Spec("high", float, None, bounds={"above": low}).check(written["high"]))
    count = Spec("points", int, None, bounds={"at_least": 2, "at_most": MAX_POINTS})
    return Range(low, high, log, int(count.check(written["points"])) if "points" in written else None, widen)
