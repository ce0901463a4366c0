"""The op that drops the boxes that crops have ruined, with all that belongs to them."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.ops.base import Op, Path
from dataserver.ops.column_names import spellings_of, title_of, views_of
from dataserver.ops.coordinates import (
    canvas_of,
    find_coordinates,
    is_series,
    is_tv,
    plain_coordinates,
    put_objects,
    values_of,
)
from dataserver.ops.rows import RowBatch, images_of, sizes_of, whole_pixels
from dataserver.usercode.columns import as_array, is_tensor
from dataserver.usercode.traits import TENSOR
from dataserver_client import transforms as T
from dataserver_client.common.schema import COORDINATE_ROLES, PER_BOX, Array, Field, Kind
from dataserver_client.errors import BadRecordError, UsageError, unknown_name
from dataserver_client.usercode.nesting import LIST, TUPLE, place_of

_GETTER = "SanitizeBoundingBoxes's labels_getter"


def named_labels(transform: T.Transform) -> Sequence[str]:
    """The fields that a transform was told have a value for each box."""
    named = getattr(transform, "labels_getter", None)
    return named if isinstance(named, tuple) else ()


class SanitizeOp(Op, runs=T.SanitizeBoundingBoxes):
    """It reads only the size of an image, so it decodes none."""

    is_random = False
    is_cacheable = False
    drops_objects = has_kernel = True
    reads_all_fields = True  # The labels must be dropped even if the batch leaves the boxes out.

    def __init__(self, transform: T.SanitizeBoundingBoxes, path: Path) -> None:
        super().__init__(transform, path)
        self._keys, self._guesses = named_labels(transform), transform.labels_getter == "default"

    def output_field(self, field: Field) -> Field:
        is_label = self._guesses and "label" in field.name.lower()
        varies = field.role in COORDINATE_ROLES or field.name in self._keys or is_label
        return replace(field, shape=None) if varies and field.shape else super().output_field(field)

    def apply(self, params: None, rows: RowBatch) -> None:
        found = [name for name in find_coordinates(rows).typed if _holds(rows, name, "boxes")]
        if any(map(views_of, found)):
            raise UsageError("SanitizeBoundingBoxes cannot follow Views. Put it inside each view")
        if len(found) != 1:
            raise UsageError(
                f"SanitizeBoundingBoxes needs one field of boxes, but there are {len(found)}. Say "
                'which it is, as in kinds={"boxes": "boxes"}'
            )
        (boxes,) = found
        refuse_listed_masks(rows)
        valid, named = self._valid(rows, boxes), self._named(rows)
        labels = default_labels(rows) if self._guesses else []
        named += [name for name in rows.columns if rows.role_of(name) == PER_BOX]
        points = [name for name in rows.named("array") if _holds(rows, name, "keypoints")]
        for name in dict.fromkeys([boxes, *labels, *named, *points]):
            if rows.kinds[name] != "mask":
                _drop_objects(rows, name, valid, name in points and name not in named)
        for name in filter(rows.keeps, rows.named("mask")):
            if rows.role_of(name) != "class_mask":
                self._drop_masks(rows, name, valid, name in named)

    def _valid(self, rows: RowBatch, name: str) -> list[Array]:
        """For each row, which of its boxes stay."""
        side, area = self.transform.min_size, self.transform.min_area
        values = values_of(rows.columns[name])
        if values and is_tv(values[0], "BoundingBoxes"):
            from torchvision.transforms.v2.functional import sanitize_bounding_boxes

            return [sanitize_bounding_boxes(x, None, None, side, area)[1].numpy() for x in values]
        each = [boxes.reshape(-1, 4) for boxes in plain_coordinates(rows, name)]
        counts = list(map(len, each))
        corners = np.concatenate(each).reshape(-1, 2, 2)
        limits = np.repeat(sizes_of(rows.columns[canvas_of(rows, name)]), counts, axis=0)
        with np.errstate(invalid="ignore", over="ignore"):
            sides = corners[:, 1] - corners[:, 0]
            valid = (sides >= side).all(axis=1) & (sides[:, 0] * sides[:, 1] >= area)
        valid &= ((corners >= 0) & (corners <= limits[:, None])).all(axis=(1, 2))
        return np.split(valid, np.cumsum(counts)[:-1])

    def _named(self, rows: RowBatch) -> list[str]:
        others = [name for name in rows.columns if rows.kinds[name] != "image"]
        known = dict.fromkeys(key for name in others for key in spellings_of(name))
        for key in self._keys:
            if key not in known:
                raise UsageError(f"in {_GETTER}: {unknown_name('field', key, known)}")
        return [name for name in others if set(spellings_of(name)) & set(self._keys)]

    def _drop_masks(self, rows: RowBatch, name: str, valid: list[Array], is_named: bool) -> None:
        """A stack has one channel for each box. Any other mask belongs to the whole image."""
        masks, is_plural = [], "masks" in spellings_of(name)[-1].lower()
        each = zip(images_of(rows.columns[name]), rows.traits_of(name), valid, strict=True)
        for mask, traits, kept in each:
            pixels = whole_pixels(mask, rows.clock)
            count, is_tensor_stack = pixels.shape[2], traits.form == TENSOR and not traits.flat
            is_single = traits.mode or (count == 1 and (traits.flat or len(kept) != 1))
            is_stack = is_plural or (is_tensor_stack and count == len(kept))
            if is_named or (is_stack and not is_single):
                pixels = pixels[..., _fitting(kept, count, name)]
            elif count > 1 and self._guesses and not (traits.mode or is_tensor_stack):
                raise UsageError(
                    f"{title_of(name)} has {count} channels, so it may hold a mask for each box. "
                    f"Name the labels in {_GETTER}, and that field too if it does"
                )
            masks.append(ArrayImage(pixels))
        rows.columns[name] = masks


def per_box_fields(rows: RowBatch, names: Iterable[str]) -> list[str]:
    """The fields that a dataset says have one entry for each of its boxes."""
    roles = {name: rows.role_of(name) for name in names}
    own = (PER_BOX, "keypoints") if PER_BOX in roles.values() else ()
    return [name for name, role in roles.items() if role in own]


def drop_with_boxes(step: Any, before: Any, after: Any, names: Sequence[str]) -> Array | None:
    """Finish the work of torchvision's SanitizeBoundingBoxes, which drops only what it knows.

    `before` is the sample's boxes before the step, and `after` the sample that the step returned.
    This returns which boxes the step kept, if it is that transform and has dropped any.
    """
    from torchvision.transforms import v2

    if not isinstance(after, dict) or not is_tv(after.get("boxes"), "BoundingBoxes"):
        return None
    if not is_tv(before, "BoundingBoxes") or len(after["boxes"]) >= len(before):
        return None
    kept: Array | None = None
    if type(step) is v2.SanitizeBoundingBoxes:
        sanitize = v2.functional.sanitize_bounding_boxes
        kept = sanitize(before, None, None, step.min_size, step.min_area)[1].numpy()
    for name in (x for x in names if is_tensor(after.get(x)) and len(after[x]) == len(before)):
        if kept is None:
            raise BadRecordError(
                f"{type(step).__name__} drops boxes, but not their entries in {name!r}. Drop those "
                "too, or use SanitizeBoundingBoxes as a step of its own"
            )
        after[name] = _chosen(after[name], kept)
    return kept


def _holds(rows: RowBatch, name: str, role: str) -> bool:
    values, kind = values_of(rows.columns[name]), {"boxes": "BoundingBoxes"}.get(role, "KeyPoints")
    return rows.role_of(name) == role or bool(values and is_tv(values[0], kind))


def default_labels(rows: RowBatch) -> list[str]:
    """The columns that torchvision would take for the labels."""
    coordinates = find_coordinates(rows).typed
    series = [x for x in rows.named("array") if x not in coordinates and is_series(rows, x)]
    keys = {name: spellings_of(name)[-1].lower() for name in series}
    found = [x for x in series if keys[x] == "labels"] or [x for x in series if "label" in keys[x]]
    for key in () if found else _listed_keys(rows, "array", "label"):
        raise UsageError(
            f"SanitizeBoundingBoxes cannot drop labels from {key!r}, whose members are fields of "
            f"their own. Make it one array, or if it is not for the boxes, pass labels_getter=None"
        )
    if not found and any(rows.role_of(name) != PER_BOX for name in series):
        raise UsageError(
            "SanitizeBoundingBoxes cannot tell which field holds the labels. Name all that have a "
            f"value for each box, as in labels_getter={list(keys.values())}, or pass None"
        )
    return found


def refuse_listed_masks(rows: RowBatch) -> None:
    for key in _listed_keys(rows, "mask", "masks"):
        raise UsageError(
            f"SanitizeBoundingBoxes cannot drop masks from {key!r}, whose members are fields of "
            "their own. Stack them in one array, or if they are not for the boxes, use another key"
        )


def _listed_keys(rows: RowBatch, kind: Kind, word: str) -> list[str]:
    """The keys with `word` in them that hold a tuple or list with a column for each member."""
    names = filter(rows.keeps, rows.named(kind))
    listed = (x for x in names if place_of(x).links[-1].form.startswith((TUPLE, LIST)))
    return [key for name in listed if word in (key := spellings_of(name)[-1]).lower()]


def _drop_objects(rows: RowBatch, name: str, valid: list[Array], are_points: bool) -> None:
    column, results = rows.columns[name], []
    for value, kept in zip(values_of(column) or column, valid, strict=True):
        if are_points and np.ndim(value) < 3:  # These belong to the image, and to no box.
            results.append(value)
        elif isinstance(value, list | tuple):
            results.append([value[n] for n in np.flatnonzero(_fitting(kept, len(value), name))])
        elif as_array(value) is None or not value.ndim:
            raise UsageError(f"{title_of(name)} holds one value for each record, not for each box")
        else:
            is_one_box = value.ndim == 1 and rows.role_of(name) == "boxes"
            value = value.reshape(-1, 4) if is_one_box else value
            results.append(_chosen(value, _fitting(kept, len(value), name)))
    put_objects(rows, name, results)


def _chosen(value: Any, kept: Array) -> Any:
    if is_tv(value, "BoundingBoxes", "KeyPoints"):
        from torchvision import tv_tensors

        return tv_tensors.wrap(value[np.flatnonzero(kept)], like=value)
    return value[np.flatnonzero(kept)] if is_tensor(value) else value[kept]


def _fitting(kept: Array, count: int, name: str) -> Array:
    if count != len(kept):
        raise BadRecordError(
            f"it has {len(kept)} boxes, but {title_of(name)} is for {count} objects. If that field "
            f"does not belong to the boxes, name those that do in {_GETTER}"
        )
    return kept
