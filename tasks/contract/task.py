"""What a sweep assumes of a task."""

import json
import warnings

from torch import Tensor

from bisweep.errors import UnknownName
from bisweep.tasks.base import Learner, Pack, Scores, Task
from bisweep.tasks.contract.rules import (
    advance,
    check_packing,
    require,
    require_fields,
    require_scores,
    rule,
    variations,
)
from bisweep.tasks.modules.calls import map_tensors, tensors_of


def check_task(task: Task, method: str = "bome", steps: int = 2) -> None:
    """Run a few steps, and raise an `AssertionError` that states any rule the task breaks. This opens test.

    Args:
        task: A task with its settings. Its controls are run too.
        method: The name of the method to run, at the task's defaults.
        steps: How many steps to take.
    """
    cls = type(task)
    with rule(cls, "be a frozen dataclass whose defaults are valid settings of known methods"):
        require_fields(cls)
        known = {name for kind in task.methods().values() for name in kind.specs()}
        if unknown := task.shared_defaults.keys() - known:
            raise UnknownName("setting", min(unknown), known)
        for name in {*task.methods(), *task.method_defaults}:
            task.configure(name)
        rows = variations(task.configure(method))
    with rule(cls, "give the same checksum from every call of prepare"):
        require(task.prepare() == task.prepare(), "two calls differ")
    with rule(cls, f"pass the preflight of a sweep of {method}"):
        found = task.preflight({method: rows[0]})
        require(not found.refused, "; ".join(found.refused.values()))
    for warning in found.warnings:
        warnings.warn(warning, stacklevel=2)

    with rule(cls, f"give one value a row for each score of validate, with {task.criterion!r} among them"):
        scores = task.validate(advance(task.learner(Pack(rows)), steps))
        require_scores(scores, len(rows))
        require(task.criterion in scores, f"it gave {sorted(scores)}")
        require(bool(scores[task.criterion].isfinite().all()), f"{method} diverged at the task's defaults")
    with rule(cls, "keep test out of the search"):
        require(not any(name.startswith("test") for name in scores), f"validate gave {sorted(scores)}")

    def criterion(learner: Learner) -> Scores:
        return {task.criterion: task.validate(learner)[task.criterion]}

    check_packing(cls, lambda rows: task.learner(Pack(rows)), criterion, rows, steps, tolerance=1e-4)

    for name, settings in {method: rows[0], **task.controls()}.items():
        with rule(cls, f"give test scores, JSON details and a working predictor after a final run of {name}"):
            learner = advance(task.learner(Pack([settings], final=True)), 1)
            require_scores(task.test(learner), 1)
            json.dumps(task.details(learner, 0), allow_nan=False)
            if predictor := task.predictor(learner, 0):
                example = map_tensors(Tensor.clone, predictor.example)
                require(len(predictor.module(example)) == len(tensors_of(example)[0]), "rows were lost")
