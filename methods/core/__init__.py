"""What every method is written with: problems, objectives, state, and the shared steps."""
