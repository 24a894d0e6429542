"""Runs jobs: in this process, or on Ray's workers."""
