"""The control `black_box`, which asks whether a bilevel method is needed at all.

It searches v itself with Optuna's TPE, and judges each candidate by retraining θ and scoring validation 2.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import count
from typing import cast

import optuna
import torch
from optuna.distributions import BaseDistribution, FloatDistribution
from torch import Tensor

from bisweep.orchestrator.search.study import quiet_optuna
from bisweep.orchestrator.training.references import FrozenV
from bisweep.orchestrator.training.setup import Setup
from bisweep.settings import setting
from bisweep.tasks import BilevelLearner, Pack, Retraining

#: A v with more entries than this is searched as one number for all of them.
MOST_ENTRIES = 32
#: It stops at so many candidates for each number that it searches, even with passes to spare.
CANDIDATES_PER_NUMBER = 32
ROUND = 8
#: How far an entry with no limit may move: by this much, or by e to this power if it must stay positive.
REACH = 10.0
_FAR = 1e9


@dataclass(frozen=True)
class BlackBox(FrozenV):
    """θ retrained on the best v that a search without gradients finds."""

    passes: float = setting(1.0, "the most that all its retraining may cost", above=0)

    def search(self, setup: Setup, pack: Pack, recipe: Retraining) -> Iterator[tuple[Tensor, float]]:
        task, size = setup.task, max(1, min(ROUND, setup.task.pack_size(recipe, setup.device.type)))
        learner = cast(BilevelLearner, task.learner(replace(pack, rows=[recipe] * size)))
        best = start = learner.state.v[:1]
        box = _Box(start, learner)
        names = [f"v{index}" for index in range(start.numel() if start.numel() <= MOST_ENTRIES else 1)]
        space: dict[str, BaseDistribution] = dict.fromkeys(names, FloatDistribution(-1, 1))
        least, spent = torch.inf, 0.0
        with quiet_optuna():
            sampler = optuna.samplers.TPESampler(seed=pack.seed, n_startup_trials=ROUND, constant_liar=True)
            study = optuna.create_study(sampler=sampler)
            study.enqueue_trial(dict.fromkeys(names, 0.0))
            for rounds in count(1):
                trials = [study.ask(space) for _ in range(size)]
                learner.set_v(
                    box.at(start.new_tensor([[trial.params[name] for name in names] for trial in trials]))
                )
                retrained = task.retrained(learner, recipe)
                values = setup.sign * task.validate(retrained)[task.criterion].double()
                for trial, v, value in zip(trials, learner.state.v, values.tolist(), strict=True):
                    value = value if abs(value) < torch.inf else torch.inf
                    study.tell(trial, value)
                    if value < least:
                        best, least = v[None].clone(), value
                spent += size * retrained.meter.total / retrained.rows_per_pass
                yield best, spent
                if spent * (1 + 1 / rounds) > self.passes or rounds * size >= CANDIDATES_PER_NUMBER * len(
                    names
                ):
                    return


class _Box:
    """Maps numbers from −1 to 1 to values of v, with 0 at its start. The ends are found by projecting."""

    def __init__(self, start: Tensor, learner: BilevelLearner) -> None:
        self._start = start
        down, up = (side * (learner.unmetered.project(start + side * _FAR) - start) for side in (-1, 1))
        is_limited = [(room < _FAR / 2) & (down + up > 0) for room in (down, up)]
        self._down, self._up = (
            room.where(limited, REACH) for room, limited in zip((down, up), is_limited, strict=True)
        )
        self._is_positive = is_limited[0] & ~is_limited[1] & (start > 0) & (down <= start)

    def at(self, places: Tensor) -> Tensor:
        shifted = self._start + places * torch.where(places < 0, self._down, self._up)
        return torch.where(self._is_positive, self._start * (REACH * places).exp(), shifted)
