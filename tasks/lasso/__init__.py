"""Choosing the penalties of a sparse regression."""

from bisweep.tasks.lasso import task  # noqa: F401
