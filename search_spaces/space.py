"""A search space: axes for any method, and the defaults of a sweep."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any

from bisweep.methods import Settings, UsageError
from bisweep.search_spaces.auto import auto_axes
from bisweep.search_spaces.axes import Axis, Choices, Multiple, Range, tidy
from bisweep.search_spaces.method_space import MethodSpace
from bisweep.settings import Value

#: `{ of = "default", times = [...] }` scales the task's default for the setting itself.
DEFAULT = "default"


@contextmanager
def blaming(origin: str) -> Iterator[None]:
    """Prefix a user's mistake with the place where it was made."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{origin}: {error}") from None


@dataclass(frozen=True)
class Entry:
    axis: Axis
    #: Such as "grid.toml: shared.outer_lr".
    origin: str


@dataclass(frozen=True)
class Space:
    """A search space as its TOML file gives it. The fields are that file's keys."""

    name: str
    description: str = ""
    methods: Sequence[str] = ()
    steps: int | None = None
    seeds: int | None = None
    by: str | None = None
    task: Mapping[str, Value] = field(default_factory=dict)
    shared: Mapping[str, Entry] = field(default_factory=dict)
    by_method: Mapping[str, Mapping[str, Entry]] = field(default_factory=dict)
    cost: float | None = None
    seconds: float | None = None
    trials: int | None = None
    #: The default of `trials` where each method is searched several times.
    repeated_trials: int | None = None
    #: Whether a setting with no axis here is searched as it declares, and the best trials are confirmed.
    auto: bool | None = None

    def over(self, base: "Space") -> "Space":
        """This space, with `base` supplying whatever it leaves out."""
        by_method = {
            method: {name: entry for name, entry in entries.items() if name not in self.shared}
            for method, entries in base.by_method.items()
        }
        for method, entries in self.by_method.items():
            by_method[method] = {**by_method.get(method, {}), **entries}
        budget = self if self.steps or self.cost or self.seconds else base
        return replace(
            self,
            methods=self.methods or base.methods,
            steps=budget.steps,
            cost=budget.cost,
            seconds=budget.seconds,
            trials=self.trials or base.trials,
            repeated_trials=self.repeated_trials or self.trials or base.repeated_trials,
            auto=base.auto if self.auto is None else self.auto,
            seeds=base.seeds if self.seeds is None else self.seeds,
            by=self.by or base.by,
            task={**base.task, **self.task},
            shared={**base.shared, **self.shared},
            by_method=by_method,
        )

    def with_axis(self, method: str, name: str, entry: Entry) -> "Space":
        """A copy in which this `method` searches the setting `name` as `entry` says."""
        entries = {**self.by_method.get(method, {}), name: entry}
        return replace(self, by_method={**self.by_method, method: entries})

    def entries(self, method: str, defaults: Settings) -> dict[str, Entry]:
        """The axes that apply to this `method`, whose settings are `defaults`."""
        specs = defaults.specs()
        shared = {
            name: entry for name, entry in self.shared.items() if name in specs and _applies(entry, specs)
        }
        return shared | dict(self.by_method.get(method, {}))

    def needs_sampling(self, method: str, defaults: Settings) -> bool:
        """Whether this `method`'s axes cannot be listed as a grid."""
        axes = (entry.axis for entry in self.entries(method, defaults).values())
        return bool(self.auto) or any(isinstance(axis, Range) and axis.points is None for axis in axes)

    def for_method(
        self, method: str, defaults: Settings, *, grid: bool, cost: float | None = None
    ) -> MethodSpace:
        """The method's axes, checked against its settings. For a `grid`, ranges become lists."""
        given = self.entries(method, defaults)
        listed = {name: entry.axis for name, entry in given.items()}
        with blaming(method):
            declared = auto_axes(defaults, cost, listed) if self.auto else {}
        entries = {name: Entry(axis, f"{method}'s search of {name}") for name, axis in declared.items()}
        axes = {}
        for name, entry in sorted((entries | given).items()):
            with blaming(entry.origin):
                axes[name] = _fit(entry.axis, name, defaults, grid)
        return MethodSpace(method, defaults, axes)


def _applies(entry: Entry, specs: Mapping[str, Any]) -> bool:
    """Whether a shared entry suits a method. A multiple does not, if the method lacks what it follows."""
    return not isinstance(entry.axis, Multiple) or entry.axis.of in (DEFAULT, *specs)


def _fit(axis: Axis, name: str, defaults: Settings, grid: bool) -> Axis:
    spec = defaults.spec(name)
    axis = axis.fitted(spec)
    if isinstance(axis, Multiple) and axis.of == DEFAULT:
        return Choices(tuple(tidy(factor * getattr(defaults, name)) for factor in axis.values)).fitted(spec)
    if isinstance(axis, Multiple):
        axis.fitted(defaults.spec(axis.of))
    return axis.spaced(spec) if grid and isinstance(axis, Range) else axis
