"""Trains packs of configurations. Nothing here needs Ray."""
