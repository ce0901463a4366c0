"""What a worker does to some rows: decode, transform, and write into the slot."""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver.codecs.exif import tags_of
from dataserver.codecs.images import clip_deep_samples
from dataserver.datasets.base import Decoder
from dataserver.engine.image_memory import inherit_limit
from dataserver.engine.worker.cache_view import MappedBuffer, SegmentView
from dataserver.engine.worker.jpeg_roi import JpegIndexer
from dataserver.engine.worker.messages import TaskRequest, TaskResult, indices
from dataserver.engine.worker.output import SlotWriter
from dataserver.engine.worker.pixel_cache import through_cache
from dataserver.ops import chain
from dataserver.ops.color import recolor_column
from dataserver.ops.pairs import Rechecked, check_pairs
from dataserver.ops.renderer import DecodeTimer, images_of
from dataserver.ops.steps import Move, Room, RowBatch, scratch
from dataserver.ops.traits import Traits
from dataserver.sources.base import RecordBytes
from dataserver_client.common.schema import Array, Color, Columns, Field, Kind
from dataserver_client.errors import UsageError, unknown_name
from dataserver_client.transforms import Python, Transform
from dataserver_client.usercode.provenance import every_transform, source_of

# Keys the draws of a dataset's own leading transforms apart from those of the loader's.
_LEADING = (1 << 32,)
_TRAITS = "\0"  # before an image's name, for the column in which its traits are cached


@dataclass(frozen=True)
class Program:
    """With the data, the records and their positions, this decides every byte of a batch."""

    decoder: Decoder
    schema: tuple[Field, ...]  # of the decoded columns that are needed
    leading: tuple[Transform, ...]
    color: Color | None
    transforms: tuple[Transform, ...]
    fields: frozenset[str] | None  # that the batch keeps; None for all
    channels_first: bool
    seed: int
    collated: bool
    like_pillow: bool = False


class Pipeline:
    """Every route through here gives the same bytes: cached or not, and however rows are split."""

    def __init__(self, program: Program) -> None:
        inherit_limit()
        self._program = program
        self._kinds = {field.name: field.kind for field in program.schema}
        self._images = [field.name for field in program.schema if field.kind == "image"]
        self._ragged = {f.name for f in program.schema if f.kind == "array" and f.shape is None}
        numbered = chain.numbered(program.transforms)
        fixed = chain.fixed_count(program.transforms)
        self._leading = chain.compile_steps(chain.numbered(program.leading, _LEADING))
        self._fixed = Move(numbered[:fixed])
        self._rest = chain.compile_steps(numbered[fixed:])
        self._all = chain.compile_steps(numbered)
        # Partners of other sizes are rounded at each step, so for them a break would show.
        if fixed and sum(kind in ("image", "mask") for kind in self._kinds.values()) > 1:
            self._all = [self._fixed, *self._rest]
        self._sizes_later = chain.starts_with_sample(program.transforms)
        if self._sizes_later:
            self._all = self._rest = [Rechecked(self._all[0]), *self._all[1:]]
        self._has_masks = "mask" in self._kinds.values()
        reads_exif = chain.reads_exif(program.transforms) and not program.leading
        self._tagged = self._images if reads_exif else []
        steps = list(every_transform(program.transforms))
        self._keeps_modes = bool(steps and source_of(steps[0]) and not program.color)
        sees_all = any(isinstance(step, Python) and step.input == "sample" for step in steps)
        self._wanted = None if sees_all else program.fields

    def run(self, work: TaskRequest, memories: Mapping[int, MappedBuffer]) -> TaskResult:
        began = time.perf_counter()
        program = self._program
        pixels, marks = (
            access and SegmentView(access, memories[access.memory])
            for access in (work.pixels, work.marks)
        )
        records, positions = indices(work.records), indices(work.positions)
        rows = RowBatch(
            {}, dict(self._kinds), positions, program.seed, DecodeTimer(), records, work.epoch
        )
        rows.like_pillow = program.like_pillow
        rows.keeps_modes = self._keeps_modes
        marking = marks and JpegIndexer(marks, self._images)
        wanted = np.flatnonzero(np.equal(pixels.places, 0)) if pixels else slice(None)
        if not pixels or not all(pixels.places):
            self._decode(rows, records[wanted], work, memories)
            if marks and marking:
                marking.attach(
                    rows.columns, records[wanted], np.array(marks.places)[wanted].tolist()
                )
        rows.wanted = self._wanted  # only now: what is cached must be checked for any loader
        slot = memories[work.slot].content if work.slot else None
        writer = SlotWriter(
            work, slot, 1 if program.collated else len(records), program.channels_first
        )
        # With nothing after them, the leading steps write straight into the slot.
        self._prepare(rows, scratch if self._all or program.color else writer.room)
        cacheable_bytes = self._cacheable_bytes(rows) if work.measure else 0
        if pixels:
            if self._fixed.transforms and rows.columns:
                self._fixed(rows, _interleaved)
            self._through_cache(rows, pixels)
        chain.run(self._rest if pixels else self._all, rows, writer.room)
        if program.fields is not None:
            rows.columns = _chosen(rows.columns, program.fields)
        forms, loose = writer.write(rows, self._ragged)
        if marking:
            marking.keep()
        as_expected = work.slot and forms == {name: b[:2] for name, b in work.blocks.items()}
        return TaskResult(
            rows.clock.decode_s,
            time.perf_counter() - began - rows.clock.decode_s,
            None if as_expected else forms,
            loose,
            rows.bad,
            pixels.result() if pixels else None,
            marks.result() if marks else None,
            cacheable_bytes,
        )

    def _decode(
        self,
        rows: RowBatch,
        records: Array,
        work: TaskRequest,
        memories: Mapping[int, MappedBuffer],
    ) -> None:
        began = time.perf_counter()
        reads = [
            RecordBytes(memories[memory].content, indices(starts), indices(sizes))
            for memory, starts, sizes in work.inputs
        ]
        columns = self._program.decoder(records, reads)
        if not self._leading:
            columns = {name: columns[name] for name in self._kinds}
        if rows.like_pillow:
            for image in (image for name in self._images for image in columns[name]):
                clip_deep_samples(image)
        rows.columns = columns
        for name in self._tagged:
            rows.traits[name] = [Traits(info=tags_of(image)) for image in images_of(columns[name])]
        if self._has_masks and not self._leading:
            check_pairs(rows, False, self._sizes_later)
        rows.clock.decode_s += time.perf_counter() - began

    def _prepare(self, rows: RowBatch, room: Room) -> None:
        chain.run(self._leading, rows, room)
        if not self._program.schema and not self._program.collated:
            check_pairs(rows, True, self._sizes_later)
        color = self._program.color
        if color:
            stored = {field.name: field.color for field in self._program.schema}
            for name in rows.named("image"):
                rows.columns[name] = recolor_column(rows.columns[name], stored.get(name), color)
                if name in rows.traits:
                    rows.traits[name] = [Traits(info=x.info) for x in rows.traits[name]]

    def _through_cache(self, rows: RowBatch, shelf: SegmentView) -> None:
        kinds: dict[str, Kind] = {**self._kinds, **{_TRAITS + x: "text" for x in self._tagged}}
        fresh = rows.columns | {_TRAITS + name: traits for name, traits in rows.traits.items()}
        rows.columns = through_cache(fresh, rows.records, kinds, shelf, rows.clock)
        rows.traits = {name: list(rows.columns.pop(_TRAITS + name)) for name in self._tagged}

    def _cacheable_bytes(self, rows: RowBatch) -> int:
        channels = 1 if self._program.color == "gray" else 3
        stages = self._fixed.stages(rows).values()
        return channels * sum(int(each[-1].window[:, 2:].prod(axis=1).sum()) for each in stages)


def _chosen(columns: Columns, fields: frozenset[str]) -> Columns:
    """A nested field's columns are named after it, up to a slash."""
    owners = {name: name if name in fields else name.partition("/")[0] for name in columns}
    for missing in fields - {*owners.values(), "record", "key"}:
        raise UsageError(unknown_name("field", missing, dict.fromkeys(owners.values())))
    return {name: column for name, column in columns.items() if owners[name] in fields}


def _interleaved(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.empty(shape, dtype)
