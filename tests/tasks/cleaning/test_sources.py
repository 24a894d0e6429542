import gzip
import hashlib
import struct

import pytest
import torch

from bisweep.tasks import TASKS, DataError, Pack
from bisweep.tasks.cache import cache_path
from bisweep.tasks.cleaning.sources import IdxSource

pytestmark = pytest.mark.usefixtures("offline")


@pytest.fixture
def raw(tmp_path, monkeypatch):
    """MNIST's folder, in an empty data folder."""
    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path))
    folder = tmp_path / "MNIST" / "raw"
    folder.mkdir(parents=True)
    return folder


def idx_files(prefix, rows):
    """Image i is black but for pixel i mod 10, which is its label."""
    labels = torch.arange(rows) % 10
    images = torch.zeros(rows, 784, dtype=torch.uint8).scatter_(1, labels[:, None], 255)
    return {
        f"{prefix}-images-idx3-ubyte": struct.pack(">4i", 2051, rows, 28, 28) + images.numpy().tobytes(),
        f"{prefix}-labels-idx1-ubyte": struct.pack(">2i", 2049, rows) + labels.byte().numpy().tobytes(),
    }


def write(folder, files):
    for name, contents in files.items():
        (folder / name).write_bytes(contents)


def test_a_search_runs_with_no_trace_of_the_test_split(raw):
    write(raw, idx_files("train", 60000))
    task = TASKS["cleaning-mnist"]()
    checksum = task.prepare()
    learner = task.learner(Pack([task.configure("bome")]))
    learner.advance()
    assert task.validate(learner)["val2_accuracy"] == 1
    with pytest.raises(DataError, match="t10k-images-idx3-ubyte is missing"):
        task.test(learner)
    assert not cache_path("mnist-test").exists()

    write(raw, idx_files("t10k", 10000))
    assert task.test(learner)["accuracy"] == 1
    assert task.prepare() == checksum


def test_a_search_on_digits_never_caches_the_test_split(raw):
    task = TASKS["cleaning-digits"]()
    task.prepare()
    task.validate(task.learner(Pack([task.configure("bome")])))
    assert cache_path("digits-train").exists() and not cache_path("digits-test").exists()


@pytest.mark.parametrize(("name", "dataset"), [("mnist", "MNIST"), ("fashion", "FashionMNIST")])
def test_missing_data_says_where_it_goes(raw, capsys, name, dataset):
    with pytest.raises(DataError, match="train-images-idx3-ubyte is missing") as error:
        TASKS[f"cleaning-{name}"]().prepare()
    assert str(raw.parents[1] / dataset / "raw") in str(error.value)
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    "name", ["train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte"]
)
def test_a_truncated_file_is_named_and_left_alone(raw, name):
    (raw / name).write_bytes(b"short")
    with pytest.raises(DataError, match="truncated") as error:
        TASKS["cleaning-mnist"]().prepare()
    assert str(raw / name) in str(error.value)
    assert (raw / name).read_bytes() == b"short"


def test_a_file_of_the_right_size_but_the_wrong_kind_is_refused(raw):
    write(raw, {name: b"x" * len(contents) for name, contents in idx_files("train", 20).items()})
    with pytest.raises(DataError, match="damaged"):
        IdxSource("MNIST", "train", 20).load()


def test_only_a_missing_file_is_downloaded_and_quietly(raw, monkeypatch, capsys):
    from torchvision import datasets

    files, name = idx_files("train", 20), "train-labels-idx1-ubyte"
    archive, asked = gzip.compress(files.pop(name)), []
    write(raw, files)

    def download(url, root, filename, md5):
        print("downloading")
        asked.append(filename)
        assert md5 == hashlib.md5(archive).hexdigest()
        write(raw, {filename: archive})

    monkeypatch.setattr(datasets.MNIST, "resources", [(f"{name}.gz", hashlib.md5(archive).hexdigest())])
    monkeypatch.setattr(datasets.utils, "download_url", download)
    split = IdxSource("MNIST", "train", 20).load()
    assert torch.equal(split.features.argmax(dim=1), split.labels)
    assert asked == [f"{name}.gz"] and capsys.readouterr().out == ""
