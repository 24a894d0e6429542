"""Trace and replay: an oracle's tensor operations are recorded once, and then run without its Python.

A method's own Python is never traced. It runs at every step, so its batches, step sizes and branches are
what they always were. Only what it asks of f and g is replayed, and that depends on v, θ, u and the batch.

`recording` makes a trace, `guards` watches the Python state that the trace has frozen, `backends` run it,
and `replays` puts these together. `objective` serves any `Objective`, and `modules.replayed` a `ModuleTask`.
"""
