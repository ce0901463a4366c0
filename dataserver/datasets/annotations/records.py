"""The form in which an index holds each image's annotations, whichever format they came in.

Fingerprints hash these bytes, so a change here also changes those of all such datasets.
"""

import math
import os
import struct
from array import array
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgpack
import numpy as np

from dataserver.datasets.context import key_text
from dataserver.sources.files import Listing
from dataserver_client.common.schema import Bytes
from dataserver_client.common.text_files import DecodedText, read_text
from dataserver_client.errors import DatasetError

VERSION = 1
OBJECT = np.dtype([("boxes", "<f8", 4), ("area", "<f4"), ("iscrowd", "u1"), ("difficult", "u1")])
_OBJECT = struct.Struct("<4df??")
_LARGEST = 1e30  # A float32 holds this.
_LARGEST_FILE = 1 << 31
_TEXT_ERRORS = "surrogatepass"  # JSON can spell half of a surrogate pair.


class ImageAnnotations(NamedTuple):
    """All that is known of one image, except its objects' segmentations."""

    is_bad: bool  # If so, `text` gives the reason.
    width: int  # The annotation gives this size, or none if it is 0.
    height: int
    image_id: int | str
    text: str
    classes: bytes  # For each object, this holds an int32: its class as the file numbers them.
    objects: bytes  # This holds an OBJECT for each.
    keypoints: list[bytes]  # Each object's are float64.

    @classmethod
    def unpack(cls, stored: Bytes) -> "ImageAnnotations":
        return cls(*msgpack.unpackb(stored.data, unicode_errors=_TEXT_ERRORS))


def unpack_segmentations(stored: Bytes) -> list[Any]:
    """Return each object's polygons or RLE as in a COCO file, or None for one that has neither."""
    segmentations: list[Any] = msgpack.unpackb(stored.data)
    return segmentations


def declared_size(width: Any, height: Any) -> tuple[int, int]:
    """Return the size that an annotation gives, or (0, 0) if it has none that makes sense."""
    with suppress(ValueError, TypeError, OverflowError):
        size = int(float(width)), int(float(height))
        if 0 < min(size) <= max(size) < 1 << 31:
            return size
    return 0, 0


class _ByteStrings:
    """Byte strings end to end, since a million objects of their own would take far more memory."""

    def __init__(self) -> None:
        self.content, self.bounds = bytearray(), array("q", [0])

    def append(self, value: bytes) -> None:
        self.content += value
        self.bounds.append(len(self.content))

    def take(self, numbers: Sequence[int]) -> list[bytearray]:
        return [self.content[self.bounds[n] : self.bounds[n + 1]] for n in numbers]


class AnnotationWriter:
    """Collects objects, and then the images that they belong to, in a Listing."""

    def __init__(self, listing: Listing, encoding: str | None) -> None:
        self.listing, self._encoding = listing, encoding
        self._packer = msgpack.Packer(unicode_errors=_TEXT_ERRORS)
        self._objects, self._keypoints, self._segmentations = (_ByteStrings() for _ in range(3))
        self._columns = {"annotations": _ByteStrings(), "segmentations": _ByteStrings()}
        self._findings: dict[str, tuple[int, str]] = {}
        self.text_warnings: list[str] = []  # Only the first file's are kept.
        self._used: set[int] = set()
        self._count = self._segmented = self._most_keypoints = self._without_boxes = 0
        self._faults: list[str] = []

    def read(self, path: str | os.PathLike[str]) -> DecodedText:
        """Read an annotation file, and have any later change to it outdate the index."""
        self.listing.watch(os.fspath(path))
        if not os.path.isfile(path):  # A device or a pipe may never end.
            raise DatasetError(f"{path} is not a regular file, or is a broken link; correct it")
        decoded = read_text(path, self._encoding)
        self.text_warnings = self.text_warnings or decoded.warnings
        return decoded

    def warn(self, finding: str, example: object) -> None:
        """Count one case of a finding. The dataset gets one warning for all of them."""
        count, first = self._findings.get(finding) or (0, key_text(os.fsencode(str(example))))
        self._findings[finding] = count + 1, first

    def add_object(
        self,
        box: Sequence[float],
        area: float = 0.0,
        iscrowd: bool = False,
        difficult: bool = False,
        keypoints: Sequence[float] = (),
        segmentation: object = None,
    ) -> int:
        """Return the object's number. Bad values raise ValueError, TypeError or OverflowError."""
        if not sum(map(math.fabs, (*box, area))) < _LARGEST:
            raise ValueError("its box is not four finite numbers")
        points, packed = array("d", keypoints).tobytes(), self._packer.pack(segmentation or None)
        self._objects.append(_OBJECT.pack(*box, area, iscrowd, difficult))
        self._keypoints.append(points)
        self._segmentations.append(packed)
        return len(self._objects.bounds) - 2

    def add_image(
        self,
        file: tuple[str, os.stat_result],
        objects: Sequence[int] = (),
        classes: Sequence[int] = (),
        size: tuple[int, int] = (0, 0),
        image_id: int | str = 0,
        text: str = "",
        fault: str = "",
    ) -> None:
        """Add a record. With a `fault` it is a bad one, which a loader may skip."""
        if file[1].st_size > _LARGEST_FILE:  # It would be read into memory whole.
            raise DatasetError(f"{file[0]} is over 2 GiB, too large for an image; correct its name")
        if fault:
            # The stored reason names no folder, so that a copy has the same fingerprint.
            self._faults.append(text := key_text(fault.encode(errors="backslashreplace")))
            objects = classes = ()
        points, segmentations = self._keypoints.take(objects), self._segmentations.take(objects)
        stored = array("i", classes).tobytes(), b"".join(self._objects.take(objects)), points
        self.listing.add(file[0].removeprefix(f"{self.listing.base}/"), file[1])
        pack, columns = self._packer, self._columns
        columns["annotations"].append(pack.pack((bool(fault), *size, image_id, text, *stored)))
        columns["segmentations"].append(
            pack.pack_array_header(len(objects)) + b"".join(segmentations)
        )
        self._used.update(classes)
        self._count += len(objects)
        self._without_boxes += not (objects or text)
        self._segmented += len(objects) - segmentations.count(bytearray(pack.pack(None)))
        self._most_keypoints = max(self._most_keypoints, max(map(len, points), default=0) // 8)

    def finish(self, title: object, **metadata: Any) -> None:
        records = len(self._columns["annotations"].bounds) - 1
        if not records:
            raise DatasetError(f"{title} has no images; check the path")
        if self._faults and len(self._faults) == records - self._without_boxes > 1:
            raise DatasetError(f"no annotation of {title} can be read. {self._faults[0]}")
        del self._objects, self._keypoints, self._segmentations
        for name, strings in self._columns.items():
            self.listing.columns[name] = np.frombuffer(strings.content, np.uint8)
            self.listing.columns[f"{name}_bounds"] = np.array(strings.bounds, np.int64)
        warnings = [
            f"{finding} ({count:,}, such as {first})" if count > 1 else f"{finding} ({first})"
            for finding, (count, first) in self._findings.items()
        ]
        if self._faults:
            warnings.append(
                f"images whose annotations cannot be read are bad records ({len(self._faults):,}). "
                f"In the first, {self._faults[0]}"
            )
        if 0 < self._segmented < self._count:
            warnings.append(
                f"{self._count - self._segmented:,} of {self._count:,} objects have only a box, so "
                "their `masks` are empty"
            )
        self.listing.metadata |= {
            "warnings": self.text_warnings + warnings,
            "used": sorted(self._used),
            "objects": self._count,
            "without_boxes": self._without_boxes,
            "has_masks": self._segmented > 0,
            "keypoint_numbers": self._most_keypoints,
            **metadata,
        }
