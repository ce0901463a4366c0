"""What a worker does to some rows: decode, transform, and write into the slot."""

import contextlib
import time
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataserver.codecs import notes
from dataserver.codecs.exif import tags_of
from dataserver.codecs.images import clip_deep_samples
from dataserver.datasets.base import Decoder
from dataserver.engine.image_memory import inherit_limit
from dataserver.engine.worker.cache_view import MappedBuffer, SegmentView
from dataserver.engine.worker.finish import Finisher
from dataserver.engine.worker.jpeg_indexes import attach_indexes, store_indexes
from dataserver.engine.worker.messages import (
    FinishRequest,
    FinishResult,
    TaskRequest,
    TaskResult,
    indices,
)
from dataserver.engine.worker.output import SlotWriter
from dataserver.engine.worker.pixel_cache import through_cache
from dataserver.ops.audio import finish_audio
from dataserver.ops.audio_checks import AudioCheck
from dataserver.ops.base import Draws, run_steps
from dataserver.ops.class_masks import finish_class_masks
from dataserver.ops.clips import ClipJoiner, choose_clips
from dataserver.ops.color import recolor_column
from dataserver.ops.column_names import views_of
from dataserver.ops.compiler import CompiledOps
from dataserver.ops.fused_geometry import FusedGeometry
from dataserver.ops.gpu_route import GpuRoute, PacketLimits
from dataserver.ops.pairs import check_pairs, prepare_images
from dataserver.ops.python.on_gpu import FormCheck, images_for_gpu
from dataserver.ops.rows import ColumnAllocator, RowBatch, images_of, scratch
from dataserver.sources.base import RecordBytes
from dataserver.usercode.opened_images import opening_headers_only
from dataserver.usercode.traits import Traits
from dataserver_client.common.schema import PER_BOX, Array, Color, Columns, Field, Kind
from dataserver_client.errors import BadRecordError, UsageError, unknown_name
from dataserver_client.protocol.packets import FORMS, PACKETS
from dataserver_client.transforms import Transform
from dataserver_client.usercode.provenance import every_transform, source_of

# This prefix and an image's name make the name of the column that caches its traits.
_TRAITS = "\0"


@dataclass(frozen=True)
class Program:
    """With the data, the records and their positions, this decides every byte of a batch."""

    decoder: Decoder
    schema: tuple[Field, ...]  # These are the decoded columns that are needed.
    leading: tuple[Transform, ...]
    color: Color | None
    transforms: tuple[Transform, ...]
    fields: frozenset[str] | None  # The batch keeps these. None means all.
    channels_first: bool
    seed: int
    collated: bool
    like_pillow: bool = False
    finisher: Finisher | None = None
    on_gpu: tuple[str, ...] = ()  # The images of these fields are sent as packets.
    limits: PacketLimits | None = None
    audio_check: AudioCheck | None = None


class Pipeline:
    """Runs a Program on tasks. A row's bytes depend neither on a cache nor on the other rows."""

    def __init__(self, program: Program) -> None:
        inherit_limit()
        self._program = program
        self._kinds = {field.name: field.kind for field in program.schema}
        self._images = [x.name for x in program.schema if x.kind == "image" and x.role != "video"]
        self._roles = {field.name: field.role for field in program.schema if field.role}
        self._has_masks = "mask" in self._kinds.values()
        self._ops = ops = CompiledOps(program.transforms, program.schema, program.leading)
        self._steps = ops.host_steps()
        fields = map(ops.output_field, program.schema)
        self._ragged = {f.name for f in fields if f.is_ragged}
        self._tagged = self._images if ops.reads_tags else []
        self._wanted = None if ops.reads_all_fields else program.fields
        orders = {program.color or x.color or "rgb" for x in program.schema if x.kind == "image"}
        orders = (orders or {program.color or "rgb"}) - {"gray"}
        self._bgr = None if len(orders) > 1 else orders == {"bgr"}
        first = next(every_transform(program.transforms), None)
        self._keeps_modes = bool(first and source_of(first) and not program.color)

    def run(self, work: TaskRequest, memories: Mapping[int, MappedBuffer]) -> TaskResult:
        began = time.perf_counter()
        notes.pending.clear()
        program, steps = self._program, self._steps
        pixels = work.pixels and SegmentView(work.pixels, memories[work.pixels.memory])
        marks = work.marks and SegmentView(work.marks, memories[work.marks.memory])
        records, draws = indices(work.records), Draws(indices(work.positions), program.seed)
        rows = RowBatch(
            {}, dict(self._kinds), records, work.epoch, program.like_pillow, self._keeps_modes
        )
        rows.bgr = self._bgr
        rows.roles = self._roles
        unindexed: list[tuple[int, list[Any]]] = []
        if not pixels or not all(pixels.places):
            uncached = np.flatnonzero(np.equal(pixels.places, 0)) if pixels else None
            missing = records if uncached is None else records[uncached]
            self._decode(rows, missing, draws, work, memories)
            if marks:
                unindexed = attach_indexes(rows, self._images, marks, uncached)
        # This is set after decoding, because cached records must be valid for every loader.
        rows.wanted = self._wanted
        slot = memories[work.slot] if work.slot else None
        writer = SlotWriter(
            work, slot, 1 if program.collated else len(records), program.channels_first
        )
        joiner = ClipJoiner(writer.room) if self._ops.has_clips else None
        room = joiner.allocate if joiner else writer.room
        cacheable_bytes = 0
        if program.limits:
            self._leave_to_gpu(rows, draws, work, program.limits)
        else:
            if steps.leading:
                is_last = not steps.whole and not program.color
                self._run_leading(rows, draws, room if is_last else scratch)
            if program.color:
                self._recolor(rows, program.color)
            cacheable_bytes = self._cacheable_bytes(rows, draws) if work.measure else 0
            if pixels:
                self._through_cache(rows, draws, pixels)
            run_steps(steps.uncached if pixels else steps.whole, rows, draws, room)
        if rows.roles:
            finish_class_masks(rows)
        if program.fields is not None:
            rows.columns = _chosen(rows.columns, program.fields)
        clips = joiner.join(rows) if joiner else ()
        if program.audio_check:
            finish_audio(rows)
        to_finish = program.finisher.prepare(rows) if program.finisher else ()
        ragged = self._ragged_columns(rows)
        if program.finisher:
            ragged = ragged.union(program.finisher.ragged(to_finish))
        written = writer.write(rows, ragged, clips)
        if marks:
            store_indexes(marks, unindexed)
        return TaskResult(
            rows.clock.decode_s,
            time.perf_counter() - began - rows.clock.decode_s,
            rows.bad,
            pixels.result() if pixels else None,
            marks.result() if marks else None,
            cacheable_bytes,
            *written,
            to_finish,
            tuple(notes.pending),
        )

    def finish(self, work: FinishRequest, memories: Mapping[int, MappedBuffer]) -> FinishResult:
        assert self._program.finisher
        return self._program.finisher.run(work, memories[work.slot].content)

    def _ragged_columns(self, rows: RowBatch) -> set[str]:
        """A field that has no fixed shape has none in a view, nor do objects after Python."""
        if not self._ragged:
            return self._ragged
        has_objects = PER_BOX in self._roles.values()
        names = (name for name in rows.columns if has_objects or views_of(name))
        return self._ragged.union(x for x in names if x.partition("/")[0] in self._ragged)

    def _decode(
        self,
        rows: RowBatch,
        records: Array,
        draws: Draws,
        work: TaskRequest,
        memories: Mapping[int, MappedBuffer],
    ) -> None:
        """Run the dataset's decoder. Of an image file it reads only the header.

        The pixels are decoded when a step renders its box of the image, or when the cache or the
        slot takes the whole image. So a crop need not pay for the rest of a JPEG.
        """
        began = time.perf_counter()
        reads = [
            RecordBytes(memories[memory].content, indices(starts), indices(sizes))
            for memory, starts, sizes in work.inputs
        ]
        columns = self._program.decoder(records, reads)
        if not self._steps.leading:
            columns = {name: columns[name] for name in self._kinds}
        if rows.like_pillow:
            for image in (image for name in self._images for image in columns[name]):
                clip_deep_samples(image)
        rows.columns = columns
        if self._program.audio_check:
            self._program.audio_check.run(rows)
        if self._ops.has_clips:
            choose_clips(rows, draws)
        for name in self._tagged:
            rows.traits[name] = [Traits(info=tags_of(image)) for image in images_of(columns[name])]
        if self._has_masks and not self._steps.leading:
            check_pairs(rows, False, self._ops.may_resize_masks)
        rows.clock.decode_s += time.perf_counter() - began

    def _leave_to_gpu(
        self, rows: RowBatch, draws: Draws, work: TaskRequest, limits: PacketLimits
    ) -> None:
        program = self._program
        doubted = set(indices(work.on_host).tolist())
        on_host = (
            {n for n, x in enumerate(rows.records.tolist()) if x in doubted} if doubted else ()
        )
        if self._ops.runs_python:
            self._leave_samples_to_gpu(rows, draws, work.slot_rows, limits, on_host)
            return
        if program.color:  # A dataset with transforms of its own gets here only without `color`.
            self._recolor(rows, program.color)
        steps = [*self._steps.leading, *self._steps.whole]
        route = GpuRoute(program.on_gpu, steps, limits, program.channels_first)
        route.run(rows, draws, work.slot_rows, on_host)

    def _leave_samples_to_gpu(
        self,
        rows: RowBatch,
        draws: Draws,
        batch_rows: int,
        limits: PacketLimits,
        on_host: Collection[int],
    ) -> None:
        """Run a Python dataset, and leave its images undecoded for the GPU.

        The dataset may catch open_image's errors. So if any file may be damaged, the task is run
        again with every file checked.
        """
        program, steps = self._program, self._steps.whole

        def run(rows: RowBatch) -> None:
            self._run_leading(rows, draws, scratch)
            if program.color:
                self._recolor(rows, program.color)
            if steps:
                prepare_images(rows, self._ops.host[0].name)
            if names := images_for_gpu(rows):
                route = GpuRoute(names, [FormCheck(names), *steps], limits, program.channels_first)
                route.run(rows, draws, batch_rows, on_host)
            else:
                run_steps(steps, rows, draws)

        if not on_host:
            trial = replace(rows, columns={**rows.columns}, kinds={**rows.kinds}, traits={})
            with contextlib.suppress(BadRecordError), opening_headers_only():
                run(trial)
                vars(rows).update(vars(trial))
                return
        run(rows)

    def _run_leading(self, rows: RowBatch, draws: Draws, allocate: ColumnAllocator) -> None:
        run_steps(self._steps.leading, rows, draws, allocate)
        if not self._program.schema and not self._program.collated:
            check_pairs(rows, True, self._ops.may_resize_masks)

    def _recolor(self, rows: RowBatch, color: Color) -> None:
        stored = {field.name: field.color for field in self._program.schema}
        for name in rows.named("image"):
            rows.columns[name] = recolor_column(rows.columns[name], stored.get(name), color)
            if name in rows.traits:
                rows.traits[name] = [Traits(info=x.info) for x in rows.traits[name]]

    def _through_cache(self, rows: RowBatch, draws: Draws, cache: SegmentView) -> None:
        """Add the cached records to `rows`, which holds only the others, and cache the others."""
        if rows.columns:
            run_steps(self._steps.cached, rows, draws, _interleaved)
        kinds: dict[str, Kind] = {**self._kinds, **{_TRAITS + x: "text" for x in self._tagged}}
        fresh = rows.columns | {_TRAITS + name: traits for name, traits in rows.traits.items()}
        rows.columns = through_cache(fresh, rows.records, kinds, cache, rows.clock)
        rows.traits = {name: list(rows.columns.pop(_TRAITS + name)) for name in self._tagged}

    def _cacheable_bytes(self, rows: RowBatch, draws: Draws) -> int:
        channels = 1 if self._program.color == "gray" else 3
        geometry = FusedGeometry([op for op in self._ops.cached if op.is_geometric])
        stages = geometry.stages(rows, draws)
        return channels * sum(int(each[-1].window[:, 2:].prod(axis=1).sum()) for each in stages)


def _chosen(columns: Columns, fields: frozenset[str]) -> Columns:
    """Keep the columns of these fields. A nested column's name starts with its field's name."""
    owners = {name: name.removeprefix(FORMS) for name in columns}
    owners = {name: x if x in fields else x.partition("/")[0] for name, x in owners.items()}
    for missing in fields - {*owners.values(), "record", "key"}:
        raise UsageError(unknown_name("field", missing, dict.fromkeys(owners.values())))
    return {
        x: columns[x] for x, owner in owners.items() if owner in fields or x.startswith(PACKETS)
    }


def _interleaved(name: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.empty(shape, dtype)
