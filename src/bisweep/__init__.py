"""Compare bilevel optimisation methods fairly, in one command."""
