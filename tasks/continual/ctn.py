"""Contextual Transformation Networks (Pham, Liu, Sahoo, Hoi, 2021), trained by any bilevel method."""

from collections.abc import Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from bisweep.methods import Method, Problem, State
from bisweep.tasks.base import Pack, Scores
from bisweep.tasks.continual.learner import Stream, StreamLearner, copied
from bisweep.tasks.continual.loss import Divergence
from bisweep.tasks.continual.network import Loss, Network
from bisweep.tasks.continual.protocol import Protocol
from bisweep.tasks.continual.rows import RingMemory, Rows


def halve_and_clip(direction: Tensor) -> Tensor:
    return (0.5 * direction).clamp(-1, 1)


class Ctn(StreamLearner):
    """Trains CTN. Each round on a batch is one step of the method, whose state lasts for the whole stream.

    The method moves θ as well as v, by its own rule: its inner steps are CTN's.
    """

    def __init__(self, pack: Pack, protocol: Protocol, network: Network, stream: Stream) -> None:
        super().__init__(pack, protocol, network, stream)
        method = cast(Method, pack.rows[0])
        self.method = method.stack([method], like=self.theta)
        #: None until the first batch, since a method starts from a problem.
        self.state: State | None = None
        nothing = self.episodic.past
        self.episodic = RingMemory(protocol.memory_rows - protocol.semantic_rows, nothing)
        self.semantic = RingMemory(protocol.semantic_rows, nothing)
        #: One for each row of `episodic.past`.
        self.soft_targets = self.theta.new_empty(0, network.classes)

    def observe(self, batch: Rows) -> None:
        if batch.size > 1:  # a task's last batch may be one row, which g needs more
            self.semantic.add(batch.take(slice(1)))
            batch = batch.take(slice(1, None))
        self.episodic.add(batch)
        outer = self.network.cross_entropy(self.semantic.all())
        for _ in range(self.protocol.rounds):
            problem = Problem(outer, self.inner(batch), condition=halve_and_clip)
            problem = self.meter.watch(problem.with_v_frozen(self.v) if self.pack.frozen_v else problem)
            state = self.state or self.method.start(problem, self.v, self.theta, self.pack.seed)
            self.state = self.method.advance(problem, state.with_progress(self.progress))
            self.v, self.theta = self.state.v, self.state.theta

    def inner(self, batch: Rows) -> Loss:
        """g: cross-entropy on the batch, plus cross-entropy and distillation on a fresh draw of replay."""
        past, network = self.episodic.past, self.network
        if not past.size:
            return network.cross_entropy(batch)
        drawn = torch.randperm(past.size, generator=self.generator)[: self.protocol.replay_rows]
        rows = Rows.join([batch, past.take(drawn)])
        labels = network.one_hot(rows.labels)

        def weights(of_batch: float, of_replay: float) -> Tensor:
            column = labels.new_full((rows.size, 1), of_replay / len(drawn))
            column[: batch.size] = of_batch / batch.size
            return column

        soft_targets = torch.cat([labels[: batch.size], self.soft_targets[drawn]])
        per_entry = self.protocol.distillation / network.classes
        distillation = Divergence(soft_targets, weights(0, per_entry), self.protocol.temperature)
        return Loss(network, rows, [Divergence(labels, weights(1, 1)), distillation])

    def end_task(self) -> None:
        kept = self.episodic.current
        soft_targets = (self.predict(kept.inputs, kept.tasks) / self.protocol.temperature).softmax(dim=1)
        self.soft_targets = torch.cat([self.soft_targets, soft_targets])
        self.semantic.end_task()
        super().end_task()

    def diagnostics(self) -> Scores:
        return {name: figure.reshape(-1) for name, figure in self.state.log.items()} if self.state else {}

    def save(self, row: int) -> dict[str, Any]:
        return super().save(row) | {
            "method": self.state.save(row) if self.state else None,
            "semantic": [copied(tensor) for tensor in self.semantic.past],
            "soft_targets": copied(self.soft_targets),
        }

    def load(self, rows: Sequence[Mapping[str, Any]]) -> None:
        super().load(rows)
        (saved,), device = rows, self.pack.device
        self.state = State.load([saved["method"]], device) if saved["method"] else None
        self.semantic.past = Rows(*saved["semantic"]).to(device)
        self.soft_targets = saved["soft_targets"].to(device)
