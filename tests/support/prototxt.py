"""Writes Caffe nets and mean files, without using the code under test."""

import struct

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
