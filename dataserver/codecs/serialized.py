"""Values that Python's serialisers wrote: msgpack with NumPy maps, and plain pickles."""

import struct
from typing import Any

import msgpack

from dataserver.codecs.pickles import is_pickle, read_pickle
from dataserver.codecs.plain import array_of, as_text, plain_dtype
from dataserver_client.errors import BadRecordError

OLD_PYARROW = "the old pyarrow serialisation, whose reader was removed in pyarrow 12"


def deserialize(content: bytes) -> Any:
    """Plain data and arrays. Raises BadRecordError for anything else."""
    if is_pickle(content):
        return read_pickle(content)
    if is_old_pyarrow(content):
        raise BadRecordError(f"it is in {OLD_PYARROW}")
    try:
        # Unpacking allocates what a list declares, so first see that its items are there.
        checker = msgpack.Unpacker(max_buffer_size=len(content) or 1)
        checker.feed(content)
        checker.skip()
        return msgpack.unpackb(
            content,
            unicode_errors="surrogateescape",
            list_hook=lambda items: [_restored(item) for item in items],
            object_pairs_hook=_map,
        )
    except (ValueError, TypeError, LookupError, OverflowError, msgpack.UnpackException):
        raise BadRecordError(
            f"it is neither a pickle nor sound msgpack; it starts {content[:16]!r}"
        ) from None


def is_old_pyarrow(content: bytes) -> bool:
    """Two to four small counts, then an Arrow stream: its marker, or its first message's length."""
    if len(content) < 64:
        return False
    words = struct.unpack_from("<8i", content)
    counts = next((at for at, word in enumerate(words) if not 0 <= word < 64), 0)
    return counts >= 2 and (words[counts] == -1 or 64 <= words[counts] < len(content))


def _restored(item: Any) -> Any:
    """Old msgpack wrote bytes as strings, so a string that is not UTF-8 was bytes."""
    if isinstance(item, str) and not item.isascii():
        try:
            item.encode()
        except UnicodeEncodeError:
            return item.encode("utf-8", "surrogateescape")
    return item


def _map(pairs: list[tuple[Any, Any]]) -> Any:
    items = {as_text(key): _restored(value) for key, value in pairs}
    if not isinstance(items.get("nd"), bool) or "data" not in items:
        return items
    if isinstance(items["type"], list):
        raise BadRecordError("it holds a structured array")
    data = items["data"].encode() if isinstance(items["data"], str) else items["data"]
    dtype = plain_dtype(as_text(items["type"]))
    return array_of(data, dtype, items["shape"] if items["nd"] else ())
