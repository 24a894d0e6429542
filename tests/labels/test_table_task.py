import pickle

import pytest
import torch

from bisweep.errors import UsageError
from bisweep.labels.task import CleaningTable
from bisweep.tasks import TASKS, Pack


@pytest.fixture
def settings(save, doubtful, trusted):
    return {"file": str(save(doubtful)), "label": "kind", "trusted": str(save(trusted, "trusted.csv"))}


def rows(split):
    return {tuple(row) for row in split.features.tolist()}


def test_a_prepared_task_runs_where_the_files_are_not(settings, doubtful, truth, tmp_path):
    task = TASKS["cleaning-table"].create(settings)
    digest = task.prepare()
    for path in list(tmp_path.iterdir()):
        path.unlink()
    task = pickle.loads(pickle.dumps(task))
    assert task.prepare() == digest

    learner = task.learner(Pack([task.configure("bome")]))
    for _ in range(100):
        learner.advance()
    wrong, weights = torch.tensor((doubtful["kind"] != truth).tolist()), learner.state.v[0]
    assert weights[wrong].mean() < weights[~wrong].mean() - 0.15
    assert task.validate(learner)["val2_accuracy"] > 0.8 and task.test(learner)["accuracy"] > 0.8


def test_a_seed_moves_rows_between_the_validations_but_never_from_test(settings):
    task = CleaningTable(**settings)
    assert rows(task.splits(0).validation1) != rows(task.splits(1).validation1)
    for seed in range(3):
        parts = [task.splits(seed).validation1, task.splits(seed).validation2, task.test_split()]
        assert [len(part.labels) for part in parts] == [10, 10, 10]
        assert len(set.union(*map(rows, parts))) == 30
        assert all(len(part.labels.unique()) == 3 for part in parts)


def test_a_changed_file_is_a_different_task(settings, save, doubtful):
    first = CleaningTable(**settings)
    digest = first.prepare()
    save(doubtful[:60])
    second = CleaningTable(**settings)
    assert second.prepare() != digest
    assert [len(task.prepared(0).splits.train.labels) for task in (first, second)] == [120, 60]


def test_settings_reach_the_reader(settings):
    assert CleaningTable(**settings, exclude="origin,price").splits(0).train.features.shape == (120, 1)
    with pytest.raises(UsageError, match=r"needs --set task.label=... and --set task.trusted="):
        CleaningTable(file=settings["file"]).prepare()
    with pytest.raises(UsageError, match=r"no column 'knid'.*task.skip_rows"):
        CleaningTable(**{**settings, "label": "knid"}).prepare()


def test_a_table_is_read_as_clean_reads_it(settings, save, read, doubtful, trusted):
    """So a sweep that 0.2.0 stored on this table, without its text, is refused by the checksum."""
    plain = CleaningTable(**settings).prepare()
    frames = [frame.assign(remark=[f"lot {row}" for row in frame["price"]]) for frame in (doubtful, trusted)]
    features = read(*frames).features
    task = CleaningTable(**settings)
    assert task.prepare() != plain and features.shape[1] > 100
    assert task.splits(0).train.features.tolist() == features[:120].tolist()
    assert CleaningTable(**settings, exclude="remark").prepare() == plain
