"""Problems with a known optimum and no data."""

from bisweep.tasks.toys import task  # noqa: F401
