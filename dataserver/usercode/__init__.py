"""Calls a user's Python in a worker, and converts the values that it takes and returns."""
