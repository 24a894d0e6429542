"""Each method's settings on the quadratics when none is given."""

from collections.abc import Mapping

from bisweep.settings import Value

SHARED_DEFAULTS: Mapping[str, Value] = {
    "inner_lr": 0.1,
    "theta_lr": 0.1,
    "outer_lr": 0.1,
    "neumann_lr": 0.5,
    "batch_size": 256,
}

METHOD_DEFAULTS: Mapping[str, Mapping[str, Value]] = {}
