"""Writes small shards."""

import io
import json
import struct
import tarfile
import zipfile

import google_crc32c
import numpy as np
from PIL import Image

from dataserver.sources.varint import write_varint


def picture(number, format="JPEG", size=(40, 32)):
    pixels = np.random.default_rng(number).integers(0, 256, (size[1], size[0], 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, format)
    return file.getvalue()


def write_tar(path, members, mode="w", format=tarfile.PAX_FORMAT, mtime=0):
    """`members` are pairs of a name and its bytes."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tarfile.open(path, mode, format=format) as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), mtime
            tar.addfile(info, io.BytesIO(content))
    return path


def samples(numbers):
    """WebDataset's files for these records. A record's label is its number."""
    for number in numbers:
        yield f"{number:06}.cls", b"%d" % number
        yield f"{number:06}.jpg", picture(number)
        yield f"{number:06}.txt", f"caption {number} é".encode()


def write_shards(folder, lengths, suffix=".tar", mode="w"):
    """Write `train-000.tar` and so on, with consecutive records."""
    ends = np.cumsum(lengths).tolist()
    return [
        write_tar(folder / f"train-{n:03}{suffix}", samples(range(end - length, end)), mode)
        for n, (end, length) in enumerate(zip(ends, lengths, strict=True))
    ]


def write_zip(path, members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members:
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return path


def _nested(number, content):
    return bytes([number << 3 | 2]) + write_varint(len(content)) + content


def example(features):
    """An Example. Each feature is a list of bytes, of floats or of integers."""
    entries = b""
    for name, values in features.items():
        if values and isinstance(values[0], bytes):
            feature = _nested(1, b"".join(_nested(1, value) for value in values))
        elif values and isinstance(values[0], float):
            feature = _nested(2, _nested(1, np.array(values, "<f4").tobytes()))
        else:
            feature = _nested(3, _nested(1, b"".join(map(write_varint, values)))) if values else b""
        entries += _nested(1, _nested(1, name.encode()) + _nested(2, feature))
    return _nested(1, entries)


def write_tfrecord(path, records, compress=bytes):
    def checked(content):
        crc = google_crc32c.value(content)
        return content + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)

    framed = (checked(struct.pack("<Q", len(record))) + checked(record) for record in records)
    path.write_bytes(compress(b"".join(framed)))
    return path


RECORDIO_MAGIC = struct.pack("<I", 0xCED7230A)


def write_recordio(path, records):
    """`records` are pairs of a label, or a list of labels, and bytes. Returns their offsets."""
    content, offsets = b"", []
    for label, data in records:
        labels = label if isinstance(label, list) else []
        header = struct.pack(
            f"<IfQQ{len(labels)}f", len(labels), 0 if labels else label, 0, 0, *labels
        )
        payload, pieces = header + data, [b""]
        for at in range(0, len(payload), 4):
            if payload[at : at + 4] == RECORDIO_MAGIC:
                pieces.append(b"")
            else:
                pieces[-1] += payload[at : at + 4]
        offsets.append(len(content))
        flags = [1, *[2] * (len(pieces) - 2), 3] if pieces[1:] else [0]
        for flag, piece in zip(flags, pieces, strict=True):
            content += RECORDIO_MAGIC + struct.pack("<I", flag << 29 | len(piece))
            content += piece + bytes(-len(piece) % 4)
    path.write_bytes(content)
    return offsets


def write_mds(folder, columns, shards, compression=None, compress=None):
    """`columns` has each one's encoding and fixed size. A shard is a list of rows of bytes."""
    folder.mkdir(parents=True, exist_ok=True)
    encodings, sizes = zip(*columns.values(), strict=True)
    layout = {"column_encodings": encodings, "column_names": list(columns), "column_sizes": sizes}
    entries, settings = [], json.dumps(layout).encode()
    for number, rows in enumerate(shards):
        stored = [
            b"".join(struct.pack("<I", len(x)) for x, n in zip(row, sizes, strict=True) if not n)
            + b"".join(row)
            for row in rows
        ]
        bounds = np.cumsum([4 * len(rows) + 8 + len(settings), *map(len, stored)])
        content = np.array([len(rows), *bounds], "<u4").tobytes() + settings + b"".join(stored)
        data = raw = {"basename": f"shard.{number:05}.mds", "bytes": len(content)}
        if compression:
            content = bytes(compress(content))
            data = {"basename": f"{raw['basename']}.{compression}", "bytes": len(content)}
        (folder / data["basename"]).write_bytes(content)
        own = {"samples": len(rows), "raw_data": raw, "zip_data": data if compression else None}
        entries.append({**layout, "compression": compression, "format": "mds", **own})
    (folder / "index.json").write_text(json.dumps({"shards": entries, "version": 2}))
    return folder
