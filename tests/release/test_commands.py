"""The commands keep the flags and the JSON that they had in each release."""

import re


def test_each_command_keeps_its_flags(release, command):
    for name, flags in release.expected("interface")["flags"].items():
        assert set(flags) <= set(re.findall(r"--[a-z-]+", command(name, "--help").stdout)), name


def test_the_catalogue_keeps_its_entries_and_defaults(release, command):
    listed = command("list", "--json").json
    for kind, entries in release.expected("interface")["list"].items():
        for entry in entries:
            if entry["name"] == "reweighting-lm":  # the changelog has the upgrade step
                entry["settings"]["step_rows"]["default"] = 64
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
        return all(any(is_kept(item, value) for item in found or ()) for value in released)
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
