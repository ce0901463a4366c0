"""Datasets that are made of other datasets."""

from dataserver.datasets.target import Format

FORMATS: dict[str, Format] = {}
