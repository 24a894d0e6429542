"""Frozen dataclasses of settings that check their own values. Methods and tasks are both of this kind."""

import operator
import reprlib
import sys
from collections.abc import Mapping, Sequence
from dataclasses import MISSING, dataclass, field, fields
from numbers import Integral, Real
from typing import Any, ClassVar, Self

from bisweep.errors import UnknownName, UsageError

Value = float | int | str | bool
Search = str | Sequence[Value] | bool | None

_LARGEST: Any = sys.float_info.max
_SCALES = ("log", "linear")
_KINDS = {"float": float, "int": int, "str": str, "bool": bool}
_KIND_WORDS = {float: "a finite number", int: "a whole number", str: "text", bool: "true or false"}
_BOUNDS = {"above": operator.gt, "at_least": operator.ge, "below": operator.lt, "at_most": operator.le}


def setting(
    default: Value,
    doc: str = "",
    *,
    choices: Sequence[str] = (),
    search: Search = None,
    span: float | None = None,
    insist: bool = False,
    **bounds: float,
) -> Any:
    """A dataclass field with a description and limits.

    Args:
        default: The value where neither the user nor the task gives one.
        doc: What it means, for `bisweep list`.
        choices: The words that a `str` setting accepts.
        search: What the space `auto` tries: "log" for up to `span` times more or less than the default,
            "linear" for anything between the limits, a list of values, or False for the default alone. Left
            out, a float with two limits is "linear", another positive float is "log", and the rest stay.
        span: The factor for "log".
        insist: Whether the default holds even where a task has a shared default of this name.
        **bounds: The limits `above`, `at_least`, `below` and `at_most`.
    """
    if unknown := bounds.keys() - _BOUNDS.keys():
        raise UnknownName("bound", min(unknown), _BOUNDS)
    if isinstance(search, str) and search not in _SCALES:
        raise UnknownName("search", search, _SCALES)
    if search is True or (span is not None and not span > 1):
        raise UsageError(
            'search must be "log", "linear", a list of values or False, and span must be above 1'
        )
    declared = {"doc": doc, "choices": tuple(choices), "bounds": bounds}
    return field(default=default, metadata=declared | {"search": search, "span": span, "insist": insist})


def inherited(base: type, name: str, default: Value, **changes: Any) -> Any:
    """A base class's setting again, with its description and limits.

    Args:
        base: The class that declares it.
        name: The setting's name.
        default: Its new default.
        **changes: Another `search`, `span` or `insist`.
    """
    (old,) = (member for member in fields(base) if member.name == name)
    return field(default=default, metadata={**old.metadata, **changes}, kw_only=bool(old.kw_only))


@dataclass(frozen=True)
class Spec:
    """What one setting accepts."""

    name: str
    kind: type
    default: Value | None
    doc: str = ""
    choices: tuple[str, ...] = ()
    bounds: Mapping[str, float] = field(default_factory=dict)
    search: Search = None
    span: float | None = None
    insist: bool = False

    def check(self, value: Any) -> Value:
        """`value` as this setting's own type."""
        if not self._is_of_kind(value):
            raise UsageError(f"{self.name} must be {_KIND_WORDS[self.kind]}, not {reprlib.repr(value)}")
        if self.choices and value not in self.choices:
            raise UnknownName(self.name, value, self.choices)
        if not all(_BOUNDS[bound](value, limit) for bound, limit in self.bounds.items()):
            limits = (f"{bound.replace('_', ' ')} {limit:g}" for bound, limit in self.bounds.items())
            raise UsageError(f"{self.name} must be {' and '.join(limits)}, not {value!r}")
        return self.kind(value)

    def parse(self, text: str) -> Value:
        """The value as typed on a command line."""
        if self.kind is str:
            return self.check(text)
        if self.kind is bool:
            return self.check({"true": True, "false": False}.get(text.lower(), text))
        try:
            number = float(text)
        except ValueError:
            return self.check(text)
        return self.check(number)

    def _is_of_kind(self, value: Any) -> bool:
        if self.kind in (str, bool):
            return isinstance(value, self.kind)
        # Compared rather than converted, which would overflow for a whole number of 400 digits.
        if isinstance(value, bool) or not isinstance(value, Real) or not abs(value) <= _LARGEST:
            return False
        return self.kind is float or isinstance(value, Integral) or float(value).is_integer()


@dataclass(frozen=True)
class Settings:
    """A dataclass that checks its settings: the fields annotated `float`, `int`, `str` or `bool`."""

    name: ClassVar[str] = ""
    #: A built-in raises this when its results change, so that a later version does not reuse its stored runs.
    revision: ClassVar[int] = 1
    #: The name as papers print it, such as "AID-CG"; where it is empty, `name` serves.
    title = ""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        # A variant of BOME is not BOME.
        if "title" not in vars(cls):
            cls.title = ""

    def __post_init__(self) -> None:
        for name, spec in self.specs().items():
            object.__setattr__(self, name, spec.check(getattr(self, name)))

    @classmethod
    def specs(cls) -> dict[str, Spec]:
        """What each setting accepts, by its name."""
        specs = {}
        for member in fields(cls):
            # An annotation is text under `from __future__ import annotations`.
            kind = _KINDS.get(str(getattr(member.type, "__name__", member.type)))
            if kind:
                default = None if member.default is MISSING else member.default
                specs[member.name] = Spec(member.name, kind, default, **member.metadata)
        return specs

    @classmethod
    def spec(cls, name: str) -> Spec:
        """The declaration of the setting `name`."""
        specs = cls.specs()
        if name not in specs:
            raise UnknownName(f"{cls.name or cls.__name__} setting", name, specs)
        return specs[name]

    @classmethod
    def create(cls, values: Mapping[str, Any]) -> Self:
        """An instance with these values. Every mistake is a `UsageError` that names the setting."""
        specs = cls.specs()
        for name in values.keys() - specs.keys():
            cls.spec(name)
        for name, spec in specs.items():
            if spec.default is None and name not in values:
                raise UsageError(f"{cls.name or cls.__name__} needs a value for {name}")
        return cls(**values)

    @classmethod
    def summary(cls) -> str:
        """The first line of the class's docstring."""
        return (cls.__doc__ or "").strip().partition("\n")[0]

    def values(self) -> dict[str, Value]:
        """Each setting's value, by its name."""
        return {name: getattr(self, name) for name in self.specs()}

    def shared_values(self) -> dict[str, Value]:
        """The settings on which the rows of a pack must agree: all but the floats."""
        return {name: value for name, value in self.values().items() if not isinstance(value, float)}
