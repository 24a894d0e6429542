"""Bilevel update rules. Importing a method's module registers it in `METHODS`.

`__all__` holds what the manual shows. The other names serve bisweep's own packages.
"""

# ruff: noqa: F401

from bisweep.errors import ObjectiveError, UsageError
from bisweep.methods import (
    aid,
    amigo,
    blocc,
    bome,
    borep,
    bsg1,
    bvfsm,
    f2sa,
    f2sa2,
    fsla,
    gaffa,
    itd,
    masoba,
    meha,
    mrbo,
    penalty,
    pzobo,
    replay,
    saba,
    sama,
    scalebio,
    soba,
    srba,
    stocbio,
    sustain,
    ttsa,
    vpbgd,
    vrbo,
)
from bisweep.methods.core.autograd import AutogradObjective, vjp
from bisweep.methods.core.descending import DescendingMethod
from bisweep.methods.core.footprint import Footprint, Sizes
from bisweep.methods.core.meter import Meter
from bisweep.methods.core.method import METHODS, Method, footprint_of
from bisweep.methods.core.objective import Objective, Point
from bisweep.methods.core.problem import Problem
from bisweep.methods.core.proximal import L1, Ball, Box, GroupLasso, Simplex
from bisweep.methods.core.rowwise import add_scaled, dot, sub_scaled
from bisweep.methods.core.solve import Result, solve
from bisweep.methods.core.state import State
from bisweep.methods.core.stochastic import StochasticMethod
from bisweep.settings import Settings, inherited, setting

__all__ = [
    "L1",
    "METHODS",
    "Ball",
    "Box",
    "DescendingMethod",
    "Footprint",
    "GroupLasso",
    "Method",
    "Objective",
    "ObjectiveError",
    "Point",
    "Problem",
    "Result",
    "Simplex",
    "Sizes",
    "State",
    "StochasticMethod",
    "add_scaled",
    "dot",
    "inherited",
    "setting",
    "solve",
    "sub_scaled",
    "vjp",
]
