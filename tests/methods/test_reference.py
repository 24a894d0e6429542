"""Iterates of other people's implementations, in float64 on full batches.

`iris_steps.json` is from the BOME authors' code (data: Anderson and Fisher), `benchopt_steps.json` from
benchopt/benchmark_bilevel, and each case of `authors_steps.json` from the source that it names.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.nn.functional import cross_entropy, softplus

from bisweep.methods import L1, METHODS, Box, GroupLasso, Objective, Problem, solve

IRIS, BENCHOPT, AUTHORS = (
    json.loads(Path(__file__).with_name(f"{name}_steps.json").read_text())
    for name in ("iris", "benchopt", "authors")
)


def tensor(values):
    return torch.tensor(values, dtype=torch.float64)


def losses(theta, split):
    logits = tensor(IRIS[f"x_{split}"]) @ theta[:, :-1].T + theta[:, -1]
    return cross_entropy(logits, torch.tensor(IRIS[f"y_{split}"]), reduction="none")


def iris(inner, v0, project=None):
    problem = Problem.from_functions(lambda v, theta: losses(theta, "val").mean(), inner, project)
    return problem, v0, tensor(IRIS["theta0"])


def sigmoid_weights(v, theta):
    return (v.sigmoid() * losses(theta, "train")).mean()


TRAIN, VAL = (
    tensor(BENCHOPT[f"x_{part}"]) * tensor(BENCHOPT[f"y_{part}"])[:, None] for part in ("train", "val")
)
V0, THETA0, ONES = tensor(BENCHOPT["v0"]), tensor(BENCHOPT["theta0"]), torch.ones_like(tensor(IRIS["v0"]))


def logistic(project=None):
    return Problem.from_functions(
        lambda v, theta, rows: softplus(-VAL[rows] @ theta).mean() + 0.05 * v.square().sum(),
        lambda v, theta, rows: softplus(-TRAIN[rows] @ theta).mean() + (v.exp() * theta.square()).sum() / 2,
        project,
        outer_rows=len(VAL),
        inner_rows=len(TRAIN),
    )


def squares(data):
    # Each row has been multiplied by its label, which is ±1.
    return lambda v, theta: (data @ theta - 1).square().sum() / 2


def lasso(*v0):
    f, g = squares(VAL), squares(TRAIN)
    problem = Problem.from_functions(lambda *at: f(*at) / 4, lambda *at: g(*at) / 8, penalty=L1(torch.exp))
    return problem, tensor(v0), 0 * THETA0


ENTRIES, GROUPS = L1(lambda v: v[2]), GroupLasso(lambda v: v[:2], [0, 0, 1])
SPARSE_GROUP_LASSO = Problem.from_functions(
    squares(VAL),
    squares(TRAIN),
    Box(0, torch.inf),
    penalty=lambda v, theta: ENTRIES(v, theta) + GROUPS(v, theta),
    prox=lambda v, theta, step: GROUPS.prox(v, ENTRIES.prox(v, theta, step), step),
)
CUBIC_CONSTRAINT = Problem.from_functions(
    lambda v, theta: (theta[:2] - 2) @ (v - 1) + (theta[2:] + 3).square().sum(),
    lambda v, theta: theta[:2].square().sum() / 2 - v @ theta[:2] + theta[2:].sum(),
    constraints=lambda v, theta: -(v**3).sum() - theta.sum(),
)
SVM = Problem.from_functions(
    lambda v, theta: (1 - VAL @ theta[:3] - tensor(BENCHOPT["y_val"]) * theta[3]).exp().sum() + v.norm(),
    lambda v, theta: theta.square().sum() / 2,
    Box(1e-4, torch.inf),
    constraints=lambda v, theta: 1 - v - TRAIN @ theta[:3] - tensor(BENCHOPT["y_train"]) * theta[3],
)
PROBLEMS = {
    "lasso": lasso(-2.5),
    "weighted_lasso": lasso(-1, -3, -4),
    "sparse_group_lasso": (SPARSE_GROUP_LASSO, tensor([0.01] * 3), 0 * THETA0),
    "cubic_constraint": (CUBIC_CONSTRAINT, tensor([0, 0]), tensor([0] * 4)),
    "svm": (SVM, tensor([0.5] * 8), tensor([0, 0, 0, 1])),
    "logistic": (logistic(), V0, THETA0),
    "positive_logistic": (logistic(lambda v: v.clamp(min=0)), V0.abs(), THETA0),
    "iris": iris(sigmoid_weights, ONES),
    "iris_with_norm": iris(lambda v, theta: sigmoid_weights(v, theta) + 1e-4 * theta.norm(), ONES),
    "clamped_iris": iris(
        lambda v, theta: (v * losses(theta, "train")).mean() + 0.001 * theta.square().sum(),
        tensor(IRIS["v0"]),
        lambda v: v.clamp(0, 1),
    ),
}
CASES = [
    *({"problem": "clamped_iris", "tolerance": 1e-5, **case} for case in IRIS["cases"]),
    *({"problem": "logistic", **case} for case in BENCHOPT["cases"]),
    *AUTHORS["cases"],
]


def test_every_method_has_a_reference():
    built_in = {name for name, kind in METHODS.items() if kind.__module__.startswith("bisweep.")}
    assert {case["method"] for case in CASES} | {"replay"} == built_in  # test_replay.py has autograd for that


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case['method']}-{case['problem']}")
def test_iterates_match(case, monkeypatch):
    if "gaussians" in case:
        gaussians = iter(tensor(case["gaussians"]))
        monkeypatch.setattr(torch, "randn", lambda *shape, generator: next(gaussians).reshape(shape))
    method, (problem, *start) = METHODS[case["method"]](**case["settings"]), PROBLEMS[case["problem"]]
    result = solve(method, problem, *start, 0)
    if "mu" in case:  # that code starts its multiplier elsewhere
        result = replace(result, state=result.state.update(mu=tensor([[case["mu"]]])))
    result = solve(method, problem, steps=case["steps"], resume=result, total_steps=case["steps"])
    expected = tensor(case["v"]), tensor(case["theta"])
    torch.testing.assert_close((result.v, result.theta), expected, atol=case.get("tolerance", 1e-12), rtol=0)


# Full batches make every variance-reduction term zero. So these rules are written out again, in NumPy, and
# given the batches that the method drew.


class Recorded(Objective):
    def __init__(self, objective, drawn):
        self.rows, self._objective, self._drawn = objective.rows, objective, drawn

    def at(self, v, theta):
        return self._objective.at(v, theta)

    def batch(self, rows):
        self._drawn.append(rows.numpy())
        return self._objective.batch(rows)


def slope(data, theta, rows):
    a = data.numpy()[rows]
    return -a.T @ (1 / (1 + np.exp(a @ theta))) / len(a)


def g_theta(v, theta, rows):
    return slope(TRAIN, theta, rows) + np.exp(v) * theta


def hvp(v, theta, u, rows):
    a = TRAIN.numpy()[rows]
    s = 1 / (1 + np.exp(a @ theta))
    return a.T @ (s * (1 - s) * (a @ u)) / len(a) + np.exp(v) * u


def d_v(v, theta, u):
    return 0.1 * v - np.exp(v) * theta * u


def three(theta, u, v, f, g):
    return np.array([g_theta(v, theta, g), hvp(v, theta, u, g) - slope(VAL, theta, f), d_v(v, theta, u)])


A, B, H, C, ALL = 0.4, 0.7, 0.3, 0.5, slice(None)
START = np.array([THETA0.numpy(), np.zeros(3), V0.numpy()])


def srba(draws):
    now = before = START
    for step, (f, g) in enumerate(draws):
        if step % 3 == 0:
            estimate = three(*now, ALL, ALL)
        else:
            estimate = estimate + three(*now, *f, *g) - three(*before, *f, *g)
        before, now = now, now - np.array([[A], [A], [B]]) * estimate
    return now[2], now[0]


def saba(draws):
    now, g_table, f_table = START, np.zeros((4, 3, 3)), np.zeros((4, 3, 3))
    for (f,), (g,) in draws:
        theta, _, v = now
        of_f = np.array([0 * theta, -slope(VAL, theta, f), 0.1 * v])
        of_g = three(*now, f, g) - of_f
        estimate = of_f - f_table[f[0]] + f_table.mean(0) + of_g - g_table[g[0]] + g_table.mean(0)
        f_table[f[0]], g_table[g[0]] = of_f, of_g
        now = now - np.array([[A], [A], [B]]) * estimate
    return now[2], now[0]


def fsla(draws):
    (theta, u, v), before, estimate = START, None, None
    for k, (f, g) in enumerate(draws, start=1):
        new_theta = theta - A * k**-0.5 * g_theta(v, theta, g[0])
        new_u = u - A * k**-0.5 * three(new_theta, u, v, f[0], g[1])[1]
        error = 0 if k == 1 else (1 - C * k**-0.5) * (estimate - d_v(before, theta, u))
        estimate = d_v(v, new_theta, new_u) + error
        before, v, theta, u = v, v - B * k**-0.5 * estimate, new_theta, new_u
    return v, theta


def whole_series(theta, v, f, g):
    total = term = slope(VAL, theta, f[0])
    for rows in g[1:]:
        term = term - H * hvp(v, theta, term, rows)
        total = total + term
    return np.array([g_theta(v, theta, g[0]), d_v(v, theta, H * total)])


def cut_series(theta, v, f, g):
    u = 3 * H * slope(VAL, theta, f[0])
    for rows in g[:-1]:
        u = u - H * hvp(v, theta, u, rows)
    return np.array([g_theta(v, theta, g[-1]), d_v(v, theta, u)])


def recursive_momentum(draws, series):
    now, before, estimate = START[[0, 2]], None, None
    for k, batches in enumerate(draws, start=1):
        error = 0 if k == 1 else (1 - C * k ** (-2 / 3)) * (estimate - series(*before, *batches))
        estimate = series(*now, *batches) + error
        before, now = now, now - np.array([[A], [B]]) * k ** (-1 / 3) * estimate
    return now[1], now[0]


def vrbo(draws):
    now = START[[0, 2]]
    for step, (f, g) in enumerate(draws):
        if step % 3 == 0:
            estimate = whole_series(*now, [ALL], [ALL] * 3)
        for move, rates in enumerate([[[0], [B]], [[A], [0]]]):
            before, now = now, now - np.array(rates) * estimate
            batches = f[move : move + 1], g[3 * move : 3 * move + 3]
            estimate = estimate + whole_series(*now, *batches) - whole_series(*before, *batches)
    return now[1], now[0]


RULES = {
    "srba": srba,
    "saba": saba,
    "fsla": fsla,
    "vrbo": vrbo,
    "mrbo": lambda draws: recursive_momentum(draws, whole_series),
    "sustain": lambda draws: recursive_momentum(draws, cut_series),
}


@pytest.mark.parametrize("name", RULES)
def test_variance_reduction_on_small_batches(name):
    settings = {"inner_lr": A, "outer_lr": B, "neumann_lr": H, "forgetting": C}
    settings |= {"batch_size": 2, "period": 3, "solver_steps": 2, "inner_steps": 1}
    method = METHODS[name].create({key: settings[key] for key in settings.keys() & METHODS[name].specs()})
    f_rows, g_rows, draws, plain = [], [], [], logistic()

    def note(result):
        draws.append((f_rows.copy(), g_rows.copy()))
        f_rows.clear()
        g_rows.clear()

    problem = Problem(Recorded(plain.outer, f_rows), Recorded(plain.inner, g_rows))
    result = solve(method, problem, V0, THETA0, 8, callback=note)
    np.testing.assert_allclose([result.v, result.theta], RULES[name](draws), atol=1e-12, rtol=0)
