"""Turns a sampler's indices into batches in host memory."""
