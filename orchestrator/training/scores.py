"""A task's scores as plain figures for each configuration of a pack."""

from bisweep.errors import UsageError
from bisweep.orchestrator.model.criterion import retrained_name
from bisweep.orchestrator.model.run import finite
from bisweep.tasks import Learner, Scores, Task
from bisweep.tasks.display import Shares, bare

Figures = dict[str, float | None]


def by_config(scores: Scores, configs: int) -> list[Figures]:
    columns = {name: score.detach().reshape(-1).tolist() for name, score in scores.items()}
    return [{name: finite(column[index]) for name, column in columns.items()} for index in range(configs)]


def validation_scores(task: Task, learner: Learner) -> Scores:
    scores = task.validate(learner)
    if task.criterion not in scores:
        raise UsageError(f"{task.name}'s validate() gives no {task.criterion!r}, its criterion")
    return scores


def as_retrained(task: Task, scores: Scores) -> Scores:
    """The scores of a retrained θ under their own names, less those that say nothing of θ."""
    shares = tuple(view.prefix for view in task.display.views if isinstance(view, Shares))
    return {
        retrained_name(name): score
        for name, score in scores.items()
        if bare(name) == bare(task.criterion)
        or (task.display.score(name).of_split and not name.startswith(shares))
    }
