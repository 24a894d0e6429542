"""The stored comparisons in `results/`, and the command that repeats them or adds a method to them."""
