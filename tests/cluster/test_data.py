"""Nodes with no internet, and nodes that have yet to see the data."""

import gzip
import struct
from pathlib import Path

import pytest
import torch
from pyarrow import fs
from torchvision import datasets

from bisweep.orchestrator.commands.sweep import Sweep
from bisweep.orchestrator.execution.shared_data import SharedData
from bisweep.orchestrator.model.options import Options
from bisweep.orchestrator.planning.plan import make_plan
from bisweep.tasks import TASKS
from bisweep.tasks.cache import cache_path
from bisweep.tasks.cleaning.sources import IdxSource
from bisweep.tasks.regularization.data import held_out

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture
def mirror(tmp_path, monkeypatch):
    """Serves a blank MNIST to an empty data folder. Take a file's name out to have its download fail."""
    served = {}
    for prefix, rows in (("train", 60000), ("t10k", 10000)):
        served[f"{prefix}-images-idx3-ubyte.gz"] = struct.pack(">4i", 2051, rows, 28, 28), rows * 784
        served[f"{prefix}-labels-idx1-ubyte.gz"] = struct.pack(">2i", 2049, rows), rows

    def download(url, root, filename, md5):
        if filename not in served:
            raise OSError("no network")
        header, size = served[filename]
        Path(root, filename).write_bytes(gzip.compress(header + bytes(size), 1))

    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path / "data"))
    monkeypatch.setattr(datasets.utils, "download_url", download)
    return served


def test_fetch_leaves_nothing_to_download_and_test_unopened(mirror, command, tmp_path):
    fetched = command("fetch", "cleaning-mnist,toy-minimax", "--json").json
    assert fetched["folder"] == str(tmp_path / "data") and not cache_path("mnist-test").exists()
    mirror.clear()
    task = TASKS["cleaning-mnist"]()
    assert task.prepare() == fetched["checksums"]["cleaning-mnist"]
    assert len(task.test_split().labels) == 10000


def test_test_is_downloaded_before_the_search_and_a_failure_only_warns(mirror, command, tmp_path, capsys):
    def check(**keywords):
        options = Options(space="quick", out=tmp_path / "out", **keywords)
        Sweep.checked(make_plan("continual-pmnist", options))
        return capsys.readouterr().err

    labels = mirror.pop("t10k-labels-idx1-ubyte.gz")
    assert "cannot be scored" not in check(seeds=0)
    assert "test cannot be scored yet: t10k-labels-idx1-ubyte is missing" in check()
    assert "t10k-labels-idx1-ubyte is missing" in command("fetch", "continual-pmnist", expect=2).stderr
    mirror["t10k-labels-idx1-ubyte.gz"] = labels
    assert "cannot be scored" not in check()
    assert (tmp_path / "data/MNIST/raw/t10k-labels-idx1-ubyte").exists()
    assert not cache_path("mnist-test").exists()


def test_another_worker_never_sees_a_file_half_unpacked(mirror, monkeypatch):
    source, extract = IdxSource("MNIST", "t10k", 10000), datasets.utils.extract_archive

    def slowly(archive, folder, *arguments, **keywords):
        Path(folder, Path(archive).stem).write_bytes(b"half")
        source.check_sizes()
        extract(archive, folder, *arguments, **keywords)

    monkeypatch.setattr(datasets.utils, "extract_archive", slowly)
    assert len(source.load().labels) == 10000


def test_a_fresh_node_gets_the_data_from_the_storage(mirror, tmp_path, monkeypatch):
    task = TASKS["cleaning-mnist"]()
    checksum = task.prepare()
    shared = SharedData.sent(fs.LocalFileSystem(), str(tmp_path / "storage"), task.fetch())

    mirror.clear()
    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path / "worker"))
    shared.receive()
    assert task.prepare() == checksum and len(task.test_split().labels) == 10000


@pytest.mark.slow
def test_20_newsgroups_reaches_a_worker_without_its_host(needs_data, tmp_path, monkeypatch):
    task = needs_data(TASKS["regularization-20news"]())
    checksum = task.prepare()
    shared = SharedData.sent(fs.LocalFileSystem(), str(tmp_path / "storage"), task.fetch())
    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path / "worker"))
    shared.receive()
    assert task.prepare() == checksum and len(held_out("test", torch.device("cpu"))) > 3700
