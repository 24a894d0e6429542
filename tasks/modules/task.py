"""The base class of a task that is two PyTorch modules, a data set and two losses."""

import hashlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch

from bisweep.errors import NeedsGpu, ObjectiveError
from bisweep.methods import Settings, Sizes, StochasticMethod, footprint_of
from bisweep.tasks.base import CPU, Inputs, Pack, Predictor, Preflight, Scores, try_out
from bisweep.tasks.call_trace import curved_roles
from bisweep.tasks.modules.batches import Reader
from bisweep.tasks.modules.cache import forget, module_cache
from bisweep.tasks.modules.inputs import describe_rows, describe_weights
from bisweep.tasks.modules.learner import ModuleLearner
from bisweep.tasks.modules.members import Members, NoModel
from bisweep.tasks.modules.parameters import build
from bisweep.tasks.modules.saving import saved_model
from bisweep.tasks.modules.scoring import score
from bisweep.tasks.retraining import Baseline, Retraining

SEARCHED = ("train", "val1", "val2")
#: Copies of v and θ that a step holds: the method's variables, their updates and the gradients.
STATE_COPIES = 12
LARGEST_PACK, PACK_BYTES = 16, 2**29
#: By default, retraining takes this many passes, but no fewer and no more steps than these.
RETRAINING_PASSES, FEWEST_STEPS, MOST_STEPS = 20, 200, 2000
ADAM_RATES = (0.001, 0.003, 0.01, 0.03, 0.1)


@dataclass(frozen=True)
class ModuleTask(Members):
    """v and θ are the trainable parameters of two modules.

    Write `modules`, `dataset`, `inner` and `outer`. The modules that a member is given hold one
    configuration's values for the length of that call.
    """

    def prepare(self) -> str:
        forget()
        reader = module_cache(self, 0, CPU).reader
        return hashlib.sha256(b"".join(map(reader.checksum, SEARCHED))).hexdigest()[:16]

    def inputs(self, test: bool) -> Inputs:
        reader, found = Reader(self, seed=0), Inputs()
        if not test:
            forget()  # a large backbone must not be in memory twice
            found |= describe_weights(build(self, seed=0))
        for split in ["test"] if test else SEARCHED:
            found |= describe_rows(reader, split)
        return found

    def preflight(self, methods: Mapping[str, Settings]) -> Preflight:
        return try_out(self, methods)

    def learner(self, pack: Pack) -> ModuleLearner:
        method = pack.rows[0]
        variant = method.variant if isinstance(method, Baseline) else ""
        return ModuleLearner(self.variant(variant) if variant else self, pack)

    def validate(self, learner: ModuleLearner) -> Scores:
        return {f"val2_{name}": figure for name, figure in _scores(self, learner, "val2").items()}

    def test(self, learner: ModuleLearner) -> Scores:
        return _scores(self, learner, "test")

    def retraining(self) -> Sequence[Retraining]:
        """A few rates of Adam, unless the task's own `retrain` or `refit` trains θ.

        With a `start` or `rates`, every outer step trains θ afresh, so nothing is retrained.
        """
        if callable(self.start) or callable(self.rates):
            return ()
        if self.overrides("retrain") or (self.overrides("refit") and _refit_ignores_theta(self)):
            return [Retraining("task")]
        rows = module_cache(self, 0, CPU).reader.rows("train")
        usual = self.shared_defaults.get("batch_size") or self.step_rows or min(max(rows // 4, 32), 128)
        batch = min(int(usual), rows)
        passes = min(max(RETRAINING_PASSES, FEWEST_STEPS * batch / rows), MOST_STEPS * batch / rows)
        if not any(map(callable, (self.penalty, self.prox, self.constraints))):
            return [Retraining("adam", rate, passes, batch) for rate in ADAM_RATES]
        usual = float(self.shared_defaults.get("inner_lr", 0.1))
        return [Retraining("sgd", usual * factor, passes, batch) for factor in (0.1, 0.3, 1, 3)]

    def predictor(self, learner: ModuleLearner, row: int) -> Predictor | None:
        try:
            return saved_model(learner, row)
        except NoModel:  # `preflight` has said why
            return None

    def pack_size(self, method: Settings, device_type: str) -> int:
        # A large network keeps a device busy alone, so packing it would only cost memory.
        with suppress(NeedsGpu):
            return max(1, min(LARGEST_PACK, PACK_BYTES // _bytes_of_one(self, method)))
        return 1

    def memory(self, method: Settings, rows: int) -> int:
        with suppress(NeedsGpu):
            frozen = module_cache(self, 0, CPU).networks.frozen()
            return sum(x.numel() * x.element_size() for x in frozen) + rows * _bytes_of_one(self, method)
        return 0


def _scores(task: ModuleTask, learner: ModuleLearner, split: str) -> Scores:
    violation = learner.unmetered.violation(learner.state.v, learner.state.theta)
    return score(learner, split, task.chunk_rows) | {name: x[:, 0] for name, x in violation.items()}


def _refit_ignores_theta(task: ModuleTask) -> bool:
    learner = ModuleLearner(task, Pack([Retraining()] * 2))
    learner.state = learner.state.update(theta=learner.state.theta + torch.tensor([[0.0], [0.01]]))
    first, second = (learner.learned(row)["theta"] for row in range(2))
    return all(first[name].equal(second[name]) for name in first)


def _bytes_of_one(task: ModuleTask, method: Settings) -> int:
    """The memory of one configuration, from the method's footprint and the activations of a few rows."""
    method = method.baseline() if isinstance(method, Retraining) else method
    cache = module_cache(task, 0, CPU)
    networks, reader, passes = cache.networks, cache.reader, cache.passes["inner"]
    sizes = Sizes(reader.rows("train"), reader.rows("val1"), sum(networks.v.sizes), sum(networks.theta.sizes))
    footprint = footprint_of(method, sizes)
    rows = footprint.rows
    if task.step_rows and (task.paired_rows or not isinstance(method, StochasticMethod)):
        rows = min(rows, task.step_rows)
    activations, at_once = passes.activations, task.chunk_rows
    with suppress(ObjectiveError):  # the preflight refuses such a method
        at_once = passes.chunk_rows(rows)
        if curved_roles(method, (sizes.outer_rows, sizes.inner_rows)):
            activations = passes.curved_activations
    # Only the points of a small batch keep their graphs.
    graphs = 1 + footprint.points * (rows <= task.chunk_rows)
    numbers = (STATE_COPIES + 2 * footprint.points) * (sizes.v + sizes.theta) + footprint.numbers
    return int(numbers * networks.dtype.itemsize + graphs * activations.of(min(rows, at_once)))
