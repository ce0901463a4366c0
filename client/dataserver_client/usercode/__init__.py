"""Copies a user's Python to the daemon's workers, and rebuilds its results in the trainer."""
