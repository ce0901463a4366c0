"""Writes small tables and token files."""

import json
import struct

import numpy as np
import pyarrow as pa
from pyarrow import ipc, parquet

from support.shards import picture

CLASSES = [f"class {n}" for n in range(100)]
FEATURES = {"image": {"_type": "Image"}, "label": {"_type": "ClassLabel", "names": CLASSES}}
# Each way of writing, and whether its pictures must be unpacked.
WRITINGS = {
    "parquet": True,
    "parquet-plain": False,
    "parquet-zstd-v2": True,
    "stream": False,
    "file": False,
    "file-lz4": True,
    "stream-zstd": True,
}


def write_table(path, columns, writing="parquet", features=None, group=7):
    table = pa.table(columns)
    if features:
        metadata = {"huggingface": json.dumps({"info": {"features": features}})}
        table = table.replace_schema_metadata(metadata)
    path.parent.mkdir(parents=True, exist_ok=True)
    kind, _, how = writing.partition("-")
    if kind == "parquet":
        options = {
            "": {},
            "plain": {"compression": "none", "use_dictionary": False, "data_page_size": 2000},
            "zstd-v2": {"compression": "zstd", "data_page_version": "2.0"},
        }[how]
        parquet.write_table(table, path, group, write_batch_size=2, **options)
        return path
    options = ipc.IpcWriteOptions(compression=how or None)
    with getattr(ipc, f"new_{kind}")(str(path), table.schema, options=options) as writer:
        writer.write_table(table, group)
    return path


def photos(numbers):
    """A record's label is its number."""
    return {
        "image": [{"bytes": picture(n), "path": f"{n}.jpg"} for n in numbers],
        "label": list(numbers),
        "the.text": [f"caption {n} é" for n in numbers],
    }


def write_photos(folder, lengths, writing="parquet", first=0, split="train"):
    suffix = "parquet" if writing.startswith("parquet") else "arrow"
    ends = (first + np.cumsum(lengths)).tolist()
    return [
        write_table(
            folder / f"{split}-{n:05}-of-{len(ends):05}.{suffix}",
            photos(range(end - length, end)),
            writing,
            FEATURES,
        )
        for n, (end, length) in enumerate(zip(ends, lengths, strict=True))
    ]


def write_llmc(path, tokens):
    header = np.zeros(256, "<i4")
    header[:3] = *{2: (20240520, 1), 4: (20240801, 7)}[tokens.itemsize], len(tokens)
    path.write_bytes(header.tobytes() + tokens.tobytes())
    return path


def write_megatron(prefix, sequences, dtype="uint16"):
    lengths = np.array([len(sequence) for sequence in sequences], "<i4")
    pointers = (np.cumsum(lengths, dtype="<i8") - lengths) * np.dtype(dtype).itemsize
    code, count = {"uint16": 8, "int32": 4}[dtype], len(sequences)
    header = struct.pack("<9sQBQQ", b"MMIDIDX\0\0", 1, code, count, count + 1)
    arrays = lengths, pointers, np.arange(count + 1, dtype="<i8")
    prefix.with_suffix(".idx").write_bytes(header + b"".join(x.tobytes() for x in arrays))
    np.concatenate(sequences).astype(dtype).tofile(prefix.with_suffix(".bin"))
    return prefix
