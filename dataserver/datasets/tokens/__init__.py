"""Files of tokens, served as windows or as Megatron's sequences."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dataserver.codecs.cells import VARIES, CellType
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import Format, OpenContext, fingerprint_of, key_text
from dataserver.datasets.field_names import chosen_fields
from dataserver.datasets.splits import files_of_split
from dataserver.datasets.tokens import headers
from dataserver.sources.base import Read, RecordBytes, Source
from dataserver.sources.file_set import FileSet
from dataserver.sources.ranges import RangeSource, open_ranges
from dataserver.sources.store import StoredObject
from dataserver.sources.windows import WindowSource
from dataserver_client.common.schema import Array, Columns, Indices
from dataserver_client.errors import DatasetError, UsageError

_SETTINGS = ("path", "readers", "select", "split", "dtype", "window", "stride")


@dataclass(frozen=True)
class _TokenDecoder:
    names: tuple[str, ...]
    cell: CellType

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        return dict.fromkeys(self.names, self.cell.numbers(reads[0]))


class TokenDataset(Dataset):
    format = "tokens"
    reads_by_row = True

    def __init__(self, context: OpenContext) -> None:
        spec, files = context.spec, context.files
        shards, indexes = _token_files(context)
        scanner = headers.TokenScanner(spec.dtype, spec.window is None, indexes)
        whole = open_ranges(files, shards, scanner, context.opener)
        dtype = _dtype_of(whole, spec.dtype)
        self._width, self._window = np.dtype(dtype).itemsize, spec.window
        layouts = ", ".join(sorted({facts["layout"] for facts in whole.facts}))
        self.facts = {"bytes": whole.stored_bytes, "shards": len(shards), "layout": layouts}
        for stored, facts in zip(whole.shards, whole.facts, strict=True):
            if other := facts["looks like"]:
                warning = f"{stored.name} looks like {other} tokens, not {dtype}; check `dtype`"
                self.facts = {"warnings": [warning], **self.facts}
        stride = spec.stride or spec.window
        self._source: Source = whole
        if spec.window and stride:
            self._source = windows = self._windows(context, whole, spec.window, stride)
            self.spans = tuple((count, False) for count in windows.counts.tolist() if count)
            self.defaults = {"join_steps": True}
        elif layouts != "Megatron":
            raise UsageError(
                f"{files.title} is one long sequence of tokens. Say how many tokens make a record, "
                "as in window=1025, stride=1024"
            )
        else:
            self.spans = whole.spans()
        names = tuple(
            chosen_fields(spec, {headers.PART: headers.PART}, [headers.PART], files.title)
        )
        self._decoder = _TokenDecoder(names, CellType("numbers", dtype, (spec.window or VARIES,)))
        self.schema = tuple(map(self._decoder.cell.field, names))
        self.length = len(self._source)
        self.fingerprint = fingerprint_of(whole.fingerprint, dtype, spec.window, stride)

    def _windows(
        self, context: OpenContext, whole: RangeSource, window: int, stride: int
    ) -> WindowSource:
        ranges = [facts["range"] for facts in whole.facts]
        offsets, lengths = np.array(ranges, np.int64).T
        longest = int(lengths.max()) // self._width
        if longest < window:
            raise UsageError(
                f"the window is {window:,} tokens, but no file of {whole.path} has more than "
                f"{longest:,}"
            )
        self.facts = {**self.facts, "tokens": int(lengths.sum()) // self._width}
        sizes = window * self._width, min(stride, longest) * self._width
        return context.opener.open_keyed(
            (whole, sizes), lambda: WindowSource(whole, offsets, lengths, *sizes)
        )

    def reads(self, records: Indices) -> list[Read]:
        return [Read(self._source, records)]

    def keys(self, records: Indices) -> list[str]:
        return [key_text(key) for key in self._source.keys(records)]

    def decoder(self) -> Decoder:
        return self._decoder

    def lengths(self, field: str) -> Array | None:
        return self._source.sizes(np.arange(self.length)) / self._width


def _dtype_of(whole: RangeSource, asked: str | None) -> str:
    dtype = asked or whole.facts[0]["dtype"]
    for stored, facts in zip(whole.shards, whole.facts, strict=True):
        if facts["dtype"] != dtype and asked:
            raise UsageError(
                f"{stored.name} says that it holds {facts['dtype']}; leave out `dtype`"
            )
        if facts["dtype"] != dtype:
            raise DatasetError(
                f"{stored.name} is {facts['dtype']}, but {whole.shards[0].name} is {dtype}. Name "
                "only files of one dtype, or give them as `sources`"
            )
    return str(dtype)


def _token_files(context: OpenContext) -> tuple[list[StoredObject], dict[str, StoredObject]]:
    """Return the data files and their Megatron indexes. The path may name either of a pair."""
    files = context.files
    named = files.shards(lambda stored: _has_header(context, stored), (".bin",))
    if not named and files.folder is None:  # A pattern names bare files with any suffix.
        named = files.objects
    if not named and files.objects:
        raise DatasetError(
            f"{files.title} holds no .bin files, and no others with a header. Name bare token "
            f"files by a pattern, such as {files.title.rstrip('/')}/*.npy"
        )
    names = [x.name[:-4] + ".bin" if x.name.endswith(".idx") else x.name for x in named]
    if any(stored.name.endswith(".idx") for stored in named):
        names = list(dict.fromkeys(names))
    known = {stored.name: stored for stored in named}
    shards = [known.get(name) or _data_file(files, name) for name in names]
    shards = files_of_split(files, shards, context.spec.split)
    paired = [stored.name for stored in shards if stored.name.endswith(".bin")]
    try:
        found = files.store.find([name[:-4] + ".idx" for name in paired])
    except PermissionError:  # A bucket that may not be listed answers so for a missing name.
        if not files.store.remote:
            raise
        return shards, {}
    return shards, {name: index for name, index in zip(paired, found, strict=True) if index}


def _data_file(files: FileSet, name: str) -> StoredObject:
    if (stored := files.store.find([name])[0]) is None:
        raise DatasetError(f"{name} is missing, though its .idx file is there; fetch it too")
    return stored


def _has_header(context: OpenContext, stored: StoredObject) -> bool:
    head = context.files.head(stored)
    is_numpy = head.startswith(headers.NUMPY_MAGIC) and context.spec.window is not None
    return is_numpy or head.startswith(headers.MEGATRON_MAGIC) or headers.has_llmc_header(head)


def _recognises(context: OpenContext) -> bool:
    return context.holds_shards(lambda stored: _has_header(context, stored), (".bin",))


def _may_be_bare(context: OpenContext) -> bool:
    """A bare file has no header to recognise it by, so every other format is tried first."""
    if context.spec.dtype or context.spec.window:
        return True
    files = context.files
    return files.folder is None and files.holds(lambda stored: stored.name.endswith(".bin"))


FORMATS = {"tokens": Format(_recognises, TokenDataset, settings=_SETTINGS, any_path=True)}
BARE_FORMATS = {
    "bare-tokens": Format(_may_be_bare, TokenDataset, settings=_SETTINGS, any_path=True)
}
