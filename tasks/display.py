"""How a task's results are shown: what its scores mean, and the figures and tables that are its own.

All of it is plain data, which a sweep stores. So a report needs neither the task's code nor its data, and a
task needs no plotting library.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass, field, replace
from typing import Any

from bisweep.errors import UnknownName, UsageError

#: What a curve can be drawn against.
SPENT = ("steps", "oracle_cost", "seconds")
#: Before a score's name, it says that θ was trained afresh on the learned v.
RETRAINED = "retrained_"


@dataclass(frozen=True)
class Score:
    label: str
    #: None for a figure that is only drawn, and ranks nothing.
    higher_is_better: bool | None = None
    _: KW_ONLY
    #: It is a fraction, and is shown times 100.
    per_cent: bool = False
    #: For a score that spans many orders of magnitude: seeds are compared by its logarithm, and values
    #: below the floor count as equal, being rounding.
    floor: float | None = None
    #: Whether it is measured on validation 2 or test, whose name then goes before the label.
    of_split: bool = True

    def __post_init__(self) -> None:
        if self.floor is not None and not self.floor > 0:
            raise UsageError(f"the floor of the score {self.label!r} must be above 0, not {self.floor!r}")


@dataclass(frozen=True)
class View:
    """A figure or table of the task's own. It appears if the final runs have recorded what it needs."""

    #: Of its files.
    name: str
    caption: str

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,59}", self.name):
            raise UsageError(f"{self.name!r} cannot name a view's files: use a to z, digits, _ and -")


@dataclass(frozen=True)
class Curves(View):
    """A panel for each of `scores`, which are keys of `validate`, against each of `against`."""

    scores: Sequence[str]
    against: Sequence[str] = ("oracle_cost",)
    log_x: bool = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if unknown := set(self.against) - set(SPENT):
            raise UnknownName("x axis", min(unknown), SPENT)


@dataclass(frozen=True)
class Paths(View):
    """A panel for each method, with its way through a plane."""

    #: By label, the two keys of `validate` that are a path's x and y. The first path is the main one.
    paths: Mapping[str, Sequence[str]]
    axis_labels: Sequence[str] = ("x", "y")
    #: Keys of `details`: a polygon to shade, and points (or lists of them) to mark.
    region: str = ""
    landmarks: Sequence[str] = ()
    #: Left, right, bottom and top; by default the panel fits what it shows.
    limits: Sequence[float] = ()


@dataclass(frozen=True)
class Heatmap(View):
    """A panel for each method, with the mean over seeds of the matrix `details[detail]`."""

    detail: str
    #: The score that its entries are, which gives their label and unit.
    score: str
    axis_labels: Sequence[str] = ("column", "row")


@dataclass(frozen=True)
class ImageSheet(View):
    """A sheet for each method. `details[detail]` has grey `images` (0 to 255), `given` and any `true`."""

    detail: str


@dataclass(frozen=True)
class Lines(View):
    """A panel for each method. `details[detail]` has, by label, a line's x values and its y values."""

    detail: str
    axis_labels: Sequence[str] = ("x", "y")
    #: False draws points, and those of the first seed alone.
    joined: bool = True


@dataclass(frozen=True)
class Shares(View):
    """The keys of `validate` that begin with `prefix`: a panel for each method, and a table of their ends."""

    prefix: str
    #: What the rest of a key names, such as "source".
    of: str = "part"


@dataclass(frozen=True)
class ScoreTable(View):
    """Test scores, with the controls and `baselines` first, and then the other methods behind a `prefix`."""

    scores: Sequence[str]
    baselines: Sequence[str] = ()
    prefix: str = ""


_KINDS = {kind.__name__: kind for kind in (Curves, Paths, Heatmap, ImageSheet, Lines, Shares, ScoreTable)}

#: What any task may record without declaring it.
COMMON_SCORES = {
    "accuracy": Score("accuracy", True, per_cent=True),
    "loss": Score("loss", False),
    "hypergradient_norm": Score("‖∇Φ‖²", False, floor=1e-24, of_split=False),
    "smoothness": Score("smoothness", of_split=False),
    "violation": Score("violation", of_split=False),
    "f": Score("outer objective f", of_split=False),
    "g": Score("inner objective g", of_split=False),
}
COMMON_VIEWS = (
    Curves(
        "hypergradient_norm",
        "The squared norm of the true hypergradient, whose own cost is not counted.",
        ["hypergradient_norm"],
        against=("oracle_cost", "seconds"),
        log_x=True,
    ),
    Curves("objectives", "The two objectives. Large data is stood for by one fixed sample.", ["f", "g"]),
)


@dataclass(frozen=True, kw_only=True)
class Display:
    #: By name, without `val2_` or `test_`. Tables show them in this order.
    scores: Mapping[str, Score] = field(default_factory=dict)
    views: Sequence[View] = ()
    #: What the task calls its steps, on an axis.
    steps: str = "outer steps"
    #: The controls that know what no method can, such as the true labels. A method need not beat these.
    oracles: Sequence[str] = ()
    #: The keys of `details` that `--json` prints for each seed.
    printed: Sequence[str] = ()

    def __post_init__(self) -> None:
        for view in self.views:
            if type(view) not in _KINDS.values():
                raise UsageError(f"a view must be one of {', '.join(_KINDS)}, not {view!r}")

    def score(self, key: str) -> Score:
        """How the score `key` is shown, which may name its split. An undeclared one has no direction."""
        name = bare(key)
        if name.startswith(RETRAINED) and name not in self.scores:
            own = self.score(name.removeprefix(RETRAINED))
            return replace(own, label=f"retrained {own.label}")
        return self.scores.get(name) or COMMON_SCORES.get(name) or Score(name)

    def title(self, key: str) -> str:
        """The title of an axis or a column: `val2_accuracy` is "validation 2 accuracy (%)"."""
        score = self.score(key)
        split = {"val2_": "validation 2 ", "test_": "test "}.get(key.removesuffix(bare(key)), "")
        title = split + score.label if score.of_split else score.label
        return f"{title} (%)" if score.per_cent else title

    def to_json(self) -> dict[str, Any]:
        views = [{"kind": type(view).__name__, **asdict(view)} for view in self.views]
        return asdict(self) | {"views": views}

    @classmethod
    def from_json(cls, written: Mapping[str, Any]) -> "Display":
        scores = {name: Score(**score) for name, score in written["scores"].items()}
        views = [_KINDS[view.pop("kind")](**view) for view in map(dict, written["views"])]
        return cls(**{**written, "scores": scores, "views": views})


def bare(key: str) -> str:
    """A score's name without its split."""
    return re.sub(r"^(val2|test)_", "", key)
