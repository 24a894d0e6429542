"""Each method's settings on the quadratics when none is given: stable starting points for a search."""

from collections.abc import Mapping

from bisweep.settings import Value

SHARED_DEFAULTS: Mapping[str, Value] = {
    "inner_lr": 1.0,
    "theta_lr": 1.0,
    "outer_lr": 0.3,
    "neumann_lr": 0.5,
    "batch_size": 256,
}

#: A full-batch step costs several passes, so short inner loops leave room for more of them.
_SHORT: Mapping[str, Value] = {"outer_lr": 1.0, "inner_steps": 2}
_SERIES: Mapping[str, Value] = {"solver_steps": 10}

METHOD_DEFAULTS: Mapping[str, Mapping[str, Value]] = {
    "aid_cg": {**_SHORT, "solver_steps": 2},
    "aid_fp": {**_SHORT, "solver_steps": 2},
    "itd": _SHORT,
    "bome": _SHORT,
    "bsg1": _SHORT,
    "pzobo": _SHORT,
    "bvfsm": {**_SHORT, "inner_steps": 1},
    "penalty": {**_SHORT, "inner_steps": 1, "coefficient": 0.1},
    "meha": {"outer_lr": 1.0, "gamma": 30.0},
    "stocbio": {**_SERIES, "inner_lr": 0.1, "outer_lr": 0.1},
    "ttsa": {**_SERIES, "outer_lr": 1.0},
    "mrbo": _SERIES,
    "vrbo": {**_SERIES, "inner_steps": 1},
    "amigo": {"inner_lr": 0.1, "outer_lr": 0.1},
    "saba": {"inner_lr": 0.1, "outer_lr": 0.03},
    "srba": {"inner_lr": 0.3, "period": 32},
    "masoba": {"inner_lr": 0.3, "outer_lr": 0.01},
    "borep": {"outer_lr": 0.003},
    "f2sa": {"inner_lr": 0.3, "outer_lr": 0.03, "inner_steps": 3, "multiplier": 10.0},
    "f2sa2": {"outer_lr": 0.01, "inner_steps": 3},
    "vpbgd": {"inner_lr": 0.1, "outer_lr": 0.1, "inner_steps": 1},
    "scalebio": {"inner_lr": 0.03, "outer_lr": 0.003, "multiplier": 100.0},
    "sama": {"outer_lr": 0.01},
}
