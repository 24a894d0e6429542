"""Split CIFAR-100: every task is five classes of its own."""

import contextlib
import http.client
import pickle
import sys
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

from bisweep.methods import Settings, setting
from bisweep.methods.core.randomness import generator_for
from bisweep.tasks.base import TASKS, DataError, Inputs
from bisweep.tasks.cache import cached, checksum, data_folder, fetched
from bisweep.tasks.continual.learner import StreamLearner
from bisweep.tasks.continual.resnet import SIDE, ResNet
from bisweep.tasks.continual.task import ContinualTask, Images, ctn_defaults

_CLASSES, _PER_TASK, _VALIDATION_TASKS = 100, 5, 3
_SPLIT_ROWS = {"train": 50_000, "test": 10_000}


@TASKS.register("continual-cifar100")
@dataclass(frozen=True)
class SplitCifar100(ContinualTask):
    """Online continual learning of CIFAR-100, as 17 tasks of 5 classes."""

    shared_defaults = ctn_defaults(inner_lr=0.01, outer_lr=0.05)

    tasks: int = setting(17, "reported tasks", at_least=1, at_most=17)
    validation_tasks: int = setting(3, "tasks on which settings are chosen", at_least=1, at_most=3)
    rows: int = setting(
        2500, "training rows of each task; a validation task has 2000", at_least=2, at_most=2500
    )
    scoring_rows: int = setting(500, "rows on which each task is scored", at_least=1, at_most=500)
    width: int = setting(20, "filters of the first stage", at_least=1, at_most=128)

    def prepare(self) -> str:
        return checksum(*self.photographs("train"))

    def inputs(self, test: bool) -> Inputs:
        return {"the rows of test": checksum(*self.photographs("test"))} if test else {}

    def fetch(self) -> list[Path]:
        return [
            path for split in _SPLIT_ROWS for path in fetched(f"cifar100-{split}", [_path(split)], _download)
        ]

    def photographs(self, split: str) -> Images:
        pixels, labels = cached(f"cifar100-{split}", lambda: _read(split))
        return pixels, labels

    def network(self, tasks: int, controlled: bool) -> ResNet:
        return ResNet(_PER_TASK, self.width, tasks, embedding=64 if controlled else None)

    def classes(self, seed: int, final: bool, task: int) -> Tensor:
        """A task's classes. The validation tasks share 15 under every seed, which are never reported."""
        fixed = torch.randperm(_CLASSES, generator=generator_for("validation classes"))
        held = _PER_TASK * _VALIDATION_TASKS
        pool = fixed[held:] if final else fixed[:held]
        order = torch.randperm(len(pool), generator=generator_for("classes", seed))
        return pool[order].view(-1, _PER_TASK)[task]

    def training_images(self, seed: int, final: bool, task: int) -> Images:
        pixels, rows, labels = self._shuffled("train", seed, final, task)
        start = 0 if final else len(rows) // 5
        return pixels[rows[start:][: self.rows]], labels[start:][: self.rows]

    def scoring_images(self, seed: int, final: bool, task: int) -> Images:
        pixels, rows, labels = self._shuffled("test" if final else "train", seed, final, task)
        count = min(self.scoring_rows, len(rows) if final else len(rows) // 5)
        return pixels[rows[:count]], labels[:count]

    def correct(self, learner: StreamLearner, task: int) -> Tensor:
        pack = learner.pack
        pixels, labels = (part.to(pack.device) for part in self.scoring_images(pack.seed, pack.final, task))
        logits = [learner.predict(part / 255, labels.new_full((1,), task)) for part in pixels.split(50)]
        return torch.cat(logits).argmax(dim=1) == labels

    def memory(self, method: Settings, rows: int) -> int:
        tasks_at_once = self.tasks if method.name == "offline" else 1
        held_rows = self.rows * tasks_at_once + self.tasks * self.memory_rows
        return 200 * 2**20 + 8 * held_rows * 3 * SIDE**2 + 30 * 2**20 * self.width

    def _shuffled(self, split: str, seed: int, final: bool, task: int) -> tuple[Tensor, Tensor, Tensor]:
        """All the split's pixels, the task's rows among them, and those rows' labels within the task."""
        pixels, classes = self.photographs(split)
        found = (classes[:, None] == self.classes(seed, final, task)).nonzero()
        # The seed never changes which rows are test.
        generator = generator_for("rows", seed if split == "train" else 0, final, task)
        rows, labels = found[torch.randperm(len(found), generator=generator)].T.contiguous()
        return pixels, rows, labels


def _path(split: str) -> Path:
    return data_folder() / "cifar-100-python" / split


def _read(split: str) -> Images:
    """One split through torchvision, which on its own insists on both, byte for byte as published.

    A download is checked against the published sum. A file that the user put there, such as a converted copy,
    is checked by what it holds, and runs record the checksum of that.
    """
    from torchvision.datasets import CIFAR100

    class OneSplit(CIFAR100):
        train_list = test_list = [[split, None]]  # noqa: RUF012

        def _load_meta(self) -> None:
            """Skips the classes' names, which are not needed."""

    path = _path(split)
    if not path.exists():
        _download(path)
    remedy = "Put a whole copy there, or delete it to have it downloaded."
    try:
        loaded = OneSplit(data_folder())
        pixels, labels = torch.tensor(loaded.data).flatten(1), torch.tensor(loaded.targets)
        counts = labels.bincount().tolist()
    except (pickle.UnpicklingError, EOFError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise DataError(f"{path} is truncated or damaged ({error}). {remedy}") from error
    rows = _SPLIT_ROWS[split]
    if pixels.dtype != torch.uint8 or len(pixels) != rows or counts != [rows // _CLASSES] * _CLASSES:
        raise DataError(
            f"{path} does not hold {rows} 8-bit images, {rows // _CLASSES} of each class. {remedy}"
        )
    return pixels.contiguous(), labels


def _download(path: Path) -> None:
    """Takes this one file from the archive, so that the other split's is left as it is."""
    from torchvision.datasets import CIFAR100
    from torchvision.datasets.utils import download_and_extract_archive

    try:
        with TemporaryDirectory(dir=data_folder()) as unpacked, contextlib.redirect_stdout(sys.stderr):
            download_and_extract_archive(CIFAR100.url, data_folder(), unpacked, md5=CIFAR100.tgz_md5)
            path.parent.mkdir(exist_ok=True)
            Path(unpacked, CIFAR100.base_folder, path.name).replace(path)
    except (OSError, RuntimeError, http.client.HTTPException) as error:
        raise DataError(
            f"{path} is missing, and could not be downloaded from {CIFAR100.url} ({error}). Put "
            f"{CIFAR100.filename} in {data_folder()}, or set BISWEEP_DATA to a folder that has it."
        ) from error
