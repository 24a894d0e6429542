"""Runs one method on one problem, with tensors in the user's own shapes."""

from dataclasses import dataclass

from torch import Tensor

from bisweep.errors import UsageError
from bisweep.methods.core.meter import Meter
from bisweep.methods.core.method import Method
from bisweep.methods.core.problem import Problem
from bisweep.settings import Spec


@dataclass(frozen=True)
class Result:
    v: Tensor
    theta: Tensor
    steps: int
    diverged: bool
    oracle_calls: Meter


def solve(method: Method, problem: Problem, v0: Tensor, theta0: Tensor, steps: int, seed: int = 0) -> Result:
    """Take `steps` outer steps from (v0, theta0), which are left unchanged. `seed` fixes the batches."""
    if not isinstance(method, Method):
        raise UsageError(f"method must be a method with its settings, like METHODS['bome'](), not {method!r}")
    for name, start in (("v0", v0), ("theta0", theta0)):
        if not (isinstance(start, Tensor) and start.is_floating_point()):
            found = start.dtype if isinstance(start, Tensor) else type(start).__name__
            raise UsageError(f"{name} must be a floating-point tensor, not {found}")
    if (v0.dtype, v0.device) != (theta0.dtype, theta0.device):
        raise UsageError(
            f"v0 ({v0.dtype} on {v0.device}) and theta0 ({theta0.dtype} on {theta0.device}) must agree"
        )
    steps = int(Spec("steps", int, None, bounds={"at_least": 0}).check(steps))

    meter = Meter()
    problem = meter.watch(problem.shaped(v0.shape, theta0.shape))
    pack = method.stack([method], like=theta0)
    state = pack.start(
        problem, v0.detach().clone().reshape(1, -1), theta0.detach().clone().reshape(1, -1), seed
    )
    for _ in range(steps):
        state = pack.advance(problem, state)
    v, theta = state.v.reshape(v0.shape), state.theta.reshape(theta0.shape)
    return Result(v, theta, steps, bool(state.diverged()), meter)
