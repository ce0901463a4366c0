"""What a dataset's records are made of."""

from dataclasses import dataclass, field
from typing import Any, Literal, TypeAlias

import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
Bytes: TypeAlias = NDArray[np.uint8]
Indices: TypeAlias = NDArray[np.int64]

# One value a row for each field: an array whose first axis is the row, or a list.
Column: TypeAlias = Array | list[Any]
Columns: TypeAlias = dict[str, Column]

Kind: TypeAlias = Literal["image", "mask", "array", "text"]
# The kinds that have a height and a width, and that geometric transforms move.
SPATIAL_KINDS: tuple[Kind, ...] = ("image", "mask")
# What a dataset's `kinds` can say beyond a Kind, to which older clients accept no additions.
Role: TypeAlias = Literal["boxes", "keypoints", "class_mask", "audio", "video"]
COORDINATE_ROLES: tuple[Role, ...] = ("boxes", "keypoints")
# The role of a field that has one entry for each box, which is dropped with that box.
PER_BOX = "per_box"
Color: TypeAlias = Literal["rgb", "bgr", "gray"]


@dataclass(frozen=True)
class AudioForm:
    """The numbers of channels and the sample rates that a sample of a field's records has."""

    channels: tuple[int, ...]
    sample_rates: tuple[int, ...]  # none if nothing tells them
    samples: int | None = None  # in every record, if the dataset or a window fixes that
    seconds: float | None = None  # if a window fixes the length as a time instead


@dataclass(frozen=True)
class Field:
    """One named part of every record, as stored.

    Transforms move an `image` and a `mask` together, but a mask keeps its stored values. An
    `array` is passed on as it is, and `text` (str or bytes) arrives as a list.
    """

    name: str
    kind: Kind
    dtype: str
    shape: tuple[int, ...] | None = None  # images: (height, width, channels); None if it varies
    color: Color | None = None  # the channel order that an image's decoder gives, if it has one
    # A Role. Fingerprints hash the `repr` of fields, so it stays out of that.
    role: str | None = field(default=None, repr=False)
    on_request: bool = field(default=False, repr=False)  # served only if `fields` names it
    audio: AudioForm | None = field(default=None, repr=False)  # if it is decoded audio

    @property
    def is_ragged(self) -> bool:
        """Whether a batch has a list of its rows, even if they happen to be of one size."""
        return self.shape is None and (self.kind == "array" or self.role == PER_BOX)


def length_field_of(audio: str) -> str:
    """The name of the field that counts the samples of this one that are not padding."""
    return f"{audio}_length"
