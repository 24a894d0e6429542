"""Identifies what a run depends on, so that a stored one is never reused after a change."""
