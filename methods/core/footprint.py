"""How much memory a method needs, in terms that any task can turn into bytes."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Sizes:
    """The data rows of g (`inner_rows`) and of f (`outer_rows`), and the entries of `v` and of `theta`."""

    inner_rows: int
    outer_rows: int
    v: int
    theta: int


@dataclass(frozen=True)
class Footprint:
    """What one configuration holds beyond the few points and copies of θ that every method does."""

    #: The most rows of g that one point covers.
    rows: int
    #: Further points of g that are alive at once, each with what its derivatives need.
    points: int = 0
    #: Further numbers, such as tables and optimisers' moments.
    numbers: int = 0
