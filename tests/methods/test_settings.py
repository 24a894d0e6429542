import pickle

import pytest
import torch

from bisweep.methods import METHODS, UsageError
from bisweep.registry import Registry
from bisweep.tasks import TASKS

Bome = METHODS["bome"]


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"outer_rl": 1}, "unknown bome setting 'outer_rl'. Did you mean 'outer_lr'"),
        ({"barrier": "gaps"}, "unknown barrier 'gaps'. Did you mean 'gap'"),
        ({"inner_lr": 0}, "inner_lr must be above 0, not 0"),
        ({"momentum": 1}, "momentum must be at least 0 and below 1"),
        ({"inner_steps": 2.5}, "inner_steps must be a whole number"),
        ({"inner_steps": True}, "inner_steps must be a whole number"),
        ({"eta": float("nan")}, "eta must be a finite number"),
        ({"eta": "0.5"}, "eta must be a finite number"),
    ],
)
def test_a_bad_setting_is_named(values, message):
    with pytest.raises(UsageError, match=message):
        Bome.create(values)


def test_values_take_their_settings_type():
    method = Bome(outer_lr=10, inner_steps=3.0)
    assert (type(method.outer_lr), type(method.inner_steps)) == (float, int)
    assert (Bome.spec("inner_steps").parse("1e2"), Bome.spec("eta").parse("2")) == (100, 2.0)
    with pytest.raises(UsageError, match="eta must be a finite number, not 'big'"):
        Bome.spec("eta").parse("big")


def test_a_pack_differs_in_floats_only():
    pack = Bome.stack([Bome(eta=1), Bome(eta=2)], like=torch.zeros(1))
    assert pack.eta.tolist() == [[1], [2]]
    with pytest.raises(ValueError, match="only in their float settings"):
        Bome.stack([Bome(inner_steps=1), Bome(inner_steps=2)], like=torch.zeros(1))


def test_an_unknown_method_suggests_the_nearest_even_from_another_process():
    with pytest.raises(KeyError) as caught:
        METHODS["BOME"]
    assert "Did you mean 'bome'?" in str(pickle.loads(pickle.dumps(caught.value)))


def test_a_name_cannot_be_taken_twice_or_hold_a_comma():
    registry = Registry("method")
    registry.register("mine")(type("First", (), {}))
    with pytest.raises(UsageError, match="'mine' is already defined"):
        registry.register("mine")(type("Second", (), {}))
    with pytest.raises(UsageError, match="holds a comma"):
        registry.register("a,b")


@pytest.mark.parametrize("order", [1, -1])
def test_a_users_class_takes_the_place_of_a_built_in_whichever_came_first(order):
    registry, mine = Registry("method"), type("Mine", (), {})
    for cls in [type("Ours", (), {"__module__": "bisweep.methods.ours"}), mine][::order]:
        registry.register("taken")(cls)
    assert registry["taken"] is mine


def test_a_users_method_is_not_given_the_settings_of_the_built_in_that_it_replaced(monkeypatch):
    monkeypatch.setitem(METHODS, "penalty", type("Mine", (METHODS["itd"],), {}))
    assert "coefficient" in TASKS["quadratic"].method_defaults["penalty"]
    assert TASKS["quadratic"].configure("penalty").inner_steps == 1


@pytest.mark.parametrize(
    ("name", "setting", "value"),
    [
        ("meha", "multiplier_power", 0.5),
        ("masoba", "averaging", 0),
        ("srba", "period", 0),
        ("pzobo", "smoothing", 0),
        ("sama", "radius", 0),
        ("f2sa2", "multiplier", 0),
        ("itd", "truncate", -1),
        ("sustain", "solver_steps", -1),
        ("scalebio", "inner_optimizer", "normalized"),
    ],
)
def test_an_impossible_setting_is_refused_by_name(name, setting, value):
    with pytest.raises(UsageError, match=setting):
        METHODS[name](**{setting: value})


def test_a_variant_does_not_inherit_a_title():
    assert (Bome.title, type("Variant", (Bome,), {}).title) == ("BOME", "")
