"""Data, objectives and scores. Importing a task's module registers it in `TASKS`."""

from bisweep.tasks import (  # noqa: F401
    cleaning,
    constrained,
    continual,
    contract,
    lasso,
    networks,
    quadratic,
    regularization,
    toys,
    training_runs,
)
from bisweep.tasks.base import TASKS, DataError, Learner, Pack, Predictor, Preflight, Task
from bisweep.tasks.base import Scores as Scores
from bisweep.tasks.bilevel import BilevelLearner
from bisweep.tasks.hypergradient import ConvexTask
from bisweep.tasks.modules.network import NetworkTask
from bisweep.tasks.modules.task import ModuleTask
from bisweep.tasks.retraining import Baseline, Retraining

__all__ = [
    "TASKS",
    "Baseline",
    "BilevelLearner",
    "ConvexTask",
    "DataError",
    "Learner",
    "ModuleTask",
    "NetworkTask",
    "Pack",
    "Predictor",
    "Preflight",
    "Retraining",
    "Task",
]
