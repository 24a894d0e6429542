"""Hyper-cleaning: a weight for each training row, on images or on rows of your own."""

from bisweep.tasks.cleaning import images  # noqa: F401
from bisweep.tasks.cleaning.data import Split, Splits
from bisweep.tasks.cleaning.task import CleaningTask

__all__ = ["CleaningTask", "Split", "Splits"]
