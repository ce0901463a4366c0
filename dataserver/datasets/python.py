"""Datasets that a user's Python makes."""

from dataserver.datasets.target import Format

FORMATS: dict[str, Format] = {}
