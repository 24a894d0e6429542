"""Small problems whose inner level has constraints, and whose optimum is known."""

from bisweep.tasks.constrained import task  # noqa: F401
