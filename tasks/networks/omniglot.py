"""Omniglot's drawings (Lake, Salakhutdinov, Tenenbaum, 2015), and episodes made of them."""

from pathlib import Path

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from bisweep.tasks.base import DataError
from bisweep.tasks.cache import cache_path, cached, data_folder
from bisweep.tasks.downloads import download_unpacked
from bisweep.tasks.networks.common import SIDE

DRAWINGS = 20
CHARACTERS = {"background": 964, "evaluation": 659}
#: Every sixth background alphabet is validation 2's.
HELD_OUT_EVERY = 6


def characters(split: str) -> Tensor:
    """`[characters, 20, 28, 28]` bytes, white on black. Train's come in four rotations, as new classes."""
    images, alphabets = _part("evaluation" if split == "test" else "background")
    held_out = alphabets % HELD_OUT_EVERY == HELD_OUT_EVERY - 1
    if split in ("val2", "test"):
        return images[held_out] if split == "val2" else images
    return torch.cat([images[~held_out].rot90(turns, (2, 3)) for turns in range(4)])


def episodes(images: Tensor, count: int, ways: int, drawings: slice, seed: int) -> Tensor:
    """`[count, drawings · ways, 28, 28]`, where image i is of class i mod `ways`.

    One seed gives the same characters and the same order of drawings, so two slices never overlap.
    """
    generator = torch.Generator().manual_seed(seed)
    classes = torch.stack([torch.randperm(len(images), generator=generator)[:ways] for _ in range(count)])
    order = torch.rand(count, DRAWINGS, ways, generator=generator).argsort(dim=1)
    return images[classes[:, None], order[:, drawings]].flatten(1, 2)


def files() -> list[Path]:
    """The files that another machine needs. Test is cached too, or it would be sent as 13180 images."""
    for part in CHARACTERS:
        _part(part)
    return [cache_path(f"omniglot-{part}") for part in CHARACTERS]


def _part(part: str) -> tuple[Tensor, Tensor]:
    return cached(f"omniglot-{part}", lambda: _read(part))


def _read(part: str) -> tuple[Tensor, Tensor]:
    folder = data_folder() / "omniglot-py" / f"images_{part}"
    if not folder.exists():
        _download(folder)
    drawings = [sorted(character.glob("[!.]*.png")) for character in sorted(folder.glob("*/character*"))]
    if len(drawings) != CHARACTERS[part] or any(len(paths) != DRAWINGS for paths in drawings):
        raise DataError(
            f"{folder} is not whole: it should have {CHARACTERS[part]} characters of {DRAWINGS} drawings. "
            "Delete it to have it downloaded."
        )
    images = np.array([[_shrunk(path) for path in paths] for paths in drawings])
    _, alphabets = np.unique([paths[0].parts[-3] for paths in drawings], return_inverse=True)
    return torch.from_numpy(255 - images), torch.from_numpy(alphabets)


def _shrunk(path: Path) -> np.ndarray:
    try:
        with Image.open(path) as image:
            return np.asarray(image.convert("L").resize((SIDE, SIDE), Image.Resampling.BOX))
    except OSError as error:
        raise DataError(f"{path} is damaged. Replace it, or delete {path.parents[2]}.") from error


def _download(folder: Path) -> None:
    """Downloads one part. torchvision's own class insists on the zip file even when the images are there."""
    from torchvision.datasets import Omniglot

    mirror, md5 = f"{Omniglot.download_url_prefix}/", Omniglot.zips_md5[folder.name]
    download_unpacked(folder, f"{folder.name}.zip", [mirror], md5)
