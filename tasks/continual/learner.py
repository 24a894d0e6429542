"""What all continual learners share: one task of the stream a step, batch by batch."""

from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from bisweep.allocator import keep_freed_memory
from bisweep.methods import Problem
from bisweep.methods.core.randomness import generator_for
from bisweep.tasks.base import Learner, Pack
from bisweep.tasks.continual.network import Network
from bisweep.tasks.continual.protocol import Protocol
from bisweep.tasks.continual.rows import RingMemory, Rows


@dataclass(frozen=True)
class Stream:
    """All that a learner is given of the data."""

    tasks: int
    rows_per_task: int
    #: A task's training rows, in their order of arrival.
    training_rows: Callable[[int], Rows]


class StreamLearner(Learner):
    """A pack of one. Subclasses give `observe`, and may extend `end_task`."""

    length: int

    def __init__(self, pack: Pack, protocol: Protocol, network: Network, stream: Stream) -> None:
        if len(pack.rows) != 1:
            raise ValueError(f"a continual learner runs one configuration, not {len(pack.rows)}")
        super().__init__(pack)
        self.protocol, self.network, self.stream = protocol, network, stream
        self.length, self.rows_per_pass = stream.tasks, stream.tasks * stream.rows_per_task
        self.steps_done = 0
        self.generator = generator_for("start", pack.seed)
        self.theta = network.initial_theta(self.generator).to(pack.device)
        v = network.controller.initial(self.generator) if network.controller else torch.empty(1, 0)
        self.v = v.to(pack.device)
        self.episodic = RingMemory(protocol.memory_rows, Rows.none(network.features, pack.device))
        #: Batch normalisation's, for prediction.
        self.statistics: list[Tensor] = []
        #: Row i has the accuracies after step i. The task fills it; it is here to be saved with the rest.
        self.accuracies: dict[int, Tensor] = {}

    @property
    def tasks_seen(self) -> int:
        return self.steps_done

    def advance(self) -> None:
        if self.steps_done == self.length:
            raise ValueError(f"the stream has ended, after {self.length} steps")
        self.generator = generator_for("learning", self.pack.seed, self.steps_done)
        keep_freed_memory()
        with torch.no_grad():
            self.learn()
        self.steps_done += 1

    def learn(self) -> None:
        rows = self.stream.training_rows(self.steps_done).to(self.pack.device)
        for index, batch in enumerate(rows.batches(self.protocol.batch)):
            self.progress = (self.steps_done + index * self.protocol.batch / rows.size) / self.length
            self.observe(batch)
        self.statistics = self.network.statistics(self.v, self.theta, self.episodic.all())
        self.end_task()

    @abstractmethod
    def observe(self, batch: Rows) -> None:
        """Learn from rows that will not come again."""

    def end_task(self) -> None:
        self.episodic.end_task()

    def gradient(self, rows: Rows, theta: Tensor, statistics: Sequence[Tensor] = ()) -> Tensor:
        """The gradient in θ of the mean cross-entropy, counted by the meter."""
        loss = self.network.cross_entropy(rows, statistics)
        return self.meter.watch(Problem(loss, loss)).inner.at(self.v, theta).grad_theta

    def predict(self, inputs: Tensor, tasks: Tensor) -> Tensor:
        """Logits."""
        with torch.no_grad():
            return self.network.logits(self.v, self.theta, inputs, tasks, self.statistics)

    def diverged(self) -> Tensor:
        return ~(self.v.isfinite().all(dim=1) & self.theta.isfinite().all(dim=1))

    def save(self, row: int) -> dict[str, Any]:
        return {
            "steps_done": self.steps_done,
            "v": copied(self.v),
            "theta": copied(self.theta),
            "episodic": [copied(tensor) for tensor in self.episodic.past],
            "statistics": [copied(tensor) for tensor in self.statistics],
            "accuracies": {step: copied(tensor) for step, tensor in self.accuracies.items()},
        }

    def learned(self, row: int) -> dict[str, Any]:
        statistics = [copied(tensor) for tensor in self.statistics]
        return {"v": copied(self.v[0]), "theta": copied(self.theta[0]), "statistics": statistics}

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        (saved,), device = rows, self.pack.device
        self.steps_done = saved["steps_done"]
        self.v, self.theta = saved["v"].to(device), saved["theta"].to(device)
        self.episodic.past = Rows(*saved["episodic"]).to(device)
        self.statistics = [tensor.to(device) for tensor in saved["statistics"]]
        self.accuracies = {step: tensor.to(device) for step, tensor in saved["accuracies"].items()}


def copied(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)
