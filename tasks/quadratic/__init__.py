"""Random quadratics, whose true hypergradient is known in closed form."""

from bisweep.tasks.quadratic import task  # noqa: F401
