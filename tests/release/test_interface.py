"""A program written against a release keeps working."""

import dataclasses
import inspect
import re
import runpy
from inspect import Parameter
from pkgutil import resolve_name

import pytest

from bisweep.methods import METHODS

VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def broken_calls(function, released):
    """How calls with the `released` parameters, such as "KEYWORD_ONLY seed=", would now go wrong."""
    if not released:
        return []
    now = inspect.signature(function).parameters
    was = [re.fullmatch(r"(\w+) (\w+)(=?)", each).groups() for each in released]
    by_position = [name for kind, name, _ in was if kind == "POSITIONAL_OR_KEYWORD"]
    required = {name for _, name, default in was if not default}
    found = []
    positions = [name for name, each in now.items() if each.kind is Parameter.POSITIONAL_OR_KEYWORD]
    if positions[: len(by_position)] != by_position:
        found.append(f"took {by_position} by position, and now {positions}")
    if not any(each.kind is Parameter.VAR_KEYWORD for each in now.values()):
        found += [f"lost {name}" for kind, name, _ in was if kind == "KEYWORD_ONLY" and name not in now]
    needed = {name for name, each in now.items() if each.default is each.empty and each.kind not in VARIADIC}
    return found + [f"now needs {name}" for name in needed - required]


def breaks(thing, released):
    found = broken_calls(thing, released.get("parameters"))
    if released.get("fields"):
        kept = {each.name for each in dataclasses.fields(thing)}
        found += [f"lost the field {name}" for name in released["fields"] if name not in kept]
    if "abstract" in released:
        added = set(getattr(thing, "__abstractmethods__", ())) - set(released["abstract"])
        found += [f"subclasses must now write {name}" for name in added]
    for name, parameters in released.get("members", {}).items():
        if not hasattr(thing, name):
            found.append(f"lost {name}")
        else:
            found += [f"{name} {how}" for how in broken_calls(getattr(thing, name), parameters)]
    return found


def test_every_name_keeps_its_members_and_arguments(release):
    names = release.expected("interface")["names"]
    assert [f"{name} {how}" for name in names for how in breaks(resolve_name(name), names[name])] == []


def test_each_method_keeps_its_module_and_class(release):
    for name, path in release.expected("interface")["methods"].items():
        assert METHODS[name] is resolve_name(path)


def test_each_command_keeps_its_flags(release, command):
    for name, flags in release.expected("interface")["flags"].items():
        assert set(flags) <= set(re.findall(r"--[a-z-]+", command(name, "--help").stdout)), name


def test_the_catalogue_keeps_its_entries_and_defaults(release, command):
    listed = command("list", "--json").json
    for kind, entries in release.expected("interface")["list"].items():
        for entry in entries:
            assert any(is_kept(found, entry) for found in listed[kind]), entry


def is_kept(found, released, key=None):
    """Lists may grow, limits may widen, and wording may change."""
    if key == "description":
        return isinstance(found, str)
    if key in ("above", "at_least"):
        return found is None or found <= released
    if key in ("below", "at_most"):
        return found is None or found >= released
    if isinstance(released, dict):
        return found is not None and all(is_kept(found.get(key), released[key], key) for key in released)
    if isinstance(released, list):
        return all(any(is_kept(each, value) for each in found or ()) for value in released)
    return found == released


def test_run_gives_the_same_trial(release, command, assert_holds):
    trial = command("run", "cleaning-digits", "bome", "--steps", 5, "--json").json
    assert_holds(trial, release.expected("interface")["run"])


def test_clean_keeps_its_keys(release, command):
    flags = ("--label", "kind", "--trusted", "trusted.csv", "--out", "clean.csv", "--json")
    summary, released = command("clean", "doubtful.csv", *flags).json, release.expected("interface")["clean"]
    released = released | {"sweep": None}  # which 0.1.0 too gave wherever it ran none
    assert {key: type(summary[key]) for key in released} == {key: type(released[key]) for key in released}
    assert summary["rows"] == released["rows"]


@pytest.mark.slow
def test_its_program_runs(release, shared_ray, without_ray, unrendered, capsys):
    runpy.run_path(str(release.program), run_name="__main__")
    assert capsys.readouterr().out.endswith("Every name works.\n")
