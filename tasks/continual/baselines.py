"""The learners that CTN is compared with, each with its settings. They train the plain backbone."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import torch

from bisweep.methods import Settings, setting
from bisweep.tasks.base import Pack
from bisweep.tasks.continual.learner import Stream, StreamLearner, copied
from bisweep.tasks.continual.network import Network
from bisweep.tasks.continual.projection import project
from bisweep.tasks.continual.protocol import Protocol
from bisweep.tasks.continual.rows import Rows


@dataclass(frozen=True)
class Baseline(Settings):
    lr: float = setting(0.03, "step size of SGD", above=0, search="log", span=30)


@dataclass(frozen=True)
class Offline(Baseline):
    """SGD on all tasks at once, shuffled together: what no forgetting would give."""

    name = "offline"
    title = "Offline"
    epochs: int = setting(3, "passes over all tasks", at_least=1, search=False)


@dataclass(frozen=True)
class Ewc(Baseline):
    """Elastic weight consolidation: holds θ near where each task left it (Kirkpatrick et al., 2017)."""

    name = "ewc"
    title = "EWC"
    strength: float = setting(
        10.0, "weight λ of the quadratic penalty; 0 is plain SGD", at_least=0, search="log", span=100
    )
    updates: int = setting(1, "steps on each batch", at_least=1, search=False)


@dataclass(frozen=True)
class ErRing(Baseline):
    """Experience replay from a ring buffer (Chaudhry et al., 2019)."""

    name = "er_ring"
    title = "ER-Ring"
    replay: int = setting(10, "rows of earlier tasks that join each step", at_least=1, search=False)
    updates: int = setting(1, "steps on each batch", at_least=1, search=False)


@dataclass(frozen=True)
class Gem(Baseline):
    """Gradient episodic memory: no step may raise an earlier task's loss (Lopez-Paz, Ranzato, 2017)."""

    name = "gem"
    title = "GEM"
    margin: float = setting(
        0.5,
        "least weight γ of each earlier task's gradient in a projection",
        at_least=0,
        search=(0.0, 0.1, 0.5, 1.0),
    )
    updates: int = setting(1, "steps on each batch", at_least=1, search=False)


@dataclass(frozen=True)
class Mer(Baseline):
    """Meta-experience replay: Reptile over new and remembered rows (Riemer et al., 2019)."""

    name = "mer"
    title = "MER"
    within_rate: float = setting(
        0.3, "Reptile's step β after each sequence", above=0, at_most=1, search="log", span=10
    )
    across_rate: float = setting(
        1.0, "Reptile's step γ after all sequences", above=0, at_most=1, search=False
    )
    sequences: int = setting(1, "sequences s for each group of new rows", at_least=1, search=False)
    replay_steps: int = setting(5, "steps on remembered rows in a sequence", at_least=1, search=False)
    step_rows: int = setting(10, "rows in each SGD step; 1 in Riemer et al.", at_least=1, search=False)


Chosen = TypeVar("Chosen", bound=Baseline)


class BaselineLearner(StreamLearner, Generic[Chosen]):
    @property
    def settings(self) -> Chosen:
        return cast(Chosen, self.pack.rows[0])

    def descend(self, rows: Rows) -> None:
        self.theta = self.theta.add(self.gradient(rows, self.theta), alpha=-self.settings.lr)


class OfflineLearner(BaselineLearner[Offline]):
    """Takes the whole stream in one step."""

    def __init__(self, pack: Pack, protocol: Protocol, network: Network, stream: Stream) -> None:
        super().__init__(pack, protocol, network, stream)
        self.length = 1

    @property
    def tasks_seen(self) -> int:
        return self.steps_done * self.stream.tasks

    def learn(self) -> None:
        rows = Rows.join([self.stream.training_rows(task) for task in range(self.stream.tasks)])
        rows = rows.to(self.pack.device)
        for _ in range(self.settings.epochs):
            for batch in torch.randperm(rows.size, generator=self.generator).split(self.protocol.batch):
                self.observe(rows.take(batch))
        sample = rows.sample(self.protocol.memory_rows * self.stream.tasks, self.generator)
        self.statistics = self.network.statistics(self.v, self.theta, sample)

    def observe(self, batch: Rows) -> None:
        self.descend(batch)


class ErRingLearner(BaselineLearner[ErRing]):
    def observe(self, batch: Rows) -> None:
        for _ in range(self.settings.updates):
            self.descend(Rows.join([batch, self.episodic.past.sample(self.settings.replay, self.generator)]))
        self.episodic.add(batch)


class EwcLearner(BaselineLearner[Ewc]):
    """EWC's learner. The penalty ½λ Σ_t F_t (θ − θ_t)² needs only the sums of F_t and of F_t θ_t."""

    def __init__(self, pack: Pack, protocol: Protocol, network: Network, stream: Stream) -> None:
        super().__init__(pack, protocol, network, stream)
        self.fisher = self.weighted_optima = torch.zeros_like(self.theta)

    def observe(self, batch: Rows) -> None:
        # The penalty's step is implicit. An explicit one diverges once lr·λ·ΣF passes 2, and ΣF grows with
        # every task, so settings that were safe on the validation tasks would fail on a longer stream.
        pull = self.settings.lr * self.settings.strength
        for _ in range(self.settings.updates):
            self.descend(batch)
            self.theta = self.theta.add(self.weighted_optima, alpha=pull) / (pull * self.fisher + 1)
        self.episodic.add(batch)

    def end_task(self) -> None:
        kept, fisher = self.episodic.current, torch.zeros_like(self.theta)
        for row in kept.batches(1):
            gradient = self.gradient(row, self.theta, self.statistics)
            fisher.addcmul_(gradient, gradient, value=1 / kept.size)
        self.fisher, self.weighted_optima = self.fisher + fisher, self.weighted_optima + fisher * self.theta
        super().end_task()

    def save(self, row: int) -> dict[str, Any]:
        return super().save(row) | {"penalty": [copied(self.fisher), copied(self.weighted_optima)]}

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        super().load(rows)
        self.fisher, self.weighted_optima = (tensor.to(self.pack.device) for tensor in rows[0]["penalty"])


class GemLearner(BaselineLearner[Gem]):
    def observe(self, batch: Rows) -> None:
        memories = list(self.episodic.past.batches(min(self.episodic.capacity, self.stream.rows_per_task)))
        for _ in range(self.settings.updates):
            direction = self.gradient(batch, self.theta)
            if memories:
                earlier = torch.cat([self.gradient(memory, self.theta) for memory in memories])
                direction = project(direction, earlier, self.settings.margin)
            self.theta = self.theta.add(direction, alpha=-self.settings.lr)
        self.episodic.add(batch)


class MerLearner(BaselineLearner[Mer]):
    """Algorithm 1 of the paper, with a group of `step_rows` rows wherever it has one row."""

    def observe(self, batch: Rows) -> None:
        settings = self.settings
        for new in batch.batches(settings.step_rows):
            memory, before_all = self.episodic.all(), self.theta
            for _ in range(settings.sequences):
                before = self.theta
                replayed = memory.sample(settings.replay_steps * settings.step_rows, self.generator)
                for rows in (*replayed.batches(settings.step_rows), new):
                    self.descend(rows)
                self.theta = before.lerp(self.theta, settings.within_rate)
            self.theta = before_all.lerp(self.theta, settings.across_rate)
            self.episodic.add(new)


LEARNERS: Mapping[type[Settings], type[StreamLearner]] = {
    Offline: OfflineLearner,
    Ewc: EwcLearner,
    Mer: MerLearner,
    Gem: GemLearner,
    ErRing: ErRingLearner,
}
