"""Key-value databases that other tools than Caffe write."""

from dataserver.datasets.target import Format

FORMATS: dict[str, Format] = {}
