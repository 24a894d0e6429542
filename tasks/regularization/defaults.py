"""Each method's settings on 20 Newsgroups when none is given, from short runs scored on validation 2.

A step of v is proportional to exp(v), so an `outer_lr` that is too large overflows within a few steps. The
largest safe one depends on how much of H⁻¹ a method's direction holds, and so differs widely.
"""

from collections.abc import Mapping

from bisweep.settings import Value

SHARED_DEFAULTS: Mapping[str, Value] = {
    "inner_lr": 300.0,
    "outer_lr": 100.0,
    "momentum": 0.9,
    "inner_steps": 5,
    "solver_steps": 5,
    "neumann_lr": 100.0,
    "batch_size": 500,
}

_SHORT_SERIES: Mapping[str, Value] = {"momentum": 0.0, "solver_steps": 3}
_ONE_STEP: Mapping[str, Value] = {"momentum": 0.0, "inner_lr": 100.0, "inner_steps": 1}

METHOD_DEFAULTS: Mapping[str, Mapping[str, Value]] = {
    "bome": {"inner_lr": 100.0, "inner_steps": 1, "theta_lr": 100.0, "barrier": "gap", "eta": 1e-4},
    "aid_cg": {"outer_lr": 1.0},
    "bsg1": {"inner_lr": 100.0, "outer_lr": 1e4},
    "bvfsm": {"inner_lr": 100.0, "inner_steps": 1, "coefficient": 1e-7, "barrier_weight": 0.1},
    "penalty": {"inner_steps": 1, "outer_lr": 1000.0, "coefficient": 0.1},
    "vrbo": {**_SHORT_SERIES, **_ONE_STEP, "outer_lr": 300.0, "batch_size": 200},
    "stocbio": {**_SHORT_SERIES, "inner_steps": 3, "outer_lr": 1000.0},
    "amigo": {**_SHORT_SERIES, "inner_steps": 3, "outer_lr": 10.0},
    "ttsa": {**_SHORT_SERIES, "outer_lr": 3000.0},
    "mrbo": {**_SHORT_SERIES, "outer_lr": 1000.0},
    "soba": {"momentum": 0.0, "outer_lr": 300.0},
    "saba": {"momentum": 0.0, "inner_lr": 100.0, "outer_lr": 10.0, "batch_size": 1000},
    "f2sa": {**_ONE_STEP, "outer_lr": 1.0},
    "vpbgd": {**_ONE_STEP, "gamma_end": 2.0},
    "srba": {"momentum": 0.0, "inner_lr": 100.0, "outer_lr": 10.0, "period": 12},
    "sustain": {**_SHORT_SERIES, "outer_lr": 1000.0},
    "fsla": {"momentum": 0.0, "outer_lr": 300.0},
    "masoba": {"inner_lr": 100.0, "outer_lr": 10.0},
    "borep": {"outer_lr": 1.0, "inner_steps": 3},
    "pzobo": {**_ONE_STEP, "outer_lr": 10.0},
    "meha": {"inner_lr": 100.0, "multiplier": 10.0, "gamma": 1e4},
    "scalebio": {"inner_lr": 0.01},
    "f2sa2": {**_ONE_STEP, "outer_lr": 1.0},
    "sama": {**_ONE_STEP, "inner_lr": 300.0, "outer_lr": 1e4},
}
