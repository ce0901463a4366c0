"""Writes Caffe nets and mean files, and runs a net's data layer with no daemon."""

import pickle
import struct

import numpy as np

from dataserver.ops import chain
from dataserver.ops.renderer import DecodeTimer
from dataserver.ops.steps import RowBatch, scratch
from dataserver.sources.base import fetch
from support.reading import opened

_PARAMETERS = {"Data": "data_param", "ImageData": "image_data_param", "HDF5Data": "hdf5_data_param"}


def layer(source="db", transform=None, own="batch_size: 4", kind="Data", rules="", tops=None):
    named = " ".join(f'top: "{top}"' for top in tops or ("data", "label"))
    transform = "" if transform is None else f"transform_param {{ {transform} }}"
    return (
        f'layer {{\n  name: "in"\n  type: "{kind}"\n  {named}\n  {rules}\n  {transform}\n'
        f'  {_PARAMETERS[kind]} {{ source: "{source}" {own} }}\n}}\n'
    )


def write_net(folder, *layers, name="net.prototxt"):
    folder.mkdir(parents=True, exist_ok=True)
    (folder / name).write_text("".join(layers))
    return folder / name


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def delimited(field, content):
    return bytes([field << 3 | 2]) + varint(len(content)) + content


def blob(mean):
    """A CHW array as compute_image_mean would write it."""
    axes = b"".join(bytes([8 * at]) + varint(n) for at, n in enumerate((1, *mean.shape), 1))
    return axes + delimited(5, struct.pack(f"<{mean.size}f", *mean.ravel()))


def transformed(dataset, records=None, positions=None, seed=0):
    """The layer's tops, with images channels first."""
    records = np.arange(dataset.length) if records is None else np.array(records)
    positions = records if positions is None else np.array(positions)
    decoder, leading = pickle.loads(pickle.dumps((dataset.decoder(), dataset.leading)))
    reads = [fetch(read.source, read.entries) for read in dataset.reads(records)]
    kinds = {field.name: field.kind for field in dataset.schema}
    rows = RowBatch(decoder(records, reads), kinds, positions, seed, DecodeTimer(), records)
    chain.run(chain.compile_steps(chain.numbered(leading)), rows, scratch)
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
