"""Everything that a user can ask of a sweep. The command line's flags have these names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True, kw_only=True)
class Options:
    """None leaves a choice to the search space, the task or the machine."""

    methods: Sequence[str] | None = None
    space: str | Path = "paper"
    #: As `--set`: `{"outer_lr": [10, 100], "bome.eta": 0.5, "task.noise": 0.2}`.
    settings: Mapping[str, Any] = field(default_factory=dict)
    steps: int | None = None
    cost: float | None = None
    seeds: int | None = None
    search: str | None = None
    trials: int | None = None
    prune: bool | None = None
    by: str | None = None
    controls: bool = True
    plugins: Sequence[str | Path] = ()

    # These say where and how the work is done, and never change a result.
    out: str | Path | None = None
    name: str | None = None
    tracking_uri: str | None = None
    address: str | None = None
    storage: str | None = None
    device: str = "auto"
    workers: int | None = None
    threads: int = 1
    checkpoint_seconds: float = 60.0
    #: The command line, kept for the report.
    command: str | None = None
