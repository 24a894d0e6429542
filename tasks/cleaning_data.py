"""The import path of `Split` and `Splits` in version 0.1, which programs may still use."""

from bisweep.tasks.cleaning import Split, Splits

__all__ = ["Split", "Splits"]
