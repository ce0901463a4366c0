"""Turns requests into batches: reader threads, workers, slots and the memory budget."""
