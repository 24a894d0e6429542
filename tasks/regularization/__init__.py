"""Learnable regularisation on 20 Newsgroups."""

from bisweep.tasks.regularization import task  # noqa: F401
