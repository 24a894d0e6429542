"""Tasks whose v acts on training itself: on where it starts, or on its step sizes."""

from bisweep.tasks.training_runs import maml, schedule  # noqa: F401
