"""WebDataset's samples: neighbouring files of a tar that share a key, with a field for each."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from dataserver.datasets.base import Decoder
from dataserver.datasets.field_names import chosen_fields, field_names
from dataserver.datasets.media import media_field, media_role
from dataserver.datasets.shards import values
from dataserver.datasets.shards.dataset import ShardDataset, sample_of
from dataserver.datasets.shards.tar import LEAD, is_picture, role_of
from dataserver.sources.base import Read, RecordBytes
from dataserver.sources.ranges import RangeSource
from dataserver_client.common.schema import Columns, Field, Indices
from dataserver_client.errors import BadRecordError, DatasetError
from dataserver_client.spec import DatasetSpec

_USUAL_NAMES = {"cls": "label", "txt": "text"}
_INTEGERS = {"cls", "cls2", "class", "count", "index", "inx", "id"}
_TEXTS = {"txt", "text", "transcript", "caption", "json", "jsn"}


@dataclass(frozen=True)
class _SampleFile:
    field: Field
    parts: tuple[str, ...]  # A sample has one of these, since image formats may differ.
    parser: values.Parser


@dataclass(frozen=True)
class _SampleDecoder:
    members: tuple[_SampleFile, ...]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = {}
        for member, raw in zip(self.members, reads, strict=True):
            if not raw.sizes.all():
                raise BadRecordError(f"it has no .{' or .'.join(member.parts)} file")
            spans = zip(
                (raw.starts + LEAD).tolist(), (raw.starts + raw.sizes).tolist(), strict=True
            )
            try:
                rows = [member.parser(raw.buffer[start:stop]) for start, stop in spans]
            except BadRecordError as error:
                raise BadRecordError(f"in its .{member.parts[0]} file, {error}") from None
            columns[member.field.name] = values.column_of(member.field, rows)
        return columns


def entries_of_any(source: RangeSource, records: Indices, parts: Sequence[str]) -> Indices:
    """For each record, the entry of the first of these parts that it has."""
    entries = source.entries(records, parts[0])
    for part in parts[1:]:
        entries = np.where(source.sizes(entries) > 0, entries, source.entries(records, part))
    return entries


class WebDataset(ShardDataset):
    def __init__(self, source: RangeSource, spec: DatasetSpec) -> None:
        groups: dict[str, tuple[str, ...]] = {part: (part,) for part in source.parts}
        usual = _usual_fields(source, groups)
        chosen = chosen_fields(spec, usual, source.parts, str(source.path))
        if not chosen:
            raise DatasetError(
                f"the samples of {source.path} have no extension in common. The files of a sample "
                "must lie side by side, as `tar --sort=name` puts them"
            )
        self._members = {
            name: _member(source, name, groups[stored], spec) for name, stored in chosen.items()
        }
        schema = [member.field for member in self._members.values()]
        parts = [(name, member.parts) for name, member in self._members.items()]
        super().__init__("webdataset", source, schema, parts, spec.exif_orientation)
        warnings = []
        if links := sum(facts.get("links", 0) for facts in source.facts):
            self.facts["links left out"] = links
            warnings.append(
                f"the links in {source.path} are left out: {links:,} of them. Make the shards with "
                "`tar --dereference --hard-dereference`"
            )
        numbered = [x for x in source.parts if x[:1].isdigit() and is_picture(x)]
        if not spec.select and "image" not in usual and numbered:
            warnings.append(
                f"a key ends at the first dot, so {source.path} has only {source.count:,} samples, "
                f"with extensions such as .{numbered[0]}. If each image is a record, set "
                'format = "tar"'
            )
        served = {part for _, own in parts for part in own}
        if not spec.select and (rare := [part for part in source.parts if part not in served]):
            warnings.append(
                f"fewer than half of the samples of {source.path} have a .{' or .'.join(rare[:5])} "
                "file, so those files are left out unless `select` names them. The files of a "
                "sample must lie side by side, as `tar --sort=name` puts them"
            )
        if warnings:
            self.facts["warnings"] = warnings

    def reads(self, records: Indices) -> list[Read]:
        members = (self._members[field.name] for field in self.schema)
        return [Read(self.source, entries_of_any(self.source, records, x.parts)) for x in members]

    def keys(self, records: Indices) -> list[str]:
        shards = self.source.shards_of(records).tolist()
        return [
            key.rpartition(".")[0] if self.source.facts[shard].get("loose") else key
            for key, shard in zip(super().keys(records), shards, strict=True)
        ]

    def decoder(self) -> Decoder:
        return _SampleDecoder(tuple(self._members[field.name] for field in self.schema))


def _usual_fields(source: RangeSource, groups: dict[str, tuple[str, ...]]) -> dict[str, str]:
    """Name the parts that at least half of the samples have.

    A sample's one image, audio or video file may have any format. Those formats go into `groups`.
    """
    usual = {}
    common = [part for part, count in source.parts.items() if 2 * count >= source.count]
    for role in ("image", "audio", "video"):
        if formats := _formats_of_one_file(source, role, common):
            # No extension has a slash, so this name cannot clash with a stored part.
            groups[f"/{role}"], usual[role] = formats, f"/{role}"
            common = [part for part in common if part not in formats]
    for part, name in _USUAL_NAMES.items():
        if stored := next((x for x in (part, f"{part}.gz") if x in common), None):
            usual[name] = stored
            common.remove(stored)
    return usual | {name: part for part, name in field_names(sorted(common), usual).items()}


def _formats_of_one_file(source: RangeSource, role: str, common: list[str]) -> tuple[str, ...]:
    """The extensions of the file of this role, if most samples have just one such file."""
    counts = source.parts
    parts = sorted((x for x in counts if role_of(x) == role), key=lambda part: -counts[part])
    # A longer extension, such as seg.png, is another image and not another format of the same.
    plain = [part for part in parts if "." not in part]
    if 2 * sum(counts[part] for part in plain) >= source.count and (
        len(plain) > 1 or not any("." in part for part in parts if part in common)
    ):
        parts = plain
    total = sum(counts[part] for part in parts)
    if total > source.count:  # Some samples have several, such as a photograph and its mask.
        others = total - counts[parts[0]]
        parts = parts[:1] if parts[0] in common and 2 * others < source.count else []
    return tuple(parts) if 2 * total >= source.count else ()


def _member(
    source: RangeSource, name: str, parts: tuple[str, ...], spec: DatasetSpec
) -> _SampleFile:
    """Choose a field by the last extension. Pickles and unknown extensions come as bytes."""
    extension = parts[0].removesuffix(".gz").rpartition(".")[2]
    parser: values.Parser
    if is_picture(extension):
        field, parser = values.picture_field(name), values.PictureParser(spec.exif_orientation)
    elif role := media_role(f".{extension}"):
        field, parser = media_field(name, role), values.as_view
    elif extension in _INTEGERS:
        field, parser = Field(name, "array", "int64", ()), values.as_integer
    elif extension in _TEXTS:
        field = Field(name, "text", "str")
        parser = values.EncodedText(spec.encoding) if spec.encoding else values.as_text
    elif extension == "npy":
        field, parser = Field(name, "array", "float64"), values.as_npy
    else:
        field, parser = Field(name, "text", "bytes"), values.as_bytes
    if parts[0].endswith(".gz"):
        parser = values.Gzipped(parser)
    if extension == "npy":
        field = values.array_field(name, parser, [x[LEAD:] for x in sample_of(source, parts[0])])
    return _SampleFile(field, parts, parser)
