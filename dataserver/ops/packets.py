"""Lays out and writes the packets from which a device makes a column's images."""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver import native
from dataserver.codecs.base import StoredJpeg
from dataserver.ops.deferred import DeviceImages
from dataserver_client.common.instructions import INSTRUCTION, Opcode, instructions
from dataserver_client.common.schema import Array, Bytes, Indices
from dataserver_client.protocol.packets import (
    ALIGNMENT,
    DTYPES,
    HEADER,
    ITEM_BYTES,
    CpuReason,
    SourceKind,
)

_ORDERS = {"rgb": 0, "bgr": 1, "gray": 2}
# For each EXIF orientation: 1 mirrors x, 2 mirrors y, and 4 then swaps the two.
_MIRROR_X, _MIRROR_Y, _SWAP = 1, 2, 4
_ORIENTATIONS = {1: 0, 2: 1, 3: 3, 4: 2, 5: 4, 6: 5, 7: 7, 8: 6}
_FROM_TABLE, _CONVERSIONS = 1, {"float16": 2, "bfloat16": 3}
# A kept sample needs 3 bytes. A box keeps at most 3 a pixel, and this border on each axis.
_JPEG_PIXEL_BYTES, _JPEG_BORDER = 9, 64


def aligned(size: Any) -> Any:
    return size + -size % ALIGNMENT


class DeviceProgram:
    """The instructions that make `outputs` from `source`, and each row's workspace for them.

    A workspace holds the decoded box, the images that several instructions read, and then the two
    buffers between which the instructions go back and forth, and their scratch memory.
    """

    def __init__(
        self, source: DeviceImages, outputs: Sequence[DeviceImages], channels_first: bool
    ) -> None:
        self._source, self._outputs, self._channels_first = source, outputs, channels_first
        self._children: defaultdict[DeviceImages, dict[DeviceImages, None]] = defaultdict(dict)
        for images in outputs:
            while images.parent is not None:
                self._children[images.parent][images] = None
                images = images.parent
        self.boxes = self._boxes_read()
        self._lines: list[tuple[Array, Array | list[Array] | None]] = []
        self._saved_bytes = aligned(4 * self.boxes[:, 2] * self.boxes[:, 3])
        self._buffer_bytes = self._scratch_bytes = np.zeros(len(source), np.int64)
        self._visit(source, _moving(Opcode.RESTORE, source, self.boxes[:, 2:], 0))
        self.workspace_bytes: Indices = (
            self._saved_bytes + 2 * self._buffer_bytes + aligned(self._scratch_bytes)
        )

    @property
    def channels(self) -> int:
        return self._source.channels

    def most_workspace_bytes(self) -> Indices:
        """What a row may need if its source is a JPEG."""
        padded = (self.boxes[:, 2:] + _JPEG_BORDER).prod(axis=1)
        coefficients: Indices = self._saved_bytes + _JPEG_PIXEL_BYTES * padded
        return np.maximum(self.workspace_bytes, coefficients)

    def heads(self) -> tuple[Bytes, list[list[tuple[int, Array]]], Indices]:
        """Return each packet's head, each row's own constants, and the offsets where those end.

        The values are meaningless for rows that the device cannot make.
        """
        count = len(self._source)
        end = listed = HEADER.itemsize + len(self._lines) * INSTRUCTION.itemsize
        places: dict[int, tuple[int, Array]] = {}
        for _, constant in self._lines:
            if isinstance(constant, np.ndarray) and id(constant) not in places:
                places[id(constant)], end = (end, constant), aligned(end + constant.nbytes)
        heads = np.zeros((count, end), np.uint8)
        for place, constant in places.values():
            heads[:, place : place + constant.nbytes] = np.frombuffer(constant.tobytes(), np.uint8)
        table = heads[:, HEADER.itemsize : listed].view(INSTRUCTION)
        own: list[list[tuple[int, Array]]] = [[] for _ in range(count)]
        ends = np.full(count, end, np.int64)
        for number, (line, constant) in enumerate(self._lines):
            table[:, number] = line
            if isinstance(constant, np.ndarray):
                table["constant"][:, number] = places[id(constant)][0]
            elif constant is not None:
                table["constant"][:, number] = ends
                for row, (place, array) in enumerate(zip(ends.tolist(), constant, strict=True)):
                    own[row].append((place, array))
                ends += aligned(np.array([array.nbytes for array in constant]))
        header = headers_of(heads)
        header["source"], header["instruction_count"] = ends, len(self._lines)
        header["channels"], header["box"] = self.channels, self.boxes
        starts = self._saved_bytes[:, None] + self._buffer_bytes[:, None] * np.arange(3)
        header["buffers"], header["scratch"] = starts[:, :2], starts[:, 2]
        header["workspace_bytes"] = self.workspace_bytes
        return heads, own, ends

    def _boxes_read(self) -> Indices:
        reads = [child.reads for child in self._children[self._source]]
        boxes = [box for box in reads if box is not None]
        if self._source in self._outputs or len(boxes) < len(reads):
            return np.hstack([np.zeros_like(self._source.sizes), self._source.sizes])
        if len(boxes) == 1:
            return boxes[0]
        starts = np.min([box[:, :2] for box in boxes], axis=0)
        return np.hstack([starts, np.max([x[:, :2] + x[:, 2:] for x in boxes], axis=0) - starts])

    def _visit(self, images: DeviceImages, restore: Array | None = None) -> None:
        """Emit the instructions that follow `images`. `restore` first makes it the current one."""
        is_current = restore is None
        children = list(self._children[images])
        if is_current and len(children) > 1:
            self._lines.append(
                (_moving(Opcode.SAVE, images, images.sizes, self._saved_bytes), None)
            )
            restore = _moving(Opcode.RESTORE, images, images.sizes, self._saved_bytes)
            self._saved_bytes = self._saved_bytes + _picture_bytes(images)
        for child in [None, *children] if images in self._outputs else children:
            if not is_current:
                assert restore is not None
                self._lines.append((restore, None))
            is_current = child is None
            if child is None:
                self._store(images, None)
                continue
            if child.table is not None and not self._children[child]:
                self._store(child, child.table)
                continue
            assert child.instructions is not None
            line = child.instructions
            if images is self._source and child.reads is not None:
                line = line.copy()
                line["ints"][:, :2] -= self.boxes[:, :2]
            self._lines.append((line, child.constant))
            self._buffer_bytes = np.maximum(self._buffer_bytes, _picture_bytes(child))
            self._scratch_bytes = np.maximum(self._scratch_bytes, child.scratch_bytes)
            self._visit(child)

    def _store(self, images: DeviceImages, table: Array | None) -> None:
        conversion = _CONVERSIONS.get(images.dtype, 0) if table is None else _FROM_TABLE
        item_bytes = ITEM_BYTES[DTYPES.index(images.dtype)]
        for number in (n for n, output in enumerate(self._outputs) if output is images):
            line = instructions(Opcode.STORE, images.sizes)
            line["ints"][:, :5] = (
                number,
                self._channels_first,
                images.channels,
                item_bytes,
                conversion,
            )
            self._lines.append((line, table))


def _moving(op: Opcode, images: DeviceImages, sizes: Indices, offsets: Indices | int) -> Array:
    line = instructions(op, sizes)
    line["ints"][:, 0], line["ints"][:, 1:3] = offsets, (images.channels, images.dtype != "uint8")
    return line


def _picture_bytes(images: DeviceImages) -> Indices:
    pixel_bytes = 4 if images.dtype == "uint8" else 16
    sizes: Indices = aligned(pixel_bytes * images.sizes[:, 0] * images.sizes[:, 1])
    return sizes


def headers_of(heads: Bytes) -> Array:
    return heads[:, : HEADER.itemsize].view(HEADER)[:, 0]


def finished_packet(images: Sequence[Array], channels_first: bool, reason: int) -> Bytes:
    """Return a packet that only carries images that the worker has made, with channels last."""
    start = HEADER.itemsize + len(images) * INSTRUCTION.itemsize
    places = np.cumsum([start, *(aligned(image.nbytes) for image in images)]).tolist()
    packet = np.zeros(places[-1], np.uint8)
    header, lines = headers_of(packet[None]), packet[HEADER.itemsize : start].view(INSTRUCTION)
    header["kind"], header["reason"] = SourceKind.NONE, reason
    header["instruction_count"] = len(images)
    for number, (image, place) in enumerate(zip(images, places, strict=False)):
        height, width, channels = image.shape
        ints = number, channels_first, channels, image.itemsize, 0, 0, 0, 0
        lines[number] = Opcode.COPY_OUT, (width, height), place, ints, 0
        np.ndarray(image.shape, image.dtype, packet, place)[...] = image
    return packet


class PackedJpeg(NamedTuple):
    file: StoredJpeg
    size: int  # This is how many bytes `native.jpeg_pack` needs.


class FinishedPacket(NamedTuple):
    content: Bytes

    @property
    def size(self) -> int:
        return self.content.size


class PacketColumn:
    """A task's packets. They are assembled directly in their destination, to save a copy.

    A row's source is a JPEG, the pixels of its box, or a whole packet that replaces the row's own.
    """

    def __init__(
        self,
        program: DeviceProgram | None,
        sources: Sequence[PackedJpeg | Array | FinishedPacket],
        reasons: Sequence[CpuReason],
    ) -> None:
        self._sources = sources
        self._starts = [0] * len(sources)
        if program:
            self._heads, self._constants, starts = program.heads()
            self._starts, self._boxes = starts.tolist(), program.boxes.tolist()
            headers_of(self._heads)["reason"] = reasons
        self.sizes = [
            x.size if type(x) is FinishedPacket else start + aligned(x.size)
            for start, x in zip(self._starts, sources, strict=True)
        ]

    def __len__(self) -> int:
        return len(self.sizes)

    def write(self, target: Bytes) -> None:
        """Write all the packets, one after another."""
        place, memory = 0, target.data
        written: list[tuple[int, ...]] = []
        for row, (source, start, size) in enumerate(
            zip(self._sources, self._starts, self.sizes, strict=True)
        ):
            if type(source) is PackedJpeg:
                data, order, orientation, stored_size = source.file
                turn, box = _ORIENTATIONS[orientation], self._boxes[row]
                box = _stored_box(box, turn, stored_size) if turn else box
                needed = native.jpeg_pack(data, memory[place + start : place + size], *box)
                written.append((row, place, SourceKind.JPEG, _ORDERS[order], turn, needed))
            elif type(source) is FinishedPacket:
                target[place : place + size] = source.content
            else:
                pixels: Any = source
                copy = np.ndarray(pixels.shape, np.uint8, target, place + start)
                native.resize(pixels, copy, pixels.shape[1::-1], (0, 0), "nearest")
                written.append((row, place, SourceKind.PIXELS, 0, 0, 0))
            place += size
        if written:
            self._write_heads(target, written)

    def arrays(self) -> list[Bytes]:
        whole = np.zeros(sum(self.sizes), np.uint8)
        self.write(whole)
        return np.split(whole, np.cumsum(self.sizes[:-1]))

    def _write_heads(self, target: Bytes, written: list[tuple[int, ...]]) -> None:
        rows, places, *values, needed = np.array(written, np.int64).T
        header, size = headers_of(self._heads), self._heads.shape[1]
        for name, column in zip(("kind", "order", "orientation"), values, strict=True):
            header[name][rows] = column
        most = np.maximum(header["workspace_bytes"][rows], header["buffers"][rows, 0] + needed)
        header["workspace_bytes"][rows] = most
        for row, place in zip(rows.tolist(), places.tolist(), strict=True):
            target[place : place + size] = self._heads[row]
            for offset, array in self._constants[row]:
                np.ndarray(array.shape, array.dtype, target, place + offset)[...] = array


def _stored_box(box: list[int], turn: int, stored_size: tuple[int, int]) -> list[int]:
    left, top, width, height = box
    upright = stored_size[::-1] if turn & _SWAP else stored_size
    left = upright[0] - left - width if turn & _MIRROR_X else left
    top = upright[1] - top - height if turn & _MIRROR_Y else top
    return [top, left, height, width] if turn & _SWAP else [left, top, width, height]
