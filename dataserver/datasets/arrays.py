"""Records that are the rows of arrays."""

from dataserver.datasets.target import Format

FORMATS: dict[str, Format] = {}
