"""Environment variables, which are how Ray and MLflow are configured."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager


def set_environment(values: Mapping[str, str | None]) -> None:
    for name, value in values.items():
        if value is None:
            os.environ.pop(name, None)
        else:
            os.environ[name] = value


@contextmanager
def environment(values: Mapping[str, str], defaults: Mapping[str, str] | None = None) -> Iterator[None]:
    """Set `values` for a while, and those of `defaults` that the user has not set."""
    values = {name: os.environ.get(name, value) for name, value in (defaults or {}).items()} | dict(values)
    before = {name: os.environ.get(name) for name in values}
    set_environment(values)
    try:
        yield
    finally:
        set_environment(before)
