"""How each method is drawn. A style follows from the method's name, so it is the same in every report."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import to_hex, to_rgb

from bisweep.orchestrator.analysis.method_result import MethodResult

#: Colours from the colour-blind-safe sets of Okabe and Ito, and of Paul Tol. No set of thirty is safe, so
#: methods that can meet in one figure also differ in marker.
_BUILT_IN = {
    "bome": ("#D55E00", "o"),
    "aid_cg": ("#0072B2", "s"),
    "aid_fp": ("#56B4E9", "D"),
    "itd": ("#009E73", "^"),
    "bsg1": ("#CC79A7", "v"),
    "bvfsm": ("#E69F00", "P"),
    "penalty": ("#332288", "X"),
    "vrbo": ("#882255", "*"),
    "stocbio": ("#999933", "<"),
    "ttsa": ("#44AA99", ">"),
    "mrbo": ("#AA4499", "p"),
    "amigo": ("#117733", "h"),
    "soba": ("#CC6677", "d"),
    "saba": ("#6699CC", "1"),
    "f2sa": ("#663333", "x"),
    "vpbgd": ("#997700", "+"),
    "srba": ("#1F3A5F", "o"),
    "sustain": ("#B07AA1", "D"),
    "fsla": ("#8C6D31", "^"),
    "masoba": ("#E15759", "s"),
    "borep": ("#59A14F", "v"),
    "pzobo": ("#7B7B7B", "*"),
    "meha": ("#FF9D4A", "P"),
    "scalebio": ("#5E4FA2", "X"),
    "f2sa2": ("#A50F15", "h"),
    "sama": ("#17BECF", "<"),
    "gaffa": ("#BC6C25", ">"),
    "blocc": ("#2A6F97", "p"),
    "replay": ("#C2185B", "d"),
    "offline": ("#222222", "s"),
    "ewc": ("#EE99AA", "2"),
    "er_ring": ("#225555", "3"),
    "gem": ("#77AADD", "4"),
    "mer": ("#666633", "H"),
}
#: For users' methods, which are also told apart by hollow markers.
_OTHER_COLOURS = ("#000000", "#EE3377", "#004488", "#CC3311", "#33BBEE", "#228833", "#7F3FBF")
_OTHER_MARKERS = "osD^v"
_THIN_MARKERS = "1234+*"
#: The methods that a crowded figure does not name.
OTHERS: dict[str, Any] = {"color": "#C4C4C4", "linewidth": 0.6, "zorder": 0.5}
FROZEN: dict[str, Any] = {"color": "#222222", "linestyle": (0, (1, 1))}
POINTS: dict[str, Any] = {"linestyle": "none"}
STAIRS: dict[str, Any] = {"drawstyle": "steps-post"}
DASHES = ("-", (0, (4, 1.5)), (0, (1, 1)), (0, (5, 1, 1, 1)), (0, (3, 1, 1, 1, 1, 1)), (0, (8, 2)))


def method_style(method: str) -> dict[str, Any]:
    """Return the keywords for `Axes.plot` that draw a method."""
    if method in _BUILT_IN:
        colour, marker = _BUILT_IN[method]
        return {"color": colour, "marker": marker} | ({"markersize": 6} if marker in _THIN_MARKERS else {})
    code = zlib.crc32(method.encode())
    colour, marker = _OTHER_COLOURS[code % len(_OTHER_COLOURS)], _OTHER_MARKERS[code % len(_OTHER_MARKERS)]
    return {"color": colour, "marker": marker, "markerfacecolor": "white"}


def styles(winners: Sequence[MethodResult]) -> dict[str, dict[str, Any]]:
    """Return one figure's styles by name. An ablation's values get dashes, and shades if they are alone."""
    found = {}
    for winner in winners:
        style = method_style(winner.method)
        alike = [other.name for other in winners if method_style(other.method) == style]
        kin = [other.name for other in winners if other.method == winner.method]
        if len(kin) == len(winners) > 1:
            style["color"] = _shade(style["color"], 0.4 - 0.9 * kin.index(winner.name) / (len(kin) - 1))
        found[winner.name] = style | {"linestyle": DASHES[alike.index(winner.name) % len(DASHES)]}
    return found


def control_style(index: int) -> dict[str, Any]:
    dashes = DASHES[1 + index % (len(DASHES) - 1)]
    return {"color": "#666666", "linewidth": 0.8, "zorder": 1, "linestyle": dashes}


def _shade(colour: str, amount: float) -> str:
    """Move a colour towards white if `amount` is positive, and towards black if it is negative."""
    red, green, blue = np.array(to_rgb(colour)) * (1 - abs(amount)) + max(amount, 0)
    return to_hex((red, green, blue))
