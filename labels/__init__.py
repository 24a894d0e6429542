"""Finds the wrong labels in a user's own table: it is read, encoded and scored. Start with `cleaner`."""

from typing import TYPE_CHECKING

from bisweep.lazy import lazy_exports

if TYPE_CHECKING:
    from bisweep.labels.cleaner import clean

__all__ = ["clean"]
__getattr__ = lazy_exports(__name__, {"clean": "cleaner"})
