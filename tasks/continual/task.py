"""What the two streams share: their learners, and the scoring of those."""

import math
from abc import abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bisweep.methods import METHODS, Method, Settings
from bisweep.methods.replay import Replay
from bisweep.tasks.base import Pack, Predictor, Scores, Task
from bisweep.tasks.continual.baselines import LEARNERS
from bisweep.tasks.continual.ctn import Ctn
from bisweep.tasks.continual.display import DISPLAY
from bisweep.tasks.continual.learner import Stream, StreamLearner, copied
from bisweep.tasks.continual.metrics import summarise
from bisweep.tasks.continual.network import Network
from bisweep.tasks.continual.protocol import Protocol
from bisweep.tasks.continual.rows import Rows

#: Pixels from 0 to 255, flat, as their task shows them; and labels within the task.
Images = tuple[Tensor, Tensor]


def ctn_defaults(inner_lr: float, outer_lr: float) -> dict[str, float | int]:
    """CTN's settings, under the names that the bilevel methods give them."""
    rates = dict.fromkeys(("inner_lr", "theta_lr", "neumann_lr"), inner_lr)
    whole_batches = dict.fromkeys(("batch_size", "large_batch_size"), 10_000)
    return rates | whole_batches | {"outer_lr": outer_lr, "inner_steps": 2, "solver_steps": 2}


@dataclass(frozen=True)
class ContinualTask(Protocol, Task):
    """A stream of tasks. A search runs on the validation tasks, and a final run on the reported ones."""

    family = "continual"
    criterion = "val2_acc"
    maximise = True
    display = DISPLAY
    has_frozen_control = False
    is_stream = True
    # Chosen on Permuted MNIST's validation tasks.
    method_defaults = {  # noqa: RUF012
        "bome": {"eta": 2.0},
        "bvfsm": {"barrier_weight": 10.0},
        "penalty": {"coefficient": 0.1},
        # Each round has new rows, so an estimate carried over from the last would be of another problem.
        "srba": {"period": 1},
        "borep": {"period": 1},
        "sama": {"radius": 0.01},
    }

    # Each stream gives these its own defaults and limits.
    tasks: int = 1
    validation_tasks: int = 1
    rows: int = 1
    scoring_rows: int = 1

    @classmethod
    def methods(cls) -> Mapping[str, type[Settings]]:
        # Replay trains from the first θ in every step, which would forget the whole stream.
        bilevel = {name: kind for name, kind in METHODS.items() if not issubclass(kind, Replay)}
        return {**bilevel, **{baseline.name: baseline for baseline in LEARNERS}}

    @abstractmethod
    def network(self, tasks: int, controlled: bool) -> Network: ...

    @abstractmethod
    def training_images(self, seed: int, final: bool, task: int) -> Images:
        """A task's training images: at most `rows`, in their order of arrival."""

    @abstractmethod
    def correct(self, learner: StreamLearner, task: int) -> Tensor:
        """Whether each of a task's scoring rows is predicted rightly.

        They are test rows in a final run, and otherwise training rows that the learner was never given.
        """

    def pixel_order(self, seed: int, final: bool, task: int) -> Tensor | None:
        """The order in which the task shows an image's pixels, if not their own."""
        return None

    def learner(self, pack: Pack) -> StreamLearner:
        def training_rows(task: int) -> Rows:
            pixels, labels = self.training_images(pack.seed, pack.final, task)
            return Rows(pixels / 255, labels, torch.full_like(labels, task))

        tasks = self.tasks if pack.final else self.validation_tasks
        stream = Stream(tasks, len(self.training_images(pack.seed, pack.final, 0)[1]), training_rows)
        controlled = isinstance(pack.rows[0], Method)
        kind = Ctn if controlled else LEARNERS[type(pack.rows[0])]
        return kind(pack, self, self.network(tasks, controlled), stream)

    def validate(self, learner: StreamLearner) -> Scores:
        return {f"val2_{name}": figure for name, figure in self._score(learner, final=False).items()}

    def test(self, learner: StreamLearner) -> Scores:
        return self._score(learner, final=True)

    def details(self, learner: StreamLearner, row: int) -> dict[str, Any]:
        """The matrix of accuracies. A task that has not yet arrived has null."""
        matrix = _matrix(learner).tolist()
        return {"accuracy_matrix": [[None if math.isnan(a) else round(a, 6) for a in row] for row in matrix]}

    def predictor(self, learner: StreamLearner, row: int) -> Predictor:
        pack, features = learner.pack, learner.network.features
        orders = [self.pixel_order(pack.seed, pack.final, task) for task in range(learner.stream.tasks)]
        stacked = torch.stack([torch.arange(features) if order is None else order for order in orders])
        return Predictor(_Classifier(learner, stacked), torch.zeros(2, 1 + features))

    def pack_size(self, method: Settings, device_type: str) -> int:
        return 1

    def final_length(self) -> float:
        return self.tasks / self.validation_tasks

    def _score(self, learner: StreamLearner, final: bool) -> Scores:
        if learner.pack.final != final:
            raise ValueError("the validation tasks are scored by `validate`, and the reported ones by `test`")
        if learner.steps_done not in learner.accuracies:
            # Before the first step, the untrained network is scored on the first task.
            tasks = range(max(learner.tasks_seen, 1))
            with torch.no_grad():
                accuracies = [self.correct(learner, task).float().mean() for task in tasks]
            learner.accuracies[learner.steps_done] = torch.stack(accuracies)
        if not learner.steps_done:
            return {"acc": learner.accuracies[0]}
        return summarise(_matrix(learner))


def _matrix(learner: StreamLearner) -> Tensor:
    """The accuracies, `[steps, tasks]`; NaN where nothing was scored."""
    matrix = learner.theta.new_full((learner.steps_done, learner.tasks_seen), math.nan)
    for step, accuracies in learner.accuracies.items():
        if step:
            matrix[step - 1, : len(accuracies)] = accuracies
    return matrix


class _Classifier(torch.nn.Module):
    """Logits from rows that hold a task's number, from 0, and then an image's own pixels, from 0 to 255."""

    v: Tensor
    theta: Tensor
    pixel_orders: Tensor
    statistics: Tensor

    def __init__(self, learner: StreamLearner, pixel_orders: Tensor) -> None:
        super().__init__()
        self.network = learner.network
        self.widths = [layer.shape[1] for layer in learner.statistics]
        statistics = torch.cat([learner.theta.new_empty(2, 0), *learner.statistics], dim=1)
        buffers = {"v": learner.v, "theta": learner.theta, "statistics": statistics}
        for name, tensor in {**buffers, "pixel_orders": pixel_orders}.items():
            self.register_buffer(name, copied(tensor))

    def forward(self, rows: Tensor) -> Tensor:
        tasks = rows[:, 0].long()
        inputs = rows[:, 1:].gather(1, self.pixel_orders[tasks]).float() / 255
        statistics = self.statistics.split_with_sizes(self.widths, dim=1) if self.widths else ()
        return self.network.logits(self.v, self.theta, inputs, tasks, statistics)
