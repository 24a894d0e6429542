"""Everything that a user can ask of a sweep, declared once: for `sweep`, `compare` and their flags."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import wraps
from pathlib import Path
from typing import Any, Concatenate, ParamSpec, TypeVar

from bisweep.errors import UnknownName, UsageError
from bisweep.limits import MOST_SEARCHES, SWEEP_LIMITS
from bisweep.settings import Spec

Keywords = ParamSpec("Keywords")
Subject = TypeVar("Subject")
Answer = TypeVar("Answer")


def option(default: Any, about: str, shown_as: str = "", *, spec: Spec | None = None, flag: str = "") -> Any:
    """A field with a flag. `shown_as` stands for its value in `--help`; a flag without one is a switch."""
    metadata = {"about": about, "shown_as": shown_as, "spec": spec, "flag": flag}
    if isinstance(default, dict):
        return field(default_factory=dict, metadata=metadata)
    return field(default=default, metadata=metadata)


def _count(name: str) -> Spec:
    return Spec(name, int, None, bounds={"at_least": 1, "at_most": 100_000})


@dataclass(frozen=True, kw_only=True)
class Options:
    """The keywords of `sweep` and `compare`. Most are the commands' flags, with `_` for `-`.

    None leaves a choice to the search space, the task or the machine.
    """

    methods: Sequence[str] | None = option(
        None, "or `shortlist`; default: the space's, all for `auto`", "A,B"
    )
    space: str | Path | None = option(
        None, "a built-in space or a TOML file (default: paper for sweep, auto for compare)", "NAME|FILE"
    )
    #: The values of `--set`, by keys such as `outer_lr`, `bome.eta` and `task.noise`. Each is one or a list.
    settings: Mapping[str, Any] = option(
        {},
        "a setting's values; METHOD.NAME for one method's, task.NAME for the task's",
        "NAME=V1,V2",
        flag="--set",
    )
    steps: int | None = option(None, "outer steps for each configuration", "N", spec=SWEEP_LIMITS["steps"])
    cost: float | None = option(
        None,
        "or its oracle cost, in passes over train (default: the space's)",
        "PASSES",
        spec=SWEEP_LIMITS["cost"],
    )
    seconds: float | None = option(
        None, "or its seconds of training, on a clock of its own", "S", spec=SWEEP_LIMITS["seconds"]
    )
    seeds: int | None = option(
        None, "seeds for each winner and control; 0 leaves test unopened", "N", spec=SWEEP_LIMITS["seeds"]
    )
    search: str | None = option(
        None,
        "default: grid, or tpe if the space has ranges",
        "grid|tpe|random",
        spec=Spec("search", str, None, choices=("grid", "tpe", "random")),
    )
    trials: int | None = option(None, "configurations in each search", "N", spec=SWEEP_LIMITS["trials"])
    searches: int | None = option(
        None,
        "independent searches of each method (default: 1 for sweep; for compare, as the verdict needs)",
        "R",
        spec=Spec("searches", int, None, bounds={"at_least": 1, "at_most": MOST_SEARCHES}),
    )
    score: str | None = option(
        None,
        "judge θ trained afresh on the learned v (default for compare), or the method's own θ",
        "retrained|own",
        spec=Spec("score", str, None, choices=("retrained", "own")),
    )
    prune: bool | None = option(None, "stop poor trials early (default: where safe)")
    by: str | Sequence[str] | None = option(
        None, "a winner for each value of these settings", "SETTING[,SETTING…]"
    )
    controls: bool = option(True, "run the controls too (default: yes)")
    plugins: Sequence[str | Path] = option((), "your own methods or tasks", "FILE", flag="--plugin")
    keep_results: bool = option(False, "reuse stored runs although their code or data has changed")
    compile: str = option(
        "auto",
        "trace and compile the oracles (default: auto, where the planned work repays it)",
        "auto|always|never",
        spec=Spec("compile", str, None, choices=("auto", "always", "never")),
    )
    #: From a round's seed to the Optuna sampler that proposes that round.
    sampler: Callable[[int], Any] | None = None
    #: An Optuna pruner, asked at each rung in place of the halving rule.
    pruner: Any = None

    # These say where and how the work is done, and never change a result.
    out: str | Path | None = option(
        None, "the folder; the same command resumes it (default: under sweeps/)", "DIR"
    )
    name: str | None = option(None, "its name in MLflow and in the report (default: the folder's)", "NAME")
    tracking_uri: str | None = option(None, "default: $MLFLOW_TRACKING_URI, else DIR/mlflow.db", "URI")
    executor: str = option(
        "ray",
        "local trains in this process, with no Ray (default: ray)",
        "ray|local",
        spec=Spec("executor", str, None, choices=("ray", "local")),
    )
    address: str | None = option(None, "join this Ray cluster: auto, or HOST:PORT", "RAY")
    storage: str | None = option(
        None, "for checkpoints, where every node reaches it (default: DIR/storage)", "URI"
    )
    device: str = option(
        "auto",
        "default: auto, a GPU if there is one and the task gains from it",
        "auto|cpu|cuda",
        spec=Spec("device", str, None, choices=("auto", "cpu", "cuda")),
    )
    workers: int | None = option(
        None, "the most packs at once (default: all cores or GPUs)", "N", spec=_count("workers")
    )
    threads: int = option(1, "cores for each pack (default: 1)", "N", spec=_count("threads"))
    gpus: int | None = option(
        None,
        "the GPUs that an autoscaling cluster can grow to (default: those it has)",
        "N",
        spec=_count("gpus"),
    )
    gpu_share: float | None = option(
        None,
        "of a GPU, for each pack (default: by the packs' memory and number)",
        "SHARE",
        spec=Spec("gpu_share", float, None, bounds={"at_least": 0.01, "at_most": 1}),
    )
    checkpoint_seconds: float = option(
        60.0,
        "between checkpoints (default: 60)",
        "S",
        spec=Spec("checkpoint_seconds", float, None, bounds={"at_least": 0}),
    )
    stall_seconds: float | None = option(
        None,
        "fail a run whose step takes this long; 0 never does (default: by its earlier steps)",
        "S",
        spec=Spec("stall_seconds", float, None, bounds={"at_least": 0}),
    )
    #: Tune callbacks, which see each pack as a trial.
    callbacks: Sequence[Any] = ()
    #: The command line, kept for the report.
    command: str | None = None

    def __post_init__(self) -> None:
        for entry in fields(self):
            if (spec := entry.metadata.get("spec")) and (given := getattr(self, entry.name)) is not None:
                object.__setattr__(self, entry.name, spec.check(given))
        if len(budgets := [name for name in ("steps", "cost", "seconds") if getattr(self, name)]) > 1:
            raise UsageError(f"give --{budgets[0]} or --{budgets[1]}, not both")


def names_in(given: str | Sequence[str]) -> list[str]:
    """A list of names, which may be written with commas."""
    return (
        [name.strip() for name in given.split(",") if name.strip()] if isinstance(given, str) else list(given)
    )


def options_as_keywords(
    kind: Callable[Keywords, Options],
) -> Callable[[Callable[[Subject, Options], Answer]], Callable[Concatenate[Subject, Keywords], Answer]]:
    """Turn `f(subject, options)` into `f(subject, *, methods=…, space=…)`, for editors and `help` too."""
    keywords = inspect.signature(kind).parameters

    def decorate(function: Callable[[Subject, Options], Answer]) -> Any:
        signature = inspect.signature(function)
        subject = next(iter(signature.parameters.values()))

        @wraps(function)
        def call(*arguments: Any, **given: Any) -> Answer:
            named = {subject.name: given.pop(subject.name)} if subject.name in given else {}
            if unknown := given.keys() - keywords.keys():
                raise TypeError(f"{function.__name__}(): {UnknownName('keyword', min(unknown), keywords)}")
            return function(*arguments, **named, options=kind(**given))  # type: ignore[call-arg]

        call.__signature__ = signature.replace(parameters=[subject, *keywords.values()])  # type: ignore[attr-defined]
        return call

    return decorate
