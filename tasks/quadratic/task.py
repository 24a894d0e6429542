"""The theory papers' test problem, after the simulated data of benchopt/benchmark_bilevel."""

from dataclasses import dataclass
from functools import lru_cache

import torch

from bisweep.methods import Problem, Settings, Sizes, UsageError, dot, footprint_of, setting
from bisweep.methods.core.randomness import generator_for
from bisweep.tasks.base import TASKS, Pack, Scores, Task
from bisweep.tasks.display import COMMON_SCORES, Display, Score
from bisweep.tasks.quadratic.data import FLATTEST, Answer, random_rows
from bisweep.tasks.quadratic.defaults import METHOD_DEFAULTS, SHARED_DEFAULTS
from bisweep.tasks.quadratic.objective import AllSquares
from bisweep.tasks.toys.task import ToyLearner

_MOST_ENTRIES = 2**28


@TASKS.register("quadratic")
@dataclass(frozen=True)
class RandomQuadratics(Task):
    """Means of random quadratics, scored by the true squared norm of the hypergradient."""

    family = "quadratic"
    criterion = "hypergradient_norm"
    display = Display(
        scores={
            "hypergradient_norm": COMMON_SCORES["hypergradient_norm"],
            "distance": Score("‖v − v*‖", False, floor=1e-12, of_split=False),
        }
    )
    has_frozen_control = False
    shared_defaults = SHARED_DEFAULTS
    method_defaults = METHOD_DEFAULTS

    condition_number: float = setting(
        10.0, "κ: g's curvature in θ runs from 1/κ to 1", at_least=1, at_most=1e8
    )
    coupling: float = setting(0.1, "every singular value of the mixed derivatives", above=0, at_most=10)
    inner_rows: int = setting(32768, "quadratics in g", at_least=2)
    outer_rows: int = setting(1024, "quadratics in f", at_least=2)
    theta_size: int = setting(100, "entries of θ", at_least=1, at_most=2000)
    v_size: int = setting(10, "entries of v", at_least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        width = self.v_size + self.theta_size
        if self.v_size > self.theta_size:
            raise UsageError(f"v_size ({self.v_size}) may not exceed theta_size ({self.theta_size})")
        if min(self.inner_rows, self.outer_rows) < width:
            raise UsageError(
                f"inner_rows and outer_rows must be at least v_size + theta_size, which is {width}"
            )
        if (self.inner_rows + self.outer_rows) * width > _MOST_ENTRIES:
            raise UsageError("inner_rows and outer_rows would take more than 2 GiB at these sizes")

    def problem(self, device: torch.device) -> Problem:
        """The same for every seed."""
        return _built(self, device)[0]

    def answer(self, device: torch.device) -> Answer:
        return _built(self, device)[1]

    def learner(self, pack: Pack) -> ToyLearner:
        generator = generator_for("quadratic start", pack.seed)
        start = torch.randn(self.v_size + self.theta_size, generator=generator, dtype=torch.float64)
        return ToyLearner(pack, self.problem(pack.device), *start.to(pack.device).tensor_split([self.v_size]))

    def validate(self, learner: ToyLearner) -> Scores:
        answer, v = self.answer(learner.pack.device), learner.state.v
        gradient = answer.hypergradient(v)
        return {
            "hypergradient_norm": dot(gradient, gradient)[:, 0],
            "distance": (v - answer.best_v).norm(dim=1),
        }

    def test(self, learner: ToyLearner) -> Scores:
        return self.validate(learner)

    def gains_from_gpu(self) -> bool:
        return False

    def pack_size(self, method: Settings, device_type: str) -> int:
        return 64

    def memory(self, method: Settings, rows: int) -> int:
        sizes = Sizes(self.inner_rows, self.outer_rows, self.v_size, self.theta_size)
        held = footprint_of(method, sizes)
        width = self.v_size + self.theta_size
        tables = 4 * (self.inner_rows + self.outer_rows) * width
        return 8 * (tables + rows * (held.numbers + (30 + 2 * held.points) * width))


@lru_cache(maxsize=2)
def _built(task: RandomQuadratics, device: torch.device) -> tuple[Problem, Answer]:
    def squares(name: str, rows: int, flattest: float) -> AllSquares:
        generator = generator_for(f"quadratic {name}")
        table = random_rows(rows, task.v_size, task.theta_size, flattest, task.coupling, generator)
        return AllSquares(table.to(device), task.v_size)

    f, g = squares("f", task.outer_rows, FLATTEST), squares("g", task.inner_rows, 1 / task.condition_number)
    return Problem(f, g), Answer.of(f, g)
