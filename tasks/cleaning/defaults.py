"""Each method's settings on the cleaning tasks, where a search space or the user gives none.

The paper fixes `inner_lr` for its own methods, and VRBO's batches. The rest were chosen on validation 2.
"""

from bisweep.settings import Value

SHARED_DEFAULTS: dict[str, Value] = {
    "inner_lr": 0.01,
    "theta_lr": 0.01,
    "outer_lr": 1000.0,
    "momentum": 0.9,
    "inner_steps": 5,
    "solver_steps": 5,
    "coefficient": 0.001,
    "batch_size": 500,
    "neumann_lr": 0.03,
}

METHOD_DEFAULTS: dict[str, dict[str, Value]] = {
    "bome": {"inner_steps": 1, "eta": 0.1, "barrier": "gap"},
    "vrbo": {"batch_size": 200, "large_batch_size": 2000, "period": 3, "solver_steps": 3, "neumann_lr": 0.1},
    "stocbio": {"inner_lr": 0.03, "outer_lr": 100.0},
    "ttsa": {"inner_lr": 0.3},
    "amigo": {"inner_lr": 0.1, "outer_lr": 100.0},
    "soba": {"inner_lr": 0.3},
    # Large batches keep its tables small: they have an entry as long as v for every batch.
    "saba": {"inner_lr": 0.03, "batch_size": 2000},
    "mrbo": {"inner_lr": 0.1},
    "f2sa": {"inner_lr": 0.03, "outer_lr": 100.0, "multiplier_growth": 0.001},
    "vpbgd": {"inner_lr": 0.1, "outer_lr": 100.0, "gamma_start": 0.0, "gamma_end": 1.0},
    "srba": {"inner_lr": 0.03, "outer_lr": 100.0, "period": 100},
    "sustain": {"inner_lr": 0.1, "outer_lr": 100.0},
    "fsla": {"inner_lr": 0.3},
    "masoba": {"inner_lr": 0.03},
    "borep": {"inner_lr": 0.03, "outer_lr": 1.0, "inner_steps": 3},
    "pzobo": {"inner_lr": 0.1, "outer_lr": 10.0},
    "meha": {"inner_lr": 0.1},
    "scalebio": {"multiplier": 1.0},
    "f2sa2": {"inner_lr": 0.03, "outer_lr": 3.0},
    "sama": {"inner_lr": 0.1, "outer_lr": 1.0, "inner_steps": 1},
}

#: For 1000 training rows rather than 50000.
DIGITS_SHARED_DEFAULTS = {**SHARED_DEFAULTS, "batch_size": 100}
DIGITS_METHOD_DEFAULTS: dict[str, dict[str, Value]] = {
    **METHOD_DEFAULTS,
    "saba": {"inner_lr": 0.1},
    "srba": {"inner_lr": 0.3, "outer_lr": 100.0, "period": 10},
    "sustain": {"inner_lr": 1.0, "outer_lr": 100.0},
    "fsla": {"inner_lr": 3.0, "outer_lr": 100.0},
    "masoba": {"inner_lr": 0.3, "outer_lr": 100.0},
    "meha": {"inner_lr": 0.3, "outer_lr": 100.0},
    "borep": {"inner_lr": 0.3, "outer_lr": 0.3, "inner_steps": 3},
    "f2sa2": {"inner_lr": 0.1, "outer_lr": 1.0},
}
