"""A plain Tune trainable, for those who keep their own `tune.run` or `tune.Tuner`."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import ray
import torch
from ray import tune

from bisweep.orchestrator.commands.run import Single
from bisweep.orchestrator.execution.ray_tune import send_by_value
from bisweep.orchestrator.model.criterion import Criterion
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.model.run import Run
from bisweep.orchestrator.planning.direction import criterion_of
from bisweep.orchestrator.planning.overrides import build_task, method_overrides
from bisweep.orchestrator.planning.plugins import plugin_folders
from bisweep.orchestrator.store.checkpoints import FORMAT
from bisweep.orchestrator.training.devices import local_device, repeatably
from bisweep.orchestrator.training.loop import Training
from bisweep.tasks.cache import data_folder

#: Under this key a result describes its run, as JSON, for `finish`.
DESCRIPTION = "bisweep"
_CHECKPOINT = "state.pt"


def trainable(
    task: str,
    method: str,
    steps: int | None = None,
    *,
    cost: float | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    plugins: Sequence[str | Path] = (),
    checkpoints: bool = True,
    compile: str = "auto",
) -> Callable[[dict[str, Any]], None]:
    """A Tune trainable that runs one configuration in each trial. It never opens test.

    A trial's `config` holds the method's settings, and may hold `task.NAME`. It reports validation 2, `step`
    and `status` about 30 times. A diverged trial reports the worst possible criterion, so that it never wins.

    Args:
        task: A name in `TASKS`.
        method: A name in `METHODS`.
        steps: The budget in outer steps; by default that of the task's space `paper`.
        cost: Or the budget in passes.
        seed: Fixes the split, the start and the batches.
        settings: Values that all trials share.
        plugins: Python files that register your own methods or tasks.
        checkpoints: Whether each report comes with a checkpoint.
        compile: `auto`, `always` or `never`: whether the oracles are traced and compiled.
    """
    base = Single.create(
        task,
        method,
        Options(settings=settings or {}, steps=steps, cost=cost, plugins=plugins, compile=compile),
        seed,
    )
    criterion = criterion_of(type(base.task))
    send_by_value(type(base.task), type(base.method))
    started_in, folders = Path.cwd(), plugin_folders()
    files = [str(Path(file).expanduser().resolve()) for file in plugins]

    def train(config: dict[str, Any]) -> None:
        # Tune has moved to the trial's own folder, where a relative path would find nothing.
        os.environ["BISWEEP_DATA"] = str(started_in / data_folder())
        sys.path += [folder for folder in folders if folder not in sys.path]
        granted = tune.get_context().get_trial_resources().required_resources
        torch.set_num_threads(max(1, int(granted.get("CPU", 1))))
        overrides = method_overrides(config)
        chosen = base.task if overrides == config else build_task(type(base.task), config, base.task.values())
        chosen.prepare()
        single = replace(base, task=chosen, method=base.method.create(base.method.values() | overrides))
        device = local_device("auto" if ray.get_gpu_ids() else "cpu", chosen)
        for result, checkpoint in repeatably(
            device, lambda: _reports(single, criterion, device, files, checkpoints)
        ):
            tune.report(result, checkpoint=checkpoint)

    train.__name__ = "bisweep"
    return train


def _reports(
    single: Single, criterion: Criterion, device: torch.device, plugins: list[str], checkpoints: bool
) -> Iterator[tuple[dict[str, Any], tune.Checkpoint | None]]:
    saved, task = _restored(), single.task
    training = single.training(device, saved)
    # Population-based training hands a trial another's checkpoint, and new settings.
    rescheduled = bool(saved and (saved["rescheduled"] or saved["settings"] != single.method.values()))
    described = {
        "task": task.name,
        "task_settings": task.values(),
        "method": single.name,
        "budget": str(single.budget),
        "seed": single.seed,
        "plugins": plugins,
        "rescheduled": rescheduled,
    }
    for run in single.follow(training):
        figures = {name: math.nan if value is None else value for name, value in run.metrics.items()}
        if run.status == "diverged":
            figures[criterion.name] = criterion.worst
        now = described | {"run": run.as_trial(task.name), "ended": training.is_spent()}
        result = figures | {"step": run.steps, "status": run.status, DESCRIPTION: json.dumps(now)}
        with TemporaryDirectory() as folder:
            wanted = checkpoints and run.status == "unfinished"
            yield result, _checkpoint(training, run, rescheduled, folder) if wanted else None


def _checkpoint(training: Training, run: Run, rescheduled: bool, folder: str) -> tune.Checkpoint:
    extra = {"format": FORMAT, "settings": run.settings, "rescheduled": rescheduled}
    torch.save(training.snapshot(0) | extra, Path(folder) / _CHECKPOINT)
    return tune.Checkpoint(folder)


def _restored() -> dict[str, Any] | None:
    if not (checkpoint := tune.get_checkpoint()):
        return None
    with checkpoint.as_directory() as folder:
        return dict(torch.load(Path(folder) / _CHECKPOINT, weights_only=True))
