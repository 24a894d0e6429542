"""What a sweep assumes of a method and of a task. Each check raises `AssertionError` with the broken rule."""

from bisweep.tasks.contract import preflight  # noqa: F401  (it registers the checks before a sweep)
from bisweep.tasks.contract.method import check_convergence, check_method
from bisweep.tasks.contract.task import check_task

__all__ = ["check_convergence", "check_method", "check_task"]
