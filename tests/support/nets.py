"""Runs a net's data layer with no daemon."""

import pickle

import numpy as np

from dataserver.ops.base import Draws, run_steps
from dataserver.ops.compiler import fuse, ops_for
from dataserver.ops.rows import RowBatch
from dataserver.sources.base import fetch
from support.reading import opened


def transformed(dataset, records=None, positions=None, seed=0):
    """The layer's tops, with images channels first."""
    records = np.arange(dataset.length) if records is None else np.array(records)
    positions = records if positions is None else np.array(positions)
    decoder, leading = pickle.loads(pickle.dumps((dataset.decoder(), dataset.leading)))
    reads = [fetch(read.source, read.entries) for read in dataset.reads(records)]
    kinds = {field.name: field.kind for field in dataset.schema}
    rows = RowBatch(decoder(records, reads), kinds, records)
    run_steps(fuse(ops_for(leading)), rows, Draws(positions, seed))
    for name in rows.named("image"):
        column = rows.columns[name]
        if isinstance(column, list):
            rows.columns[name] = [image.array.transpose(2, 0, 1) for image in column]
        else:
            rows.columns[name] = column.transpose(0, 3, 1, 2)
    return rows.columns


def tops_of(net, **settings):
    with opened(net, **settings) as dataset:
        return transformed(dataset)
