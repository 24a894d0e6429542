import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bisweep.methods import METHODS, UsageError
from bisweep.search_spaces.axes import Choices, Range, parse_axis
from bisweep.search_spaces.loader import built_in_spaces, load_space
from bisweep.tasks import TASKS

DIGITS = TASKS["cleaning-digits"]
BUILT_IN = [(task, space) for task in sorted(TASKS) for space in built_in_spaces(TASKS[task])]


def points(space, method, task=DIGITS):
    method_space = space.for_method(method, task.configure(method), grid=True)
    return [method_space.configuration(point).values() for point in method_space.grid()]


@pytest.fixture
def load(tmp_path):
    def from_text(text):
        path = tmp_path / "mine.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_space(DIGITS, path)

    return from_text


@pytest.mark.parametrize(("task", "name"), BUILT_IN)
def test_every_built_in_space_is_valid_for_every_method(task, name):
    space = load_space(TASKS[task], name)
    assert space.description and (space.methods or space.auto)
    for method in TASKS[task].methods():
        if space.auto:
            axes = space.for_method(method, TASKS[task].configure(method), grid=False, cost=space.cost)
            assert all(axes.configuration(corner) for corner in axes.corners())
        else:
            assert points(space, method, TASKS[task])


def test_the_papers_cleaning_grid():
    task = TASKS["cleaning-mnist"]
    space = load_space(task, "paper")
    assert (space.steps, space.seeds) == (5000, 5)
    assert len(points(space, "bome", task)) == 5 * 2 * 3 * 2
    assert len(points(space, "bvfsm", task)) == 5 * 2 * 4 * 4
    assert all(point["solver_steps"] == point["inner_steps"] for point in points(space, "aid_cg", task))


def test_lists_ranges_multiples_and_a_methods_own_axes(load):
    space = load("""
        [shared]
        outer_lr = { low = 1, high = 100, log = true, points = 3 }
        eta = [0.1, 0.1, 0.2]
        [method.bome]
        theta_lr = 0.1
        inner_lr = { of = "theta_lr", times = [0.5, 3] }
        [method.itd]
        outer_lr = 7
        inner_steps = { low = 1, high = 3, points = 5 }
    """)
    bome = points(space, "bome")
    assert len(bome) == 3 * 2 * 2
    assert {point["outer_lr"] for point in bome} == {1.0, 10.0, 100.0}
    assert {point["inner_lr"] for point in bome} == {0.05, 0.3}
    assert [(point["outer_lr"], point["inner_steps"]) for point in points(space, "itd")] == [
        (7, 1),
        (7, 2),
        (7, 3),
    ]


def test_a_base_supplies_what_the_file_leaves_out(load):
    space = load('base = "quick"\nseeds = 0\n[shared]\nouter_lr = [5]')
    assert (space.steps, space.seeds) == (200, 0)
    assert {(point["outer_lr"], point["momentum"]) for point in points(space, "itd")} == {(5, 0), (5, 0.9)}


def test_a_file_saved_on_windows_reads_the_same(load):
    text = "[shared]\nouter_lr = [1, 2]\n"
    assert load(b"\xef\xbb\xbf" + text.replace("\n", "\r\n").encode()) == load(text)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", ["empty"]),
        ("[shared\n", ["line 1"]),
        ("[shared]\nouter_lr = [1]".encode("utf-16"), ["UTF-8"]),
        ("format = 2", ["newer"]),
        ("stepz = 3", ["stepz", "Did you mean 'steps'"]),
        ("steps = 0", ["steps", "at least 1"]),
        ("outer_lr = [1]", ["outer_lr", "[shared]"]),
        ("shared = 3", ["shared", "table"]),
        ('methods = "bome"', ["methods", "list"]),
        ('methods = ["boem"]', ["methods", "Did you mean 'bome'"]),
        ('base = "papr"', ["base", "'paper'"]),
        ("[task]\nnoise = 2", ["task", "noise", "at most 1"]),
        ("[shared]\nouterlr = [1]", ["shared.outerlr", "Did you mean 'outer_lr'"]),
        ("[shared]\nouter_lr = []", ["shared.outer_lr", "empty"]),
        ("[shared]\nouter_lr = [-1]", ["shared.outer_lr", "at least 0"]),
        ("[shared]\nouter_lr = [nan]", ["shared.outer_lr", "finite"]),
        ('[shared]\nouter_lr = ["1"]', ["shared.outer_lr", "number"]),
        ("[shared]\ninner_steps = [1.5]", ["shared.inner_steps", "whole"]),
        ("[shared]\nouter_lr = { low = 2, high = 1 }", ["shared.outer_lr", "high"]),
        ("[shared]\nouter_lr = { low = 0, high = 1, log = true }", ["shared.outer_lr", "low"]),
        ("[shared]\nouter_lr = { min = 0, high = 1 }", ["shared.outer_lr", "min"]),
        ("[shared]\nouter_lr = { low = 1, high = 2 }", ["shared.outer_lr", "points", "--search"]),
        ('[shared]\nouter_lr = { of = "etaa" }', ["shared.outer_lr", "'eta'"]),
        ('[shared]\nouter_lr = { of = "barrier" }', ["shared.outer_lr", "not a number"]),
        ("[method.bom]\neta = 1", ["method.bom", "'bome'"]),
        ("[method.itd]\neta = 1", ["method.itd.eta"]),
    ],
)
def test_a_malformed_file_is_named_with_its_key(load, text, words):
    with pytest.raises(UsageError) as caught:
        points(load(text), "bome")
    assert all(word in str(caught.value) for word in ["mine.toml", *words]), caught.value


def test_multiples_in_a_circle_are_refused(load):
    with pytest.raises(UsageError, match="circle"):
        points(load('[shared]\ninner_lr = { of = "theta_lr" }\ntheta_lr = { of = "inner_lr" }'), "bome")


@settings(derandomize=True, max_examples=50, database=None)
@given(st.floats(1e-6, 1e3), st.floats(1.1, 1e4), st.booleans(), st.integers(2, 20))
def test_a_spaced_range_spans_its_ends_and_survives_writing(low, factor, log, count):
    axis = Range(low, low * factor, log, count)
    assert parse_axis(axis.to_json()) == axis
    spaced = axis.spaced(METHODS["bome"].spec("outer_lr"))
    assert isinstance(spaced, Choices) and list(spaced.values) == sorted(spaced.values)
    assert len(spaced.values) == count
    assert math.isclose(spaced.values[0], low) and math.isclose(spaced.values[-1], low * factor)


def test_a_shared_axis_replaces_the_bases_axis_for_one_method(load):
    space = load('base = "quick"\n[shared]\ninner_steps = 10')
    assert {point["inner_steps"] for method in ("bome", "itd") for point in points(space, method)} == {10}
