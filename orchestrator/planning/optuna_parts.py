"""Checks a user's Optuna sampler and pruner, and describes them for the sweep's record."""

from typing import Any

from bisweep.errors import UsageError
from bisweep.orchestrator.codehash.fingerprint import arguments_of


def describe_sampler(factory: Any) -> dict[str, str] | None:
    """The class and the arguments of the samplers that `factory` makes."""
    if factory is None:
        return None
    from optuna import samplers  # `run` and `list` need no Optuna

    wanted = "sampler must be a function from a seed to a sampler, like `lambda seed: TPESampler(seed=seed)`"
    try:
        sampler, twin = factory(0), factory(0)
    except Exception as error:
        raise UsageError(f"{wanted}, but calling it raised {type(error).__name__}: {error}") from error
    if not isinstance(sampler, samplers.BaseSampler):
        raise UsageError(f"{wanted}, but it gave {type(sampler).__name__}")
    if isinstance(sampler, samplers.GridSampler | samplers.BruteForceSampler):
        raise UsageError(f"{type(sampler).__name__} works only inside Study.optimize; use search='grid'")
    # One with no seed draws one, which is no argument of the user's.
    return dict(sorted(arguments_of(sampler).items() & arguments_of(twin).items()))


def describe_pruner(pruner: Any) -> dict[str, str] | None:
    """The class and the arguments of a pruner."""
    if pruner is None:
        return None
    from optuna.pruners import BasePruner

    if not isinstance(pruner, BasePruner):
        raise UsageError(f"pruner must be an Optuna pruner, like SuccessiveHalvingPruner(), not {pruner!r}")
    return arguments_of(pruner)
