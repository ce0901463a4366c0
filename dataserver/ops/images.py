"""Tells which of a user's values are images and masks, and turns them into columns.

Between transforms an image is always (height, width, channels). So built-in and Python transforms
can be mixed freely, and a batch has the loader's layout whichever kind ran last.
"""

import re
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.codecs.images import SMALL_PIXELS, check_memory
from dataserver.ops.coordinates import is_tv, is_typed, values_of
from dataserver.ops.rows import RowBatch, is_scaled, sizes_of
from dataserver.usercode.call import blaming_record
from dataserver.usercode.columns import (
    Cells,
    Links,
    Stacked,
    as_array,
    column_of,
    is_pil,
    is_tensor,
    mark_of,
)
from dataserver.usercode.opened_images import opened_image
from dataserver.usercode.traits import MAX_CHANNELS, Traits, pixels_of_pil, traits_of
from dataserver_client.common.schema import Array, Column, Kind
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import LeafPath, disagreement, name_of, place_of

_MASK_NAME = re.compile("mask|label|seg|annotation", re.IGNORECASE)
_SURE_MASK_NAME = re.compile("mask|seg", re.IGNORECASE)
_TARGET_NAME = re.compile("label|annotation|target|^gt$|^y$", re.IGNORECASE)
_TEXT_NAME = re.compile("attention|attn|padding|token|text", re.IGNORECASE)
_DECLARED: dict[str | None, Kind] = {"image": "image", "mask": "mask", "class_mask": "mask"}
_MASK_MODES = ("1", "P", "I")
_DIRECT_MODES = ("L", "RGB", "RGBA", "I", "I;16", "F")
_LEAST_MASK_SIDE = 8  # A narrower array is more likely a table, such as one of boxes.
_COPY_BYTES = 7  # per pixel, for the copies that Pillow makes on the way to an array


def put_values(
    rows: RowBatch, leaves: Sequence[tuple[Links, Sequence[Any]]], old_kinds: Mapping[Links, Kind]
) -> None:
    """Add a column for each leaf. An array is an image or mask only if that field was before."""
    first: Sequence[Any] | None = None
    for links, values in leaves:
        kind, column = old_kinds.get(links), None
        if kind and all(_can_be(x, kind) for x in values) and len(set(map(mark_of, values))) == 1:
            place = LeafPath(links, mark_of(values[0]))
            column, traits = _image_column(values, kind, False)
        elif any(map(is_pil, values)):
            kind = _kind_of_pil(links, values, first)
            if rows.roles:
                kind = _DECLARED.get(rows.role_of(name_of(LeafPath(links))), kind)
            place = LeafPath(links, kind)
            column, traits = _image_column(values, kind, not rows.keeps_modes)
            first = first or values
        if column is None or kind is None:
            kind, (place, column) = "array", column_of(links, values)
        name = name_of(place)
        rows.columns[name], rows.kinds[name] = column, kind
        if kind == "array":
            rows.traits.pop(name, None)
        else:
            rows.traits[name] = traits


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


def _can_be(value: Any, kind: Kind) -> bool:
    if is_pil(value):
        return True
    array = as_array(value)
    if array is None or array.ndim not in (2, 3):
        return False
    sides = array.shape[-2:] if is_tensor(value) else array.shape[:2]
    if not array.size and not (kind == "mask" and all(sides)):  # A stack may be for no object.
        return False
    return array.dtype.kind in "biuf" and (is_tensor(value) or not _is_planar(array))


def _is_planar(array: Array) -> bool:
    return array.ndim == 3 and array.shape[0] <= MAX_CHANNELS < array.shape[2]


def _image_column(values: Sequence[Any], kind: Kind, to_rgb: bool) -> tuple[Column, list[Traits]]:
    """With `to_rgb`, images in modes such as "P" or "CMYK" become RGB, and mode "1" grey."""
    with blaming_record():  # Pillow decodes a file only now.
        for value in values:
            if is_pil(value) and getattr(value, "tile", None):
                _check_header(value)
        if kind == "image" and to_rgb:
            values = [
                x if x.mode in _DIRECT_MODES else x.convert("L" if x.mode == "1" else "RGB")
                for x in values
            ]
        pairs = [opened_image(x) or (ArrayImage(_pixels(x, kind)), traits_of(x)) for x in values]
        return [image for image, _ in pairs], [traits for _, traits in pairs]


def _check_header(image: Any) -> None:
    if image.width * image.height > SMALL_PIXELS:
        from dataserver.codecs.pillow import decoding_bytes

        check_memory(image.size, decoding_bytes(image) + _COPY_BYTES)


def _pixels(value: Any, kind: Kind = "mask") -> Array:
    if is_pil(value):
        pixels = pixels_of_pil(value)
        return (pixels != 0).view(np.uint8) if kind == "mask" and value.mode == "1" else pixels
    array = as_array(value)
    assert array is not None
    planar = array.ndim == 3 and (is_tensor(value) or _is_planar(array))
    pixels = array.transpose(1, 2, 0) if planar else array
    return pixels[..., None] if pixels.ndim == 2 else pixels


def find_images(rows: RowBatch, transform: str) -> bool:
    """Turn arrays from Python into the images and masks they look like. True if any is a mask."""
    made = [name for name in rows.named("array") if isinstance(rows.columns[name], Cells | Stacked)]
    if not made:
        return False
    if not all(values_of(rows.columns[name]) for name in made):
        raise collated_already(transform)
    found = image_arrays(rows, needed=True)
    for name, (kind, column) in found.items():
        rows.traits[name] = list(map(traits_of, values_of(rows.columns[name])))
        rows.kinds[name], rows.columns[name] = kind, column
    if not rows.named("image"):
        raise UsageError(
            f"{transform} needs an image, but the samples hold no PIL image, no (height, width, "
            "channels) array and no (channels, height, width) tensor"
        )
    return any(kind == "mask" for kind, _ in found.values())


def image_arrays(rows: RowBatch, needed: bool) -> dict[str, tuple[Kind, Column]]:
    """The columns of arrays that are images or masks, including masks of the wrong size.

    Unless an image is `needed`, an array is the image only if it has the channels of one.
    """
    arrays = {
        name: values for name in rows.named("array") if (values := values_of(rows.columns[name]))
    }
    declared = {x: _DECLARED.get(role, "array") for x in arrays if (role := rows.role_of(x))}
    arrays = {name: x for name, x in arrays.items() if declared.get(name) != "array"}
    images = [rows.columns[name] for name in rows.named("image")]
    found: dict[str, tuple[Kind, Column]] = {}
    if not needed and not images and len(arrays) < 2:
        return found
    # The first row rules out most columns, so that their other rows need no check.
    arrays = {name: values for name, values in arrays.items() if _has_image_axes(values[0])}
    if not needed and not images and len(arrays) < 2:
        return found
    arrays = {name: x for name, x in arrays.items() if all(map(_has_image_axes, x))}
    if not images:
        whole = [name for name, values in arrays.items() if all(0 not in x.shape for x in values)]
        if not whole:
            return found
        unmasked = [x for x in whole if not is_tv(arrays[x][0], "Mask") and x not in declared]
        candidates = [x for x in whole if declared.get(x) == "image"] or unmasked or whole
        first = max(candidates, key=lambda x: (is_tv(arrays[x][0], "Image"), arrays[x][0].ndim))
        if not needed and not _has_colours(arrays[first][0]):
            return found
        images = [[ArrayImage(_pixels(value)) for value in arrays.pop(first)]]
        found[first] = "image", images[0]
    sizes = [(x, y) for x, y in sizes_of(images[0]).tolist()] if arrays else []
    for name, values in arrays.items():
        key, sample = place_of(name).keys[-1], values[0]
        said = declared.get(name)
        if said == "mask" or (not said and any(map(partial(_is_mask, key), values, sizes))):
            found[name] = "mask", list(map(_as_mask, values, sizes))
            continue
        if any(0 in value.shape for value in values):
            continue
        column = [ArrayImage(_pixels(value)) for value in values]
        if said or is_tv(sample, "Image"):
            found[name] = "image", column
        elif [image.size for image in column] == sizes:
            labels = sample.ndim == 2 or column[0].array.dtype.kind in "bi"
            named = _MASK_NAME.search(f"{key} {type(sample).__name__}")
            found[name] = "mask" if labels or named else "image", column
    return found


def _has_image_axes(value: Any) -> bool:
    if not (isinstance(value, np.ndarray) or is_tensor(value)) or value.ndim not in (2, 3):
        return False
    return 0 not in value.shape[-2:] and not is_typed(value) and as_array(value) is not None


def _has_colours(value: Any) -> bool:
    return bool(value.ndim == 3 and _pixels(value).shape[2] in (1, 3, MAX_CHANNELS))


def _as_mask(value: Any, size: tuple[int, int]) -> ArrayImage:
    """An array of three axes is a stack of masks if its last two are those of the image."""
    mask = ArrayImage(_pixels(value))
    if value.ndim == 3 and not is_tensor(value) and not is_scaled(mask.size, size):
        stack = ArrayImage(value.transpose(1, 2, 0))
        return stack if is_scaled(stack.size, size) else mask
    return mask


def _is_mask(key: object, value: Any, size: tuple[int, int]) -> bool:
    """Whether an array is meant as a mask of an image of this size, whatever its own size."""
    if is_tv(value, "Mask"):
        return True
    if is_tv(value, "Image") or _TEXT_NAME.search(str(key)):
        return False
    named = bool(_SURE_MASK_NAME.search(str(key)))
    is_target = value.ndim == 2 and (isinstance(key, int) or _TARGET_NAME.search(str(key)))
    if not named and not is_target:
        return False
    mask = _as_mask(value, size)
    if not named and mask.array.dtype.kind not in "biu":
        return False
    least = min(max(min(size) // 2, _LEAST_MASK_SIDE), 2 * _LEAST_MASK_SIDE)
    return min(mask.size) >= least or (named and mask.size in (size, size[::-1]))


def collated_already(transform: str) -> UsageError:
    return UsageError(
        f"{transform} cannot follow a collate_fn. Apply it in the dataset, or in the collate_fn"
    )
