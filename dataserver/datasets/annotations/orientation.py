"""Finds which way up an image must be for its annotations to fit, and refuses it if none does."""

from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np

from dataserver.codecs.base import Image
from dataserver.codecs.exif import orientation_in, tags_of
from dataserver.codecs.images import OrientedImage, open_image
from dataserver_client.common.schema import Array, Bytes
from dataserver_client.errors import BadRecordError

# "sizes" leaves it to the size that the annotation gives, and is a bad record if that cannot tell.
Orientation: TypeAlias = Literal["upright", "stored", "sizes"]

_SLACK = 2  # Tools round, so a box may pass the image's edge by this many pixels.


class AnnotatedImage(NamedTuple):
    image: Image
    drawn_size: tuple[int, int]  # The annotations were made on an image of this size.
    turn: int = 1  # They need this EXIF orientation applied, as the image has had it.

    def boxes(self, boxes: Array) -> Array:
        if self.turn == 1:
            return boxes
        return np.sort(self._turned(boxes.reshape(-1, 2, 2), 0), axis=1).reshape(-1, 4)

    def keypoints(self, points: Array) -> Array:
        if self.turn != 1:
            points[..., :2] = self._turned(points[..., :2], 1)
        return points

    def masks(self, masks: Image) -> Image:
        return masks if self.turn == 1 else OrientedImage(masks, self.turn)

    def _turned(self, points: Array, pixel: int) -> Array:
        """Only the orientations that swap the sides get here. A keypoint numbers a pixel."""
        swapped, flips = points[..., ::-1], (self.turn in (6, 7), self.turn in (7, 8))
        return np.where(flips, np.subtract(self.image.size, pixel) - swapped, swapped)


def open_annotated(
    file: Bytes, declared: tuple[int, int], boxes: Array, wanted: Orientation
) -> AnnotatedImage:
    """`declared` is the size that the annotation gives, which is (0, 0) if it gives none."""
    stored: Any = open_image(file)
    tag = orientation_in(tags_of(stored)) if wanted != "stored" else 1
    stored.ignores_exif = True  # It is settled here, so no later step may act on the tag.
    upright = OrientedImage(stored, tag) if tag != 1 else stored
    fits_stored, fits_upright = (declared in ((0, 0), x.size) for x in (stored, upright))
    if not len(boxes):  # With no object there is nothing that could be out of place.
        image = upright if wanted == "upright" or not fits_stored else stored
        return AnnotatedImage(image, image.size)
    if not fits_stored and not fits_upright:
        raise BadRecordError(_size_fault(stored.size, declared, wanted))
    if tag == 1 or (fits_upright and (wanted == "upright" or not fits_stored)):
        return AnnotatedImage(upright, upright.size)
    # Some converters note the stored size beside boxes that were drawn on the upright image.
    corner = boxes[:, 2:].max(axis=0) - _SLACK
    if not fits_upright and (corner > stored.size).any() and (corner <= upright.size).all():
        return AnnotatedImage(upright, upright.size)
    if fits_upright:
        raise BadRecordError(
            f"the image has EXIF orientation {tag}, and its annotation does not tell which way up "
            "it was drawn on. If that was as a viewer shows it, set exif_orientation=True. If it "
            'was as stored, set exif_orientation="ignore"'
        )
    if wanted == "upright":
        return AnnotatedImage(upright, stored.size, tag)
    return AnnotatedImage(stored, stored.size)


def _size_fault(size: tuple[int, int], declared: tuple[int, int], wanted: Orientation) -> str:
    advice = (
        "Use the image that was annotated. If the boxes are right for this one, correct the "
        "annotation's width and height"
    )
    if size[::-1] == declared and wanted == "stored":
        advice = 'If it was drawn on the upright image, leave out exif_orientation="ignore"'
    return (
        f"the image is {size[0]}x{size[1]}, but its annotation is for one of "
        f"{declared[0]}x{declared[1]}, so the boxes may not fit. {advice}"
    )
