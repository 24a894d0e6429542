"""Downloads of the data sets that several tasks use, or use alike. Each is held against a checksum."""

import contextlib
import http.client
import sys
import warnings
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from bisweep.tasks.base import DataError
from bisweep.tasks.cache import data_folder


def download_unpacked(path: Path, archive: str, mirrors: Sequence[str], md5: str) -> None:
    """Makes the file or folder `path` from its archive, which is downloaded unless it lies beside it."""
    from torchvision.datasets.utils import download_and_extract_archive

    failures = []
    path.parent.mkdir(parents=True, exist_ok=True)
    for mirror in mirrors:
        try:
            # Unpacked elsewhere, since other processes check its size without waiting for the lock.
            with TemporaryDirectory(dir=path.parent) as unpacked, contextlib.redirect_stdout(sys.stderr):
                download_and_extract_archive(mirror + archive, path.parent, unpacked, archive, md5)
                Path(unpacked, path.name).replace(path)
            return
        except (OSError, RuntimeError, http.client.HTTPException) as error:
            failures.append(f"{mirror}{archive} ({error})")
    raise DataError(
        f"{path.name} is missing, and could not be downloaded from {' or '.join(failures)}. "
        f"Put it, or {archive}, in {path.parent}, or set BISWEEP_DATA to a folder that has "
        f"{path.relative_to(data_folder()).as_posix()}."
    )


def newsgroups(fetch: Callable[..., Any], **options: Any) -> Any:
    """Calls one of scikit-learn's two readers of 20 Newsgroups."""
    folder = data_folder()
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Retry downloading")
            return fetch(data_home=folder, n_retries=1, delay=0.1, **options)
    except Exception as error:
        raise DataError(
            f"20 Newsgroups could not be read or downloaded ({type(error).__name__}: {error}). Copy "
            f"scikit-learn's 20news-bydate_py3.pkz into {folder}, or point BISWEEP_DATA at a folder that has "
            "it. If it or 20newsgroup_vectorized_py3.pkl is there but damaged, delete that file."
        ) from error
