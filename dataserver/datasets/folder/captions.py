"""The text files beside a folder's pictures or recordings, as the field `text`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import fingerprint_of
from dataserver.datasets.folder.contents import listed
from dataserver.datasets.folder.records import Extractor, FolderFiles, extracted
from dataserver.datasets.folder.survey import Survey, caption_files
from dataserver.sources.base import Read, RecordBytes, evenly_spaced
from dataserver.sources.index import Chunk, Metadata, build_index, load_index
from dataserver_client.common.schema import Bytes, Columns, Field, Indices
from dataserver_client.common.text_files import decode_text
from dataserver_client.errors import BadRecordError, DatasetError

_VERSION = 2
_SAMPLED = 256


class CaptionsDataset(Dataset):
    """Has each record's caption, without the white space around it. A missing one is empty."""

    format = "captions"
    schema = (Field("text", "text", "str"),)

    def __init__(
        self, records: Dataset, files: FolderFiles, survey: Survey, encoding: str | None
    ) -> None:
        name = "captions", encoding, *files.index_name
        stamp = _VERSION, files.index_stamp, records.fingerprint
        if (index := load_index(name, stamp)) is None:
            facts: Metadata = {}
            chunks = list(_matched(records, files, survey, encoding, facts))
            index = build_index(name, stamp, lambda: chunks, lambda _: facts)
        self._records, self._files, self._index = records, files, index
        self.length, self.fingerprint = records.length, index.metadata["fingerprint"]
        self.facts = {"warnings": index.metadata["warnings"]}
        encodings, missing = frozenset(index.metadata["encodings"]), index.whole("missing")
        self._decoder = _CaptionDecoder(files.extract, np.array(missing), encoding, encodings)

    def reads(self, records: Indices) -> list[Read]:
        return self._files.reads(self._index.take("files", records))

    def keys(self, records: Indices) -> list[str]:
        return self._records.keys(records)

    def decoder(self) -> Decoder:
        return self._decoder


def _matched(
    records: Dataset, files: FolderFiles, survey: Survey, encoding: str | None, facts: Metadata
) -> Iterator[Chunk]:
    keys, names = records.keys(np.arange(records.length)), files.names(np.arange(files.count))
    full = [survey["prefix"] + key for key in keys]
    places = np.array(caption_files(full, names, survey["captions"]), np.int64)
    missing, found = np.flatnonzero(places < 0), places[places >= 0]
    if not len(found):
        raise DatasetError("its caption files have just been removed; open the dataset again")
    warnings = []
    if len(missing):
        warnings.append(
            f"records without a {survey['captions']} file get an empty caption: {len(missing):,} "
            f"of {len(keys):,} ({listed([keys[record] for record in missing.tolist()])})"
        )
    sample = found[evenly_spaced(len(found), _SAMPLED)]
    contents = files.contents(sample)
    encodings: dict[str, str] = {}
    for place, content in zip(sample.tolist(), contents if encoding is None else (), strict=False):
        if (decoded := decode_text(content, names[place])).warnings:
            encodings.setdefault(decoded.encoding.name, decoded.warnings[0])
    facts.update(
        warnings=[*warnings, *encodings.values()],
        encodings=list(encodings),
        fingerprint=fingerprint_of(missing.tolist(), contents, encoding),
    )
    # A record without a caption reads another's, so that each has one entry.
    yield {"files": np.where(places < 0, found[0], places), "missing": missing}


@dataclass(frozen=True)
class _CaptionDecoder:
    extract: Extractor
    missing: Indices
    encoding: str | None
    announced: frozenset[str]  # the encodings that a warning has named

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        absent = self.missing.searchsorted(records) != self.missing.searchsorted(records, "right")
        rows = zip(extracted(self.extract, reads), absent.tolist(), strict=True)
        return {"text": ["" if is_absent else self._text(file) for file, is_absent in rows]}

    def _text(self, file: Bytes) -> str:
        try:
            decoded = decode_text(file.tobytes(), "its caption", self.encoding)
        except DatasetError as error:
            raise BadRecordError(str(error)) from None
        if decoded.warnings and decoded.encoding.name not in self.announced:
            raise BadRecordError(
                f"its caption is not UTF-8, and seems to be in the encoding {decoded.encoding.name}"
                "; save it as UTF-8, or set `encoding`"
            )
        return decoded.text.strip()
