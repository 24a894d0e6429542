"""The tasks of later papers, each a `ModuleTask` that can also be read as an example."""

from bisweep.tasks.networks import distillation, fewshot, representation, reweighting, weightnet  # noqa: F401
