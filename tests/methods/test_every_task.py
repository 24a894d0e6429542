import pytest

from bisweep.methods import METHODS
from bisweep.tasks import TASKS, Pack

SHORT = {"inner_steps": 1, "solver_steps": 1}
#: Fashion-MNIST runs MNIST's code, after a minute of pretraining.
MARKS = {
    "cleaning-mnist": pytest.mark.slow,
    "regularization-20news": pytest.mark.slow,
    "cleaning-fashion": pytest.mark.endurance,
}
# tests/tasks/networks runs every method on these, at a token size.
MARKS |= {name: pytest.mark.endurance for name, task in TASKS.items() if ".networks." in task.__module__}
# Other tests register tasks that need a user's file.
BILEVEL_TASKS = [
    pytest.param(name, marks=MARKS.get(name, ()))
    for name, task in TASKS.items()
    if task.__module__.startswith("bisweep.tasks") and not task.is_stream
]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("name", BILEVEL_TASKS)
def test_every_method_runs_on_every_task_or_is_refused(name, method, needs_data):
    task = needs_data(TASKS[name]())
    settings = task.configure(
        method, {key: value for key, value in SHORT.items() if key in METHODS[method].specs()}
    )
    if task.has_parts and (refused := task.preflight({method: settings}).refused):
        assert "These methods can: " in refused[method]
        return
    learner = task.learner(Pack([settings]))
    start = learner.state.theta
    for _ in range(2):
        learner.advance()
    score = task.validate(learner)[task.criterion]
    assert score.shape == (1,) and score.isfinite().all() and not learner.diverged().any()
    assert learner.meter.gradient > 0
    assert learner.state.theta.shape == start.shape
