"""Bilevel update rules. Importing a method's module registers it in `METHODS`."""

from bisweep.errors import ObjectiveError, UsageError
from bisweep.methods import (  # noqa: F401
    aid,
    amigo,
    bome,
    bsg1,
    bvfsm,
    f2sa,
    itd,
    mrbo,
    penalty,
    saba,
    soba,
    stocbio,
    ttsa,
    vpbgd,
    vrbo,
)
from bisweep.methods.core.autograd import AutogradObjective
from bisweep.methods.core.meter import Meter
from bisweep.methods.core.method import METHODS, DescendingMethod, Method
from bisweep.methods.core.objective import Objective, Point
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.rowwise import add_scaled, dot
from bisweep.methods.core.solve import Result, solve
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod
from bisweep.settings import Settings, setting

__all__ = [
    "METHODS",
    "AutogradObjective",
    "DescendingMethod",
    "Meter",
    "Method",
    "Objective",
    "ObjectiveError",
    "Point",
    "Problem",
    "Result",
    "Settings",
    "State",
    "StochasticMethod",
    "UsageError",
    "add_scaled",
    "dot",
    "setting",
    "solve",
]
