"""Runs the training on workers. All use of Ray is here."""
