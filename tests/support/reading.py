"""Reads sources and datasets directly, with no daemon."""

import pickle
from contextlib import contextmanager

import numpy as np

from dataserver.codecs.images import all_pixels
from dataserver.datasets.catalog import open_dataset
from dataserver.datasets.context import OpenContext
from dataserver.sources.base import RecordBytes, fetch, lay_out
from dataserver.sources.registry import Opener
from dataserver_client.spec import DatasetSpec


@contextmanager
def opened(path, progress=None, **settings):
    with Opener(progress=progress) as opener:
        yield open_dataset(DatasetSpec(path, **settings), opener)


@contextmanager
def database(path, progress=None):
    """The key-value source at `path`."""
    with Opener(progress=progress) as opener:
        yield OpenContext(path, DatasetSpec(path), opener, open_dataset).database


def entries_of(source):
    """Every key and value."""
    everything = np.arange(len(source))
    values = fetch(source, everything)
    return [(key, values[row].tobytes()) for row, key in enumerate(source.keys(everything))]


def decode(dataset, records=None):
    """The columns of these records as a worker makes them, with each image as an array."""
    records = np.arange(dataset.length) if records is None else np.array(records)
    reads = [fetch(read.source, read.entries) for read in dataset.reads(records)]
    columns = pickle.loads(pickle.dumps(dataset.decoder()))(records, reads)
    for field in dataset.schema:
        if field.kind == "image" and isinstance(columns[field.name], list):
            columns[field.name] = [all_pixels(image) for image in columns[field.name]]
    return columns


def load(path, **settings):
    """All columns of a dataset, and its keys as `key`."""
    with opened(path, **settings) as dataset:
        return decode(dataset) | {"key": dataset.keys(np.arange(dataset.length))}


def fingerprint(path, **settings):
    with opened(path, **settings) as dataset:
        return dataset.fingerprint


def was_indexed(path):
    """Open a dataset, and say whether its index had to be built."""
    work = []
    with opened(path, lambda what, done, total: work.append(what)):
        return bool(work)


def as_array(content):
    return np.frombuffer(content, np.uint8)


def packed(values):
    """Values laid out as a reader would, with junk between them."""
    sizes = np.array([len(value) for value in values])
    starts, length = lay_out(sizes)
    buffer = np.full(length, 0xA5, np.uint8)
    for start, value in zip(starts, values, strict=True):
        buffer[start : start + len(value)] = as_array(value)
    return RecordBytes(buffer, starts, sizes)
