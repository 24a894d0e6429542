"""Minibatches, and what the meter counts."""

import pytest
import torch

from bisweep.methods import METHODS, AutogradObjective, Meter, Problem, State, solve

T, K, F, G, B, LARGE = 4, 3, 30, 100, 8, 50
SETTINGS = {"inner_steps": T, "solver_steps": K, "batch_size": B, "large_batch_size": LARGE, "period": 2}
SMALL_ESTIMATES = 2 * 2 * (T + 1)
# Rows touched in two steps by gradients, Hessian products and mixed products.
BY_HAND = {
    "bome": (2 * (F + (T + 1) * G), 0, 0),
    "bsg1": (2 * (F + (T + 1) * G), 0, 0),
    "aid_cg": (2 * (F + T * G), 2 * K * G, 2 * G),
    "aid_fp": (2 * (F + T * G), 2 * (K - 1) * G, 2 * G),
    "itd": (2 * (F + T * G), 2 * (T - 1) * G, 2 * T * G),
    "bvfsm": (2 * (T + 1) * (F + 2 * G), 0, 0),
    "penalty": (2 * (T + 1) * (F + G), 2 * T * G, 2 * G),
    "stocbio": (2 * (T + 1) * B, 2 * K * B, 2 * B),
    "amigo": (2 * (T + 1) * B, 2 * K * B, 2 * B),
    "soba": (2 * 2 * B, 2 * B, 2 * B),
    "mrbo": (3 * 2 * B, 3 * K * B, 3 * B),
    "vrbo": (
        F + LARGE + SMALL_ESTIMATES * 2 * B,
        K * (LARGE + SMALL_ESTIMATES * B),
        LARGE + SMALL_ESTIMATES * B,
    ),
    "f2sa": (2 * 3 * (T + 1) * B, 0, 0),
    "vpbgd": (2 * (T + 3) * B, 0, 0),
    "srba": (F + G + 4 * B, G + 2 * B, G + 2 * B),
    "fsla": (7 * B, 2 * B, 3 * B),
    "masoba": (2 * 2 * B, 2 * B, 2 * B),
    "borep": ((2 + T) * B, 2 * B, 2 * B),
    "pzobo": (2 * (F + 2 * T * G), 0, 0),
    "meha": (2 * (2 * F + 4 * G), 0, 0),
    "scalebio": (2 * 3 * B, 0, 0),
    "f2sa2": (2 * 4 * (T + 1) * B, 0, 0),
    "gaffa": (2 * (F + 3 * G), 0, 0),
    "blocc": (2 * (5 * T + 1) * (F + 2 * G), 0, 0),
    "replay": (2 * (F + 2 * T * B), 2 * (T - 1) * B, 2 * T * B),
    "sama": (2 * (T + 3) * B, 0, 0),
}


def calls(name, steps=2, **changes):
    def function(v, theta, rows):
        return (theta - v).square().sum()

    problem = Problem.from_functions(function, function, outer_rows=F, inner_rows=G)
    settings = {key: value for key, value in (SETTINGS | changes).items() if key in METHODS[name].specs()}
    return solve(METHODS[name](**settings), problem, torch.zeros(2), torch.ones(2), steps).oracle_calls


@pytest.mark.parametrize("name", BY_HAND)
def test_counts_match_a_hand_count(name):
    assert calls(name) == Meter(*BY_HAND[name])


def test_saba_pays_for_one_batch_of_each_objective():
    assert calls("saba", batch_size=10) == Meter(2 * 20, 2 * 10, 2 * 10)


def test_ttsa_pays_for_half_the_series_on_average():
    meter = calls("ttsa", steps=100)
    assert (meter.gradient, meter.mixed) == (100 * 2 * B, 100 * B)
    assert meter.hessian == pytest.approx(100 * B * K / 2, rel=0.2)


def test_a_batch_is_capped_at_all_rows():
    assert calls("soba", steps=1, batch_size=10**6) == Meter(F + G, G, G)


@pytest.mark.parametrize(("size", "rows"), [(4, 128), (40, 128)], ids=["redrawing", "shuffling"])
def test_batches_are_distinct_rows_and_uniform(size, rows):
    objective, generator = AutogradObjective(None, rows), torch.Generator().manual_seed(0)
    batches = torch.stack([objective.sample(size, generator).chosen for _ in range(2000)])
    assert (batches.sort(dim=1).values.diff(dim=1) > 0).all()
    counts, expected = batches.flatten().bincount(minlength=rows), 2000 * size / rows
    assert len(counts) == rows
    assert (counts - expected).abs().max() < 4.5 * expected**0.5


def test_randomness_differs_by_seed_and_by_step():
    states = [State(None, None, step, seed) for seed in range(5) for step in range(20)]
    assert len({torch.randint(2**60, (), generator=state.generator()).item() for state in states}) == 100
