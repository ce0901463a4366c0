"""Finds the tokens in a file: bare, after llm.c's or NumPy's header, or by Megatron's index."""

import io
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from dataserver.sources.scanner import Scanner, Shard, ShardIndex
from dataserver.sources.store import StoredObject
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DatasetError, UsageError

MEGATRON_MAGIC = b"MMIDIDX\0\0"
NUMPY_MAGIC = b"\x93NUMPY"
PART = "tokens"

_LLMC_DTYPES = {(20240520, 1): "uint16", (20240801, 7): "uint32"}
_LLMC_EVALUATION = 20240522
_LLMC_HEADER_BYTES = 1024
_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_DTYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
# These are gzip, Zstandard, LZ4, xz, bzip2 and zip, which `torch.save` writes too.
_COMPRESSED = re.compile(
    rb"\x1f\x8b\x08[\0-\x1f]|\x28\xb5\x2f\xfd|\x04\x22\x4d\x18|\xfd7zXZ\0|BZh.1AY&SY|PK\x03\x04.\0",
    re.DOTALL,
)
_LEAST_JUDGED_BYTES = 1024
_LARGEST_VOCABULARY = 1 << 20


def has_llmc_header(head: bytes) -> bool:
    magics = (*(magic for magic, _ in _LLMC_DTYPES), _LLMC_EVALUATION)
    return int.from_bytes(head[:4], "little") in magics and head[5:8] == bytes(3)


@dataclass(frozen=True)
class TokenScanner(Scanner):
    """Indexes a file as one record of all its tokens, or as one record for each sequence."""

    dtype: str | None  # of bare files
    by_sequence: bool
    indexes: Mapping[str, StoredObject]  # Megatron's, by the names of their data files

    @property
    def identity(self) -> tuple[object, ...]:
        return "tokens", 2, self.dtype, self.by_sequence, *self.indexes.values()

    def scan(self, shard: Shard) -> ShardIndex:
        doubt = None
        if shard.name in self.indexes:
            dtype, offsets, sizes = _sequences(shard, self.indexes[shard.name])
            layout = "Megatron"
            if not self.by_sequence:
                if (offsets != np.cumsum(sizes) - sizes).any():
                    raise DatasetError(
                        f"the sequences of {shard.name} do not follow each other, so windows "
                        "cannot run across them; leave out `window`"
                    )
                offsets, sizes = np.array([0]), np.array([shard.stored.size])
        else:
            head = shard.store.content(shard.stored, 0, 1 << 16)
            layout, dtype, start = self._header(shard, head)
            doubt = _other_width(head, dtype) if layout == "bare" else None
            offsets, sizes = np.array([start]), np.array([shard.stored.size - start])
        facts = {
            "layout": layout,
            "dtype": dtype,
            "looks like": doubt,
            "range": [int(offsets[:1].sum()), int(sizes.sum())],
        }
        return ShardIndex(len(sizes), {PART: (offsets, sizes)}, facts=facts)

    def _header(self, shard: Shard, head: bytes) -> tuple[str, str, int]:
        size = shard.stored.size
        if has_llmc_header(head) and len(head) >= 12:
            magic, version, count = struct.unpack_from("<iiI", head)
            if (dtype := _LLMC_DTYPES.get((magic, version))) is None:
                kind = "evaluation examples" if magic == _LLMC_EVALUATION else f"version {version}"
                raise DatasetError(f"{shard.name} is llm.c's {kind}, not tokens; leave it out")
            layout, start = "llm.c", _LLMC_HEADER_BYTES
        elif head.startswith(NUMPY_MAGIC):
            layout, (dtype, start, count) = "NumPy", _numpy_header(head, shard.name)
        elif head.startswith(b"version https://git-lfs"):
            raise DatasetError(f"{shard.name} is only a Git LFS pointer; run `git lfs pull`")
        elif _COMPRESSED.match(head):
            raise DatasetError(
                f"{shard.name} is compressed or an archive, not bare tokens; unpack it, or leave "
                "it out"
            )
        elif self.dtype is None:
            raise UsageError(
                f"{shard.name} has no header or .idx file that says what it holds. If it holds "
                'tokens, give their type and a window, as in dtype="uint16", window=1025'
            )
        elif size % np.dtype(self.dtype).itemsize:
            raise DatasetError(
                f"{shard.name} has {size:,} bytes, which is not a whole number of {self.dtype} "
                "tokens, so it is cut short or has another dtype"
            )
        else:
            return "bare", self.dtype, 0
        _require_size(shard, start + count * np.dtype(dtype).itemsize, "header")
        return layout, dtype, start


def _other_width(head: bytes, dtype: str) -> str | None:
    """Return the dtype that a bare file's first tokens suggest, if `dtype` looks wrong."""
    if len(head) < _LEAST_JUDGED_BYTES:
        return None
    pairs = np.frombuffer(head, "<u4", len(head) // 4)
    halves = pairs.view("<u2")
    if dtype in ("uint16", "int16") and pairs.max() < _LARGEST_VOCABULARY:
        return "uint32" if halves[::2].max() > 8 * max(int(halves[1::2].max()), 1) else None
    if dtype in ("uint32", "int32") and (pairs >= _LARGEST_VOCABULARY).mean() > 0.5:
        return "uint16"
    return None


def _numpy_header(head: bytes, name: str) -> tuple[str, int, int]:
    file, npy = io.BytesIO(head), np.lib.format
    try:
        is_old = npy.read_magic(file) == (1, 0)
        shape, _, dtype = (npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0)(file)
    except Exception as error:  # NumPy's parser of headers raises many kinds.
        raise DatasetError(f"{name} has a damaged header ({error}); fetch it again") from None
    if len(shape) != 1 or dtype.kind not in "iu" or dtype.byteorder == ">":
        raise UsageError(
            f"{name} is {dtype} {shape}, but `window` needs a one-dimensional array of integers. "
            "Leave out `window`"
        )
    return dtype.name, file.tell(), shape[0]


def _sequences(shard: Shard, index: StoredObject) -> tuple[str, Indices, Indices]:
    head = shard.store.content(index, 0, _MEGATRON_HEADER.size).ljust(_MEGATRON_HEADER.size, b"\0")
    magic, version, code, count, documents = _MEGATRON_HEADER.unpack(head)
    if (magic, version) != (MEGATRON_MAGIC, 1):
        raise DatasetError(f"{index.name} is not Megatron's index of version 1; make it again")
    if index.size < len(head) + 12 * count + 8 * documents:
        raise DatasetError(f"{index.name} is cut short; fetch it again")
    if (dtype := _MEGATRON_DTYPES.get(code)) is None:
        raise DatasetError(f"{index.name} has the type code {code}, which is not that of tokens")
    content = shard.store.content(index, len(head), 12 * count)
    sizes = np.frombuffer(content, "<i4", count).astype(np.int64) * np.dtype(dtype).itemsize
    offsets = np.frombuffer(content, "<i8", count, 4 * count).astype(np.int64)
    _require_size(shard, int((offsets + sizes).max(initial=0)), "index")
    return dtype, offsets, sizes


def _require_size(shard: Shard, size: int, origin: str) -> None:
    if size != shard.stored.size:
        state = "is cut short" if shard.stored.size < size else "is too long"
        raise DatasetError(
            f"{shard.name} {state}: it has {shard.stored.size:,} bytes, and its {origin} says "
            f"{size:,}. Fetch it again"
        )
