"""The methods to try first on each kind of problem: the leaderboard's leaders on validation 2."""

from collections.abc import Iterable

from bisweep.tasks import ModuleTask, Task

WORD = "shortlist"
SHORTLISTS = {
    "rows": ("amigo", "f2sa", "borep"),
    "networks": ("itd", "f2sa", "amigo"),
    "quadratic": ("saba", "srba", "soba"),
    "penalty": ("meha", "aid_fp", "aid_cg"),
    "constraints": ("gaffa", "blocc"),
    "training run": ("itd", "replay"),
}


def kind_of(task: type[Task]) -> str:
    """The task's key in `SHORTLISTS`."""

    def has(*parts: str) -> bool:
        return issubclass(task, ModuleTask) and any(callable(getattr(task, part)) for part in parts)

    if task.family == "known-optima" or has("constraints"):
        return "constraints"
    if task.family in ("maml", "schedule", "training-run") or has("start", "rates"):
        return "training run"
    if task.family == "sparse-regression" or has("penalty", "prox"):
        return "penalty"
    if task.family == "quadratic":
        return "quadratic"
    return "networks" if issubclass(task, ModuleTask) else "rows"


def with_shortlist(names: Iterable[str], task: type[Task]) -> list[str]:
    """These methods, with the task's shortlist in place of the word for it, unless a method has that name."""
    words = {} if WORD in task.methods() else {WORD: SHORTLISTS[kind_of(task)]}
    return [*dict.fromkeys(method for name in names for method in words.get(name, [name]))]
