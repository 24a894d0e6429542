import runpy
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import sklearn.datasets
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import normalize
from torch.nn.functional import cross_entropy

from bisweep.methods import METHODS, DescendingMethod
from bisweep.tasks import TASKS, DataError, Pack
from bisweep.tasks.cache import cache_path
from bisweep.tasks.regularization import data as newsgroups

FEATURES = 300
TASK = TASKS["regularization-20news"]()


def documents(subset):
    """Twenty topics of five words each, and rarer words of which many occur in one document alone."""
    rng = np.random.default_rng(len(subset))
    labels = np.arange(200) % 20
    counts = rng.poisson(np.r_[np.full(100, 0.3), np.full(FEATURES - 100, 0.004)], (200, FEATURES))
    counts[:, :100] += rng.poisson(np.arange(100) // 5 == labels[:, None])
    return normalize(scipy.sparse.csr_matrix(counts.astype(float))), labels


@pytest.fixture
def fetched(tmp_path, monkeypatch):
    """A small corpus stands in for the download. Gives the subsets asked for so far."""
    asked = []

    def fetch(subset, **options):
        asked.append(subset)
        return documents(subset)

    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path))
    monkeypatch.setattr(sklearn.datasets, "fetch_20newsgroups_vectorized", fetch)
    return asked


def run(method, steps, task=TASK, **pack):
    learner = task.learner(Pack([method], **pack))
    for _ in range(steps):
        learner.advance()
    return learner


def test_a_search_runs_with_neither_the_test_split_nor_the_source(fetched):
    checksum = TASK.prepare()
    TASK.test(run(TASK.configure("bome"), 1))
    cache_path("20news-test").unlink()
    fetched.clear()
    assert TASK.prepare() == checksum
    assert TASK.validate(run(TASK.configure("bome"), 2, seed=1))["val2_loss"].isfinite().all()
    assert not fetched
    assert not cache_path("20news-test").exists()


def test_validation_2_and_test_share_no_row(fetched):
    halves = (newsgroups.held_out(name, torch.device("cpu")) for name in ("validation2", "test"))
    first, second = ({row.tobytes() for row in half.x.to_scipy().toarray()} for half in halves)
    assert len(first) == len(second) == 100
    assert first | second == {row.tobytes() for row in documents("test")[0].toarray().astype(np.float32)}


def test_a_seed_changes_the_halves_and_the_start(fetched):
    first, second = TASK.prepared(0), TASK.prepared(1)
    assert (first.train.x.to_scipy() != second.train.x.to_scipy()).nnz
    assert not torch.equal(first.theta0, second.theta0)


@pytest.mark.parametrize("damaged", [False, True])
def test_unusable_data_says_where_it_goes(tmp_path, monkeypatch, offline, damaged):
    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path))
    if damaged:
        (tmp_path / "20news-bydate_py3.pkz").write_bytes(b"not an archive")
    with pytest.raises(DataError, match="20news-bydate_py3") as raised:
        TASK.prepare()
    assert str(tmp_path) in str(raised.value)


@pytest.mark.parametrize("name", sorted(METHODS))
def test_a_row_goes_on_alone_from_a_packs_checkpoint(fetched, name):
    small = {"inner_lr": 1.0, "theta_lr": 1.0, "neumann_lr": 1.0, "batch_size": 40, "inner_steps": 2}
    small = {key: small[key] for key in small.keys() & METHODS[name].specs()}
    rows = [TASK.configure(name, {**small, "outer_lr": rate}) for rate in (0.1, 1.0)]
    pack, resumed = TASK.learner(Pack(rows)), TASK.learner(Pack(rows[1:]))
    pack.advance()
    resumed.load([pack.save(1)])
    resumed.advance()
    alone = run(rows[1], 2)
    assert not alone.diverged().any()
    torch.testing.assert_close((resumed.state.v, resumed.state.theta), (alone.state.v, alone.state.theta))


@pytest.mark.parametrize("setting", ["inner_optimizer", "outer_optimizer"])
def test_adam_sees_every_feature_unmerged(fetched, setting):
    method = TASK.configure("aid_fp", {setting: "adam", "inner_lr": 0.01, "outer_lr": 0.01, "inner_steps": 1})
    apart = type(TASK)(merge_duplicates=False)
    ours, theirs = run(method, 1), apart.learner(Pack([method]))
    theirs.advance()
    torch.testing.assert_close(ours.state.v, theirs.state.v)
    torch.testing.assert_close(TASK.test(ours), apart.test(theirs))


@dataclass(frozen=True)
class Signs(DescendingMethod):
    def step(self, problem, state):
        theta = self.descend(problem.inner, state.v, state.theta)
        direction = -problem.inner.at(state.v, theta).mixed(problem.outer.at(state.v, theta).grad_theta)
        return self.move_v(problem, state.update(theta=theta), direction.sign())


def test_a_users_method_sees_every_feature_unmerged(fetched):
    v = run(Signs(outer_lr=0.5, momentum=0.0), 1).learned(0)["v"]
    assert set(v.abs().tolist()) - {0.0} == {0.5}


def test_a_users_run_that_began_on_merged_features_goes_on_with_them(fetched, monkeypatch):
    method = Signs(outer_lr=0.5, momentum=0.9)
    with monkeypatch.context() as patch:
        patch.setattr(Signs, "acts_by_entry", lambda self: False)
        saved, straight = run(method, 1).save(0), run(method, 2)
    resumed = run(method, 0)
    resumed.load([saved])
    resumed.advance()
    assert resumed.state.v.shape[1] < FEATURES
    torch.testing.assert_close(resumed.learned(0), straight.learned(0))
    torch.testing.assert_close(TASK.test(resumed), TASK.test(straight))


def test_the_predictor_takes_unmerged_rows_and_gives_the_test_scores(fetched):
    learner = run(TASK.configure("bome", {"theta_lr": 1.0}), 3)
    assert learner.state.v.shape[1] < FEATURES
    predictor, test = TASK.predictor(learner, 0), newsgroups.held_out("test", torch.device("cpu"))
    assert predictor.module(predictor.example).shape == (2, 20)
    logits = predictor.module(torch.from_numpy(test.x.to_scipy().toarray()))
    scores = TASK.test(learner)
    assert scores["loss"].item() == pytest.approx(
        torch.nn.functional.cross_entropy(logits, test.labels).item()
    )
    assert scores["accuracy"].item() == pytest.approx((logits.argmax(1) == test.labels).float().mean().item())


def test_no_regularization_is_the_start(fetched):
    learner = run(TASK.controls()["no_regularization"], 1)
    assert learner.length == 1
    assert torch.equal(learner.state.theta[0], TASK.prepared(0).theta0.flatten())


def test_logistic_regression_equals_scikit_learns(fetched):
    control = TASK.controls()["logistic_regression"].create({"ridge": 0.01})
    weight = TASK.predictor(run(control, 1), 0).module.weight.detach()
    expected = LogisticRegression(C=1 / (0.01 * 200), fit_intercept=False, tol=1e-8).fit(*documents("train"))
    np.testing.assert_allclose(weight, expected.coef_, atol=0.01)


@pytest.mark.parametrize("inner_steps", [1, 3])
def test_the_benchmarks_lean_step_gives_our_iterates(fetched, inner_steps):
    values = {"inner_lr": 5.0, "theta_lr": 2.0, "outer_lr": 300.0, "eta": 0.5, "inner_steps": inner_steps}
    lean = runpy.run_path(Path(__file__).parents[3] / "benchmarks/lean_newsgroups.py")["LeanBome"](**values)
    for _ in range(5):
        lean.step()
    ours, columns = run(TASK.configure("bome", values), 5), TASK.prepared(0).columns
    assert lean.v.abs().max() > 0.05
    torch.testing.assert_close(columns.spread(ours.state.v).flatten(), lean.v, rtol=1e-3, atol=1e-3)
    torch.testing.assert_close(columns.spread(ours.state.theta)[0], lean.theta, rtol=1e-3, atol=1e-3)
    assert lean.validate()["val2_loss"] == pytest.approx(TASK.validate(ours)["val2_loss"].item(), rel=1e-4)


def test_the_real_data_has_the_stated_sizes(needs_data):
    data = needs_data(TASK).prepared(0)
    assert len(data.train) == len(data.validation1) == newsgroups.HALF_ROWS
    assert (len(data.validation2), data.validation2.x.width) == (3766, newsgroups.FEATURES)
    assert data.theta0.shape == (newsgroups.MERGED_FEATURES, 20)


@pytest.mark.endurance
def test_bome_chosen_on_validation_2_beats_no_regularization_by_two_points(needs_data):
    needs_data(TASK)
    runs = [run(TASK.configure("bome", {"outer_lr": rate}), 200) for rate in (1e2, 1e4, 1e6)]
    winner = min(runs, key=lambda learner: TASK.validate(learner)[TASK.criterion].nan_to_num(torch.inf))
    frozen = run(winner.pack.rows[0], 200, frozen_v=True)
    control = run(TASK.controls()["no_regularization"], 1)
    for name, learner in {"bome": winner, "v frozen": frozen, "no_regularization": control}.items():
        print(
            name, learner.pack.rows[0], TASK.validate(learner), TASK.test(learner), TASK.details(learner, 0)
        )
    assert winner.state.v.any()
    assert not frozen.state.v.any()
    assert TASK.test(winner)["accuracy"] >= TASK.test(control)["accuracy"] + 0.02


@pytest.mark.parametrize("method", [*METHODS, *TASK.controls()])
def test_cuda_equals_the_cpu(method, check_on_cuda, fetched):
    control = TASK.controls().get(method)
    gentle = [{"inner_lr": rate, "outer_lr": 1.0} for rate in (0.1, 0.2)]  # the defaults suit the real corpus
    check_on_cuda(TASK, [control] if control else [TASK.configure(method, values) for values in gentle])


@pytest.mark.parametrize("method", ["bome", "retraining"])
def test_retraining_solves_for_any_strengths_and_what_is_kept_scores_the_same(method, fetched):
    (recipe,) = TASK.retraining()
    learner = TASK.learner(Pack([recipe if method == "retraining" else TASK.configure(method)] * 2))
    spread = torch.randn(learner.state.v.shape, generator=torch.Generator().manual_seed(0))
    learner.set_v(spread * torch.tensor([[1.0], [4.0]]) + 3)
    retrained = TASK.retrained(learner, recipe)
    train, val2 = TASK.prepared(0, method=recipe).train, TASK.prepared(0).validation2
    x, held_out = (torch.from_numpy(part.x.to_scipy().toarray()).double() for part in (train, val2))
    for row, found in enumerate(TASK.validate(retrained)["val2_loss"].tolist()):
        v, theta = (tensor.double() for tensor in retrained.learned(row).values())
        assert cross_entropy(held_out @ theta, val2.labels).item() == pytest.approx(found, rel=1e-5)

        move, scale = torch.zeros_like(theta, requires_grad=True), (v.exp() / 6000 + 1e-3).rsqrt()[:, None]

        def g(v=v, theta=theta, move=move, scale=scale):
            moved = theta + scale * move
            value = cross_entropy(x @ moved, train.labels) + (moved.square() * v.exp()[:, None]).mean() / 2
            (move.grad,) = torch.autograd.grad(value, move)
            return value

        torch.optim.LBFGS([move], 1, 300, None, 1e-7, 0, 10, "strong_wolfe").step(g)
        assert move.grad.abs().max() < 1e-5
        exact = theta + scale * move
        assert found == pytest.approx(cross_entropy(held_out @ exact, val2.labels).item(), rel=0.01)
