"""A Caffe net's data layer."""

from dataserver.datasets.target import Format

FORMATS: dict[str, Format] = {}
