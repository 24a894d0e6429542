"""Each method's settings when none is given: a task's shared defaults, and then single methods'."""

from collections.abc import Mapping

from bisweep.methods import Settings
from bisweep.settings import Value
from bisweep.tasks.retraining import Baseline

Values = Mapping[str, Value]
Defaults = tuple[Values, Mapping[str, Values]]

#: Short inner loops leave a small budget room for more outer steps. A run this short needs no decay.
_SHARED: Values = {
    "outer_optimizer": "adam",
    "schedule": "cosine",
    "decay_scale": 0.0,
    "inner_steps": 3,
    "solver_steps": 3,
}


def _rates(inner: float, outer: float) -> Values:
    return {**_SHARED, "inner_lr": inner, "theta_lr": inner, "neumann_lr": inner, "outer_lr": outer}


def _for(methods: str, **values: Value) -> dict[str, Values]:
    return dict.fromkeys(methods.split(), values)


REPRESENTATION: Defaults = (
    _rates(0.3, 0.003),
    _for("fsla sama ttsa", inner_lr=0.1, outer_lr=0.001) | _for("scalebio", inner_lr=0.02, outer_lr=0.003),
)

# A head's gradient is divided by the episodes of a step, so the inner step sizes grow with `step_rows`.
FEWSHOT: Defaults = (
    {**_rates(2.0, 0.01), "batch_size": 4, "inner_steps": 1, "solver_steps": 1},
    _for("aid_fp amigo bome", inner_lr=0.5, outer_lr=0.003)
    | {"itd": {"inner_lr": 4.0}, "aid_cg": {"inner_lr": 1.0}},
)

DISTILLATION: Defaults = (
    {**_rates(3.0, 0.01), "theta_lr": 1.0, "neumann_lr": 1.0, "batch_size": 128},
    _for("soba saba masoba fsla amigo", outer_lr=0.002)
    | {"borep": {"inner_lr": 0.3, "outer_lr": 0.05}, "scalebio": {"inner_lr": 0.03}},
)

WEIGHTNET: Defaults = (
    {**_rates(0.3, 0.003), "theta_lr": 0.1, "neumann_lr": 0.1, "batch_size": 100, "solver_steps": 1},
    {"sama": {"inner_lr": 0.5, "outer_lr": 0.002, "inner_steps": 5}, "f2sa": {"outer_lr": 0.02}},
)
WEIGHTNET_CONTROLS: dict[str, Settings] = {
    "unweighted": Baseline(inner_lr=0.03, batch_size=100, schedule="cosine", variant="unweighted"),
    "clean_rows": Baseline(inner_lr=0.1, batch_size=100, schedule="cosine", loss="outer"),
}

_ADAM: Values = {"inner_optimizer": "adam", "inner_lr": 0.01}
REWEIGHTING: Defaults = (
    {
        **_rates(0.2, 0.1),
        "neumann_lr": 0.1,
        "schedule": "constant",
        "batch_size": 24,
        "solver_steps": 1,
        "eta": 0.1,
    },
    {
        "bome": {"inner_steps": 1, "theta_lr": 0.5},
        "sama": {**_ADAM, "inner_steps": 6},
        "vpbgd": {"batch_size": 64},
        "stocbio": {**_ADAM, "inner_steps": 5},
        "scalebio": {"inner_lr": 0.01, "outer_lr": 0.1},
    },
)
REWEIGHTING_CONTROLS: dict[str, Settings] = {
    "uniform": Baseline(inner_lr=0.01, batch_size=24, inner_steps=1, inner_optimizer="adam")
}
