"""Tells which of a user's values are images and masks, and converts them both ways.

Between steps an image is (height, width, channels), whatever it came as. So built-in and Python
steps mix freely, and a batch has the loader's layout whichever came last.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.transforms.calling import blaming_record
from dataserver.transforms.rendering import sizes_of
from dataserver.transforms.samples import (
    Cells,
    Links,
    Stacked,
    as_array,
    column_of,
    is_pil,
    is_tensor,
    mark_of,
)
from dataserver.transforms.steps import Rows
from dataserver_client.errors import UsageError
from dataserver_client.schema import Array, Column, Kind
from dataserver_client.usercode.nesting import Place, disagreement, name_of, place_of

_MAX_CHANNELS = 4
_MASK_NAME = re.compile("mask|label|seg|annotation", re.IGNORECASE)
_MASK_MODES = ("1", "P", "I")
_DIRECT_MODES = ("L", "RGB", "RGBA", "I", "I;16", "F")


def put_values(
    rows: Rows, leaves: Sequence[tuple[Links, Sequence[Any]]], were: Mapping[Links, Kind]
) -> None:
    """Add a column for each leaf. An array is a picture only where one of that kind `were`."""
    first: Sequence[Any] | None = None
    for links, values in leaves:
        kind, column = were.get(links), None
        if kind and all(map(_is_picture, values)) and len(set(map(mark_of, values))) == 1:
            place, column = Place(links, mark_of(values[0])), _pictures(values, kind, False)
        elif any(map(is_pil, values)):
            kind = _kind_of_pil(links, values, first)
            place, column = Place(links, kind), _pictures(values, kind, True)
            first = first or values
        if column is None or kind is None:
            kind, (place, column) = "array", column_of(links, values)
        name = name_of(place)
        rows.columns[name], rows.kinds[name] = column, kind


def _kind_of_pil(links: Links, values: Sequence[Any], first: Sequence[Any] | None) -> Kind:
    if not all(map(is_pil, values)):
        raise disagreement(links)
    if first is None:
        return "image"
    if _MASK_NAME.search(str(links[-1].key)):
        return "mask"
    masks = {
        image.mode in _MASK_MODES or (image.mode == "L" and other.mode != "L")
        for image, other in zip(values, first, strict=True)
    }
    if len(masks) > 1:
        raise disagreement(links)
    return "mask" if masks.pop() else "image"


def _is_picture(value: Any) -> bool:
    if is_pil(value):
        return True
    array = as_array(value)
    if array is None or array.ndim not in (2, 3) or not array.size:
        return False
    return array.dtype.kind in "biuf" and (is_tensor(value) or not _is_planar(array))


def _is_planar(array: Array) -> bool:
    return array.ndim == 3 and array.shape[0] <= _MAX_CHANNELS < array.shape[2]


def _pictures(values: Sequence[Any], kind: Kind, as_stored: bool) -> Column:
    with blaming_record():  # Pillow decodes only now
        return [ArrayImage(_pixels(value, kind, as_stored)) for value in values]


def _pixels(value: Any, kind: Kind = "mask", as_stored: bool = False) -> Array:
    if is_pil(value):
        if kind == "image" and value.mode == "1":
            value = value.convert("L")
        elif kind == "image" and as_stored and value.mode not in _DIRECT_MODES:
            value = value.convert("RGB")
        pixels = np.asarray(value)
        pixels = pixels.astype(np.uint8) if value.mode == "1" else pixels
    else:
        array = as_array(value)
        assert array is not None
        planar = array.ndim == 3 and (is_tensor(value) or _is_planar(array))
        pixels = array.transpose(1, 2, 0) if planar else array
    return pixels[..., None] if pixels.ndim == 2 else pixels


def find_pictures(rows: Rows, transform: str) -> None:
    """Before a step that needs images, arrays from Python that look like them become them."""
    found = {
        name: column.values
        for name, column in rows.columns.items()
        if isinstance(column, Cells | Stacked) and rows.kinds[name] == "array"
    }
    if not found:
        return
    if any(not values for values in found.values()):
        raise collated_already(transform)
    arrays = {
        name: [_pixels(value) for value in values]
        for name, values in found.items()
        if all(is_tensor(x) or isinstance(x, np.ndarray) for x in values)
        and all(as_array(x) is not None and x.ndim in (2, 3) and 0 not in x.shape for x in values)
    }
    images = rows.named("image")
    if images:
        sizes = sizes_of(rows.columns[images[0]]).tolist()
    elif arrays:
        first = max(arrays, key=lambda name: found[name][0].ndim)
        sizes, images = [[*pixels.shape[1::-1]] for pixels in arrays[first]], [first]
    else:
        raise UsageError(
            f"{transform} needs an image, but the samples hold no PIL image, no (height, width, "
            "channels) array and no (channels, height, width) tensor"
        )
    for name, column in arrays.items():
        if [[*pixels.shape[1::-1]] for pixels in column] == sizes:
            sample = found[name][0]
            labels = sample.ndim == 2 or column[0].dtype.kind in "bi"
            named = _MASK_NAME.search(f"{place_of(name).keys[-1]} {type(sample).__name__}")
            rows.kinds[name] = "mask" if name not in images and (labels or named) else "image"
            rows.columns[name] = list(map(ArrayImage, column))


def collated_already(transform: str) -> UsageError:
    return UsageError(
        f"{transform} cannot follow a collate_fn. Apply it in the dataset, or in the collate_fn"
    )


def as_input(pixels: Array, form: str) -> Any:
    """A copy, which the user's function may change."""
    if form == "pil":
        return _as_pil(pixels)
    if form == "tensor":
        import torch

        return torch.from_numpy(pixels.transpose(2, 0, 1).copy())
    return pixels.copy()


def check_for_pil(pixels: Array) -> None:
    channels = pixels.shape[2]
    known = ("uint8", "uint16", "int32", "float32") if channels == 1 else ("uint8",)
    if pixels.dtype.name not in known or channels > _MAX_CHANNELS:
        raise UsageError(
            f"Pillow has no images of {channels} channels of {pixels.dtype}. Wrap the function as "
            'T.Python(fn, input="numpy"), or with input="tensor"'
        )


def _as_pil(pixels: Array) -> Any:
    from PIL import Image

    channels = pixels.shape[2]
    if channels == 1:
        return Image.fromarray(pixels[..., 0].copy())
    if pixels.strides[2] > pixels.strides[1]:  # planar, which Pillow interleaves faster than NumPy
        bands = [Image.fromarray(pixels[..., channel]) for channel in range(channels)]
        return Image.merge({2: "LA", 3: "RGB", 4: "RGBA"}[channels], bands)
    return Image.fromarray(pixels if channels == 3 else pixels.copy())
