"""Runs the native decoder and transforms on one image at a time, in the caller's own process."""
