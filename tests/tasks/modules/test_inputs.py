"""A change to any row or weight shows in `inputs`, and nothing else does."""

from functools import cache

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

from bisweep.tasks import TASKS, NetworkTask
from bisweep.tasks.modules import inputs


def changed(before, after):
    same = {name: x if isinstance(x, str) else pytest.approx(x, rel=1e-4) for name, x in before.items()}
    return [name for name in after if after[name] != same[name]]


@pytest.mark.parametrize("wrap", [lambda rows: rows, lambda rows: Subset(rows, range(len(rows)))])
def test_every_row_counts_and_test_is_apart(wrap, made):
    data = {split: torch.zeros(3000, 2) for split in ("train", "val1", "val2")}
    task = made(dataset=lambda task, split, seed: wrap(TensorDataset(data[split])))
    before = task.inputs(test=False)
    data["test"] = torch.zeros(5, 2)
    sealed = task.inputs(test=True)
    data["val1"][2913, 1] = data["test"][4, 0] = 1e-6
    assert changed(before, task.inputs(test=False)) == ["the rows of val1"]
    assert changed(sealed, task.inputs(test=True)) == ["the rows of test"]


def test_one_weight_among_a_million_counts_but_rounding_does_not(made):
    network = nn.Sequential(nn.Linear(1000, 1000).requires_grad_(False), nn.BatchNorm1d(3))
    network.register_buffer("graph", torch.eye(3).to_sparse())
    task = made(network=lambda task: network)
    before = task.inputs(test=False)
    network[0].weight.mul_(1 + 1e-7 * torch.randn(1000, 1000))
    assert not changed(before, task.inputs(test=False))
    for name, tensor in {
        "the frozen weights": network[0].weight[777],
        "the starting weights": network[1].bias.data,
        "the modules' buffers": network[1].running_var,
    }.items():
        before = task.inputs(test=False)
        tensor[1] += 0.02
        assert changed(before, task.inputs(test=False)) == [name]


@pytest.mark.parametrize("kind", ["file for each row", "mapped", "loaded once"])
def test_data_past_the_limit_is_known_by_its_files(kind, made, tmp_path, monkeypatch):
    monkeypatch.setattr(inputs, "MOST_ROWS", 10)
    monkeypatch.setattr(inputs, "SAMPLE_BATCHES", 0)
    (folder := tmp_path / "rows").mkdir()
    for row in range(128):
        np.save(folder / f"{row}.npy", np.zeros(2))
    np.save(tmp_path / "all.npy", np.zeros((128, 2)))
    load = cache(lambda: np.load(tmp_path / "all.npy"))

    class Rows(Dataset):
        def __len__(self):
            return 128

        def __getitem__(self, row):
            if kind == "mapped":
                return np.load(tmp_path / "all.npy", mmap_mode="r")[row].copy()
            return np.load(folder / f"{row}.npy")

    task = made(dataset=lambda task, split, seed: load() if kind == "loaded once" else Rows())
    task.prepare()
    before = task.inputs(test=True)
    (tmp_path / "results.npy").touch()
    assert not changed(before, task.inputs(test=True))
    np.save(folder / "101.npy", np.ones(2))
    np.save(tmp_path / "all.npy", np.zeros((128, 2)) + (np.arange(128) == 101)[:, None])
    load.cache_clear()
    task.prepare()
    assert changed(before, task.inputs(test=True))


def test_a_network_task_has_its_rows_and_weights():
    labels, network = torch.arange(6) % 2, nn.Linear(2, 2)

    class Mine(NetworkTask):
        def network(self):
            return network

        def split(self, name, seed):
            return torch.zeros(6, 2), labels.clone() if name == "test" else torch.arange(6) % 2

    before = Mine().inputs(test=False) | Mine().inputs(test=True)
    labels[0], network.bias.data[0] = 1, 5
    after = Mine().inputs(test=False) | Mine().inputs(test=True)
    assert changed(before, after) == ["the starting weights", "the rows of test"]


def test_a_cleaning_task_has_its_test_rows(monkeypatch):
    task = TASKS["cleaning-digits"]()
    before = task.inputs(test=True)
    monkeypatch.setattr(type(task), "test_split", lambda self: self.pool())
    assert changed(before, task.inputs(test=True)) == ["the rows of test"]
