"""Explains a database that no layout recognises: what it seems to hold, and what to set."""

import re
from collections import Counter
from contextlib import suppress

import numpy as np

from dataserver.codecs.pickles import is_pickle
from dataserver.codecs.serialized import OLD_PYARROW, is_old_pyarrow
from dataserver.codecs.signatures import image_format
from dataserver.datasets.caffe import is_digits_features, sample_datums
from dataserver.datasets.context import key_text
from dataserver.datasets.kv.base import OTHER_WAYS, every_entry, sample, title_of
from dataserver.sources.base import fetch
from dataserver.sources.key_value import KeyValueSource
from dataserver.sources.varint import read_varint

_NESTED = 0x0A  # protobuf's field 1, with a length
_SSD_TAGS, _CAFFE2_TAGS = {0x18, 0x28, 0x38}, {0x1A, 0x2A, 0x32, 0x4A, 0x52}
_MSGPACK_PAIR = b"\x92"
_IMAGES, _PICKLES, _MSGPACK = "image files", "pickles", "msgpack pairs"
_AS_LISTS = 'format = "folder2lmdb" reads lists and dicts of plain data and arrays'
_SUGGESTIONS = {
    _IMAGES: 'format = "lsun" serves each entry as an image, without labels',
    _PICKLES: _AS_LISTS,
    _MSGPACK: _AS_LISTS,
}


def explain(database: KeyValueSource) -> str:
    entries = database.sample(3)
    values = fetch(database, entries)
    seen = "; ".join(
        f"{key_text(key[:60])!r} holds {describe(values[row][:32].tobytes())}"
        for row, key in enumerate(database.keys(entries))
    )
    kind, suggestion = _diagnose(database)
    return (
        f"{title_of(database)} {f'seems to hold {kind}' if kind else 'has no known layout'}. "
        f"Of its {len(database):,} entries, {seen}. "
        + (f"Setting {suggestion}. Or set " if suggestion else "Set ")
        + OTHER_WAYS
    )


def describe(head: bytes) -> str:
    """Describe a file or value from its first 32 bytes."""
    if kind := image_format(head):
        return f"one {kind} image"
    return f"{head!r}{'...' if len(head) == 32 else ''}" if head else "no bytes"


def _diagnose(database: KeyValueSource) -> tuple[str | None, str | None]:
    """Return what the records seem to be, and a format that might serve them."""
    if is_digits_features(database):
        return (
            "the features of a DIGITS dataset, whose labels are in the database beside it",
            'format = "caffe" serves the features alone, and `zip` joins the two',
        )
    if database.find(b"nextid") is not None:
        return "a fairchem ASE database (compressed JSON)", None
    values = [value.tobytes() for value in sample(database, every_entry, len(database))]
    kinds = Counter(filter(None, map(_kind, values)))
    kind = next((kind for kind, count in kinds.most_common(1) if 2 * count >= len(values)), None)
    first_key = database.keys(np.array([0]))[0]
    if re.fullmatch(rb"image-\d+", first_key) and database.prefixed(b"label-"):
        return (
            "scene text, but without its 'num-samples' count or with images that are not files",
            'format = "scene-text" pairs the image files and labels that it has',
        )
    if sample_datums(database)[0]:
        return kind, 'format = "caffe" serves the Datums among them'
    return kind, _SUGGESTIONS.get(kind or "")


def _kind(value: bytes) -> str | None:
    if image_format(value[:32]):
        return _IMAGES
    if is_pickle(value) and value.endswith(b"."):
        return (
            "pickled PyTorch Geometric objects (OCP)" if b"torch_geometric" in value else _PICKLES
        )
    if is_old_pyarrow(value):
        return OLD_PYARROW
    if value.startswith(_MSGPACK_PAIR):
        return _MSGPACK
    tags = _nested_tags(value)
    if tags & _SSD_TAGS:
        return "SSD's AnnotatedDatums"
    return "Caffe2's TensorProtos" if tags & _CAFFE2_TAGS else None


def _nested_tags(value: bytes) -> set[int]:
    """The tags of the protobuf message that is the value's first field, if there is one."""
    tags = set()
    with suppress(ValueError):
        tag, at = read_varint(value, 0)
        length, at = read_varint(value, at)
        end = at + length
        while tag == _NESTED and at < end <= len(value):
            inner, at = read_varint(value, at)
            tags.add(inner)
            if inner & 7 in (0, 2):
                number, at = read_varint(value, at)
                at += number if inner & 7 else 0
            else:
                at += 4 if inner & 7 == 5 else length + 1
        if at == end:
            return tags
    return set()
