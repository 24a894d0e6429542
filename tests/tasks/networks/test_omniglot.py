import hashlib
import shutil

import pytest
from PIL import Image
from torchvision.datasets import Omniglot

from bisweep.tasks import DataError
from bisweep.tasks.networks import omniglot


@pytest.fixture
def unpacked(tmp_path, monkeypatch, offline):
    """Two characters, each with a black square in its top left corner."""
    monkeypatch.setenv("BISWEEP_DATA", str(tmp_path))
    monkeypatch.setitem(omniglot.CHARACTERS, "evaluation", 2)
    folder, image = tmp_path / "omniglot-py/images_evaluation", Image.new("1", (105, 105), 1)
    image.paste(0, (0, 0, 30, 30))
    for alphabet in ("A", "B"):
        (character := folder / alphabet / "character01").mkdir(parents=True)
        for drawing in range(20):
            image.save(character / f"{drawing:02}.png")
    return folder


def test_unpacked_images_need_no_zip_file(unpacked):
    images = omniglot.characters("test")
    assert images.shape == (2, 20, 28, 28)
    assert (images[..., :8, :8] == 255).all() and not images[..., 9:, :].any()


@pytest.mark.parametrize("harm", ["unlink", "truncate"])
def test_a_lost_or_damaged_drawing_is_named(unpacked, harm):
    path = unpacked / "B/character01/03.png"
    path.unlink() if harm == "unlink" else path.write_bytes(b"\x89PNG")
    with pytest.raises(DataError, match="not whole" if harm == "unlink" else r"03\.png is damaged"):
        omniglot.characters("test")


def test_an_archive_is_unpacked_only_if_its_checksum_is_right(unpacked, monkeypatch):
    shutil.make_archive(unpacked, "zip", unpacked.parent, unpacked.name)
    shutil.rmtree(unpacked)
    with pytest.raises(DataError, match="could not be downloaded"):
        omniglot.characters("test")
    right = hashlib.md5(unpacked.with_suffix(".zip").read_bytes()).hexdigest()
    monkeypatch.setitem(Omniglot.zips_md5, unpacked.name, right)
    assert len(omniglot.characters("test")) == 2
