"""Records made of an image file and its objects or caption: what the annotation formats share."""

import copy
import logging
import os
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dataserver.codecs.base import WidenedMask
from dataserver.codecs.images import image_settings, open_image
from dataserver.datasets.annotations.mask_colors import ClassNumbers
from dataserver.datasets.annotations.masks import SegmentationMasks
from dataserver.datasets.annotations.orientation import Orientation, open_annotated
from dataserver.datasets.annotations.records import OBJECT, ImageAnnotations, unpack_segmentations
from dataserver.datasets.annotations.source import IndexColumnSource
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.context import OpenContext, fingerprint_of, key_text
from dataserver.sources.base import Read, RecordBytes, Source
from dataserver.sources.files import FilesSource
from dataserver_client.common.schema import PER_BOX, Array, Columns, Field, Indices
from dataserver_client.errors import BadRecordError, UsageError

log = logging.getLogger("dataserver")

_FIELDS = {
    field.name: field
    for field in (
        Field("image", "image", "uint8", None, "rgb"),
        Field("text", "text", "str"),
        Field("boxes", "array", "float32", role="boxes"),
        Field("labels", "array", "int64", role=PER_BOX),
        Field("masks", "mask", "uint8", role=PER_BOX, on_request=True),
        Field("mask", "mask", "uint8", role="class_mask", on_request=True),
        Field("keypoints", "array", "float32", role="keypoints", on_request=True),
        Field("area", "array", "float32", role=PER_BOX, on_request=True),
        Field("iscrowd", "array", "int64", role=PER_BOX, on_request=True),
        Field("difficult", "array", "int64", role=PER_BOX, on_request=True),
        Field("category_id", "array", "int64", role=PER_BOX, on_request=True),
        Field("image_id", "array", "int64", (), on_request=True),
    )
}
_TEXT_ID = Field("image_id", "text", "str", on_request=True)
# Coordinates are checked against the image's header, even if the batch leaves the image out.
_NEED_THE_FILE = frozenset(("image", "boxes", "keypoints", "masks", "mask"))
_MOST_KEYPOINTS = 1 << 22  # for one image


@dataclass(frozen=True)
class AnnotationDecoder:
    """It is given the reads of the annotations, and then of the files and the masks in use."""

    fields: tuple[Field, ...]
    orientation: Orientation
    relative: bool  # Whether coordinates are fractions of the image's width and height.
    labels: Indices  # These two are indexed by the class as the file numbers it.
    category_ids: Indices
    keypoint_shape: tuple[int, int]
    mask_colors: tuple[int, ...]

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        names = {field.name for field in self.fields}
        rows = [self._row(names, reads, row) for row in range(len(records))]
        columns: Columns = {}
        for field in self.fields:
            values = [row[field.name] for row in rows]
            if field.kind == "array" and field.shape is None:
                values = [value.astype(field.dtype) for value in values]
            columns[field.name] = np.array(values, field.dtype) if field.shape == () else values
        return columns

    def _row(self, names: set[str], reads: Sequence[RecordBytes], row: int) -> dict[str, Any]:
        stored = ImageAnnotations.unpack(reads[0][row])
        if stored.is_bad:
            raise BadRecordError(stored.text)
        objects, classes = (
            np.frombuffer(stored.objects, OBJECT),
            np.frombuffer(stored.classes, "i4"),
        )
        values: dict[str, Any] = {x: objects[x] for x in names.intersection(OBJECT.names or ())}
        values |= {"labels": self.labels[classes], "text": stored.text, "image_id": stored.image_id}
        if "category_id" in names:
            values["category_id"] = self.category_ids[classes]
        if names.isdisjoint(_NEED_THE_FILE):
            return values
        boxes = objects["boxes"]
        # A mask of the whole image must be the right way up too, even if there is no box.
        drawn = np.zeros((1, 4)) if "mask" in names and not len(boxes) else boxes
        opened = open_annotated(
            reads[1][row], (stored.width, stored.height), drawn, self.orientation
        )
        size = opened.drawn_size
        values["image"] = opened.image
        values["boxes"] = opened.boxes(boxes * (*size, *size) if self.relative else boxes)
        if "keypoints" in names:
            points = self._keypoints(stored.keypoints)
            points[..., :2] *= size if self.relative else 1
            values["keypoints"] = opened.keypoints(points)
        if "masks" in names:
            segmentations = unpack_segmentations(reads[2][row])
            values["masks"] = opened.masks(SegmentationMasks(segmentations, size, self.relative))
        if "mask" in names:
            from dataserver.codecs.masks import as_stored

            mask = ClassNumbers(as_stored(open_image(reads[-1][row])), self.mask_colors)
            values["mask"] = opened.masks(WidenedMask(mask, np.dtype(np.uint8), 1))
        return values

    def _keypoints(self, stored: Sequence[bytes]) -> Array:
        """An object with fewer keypoints than others gets zeros, which mean "not labelled"."""
        if len(stored) * self.keypoint_shape[0] > _MOST_KEYPOINTS:
            raise BadRecordError(
                f"its {len(stored):,} objects each need {self.keypoint_shape[0]:,} keypoints, "
                "since one object of the dataset has so many; correct that annotation"
            )
        points = np.zeros((len(stored), *self.keypoint_shape))
        for number, own in enumerate(map(np.frombuffer, stored)):
            if len(own) % self.keypoint_shape[1]:
                raise BadRecordError(
                    f"its object {number} has {len(own)} numbers as keypoints, but each keypoint "
                    "needs three: x, y and visibility"
                )
            points[number].flat[: len(own)] = own
        return points


class AnnotatedDataset(Dataset):
    """Record r is the source's file r, with what the index holds for it.

    The index's metadata has `fields`, which names those that the format gives besides the image,
    its masks and its keypoints. `classes` is empty if the dataset does not name them.
    """

    compressed = True
    reads_by_row = True

    def __init__(
        self,
        format: str,
        context: OpenContext,
        images: FilesSource,
        classes: Sequence[str],
        class_masks: FilesSource | None = None,
    ) -> None:
        known: Mapping[str, Any] = images.index.metadata
        self.format, self.length, self._images = format, len(images), images
        self._class_masks = class_masks
        self._prefix = os.fsencode(known.get("prefix", ""))
        self._annotations, self._segmentations = (
            _column(context, images, name) for name in ("annotations", "segmentations")
        )
        names = {"image", *known["fields"]}
        names |= {"masks"} if known["has_masks"] else set()
        names |= {"keypoints"} if known["keypoint_numbers"] else set()
        fields = _FIELDS | ({"image_id": _TEXT_ID} if known.get("has_text_ids") else {})
        self.schema = tuple(field for name, field in fields.items() if name in names)
        served, labels = _numbered(context, classes, known["used"])
        ids, width = np.array(known.get("category_ids", ()), np.int64), known.get("point_width", 3)
        relative, points = format == "yolo", (-(-known["keypoint_numbers"] // width), width)
        orientation = _orientation(context, "upright" if relative else "sizes")
        colors = tuple(known.get("mask_colors", ()))
        self._decoder = AnnotationDecoder(
            self.schema, orientation, relative, labels, ids, points, colors
        )
        used = [values[known["used"]].tolist() for values in (labels, ids) if len(values)]
        self.fingerprint = fingerprint_of(format, images.fingerprint, orientation, used, points)
        if class_masks is not None:
            self.fingerprint = fingerprint_of(self.fingerprint, class_masks.fingerprint, *colors)
        if len(ids):
            by_label = np.full(len(served), -1, np.int64)
            by_label[labels[labels >= 0]] = ids[labels >= 0]
            self.constants = {"category_ids": by_label}
        self.facts = {"bytes": known["bytes"], "warnings": known["warnings"]}
        if "boxes" in names:
            counts = {"objects": known["objects"], "images with no box": known["without_boxes"]}
            self.facts = {**self.facts, "classes": served, **counts}
        for warning in known["warnings"]:
            log.warning("%s: %s", context.path, warning)

    def reads(self, records: Indices) -> list[Read]:
        names = {field.name for field in self.schema}
        sources = [self._annotations]
        sources += [] if names.isdisjoint(_NEED_THE_FILE) else [self._images]
        sources += [self._segmentations] if "masks" in names else []
        sources += [self._class_masks] if self._class_masks and "mask" in names else []
        return [Read(source, records) for source in sources]

    def keys(self, records: Indices) -> list[str]:
        return [key_text(name.removeprefix(self._prefix)) for name in self._images.keys(records)]

    def decoder(self) -> Decoder:
        return self._decoder

    def only(self, fields: Sequence[str]) -> Dataset:
        narrowed = copy.copy(self)
        narrowed.schema = tuple(field for field in self.schema if field.name in fields)
        narrowed._decoder = replace(self._decoder, fields=narrowed.schema)
        narrowed.compressed = "image" in fields
        return narrowed


def _column(context: OpenContext, images: FilesSource, name: str) -> Source:
    # The column holds its images' source, so no other can get that id while the key is in use.
    key = "index column", id(images), name
    return context.opener.open_keyed(key, lambda: IndexColumnSource(images, name))


def _orientation(context: OpenContext, usual: Orientation) -> Orientation:
    if context.spec.exif_orientation:
        return "upright"
    settings = image_settings.get()
    return "stored" if settings and settings.ignores_exif else usual


def _numbered(
    context: OpenContext, own: Sequence[str], used: Sequence[int]
) -> tuple[list[str], Indices]:
    """Return the classes to serve, and the label of each of the dataset's own, or else -1."""
    given = context.spec.classes
    if not own:
        count = max(used, default=-1) + 1
        if given is not None and len(given) < count:
            raise UsageError(
                f"{context.path} has objects of class {count - 1}, but `classes` has only "
                f"{len(given)} names; give one for each class"
            )
        return list(given or map(str, range(count))), np.arange(count)
    if given is None:
        return list(own), np.arange(len(own))
    places = {name: label for label, name in enumerate(given)}
    if unknown := [own[number] for number in used if own[number] not in places]:
        raise UsageError(
            f"{context.path} has objects of the classes {reprlib.repr(unknown)}, which `classes` "
            "does not name; add them to it"
        )
    return list(given), np.array([places.get(name, -1) for name in own], np.int64)


def distinct_names(names: Sequence[str], ids: Sequence[object]) -> list[str]:
    """Add its id to each name that comes again later, as that of Roboflow's parent class may."""
    last = {name: number for number, name in enumerate(names)}
    return [
        name if last[name] == number else f"{name} ({ids[number]})"
        for number, name in enumerate(names)
    ]
