"""Problems of BASBLib (Paulavičius and Adjiman; CC0) whose inner level is convex, and BLOCC's toy."""

from collections.abc import Callable
from typing import Any, NamedTuple


class Instance(NamedTuple):
    """The functions read v and θ (as `t`) by their entries."""

    outer: Callable[[Any, Any], Any]
    inner: Callable[[Any, Any], Any]
    #: The inner problem holds each at or below 0.
    constraints: Callable[[Any, Any], list[Any]]
    #: The number of entries, and the least and the most that each may be.
    v: tuple[int, float, float]
    theta: tuple[int, float, float]
    #: f at the optimum.
    best: float


INSTANCES = {
    "blocc_toy": Instance(
        lambda v, t: (2 - t[0]).exp() / (2 + (6 * v[0]).cos()) + ((4 * v[0] - 2) ** 2 + 1).log() / 2,
        lambda v, t: (t[0] - 2 * v[0]) ** 2,
        lambda v, t: [t[0] - v[0]],
        (1, 0, 3),
        (1, -3, 6),
        1.72188,
    ),
    "as_2013_01": Instance(
        lambda v, t: -v[0] - t[0],
        lambda v, t: t[0],
        lambda v, t: [v[0] - t[0], t[0]],
        (1, -10, 10),
        (1, -10, 10),
        0,
    ),
    "b_1984_01": Instance(
        lambda v, t: v[0] + t[0],
        lambda v, t: -5 * v[0] - t[0],
        lambda v, t: [
            -v[0] - 0.5 * t[0] + 2,
            -0.25 * v[0] + t[0] - 2,
            v[0] + 0.5 * t[0] - 8,
            v[0] - 2 * t[0] - 2,
        ],
        (1, 0, 10),
        (1, 0, 10),
        28 / 9,
    ),
    "b_1991_01": Instance(
        lambda v, t: -v[0] + 10 * t[0] - t[1],
        lambda v, t: -t[0] - t[1],
        lambda v, t: [v[0] + t[0] - 1, v[0] + t[1] - 1, t[0] + t[1] - 1],
        (1, 0, 10),
        (2, 0, 10),
        -1,
    ),
    "b_1991_02": Instance(
        lambda v, t: v[0] + t[1],
        lambda v, t: 2 * t[0] + v[0] * t[1],
        lambda v, t: [v[0] - t[0] - t[1] + 4],
        (1, 2, 4),
        (2, 0, 10),
        2,
    ),
    "b_1998_03": Instance(
        lambda v, t: 0.5 * (v[0] - 1) ** 2 + 0.5 * (v[1] - 0.4) ** 2 + 0.5 * (t[0] - 0.8) ** 2,
        lambda v, t: 0.5 * t[0] ** 2 - t[0] - v[0] * t[0] + 3 * v[1] * t[0],
        lambda v, t: [],
        (2, 0, 1),
        (1, 0, 1),
        0,
    ),
    "b_1998_05": Instance(
        lambda v, t: (v[0] - 1) ** 2 + (t[0] - 1) ** 2,
        lambda v, t: 0.5 * t[0] ** 2 + 500 * t[0] - 50 * v[0] * t[0],
        lambda v, t: [],
        (1, -100, 100),
        (1, 0, 100),
        1,
    ),
    "bf_1982_01": Instance(
        lambda v, t: -8 * v[0] - 4 * v[1] + 4 * t[0] - 40 * t[1] + 4 * t[2],
        lambda v, t: v[0] + 2 * v[1] + t[0] + t[1] + 2 * t[2],
        lambda v, t: [
            -t[0] + t[1] + t[2] - 1,
            2 * v[0] - t[0] + 2 * t[1] - 0.5 * t[2] - 1,
            2 * v[1] + 2 * t[0] - t[1] - 0.5 * t[2] - 1,
        ],
        (2, 0, 10),
        (3, 0, 10),
        -26,
    ),
    "c_2002_02": Instance(
        lambda v, t: (v[0] - 5) ** 2 + (2 * t[0] + 1) ** 2,
        lambda v, t: (t[0] - 1) ** 2 - 1.5 * v[0] * t[0] + v[0] ** 3,
        lambda v, t: [-3 * v[0] + t[0] + 3, v[0] - 0.5 * t[0] - 4, v[0] + t[0] - 7],
        (1, 0, 10),
        (1, 0, 10),
        17,
    ),
    "cw_1988_01": Instance(
        lambda v, t: v[0] - 4 * t[0],
        lambda v, t: t[0],
        lambda v, t: [-2 * v[0] + t[0], 2 * v[0] + 5 * t[0] - 108, 2 * v[0] - 3 * t[0] + 4],
        (1, 0, 30),
        (1, 0, 30),
        -37,
    ),
    "cw_1990_02": Instance(
        lambda v, t: (v[0] - 3) ** 2 + (t[0] - 2) ** 2,
        lambda v, t: (t[0] - 5) ** 2,
        lambda v, t: [-2 * v[0] + t[0] - 1, v[0] - 2 * t[0] + 2, v[0] + 2 * t[0] - 14],
        (1, 0, 8),
        (1, 0, 8),
        5,
    ),
    "d_1992_01": Instance(
        lambda v, t: (v[0] - 3.5) ** 2 + (t[0] + 4) ** 2,
        lambda v, t: (t[0] - 3) ** 2,
        lambda v, t: [t[0] ** 2 - v[0]],
        (1, 1, 10),
        (1, 1, 10),
        31.25,
    ),
    "fl_1995_01": Instance(
        lambda v, t: v[0] ** 2 - 3 * v[0] + v[1] ** 2 - 3 * v[1] + t[0] ** 2 + t[1] ** 2,
        lambda v, t: (t[0] - v[0]) ** 2 + (t[1] - v[1]) ** 2,
        lambda v, t: [],
        (2, 0, 10),
        (2, 0.5, 1.5),
        -2.25,
    ),
    "lmp_1987_01": Instance(
        lambda v, t: 0.5 * (1 - v[0]) + v[0] * t[0],
        lambda v, t: (v[0] - 1) * t[0],
        lambda v, t: [],
        (1, 0, 1),
        (1, 0, 1),
        0,
    ),
    "sib_1997_02": Instance(
        lambda v, t: v[0] - 4 * t[0],
        lambda v, t: t[0],
        lambda v, t: [-v[0] - t[0] + 3, -2 * v[0] + t[0], 2 * v[0] + t[0] - 12, 3 * v[0] - 2 * t[0] - 4],
        (1, 0, 10),
        (1, 0, 10),
        -12,
    ),
    "tmh_2007_01": Instance(
        lambda v, t: v[0] ** 2 + t[0] ** 2,
        lambda v, t: -t[0],
        lambda v, t: [3 * v[0] + t[0] - 15, v[0] + t[0] - 7, v[0] + 3 * t[0] - 15],
        (1, 0, 10),
        (1, 0, 10),
        22.5,
    ),
}
