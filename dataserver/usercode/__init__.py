"""Runs a user's Python in a worker: datasets, functions and the steps of other libraries."""
