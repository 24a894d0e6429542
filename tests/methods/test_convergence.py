"""Against a quadratic whose hypergradient and optimum are known in closed form."""

from dataclasses import dataclass

import pytest
import torch

from bisweep.methods import METHODS, solve
from bisweep.tasks.contract import check_convergence
from bisweep.tasks.contract.quadratic import Quadratic

NEUMANN = {"solver_steps": 5, "neumann_lr": 0.4}
# Steps and settings. f and g have 60 rows each.
CONVERGING = {
    "aid_cg": (40, {"inner_lr": 0.5, "outer_lr": 0.2, "inner_steps": 3, "solver_steps": 3}),
    "aid_fp": (40, {"inner_lr": 0.5, "outer_lr": 0.2, "inner_steps": 3}),
    "itd": (40, {"inner_lr": 0.5, "outer_lr": 0.2}),
    "bome": (600, {"inner_lr": 0.5, "outer_lr": 0.01, "theta_lr": 0.01, "inner_steps": 5}),
    "penalty": (600, {"inner_lr": 0.05, "outer_lr": 0.05, "inner_steps": 2, "coefficient": 0.5}),
    "stocbio": (400, {"inner_lr": 0.2, "outer_lr": 0.008, "inner_steps": 2, "batch_size": 20, **NEUMANN}),
    "ttsa": (1500, {"inner_lr": 0.5, "outer_lr": 0.2, "batch_size": 20, **NEUMANN}),
    "amigo": (
        400,
        {"inner_lr": 0.1, "outer_lr": 0.008, "inner_steps": 2, "solver_steps": 2, "batch_size": 20},
    ),
    "soba": (1500, {"inner_lr": 0.5, "outer_lr": 0.15, "batch_size": 20}),
    "saba": (300, {"inner_lr": 0.1, "outer_lr": 0.03, "batch_size": 11}),
    "mrbo": (300, {"inner_lr": 0.5, "outer_lr": 0.1, "batch_size": 20, **NEUMANN}),
    "vrbo": (60, {"inner_lr": 0.3, "outer_lr": 0.1, "inner_steps": 2, "batch_size": 10, **NEUMANN}),
    "f2sa": (
        500,
        {"inner_lr": 0.2, "outer_lr": 0.01, "inner_steps": 1, "multiplier_growth": 0.2, "batch_size": 20},
    ),
    "srba": (200, {"inner_lr": 0.15, "outer_lr": 0.05, "batch_size": 10, "period": 6}),
    "sustain": (2000, {"inner_lr": 0.5, "outer_lr": 0.03, "batch_size": 30, **NEUMANN}),
    "fsla": (500, {"inner_lr": 0.5, "outer_lr": 0.1, "batch_size": 30}),
    "masoba": (400, {"inner_lr": 0.05, "outer_lr": 0.01, "batch_size": 30}),
    "borep": (300, {"inner_lr": 0.1, "outer_lr": 0.02, "batch_size": 30, "schedule": "cosine"}),
    "pzobo": (250, {"inner_lr": 0.6, "outer_lr": 0.012, "inner_steps": 4, "perturbations": 30}),
    "meha": (600, {"inner_lr": 0.4, "outer_lr": 0.4, "multiplier": 10, "multiplier_power": 0.3, "gamma": 10}),
    "scalebio": (
        600,
        {"inner_lr": 0.1, "outer_lr": 0.03, "multiplier": 30, "batch_size": 60, "schedule": "cosine"},
    ),
    "f2sa2": (
        100,
        {"inner_lr": 0.3, "outer_lr": 0.08, "inner_steps": 2, "batch_size": 50, "schedule": "cosine"},
    ),
    "gaffa": (600, {"inner_lr": 0.4, "outer_lr": 0.4, "multiplier": 10, "gamma": 10, "z_ratio": 1}),
    "blocc": (60, {"inner_lr": 0.4, "outer_lr": 0.1, "multiplier": 50}),
    "replay": (30, {"inner_lr": 0.5, "outer_lr": 0.2, "inner_steps": 12}),
    # γ magnifies the noise in θ − z, so V-PBGD needs large batches.
    "vpbgd": (
        1000,
        {
            "inner_lr": 0.1,
            "outer_lr": 0.02,
            "inner_steps": 1,
            "gamma_end": 15,
            "ramp_steps": 1000,
            "batch_size": 55,
        },
    ),
}
# BSG-1's rank-one stand-ins, the linearised BVFSM and SAMA, which takes H for the identity, promise nothing.
NO_GUARANTEE = {"bsg1", "bvfsm", "sama"}


def test_every_method_is_accounted_for():
    assert CONVERGING.keys() | NO_GUARANTEE == METHODS.keys()


@pytest.mark.parametrize("name", CONVERGING)
def test_reaches_the_optimum(name):
    steps, settings = CONVERGING[name]
    check_convergence(METHODS[name](**settings), steps, tolerance=0.05)


@pytest.mark.parametrize("scale", [-1, 0.8, 1.25])
def test_the_tolerance_catches_a_wrong_sign_or_scale(scale):
    @dataclass(frozen=True)
    class Wrong(METHODS["aid_cg"]):
        def solve_linear(self, g, target):
            return scale * super().solve_linear(g, target)

    steps, settings = CONVERGING["aid_cg"]
    with pytest.raises(AssertionError, match="Wrong must reach the optimum"):
        check_convergence(Wrong(**settings), steps, tolerance=0.05)


def test_saba_removes_the_noise_altogether():
    # 11 does not divide 60, so this also needs the batches' weights to be right.
    check_convergence(METHODS["saba"](**CONVERGING["saba"][1]), 600, tolerance=1e-6)


@pytest.mark.parametrize("inner_momentum", [0.0, 0.3])
@pytest.mark.parametrize("name", ["aid_cg", "aid_fp", "itd"])
def test_the_direction_approaches_the_hypergradient(name, inner_momentum):
    quadratic, errors = Quadratic(), []
    for steps in (2, 8, 40):
        settings = {"inner_steps": steps} | ({} if name == "itd" else {"solver_steps": steps})
        method = METHODS[name](inner_lr=0.5, outer_lr=1, inner_momentum=inner_momentum, **settings)
        direction = quadratic.v0 - solve(method, quadratic.problem, quadratic.v0, quadratic.theta0, 1).v
        errors.append((direction - quadratic.hypergradient(quadratic.v0)).norm())
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 1e-8


def test_the_quadratic_knows_its_own_answer():
    quadratic = Quadratic()
    f, g = quadratic.problem.outer, quadratic.problem.inner

    def value(v):
        return f.at(v[None], quadratic.best_theta(v)[None]).value.sum()

    for v in (quadratic.best_v, quadratic.v0):
        assert g.at(v[None], quadratic.best_theta(v)[None]).grad_theta.norm() < 1e-12
        torch.testing.assert_close(torch.func.grad(value)(v), quadratic.hypergradient(v))
    assert quadratic.hypergradient(quadratic.best_v).norm() < 1e-12
