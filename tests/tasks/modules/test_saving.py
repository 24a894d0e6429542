"""A final run's model, on its whole way from a worker to `mlflow.pyfunc`."""

import os
import pickle
import sys
import threading
from types import ModuleType

import cloudpickle
import mlflow.pyfunc
import mlflow.pytorch
import pytest
import torch
from mlflow.exceptions import MlflowException
from torch import nn
from torch.nn.functional import cross_entropy

from bisweep.methods import UsageError
from bisweep.orchestrator.tracking.models import save_model
from bisweep.tasks import NetworkTask

INPUTS = torch.randn(7, 16, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def arrived(task, learner):
    return pickle.loads(cloudpickle.dumps(task.predictor(learner, 0)))


def served(predictor, folder, expect_warning=False, **options):
    warnings = []
    assert save_model(cloudpickle.dumps(predictor), folder / "model", warnings)
    assert bool(warnings) == expect_warning, warnings
    return mlflow.pyfunc.load_model(str(folder / "model"), **options)


def with_loss(loss, **members):
    return members | dict.fromkeys(["inner", "outer"], lambda task, v, theta, batch: loss(v, theta, batch))


def two_layers(task):
    return nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(16)).double(), nn.Linear(16, 16).double()


@pytest.mark.parametrize(
    "model",
    [
        lambda v, theta, x: theta(v(x)),
        lambda v, theta, x: v(theta(x)),
        lambda v, theta, x: theta(x * v[0].bias),
    ],
    ids=["before", "after", "as a tensor"],
)
def test_v_is_in_the_model_where_it_is_part_of_it(model, made, trained):
    task = made(
        **with_loss(
            lambda v, theta, batch: cross_entropy(model(v, theta, batch[0]), batch[1].long()),
            modules=two_layers,
        )
    )
    learner = trained(task, steps=2)
    with learner.modules(0) as modules:
        torch.testing.assert_close(arrived(task, learner).module(INPUTS), model(*modules, INPUTS))


def test_a_model_that_outer_does_not_show_needs_predict(made, trained):
    members = with_loss(
        lambda v, theta, batch: cross_entropy(theta(batch[0]) * v[0].bias, batch[1]), modules=two_layers
    )
    task = made(**members)
    assert task.predictor(trained(task), 0) is None
    (warning,) = task.preflight({}).warnings
    assert "applies v after theta. Write `predict`" in warning

    task = made(**members, predict=lambda task, v, theta, batch: theta(batch[0]) * v[0].bias)
    learner = trained(task)
    with learner.modules(0) as (v, theta):
        torch.testing.assert_close(arrived(task, learner).module(INPUTS), theta(INPUTS) * v[0].bias)


def test_a_penalty_on_v_in_f_is_no_part_of_the_model(made, weighted, trained):
    task = made(outer=lambda task, v, *rest: weighted.outer(task, v, *rest) + v.weights.square().sum())
    assert task.predictor(trained(task), 0).module(INPUTS).shape == (7, 3)


def test_a_model_that_draws_samples_is_saved(made, trained):
    task = made(predict=lambda task, v, theta, batch: theta(batch[0] + torch.randn_like(batch[0])))
    assert task.predictor(trained(task), 0).module(INPUTS).shape == (7, 3)


def test_a_model_of_dictionaries_loads_with_torch_alone_on_any_device(made, weighted, trained, tmp_path):
    class Masked(nn.Linear):
        def forward(self, x, mask):
            return super().forward(x * mask)

    def dataset(task, split, seed):
        rows = weighted.dataset(task, split, seed)
        return [{"x": x, "mask": torch.ones(16, dtype=x.dtype), "labels": y, "name": "a"} for x, y, _ in rows]

    def loss(v, theta, batch):
        return v.weights.mean().detach() * cross_entropy(theta(batch["x"], batch["mask"]), batch["labels"])

    task = made(**with_loss(loss, dataset=dataset, network=lambda task: Masked(16, 3)))
    learner, mask = trained(task), (INPUTS > 0).double()
    model = served(arrived(task, learner), tmp_path)
    with learner.modules(0) as (_, theta):
        found = model.predict({"x": INPUTS.numpy(), "mask": mask.numpy()})
        torch.testing.assert_close(torch.from_numpy(found), theta(INPUTS, mask))
    assert "bisweep" not in (tmp_path / "model/requirements.txt").read_text()
    moved = mlflow.pyfunc.load_model(str(tmp_path / "model"), model_config={"device": "meta"})
    assert {tensor.device.type for tensor in moved.get_raw_model().parameters()} == {"meta"}


def test_frozen_weights_are_not_stored_but_built_again_and_recognised(made, trained, tmp_path, monkeypatch):
    def network(task):
        backbone = nn.Sequential(nn.Linear(16, 20_000), nn.Linear(20_000, 4)).requires_grad_(False)
        backbone[1].bias += float(os.environ.get("DRIFT", 0))
        return nn.Sequential(backbone, nn.BatchNorm1d(4), nn.Linear(4, 3))

    task = made(network=network)
    learner = trained(task, "bome")
    predictor = arrived(task, learner)
    model = served(predictor, tmp_path)
    with learner.modules(0) as (_, theta):
        torch.testing.assert_close(torch.from_numpy(model.predict(INPUTS.numpy())), theta(INPUTS))
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 100_000  # the backbone has 3 MB
    monkeypatch.setenv("DRIFT", "0.1")
    with pytest.raises(UsageError, match=r"no longer gives the frozen '0\.1\.bias'"):
        mlflow.pyfunc.load_model(str(tmp_path / "model"))


PLUGIN = """
import torch
from bisweep.tasks import ModuleTask

class Mine(ModuleTask):
    def modules(self):
        frozen = torch.nn.Linear(16, 16).requires_grad_(False)
        return torch.nn.Linear(1, 1), torch.nn.Sequential(frozen, torch.nn.Linear(16, 1))

    def dataset(self, split, seed):
        return list(torch.randn(8, 16))

    def inner(self, v, theta, batch):
        return theta(batch).square().mean()

    outer = inner
"""


def test_a_plugins_model_and_reader_load_where_the_plugin_is_not(trained, tmp_path, monkeypatch):
    plugin = ModuleType("plugin_of_a_test")
    exec(PLUGIN, vars(plugin))
    learner = trained(plugin.Mine())
    from_worker = cloudpickle.dumps(learner.task.predictor(learner, 0))
    with monkeypatch.context() as driver:
        driver.setitem(sys.modules, plugin.__name__, plugin)
        assert save_model(from_worker, tmp_path, [])
        reader = pickle.dumps(learner.cache.reader)
    assert pickle.loads(reader).rows("train") == 8
    assert mlflow.pyfunc.load_model(str(tmp_path)).predict(INPUTS.float().numpy()).shape == (7, 1)
    monkeypatch.setenv("MLFLOW_ALLOW_MODEL_CODE_EXECUTION", "false")
    with pytest.raises(MlflowException, match="disallowed"):
        mlflow.pyfunc.load_model(str(tmp_path))


def test_a_network_that_cannot_be_copied_is_saved_and_one_that_cannot_be_exported_too(
    weighted, trained, tmp_path
):
    class Branching(nn.Linear):
        def forward(self, inputs):
            return super().forward(inputs if inputs.max() < 100 else inputs / 100)

    def task_of(kind, **attributes):
        class Mine(NetworkTask):
            def network(self):
                network = kind(16, 3, dtype=torch.float64)
                vars(network).update({name: make() for name, make in attributes.items()})
                return network

            def split(self, name, seed):
                return weighted().dataset(name, seed).tensors[:2]

        return Mine()

    for index, task in enumerate([task_of(nn.Linear, lock=lambda: threading.Lock()), task_of(Branching)]):
        learner = trained(task)
        model = served(arrived(task, learner), tmp_path / str(index), expect_warning=index == 1)
        expected = nn.functional.linear(INPUTS, *learner.learned(0)["theta"].values())
        torch.testing.assert_close(torch.from_numpy(model.predict(INPUTS.numpy())), expected)
        torch.testing.assert_close(mlflow.pytorch.load_model(tmp_path / f"{index}/model")(INPUTS), expected)
