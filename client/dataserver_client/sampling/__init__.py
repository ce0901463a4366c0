"""Samplers, which decide the records of each batch."""
