"""The most that a sweep may ask for, whether by a flag, from Python or in a search space."""

from bisweep.settings import Spec

MOST_CONFIGURATIONS = 100_000
MOST_SEARCHES = 100
SWEEP_LIMITS = {
    "steps": Spec("steps", int, None, bounds={"at_least": 1, "at_most": 1e12}),
    "cost": Spec("cost", float, None, bounds={"above": 0, "at_most": 1e12}),
    "seconds": Spec("seconds", float, None, bounds={"above": 0, "at_most": 1e8}),
    "seeds": Spec("seeds", int, None, bounds={"at_least": 0, "at_most": 1000}),
    "trials": Spec("trials", int, None, bounds={"at_least": 1}),
}
