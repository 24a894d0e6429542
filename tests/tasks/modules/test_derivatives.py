"""Hypergradients of real kinds of network, against finite differences of the same step."""

import pytest
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.checkpoint import checkpoint

from bisweep.methods import METHODS, ObjectiveError
from bisweep.tasks.call_trace import CallTrace
from bisweep.tasks.modules import learner as learner_module


class LastOutput(nn.LSTM):
    def forward(self, inputs):
        return super().forward(inputs)[0][:, -1]


class Checkpointed(nn.Sequential):
    def forward(self, inputs):
        return checkpoint(super().forward, inputs, use_reentrant=False)


def convolutional(task):
    block = nn.Conv2d(1, 3, 3, padding=1), nn.BatchNorm2d(3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.3)
    return nn.Sequential(nn.Unflatten(1, (1, 4, 4)), *block, nn.Flatten(), nn.Linear(12, 3))


def transformer(task):
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.0, batch_first=True)
    return nn.Sequential(nn.Unflatten(1, (4, 4)), layer, nn.Flatten(), nn.Linear(16, 3))


def lstm(task):
    return nn.Sequential(
        nn.Unflatten(1, (4, 4)), LastOutput(4, 5, 2, batch_first=True, dropout=0.2), nn.Linear(5, 3)
    )


def checkpointed(task):
    block = Checkpointed(nn.Linear(16, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Tanh())
    return nn.Sequential(nn.LeakyReLU(0.5, inplace=True), block, nn.Linear(6, 3))


def representation(task):
    v = nn.Sequential(nn.Linear(16, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Dropout(0.2))
    return v.double(), nn.Linear(4, 3).double()


def through_v(task, v, theta, batch):
    return cross_entropy(theta(v(batch[0])), batch[1])


def on_features(task, v, theta, batch):
    return cross_entropy(theta(batch[0]), batch[1])


FEATURES = {
    "modules": representation,
    "features": lambda task, v, batch: (v(batch[0]), batch[1]),
    "inner": on_features,
    "outer": on_features,
}
TASKS = {
    "convolutional": {"network": convolutional},
    "transformer": {"network": transformer},
    "lstm": {"network": lstm},
    "checkpointed": {"network": checkpointed},
    "v in the forward pass": {"modules": representation, "inner": through_v, "outer": through_v},
    "shared features": FEATURES,
    "in chunks": {"network": convolutional, "settings": {"chunk_rows": 10}},
}


@pytest.mark.parametrize("name", TASKS)
def test_the_hypergradient_equals_finite_differences(name, made, trained):
    task = made(**TASKS[name])
    learner = trained(task, steps=0, outer_lr=1.0)
    problem, v, theta0 = learner.problem, learner.state.v, learner.state.theta

    def after_descent(v):
        theta = theta0
        for _ in range(2):
            theta = theta - 0.1 * problem.inner.at(v, theta).grad_theta
        return problem.outer.at(v, theta).value.item()

    learner.advance()
    hypergradient = v - learner.state.v
    for direction in torch.randn(2, *v.shape, dtype=v.dtype, generator=torch.Generator().manual_seed(0)):
        slope = (after_descent(v + 1e-6 * direction) - after_descent(v - 1e-6 * direction)) / 2e-6
        assert abs(slope) > 1e-5
        assert (hypergradient * direction).sum().item() == pytest.approx(slope, rel=1e-5)


def test_a_step_with_batch_norm_equals_plain_pytorch(made, trained):
    def network(task):
        return nn.Sequential(nn.Linear(16, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 3))

    task = made(network=network)
    learner = trained(task, steps=3, inner_steps=1, outer_lr=0.0)
    torch.manual_seed(0)
    v, theta = task.modules()
    optimizer = torch.optim.SGD(theta.parameters(), lr=0.1)
    for _ in range(3):
        optimizer.zero_grad()
        task.inner(v, theta, task.dataset("train", 0).tensors).backward()
        optimizer.step()
    with learner.modules(0) as (_, ours):
        torch.testing.assert_close(ours.state_dict(), theta.state_dict())
    expected = task.outer(v, theta.eval(), task.dataset("val2", 0).tensors)
    torch.testing.assert_close(task.validate(learner)["val2_loss"][0], expected)


@pytest.mark.parametrize("method", ["itd", "aid_cg", "bome", "penalty"])
def test_chunks_sum_to_the_full_batch(method, made, trained):
    def network(task):
        return nn.Sequential(nn.Linear(16, 6), nn.Tanh(), nn.Linear(6, 3))

    whole, chunked = (trained(made({"chunk_rows": rows}, network=network), method, 2) for rows in (24, 7))
    torch.testing.assert_close(chunked.state.v, whole.state.v)
    torch.testing.assert_close(chunked.state.theta, whole.state.theta)
    assert chunked.meter == whole.meter


@pytest.mark.parametrize("method", sorted(METHODS))
def test_the_forecast_changes_no_result(method, made, trained, monkeypatch):
    task = made()
    settings = {name: 8 for name in METHODS[method].specs() if name.endswith("batch_size")}
    settings |= {"solver_steps": 2} if "solver_steps" in METHODS[method].specs() else {}
    foretold = trained(task, method, 2, **settings)
    assert next(foretold._traces).needs["inner"]
    monkeypatch.setattr(learner_module, "trace_calls", lambda *arguments: iter(CallTrace, None))
    blind = trained(task, method, 2, **settings)
    torch.testing.assert_close(foretold.save(0), blind.save(0))
    assert foretold.buffers[2].tolist() == [2]  # BatchNorm counts one batch a step


def test_features_are_computed_once_for_all_inner_steps(made, trained):
    calls = []
    counted = {"features": lambda task, v, batch: calls.append(1) or FEATURES["features"](task, v, batch)}
    learner = trained(made(**FEATURES | counted), "aid_cg", steps=0, inner_steps=5)
    calls.clear()
    learner.advance()
    assert len(calls) == 2  # g's batch, and f's


def test_a_parameter_read_through_a_list_is_refused(made, trained):
    class Aliased(nn.Linear):
        def __init__(self):
            super().__init__(16, 3, dtype=torch.float64)
            self.shifts = [self.bias]

        def forward(self, inputs):
            return super().forward(inputs) + self.shifts[0]

    with pytest.raises(ObjectiveError, match="reads the parameter 'bias' through a list"):
        trained(made(network=lambda task: Aliased()))
