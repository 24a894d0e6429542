"""A plain Tune trainable, for those who keep their own `tune.run` or `tune.Tuner`."""

import math
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
import torch
from ray import cloudpickle, tune

from bisweep.orchestrator.planning.options import Options
from bisweep.orchestrator.planning.overrides import build_task, method_overrides
from bisweep.orchestrator.planning.plugins import file_plugins
from bisweep.orchestrator.training.single import Single, local_device
from bisweep.tasks.cache import data_folder


def trainable(
    task: str,
    method: str,
    steps: int | None = None,
    *,
    cost: float | None = None,
    seed: int = 0,
    settings: Mapping[str, Any] | None = None,
    plugins: Sequence[str | Path] = (),
) -> Callable[[dict[str, Any]], None]:
    """One configuration a trial. A trial's `config` holds the method's settings, and may hold `task.NAME`.

    It reports validation 2, `step` and `status` about 30 times. A diverged trial reports the worst
    possible criterion, so that it never wins. The test split is not opened.
    """
    options = Options(settings=settings or {}, steps=steps, cost=cost, plugins=plugins)
    base = Single.create(task, method, options, seed)
    for module in file_plugins():
        cloudpickle.register_pickle_by_value(module)

    started_in = Path.cwd()

    def train(config: dict[str, Any]) -> None:
        # Tune has moved to the trial's own folder, where a relative path would find nothing.
        os.environ["BISWEEP_DATA"] = str(started_in / data_folder())
        granted = tune.get_context().get_trial_resources().required_resources
        torch.set_num_threads(max(1, int(granted.get("CPU", 1))))
        overrides = method_overrides(config)
        chosen = base.task if overrides == config else build_task(type(base.task), config, base.task.values())
        chosen.prepare()
        single = replace(base, task=chosen, method=base.method.create(base.method.values() | overrides))
        for run in single.train(local_device("auto" if ray.get_gpu_ids() else "cpu")):
            figures = {name: math.nan if value is None else value for name, value in run.metrics.items()}
            if run.status == "diverged":
                figures[chosen.criterion] = -math.inf if chosen.maximise else math.inf
            tune.report(figures | {"step": run.steps, "status": run.status})

    train.__name__ = "bisweep"
    return train
