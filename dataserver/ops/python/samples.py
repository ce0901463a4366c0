"""Turns columns into the whole samples that a function is given, and its results into columns.

torchvision's v2 steps get samples of tv_tensors, so that all fields move together.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from dataserver.ops.audio import audio_names, column_samples
from dataserver.ops.column_names import refuse_bfloat16, spellings_of, title_of, views_of
from dataserver.ops.coordinates import as_coordinates, canvas_of, is_plain_array, is_tv, like
from dataserver.ops.images import put_values
from dataserver.ops.rows import RowBatch, images_of, sizes_of, whole_pixels
from dataserver.ops.sanitize import drop_with_boxes, per_box_fields
from dataserver.usercode import torchvision_steps
from dataserver.usercode.call import call_each
from dataserver.usercode.columns import Cells, Links, Stacked, is_tensor, leaves
from dataserver.usercode.traits import as_input
from dataserver_client.common.schema import COORDINATE_ROLES, PER_BOX, SPATIAL_KINDS, Array, Kind
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import (
    DICT,
    FIELDS,
    STORED,
    VIEWS,
    LeafPath,
    PathEntry,
    TreeSpec,
    name_of,
    place_of,
    tree_of,
)
from dataserver_client.usercode.pickles import label_of

# torch cannot flip or pad the wider unsigned types.
_SIGNED = {"uint16": np.int32, "uint32": np.int64, "uint64": np.int64}


def column_pixels(rows: RowBatch, name: str) -> list[Array]:
    refuse_bfloat16(name)
    return [whole_pixels(image, rows.clock) for image in images_of(rows.columns[name])]


def column_values(rows: RowBatch, name: str) -> Sequence[Any]:
    """A column's rows in the form that a function is given them."""
    column, kind = rows.columns[name], rows.kinds.get(name)
    if kind in SPATIAL_KINDS:
        flat = kind == "mask" and rows.role_of(name) != PER_BOX
        return [x[..., 0] if flat and x.shape[2] == 1 else x for x in column_pixels(rows, name)]
    if isinstance(column, Cells | Stacked):
        return column.values
    if name in audio_names(rows):
        return column_samples(rows, name)
    if isinstance(column, np.ndarray):
        native = column.ndim == 1 and column.dtype.name in ("int64", "float64", "bool")
        return column.tolist() if native else list(column)
    return column


def copied(value: Any) -> Any:
    """Copy a value, so that a function that changes its argument cannot change the dataset."""
    if type(value) is list:
        return list(map(copied, value))
    if type(value) is dict:
        return {key: copied(member) for key, member in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if is_tensor(value) else value


def put_samples(rows: RowBatch, tree: TreeSpec, samples: Sequence[Any]) -> None:
    """Replace all columns. `tree` is the form that the samples had before."""
    found = list(leaves(samples))
    if tree.form == STORED or tree.form.startswith(FIELDS):
        found = [(_as_fields(links), column) for links, column in found]
    kinds = {place_of(name).keys: rows.kinds[name] for name in rows.named(*SPATIAL_KINDS)}
    old_kinds: dict[Links, Kind] = {
        links: kinds[keys]
        for links, _ in found
        if (keys := tuple(link.key for link in links)) in kinds
    }
    rows.columns = {}
    put_values(rows, found, old_kinds)


def _as_fields(links: Links) -> Links:
    """A dict made from stored fields is still those fields, so the batch stays a named tuple."""
    first = links[0]
    if not first.form.startswith(DICT):
        return links
    return (PathEntry(FIELDS + first.form, first.number, str(first.key)), *links[1:])


def run_jointly(
    rows: RowBatch,
    steps: Sequence[Any],
    images: Mapping[str, Callable[[int], Any]],
    seeds: Callable[[tuple[int, ...]], list[int]],
) -> None:
    """`images` makes each image of a row. After Views, each view is a sample of its own."""
    names = list(rows.columns)
    for view in dict.fromkeys(map(views_of, images)):
        own = {_without_views(x): x for x in names if views_of(x) == view[: len(views_of(x))]}
        _SampleRunner(rows, own, images).run(steps, seeds(view), view)


def _without_views(name: str) -> str:
    links, mark = place_of(name)
    return name_of(LeafPath(tuple(link for link in links if not link.form.startswith(VIEWS)), mark))


class _SampleRunner:
    """Builds the samples of one view, runs steps on them, and stores what changed."""

    def __init__(
        self, rows: RowBatch, names: Mapping[str, str], images: Mapping[str, Callable[[int], Any]]
    ) -> None:
        self._rows, self._names, self._images = rows, names, images
        self._tree = tree_of(names)
        self._per_box = [spellings_of(name)[-1] for name in per_box_fields(rows, names)]
        self._values = {x: column_values(rows, x) for x in names.values() if x not in images}
        self._traits = {name: rows.traits_of(name) for name in rows.named("mask")}
        self._given: dict[str, list[Any]] = {name: [] for name in names.values()}
        self._canvases = {
            name: sizes_of(rows.columns[canvas_of(rows, name)])[:, ::-1].tolist()
            for name in self._values
            if rows.role_of(name) in COORDINATE_ROLES and is_plain_array(rows, name)
        }

    def run(self, steps: Sequence[Any], seeds: list[int], view: tuple[int, ...]) -> None:
        label = label_of(steps[0])
        if not self._tree.form.startswith(tuple("TNL")) and torchvision_steps.needs_several(
            steps[0]
        ):
            raise UsageError(
                f"{label} takes several arguments, but the sample is a dict. Make it take the "
                'whole sample, with T.Python(fn, input="sample")'
            )
        results = call_each(lambda row: self._apply(steps, row), seeds)
        found = list(leaves(results))
        names = {place_of(inner).keys: name for inner, name in self._names.items()}
        if list(names.keys() ^ {LeafPath(links).keys for links, _ in found}):
            if view:
                raise UsageError(f"{label} adds or drops fields, so it must come before Views")
            put_samples(self._rows, self._tree, results)
            return
        for links, values in found:
            name = names[LeafPath(links).keys]
            if self._is_unchanged(name, values):
                continue
            if views_of(name) != view:
                raise UsageError(
                    f"{label} changes {title_of(name)}, which all views share. Put it inside Views"
                )
            self._put(name, values)

    def _apply(self, steps: Sequence[Any], row: int) -> Any:
        from torch.utils._pytree import tree_flatten, tree_unflatten
        from torchvision import tv_tensors

        kinds: dict[int, Kind] = {}
        # A user's step may swap keypoints, and their visibilities would then stay behind.
        is_known = not torchvision_steps.opaque(steps)
        visibilities: dict[str, Array] = {}

        def leaf(inner: str) -> Any:
            name = self._names[inner]
            key = spellings_of(inner)[-1]
            if is_known and key in self._per_box and self._has_visibility(name, row):
                points = self._values[name][row]
                visibilities[key] = points[..., 2:]
                value = _as_tv_tensor(points[..., :2], "keypoints", self._canvases[name][row])
            else:
                value = self._input(name, row)
            self._given[name].append(value)
            kinds[id(value)] = self._rows.kinds[name]
            return value

        sample = self._tree.build(leaf, trusted=True)
        values, structure = tree_flatten(sample)
        classes = {"image": tv_tensors.Image, "mask": tv_tensors.Mask}
        wrappers = [classes.get(kinds.get(id(value), "array")) for value in values]
        for step in steps:
            # Transforms such as ToTensor return plain tensors, which the next one would ignore.
            values, now = tree_flatten(sample)
            if now == structure:
                sample = tree_unflatten(list(map(_wrapped, wrappers, values)), structure)
            several = torchvision_steps.is_v2(step) or torchvision_steps.needs_several(step)
            unpacks = several and type(sample) in (tuple, list) and len(sample) > 1
            boxes = sample.get("boxes") if self._per_box and isinstance(sample, dict) else None
            sample = step(*sample) if unpacks else step(sample)
            if boxes is not None:
                kept = drop_with_boxes(step, boxes, sample, self._per_box)
                if kept is not None:
                    visibilities = {key: own[kept] for key, own in visibilities.items()}
        for key, own in visibilities.items():
            sample[key] = _with_visibility(sample[key], own)
        return sample

    def _has_visibility(self, name: str, row: int) -> bool:
        is_points = name in self._canvases and self._rows.role_of(name) == "keypoints"
        return is_points and np.shape(self._values[name][row])[2:] == (3,)

    def _input(self, name: str, row: int) -> Any:
        if name in self._images:
            return self._images[name](row)
        value = self._values[name][row]
        if name in self._traits:
            is_stack = self._rows.role_of(name) == PER_BOX
            return _mask_tensor(value, self._traits[name][row].flat and not is_stack)
        if name in self._canvases:
            role, canvas = self._rows.role_of(name), self._canvases[name][row]
            return _as_tv_tensor(as_coordinates(value, role, title_of(name)), role, canvas)
        if _is_numbers(value):  # ToImage would mistake a NumPy array for an image.
            import torch

            return torch.from_numpy(value.astype(value.dtype.newbyteorder("=")))
        return copied(value)

    def _is_unchanged(self, name: str, values: Sequence[Any]) -> bool:
        if self._rows.kinds[name] in SPATIAL_KINDS:
            return False
        return all(map(_is_same, values, self._given[name], self._values[name]))

    def _put(self, name: str, values: Sequence[Any]) -> None:
        rows, links, order = self._rows, place_of(name).links, list(self._rows.columns)
        if name in self._traits:
            values = list(map(_narrowed, values, self._values[name]))
        if name in self._canvases:
            values = list(map(_unwrapped, values, self._values[name]))
        kind = rows.kinds[name]
        del rows.columns[name]
        put_values(rows, [(links, values)], {links: kind} if kind in SPATIAL_KINDS else {})
        # Built-in steps take their geometry from the first image.
        order[order.index(name)] = next(reversed(rows.columns))
        rows.columns = {each: rows.columns[each] for each in order}


def _wrapped(wrapper: Any, value: Any) -> Any:
    is_plain = is_tensor(value) and type(value).__name__ == "Tensor" and value.ndim > 1
    return wrapper(value) if wrapper and is_plain else value


def _as_tv_tensor(array: Array, role: str | None, canvas: list[int]) -> Any:
    from torchvision import tv_tensors

    if role == "boxes":
        return tv_tensors.BoundingBoxes(array.copy(), format="XYXY", canvas_size=tuple(canvas))
    if array.shape[-1] != 2:
        raise UsageError(
            "torchvision's transforms take only keypoints of two numbers. Use the built-in "
            "transforms, or keep the third number in a field of its own"
        )
    return tv_tensors.KeyPoints(array.copy(), canvas_size=tuple(canvas))


def _with_visibility(points: Any, visibility: Array) -> Array:
    if tuple(points.shape[:-1]) != visibility.shape[:-1]:
        raise UsageError(
            "a transform drops keypoints by themselves, so their visibilities no longer fit. Use "
            "SanitizeBoundingBoxes, which drops whole objects"
        )
    return np.concatenate([points.numpy(), visibility], axis=-1, dtype=visibility.dtype)


def _unwrapped(value: Any, original: Any) -> Any:
    """Undo `_as_tv_tensor`, unless a step has given the boxes another format."""
    is_corners = is_tv(value, "BoundingBoxes") and value.format.name == "XYXY"
    return like(value.numpy(), original) if is_corners or is_tv(value, "KeyPoints") else value


def _is_numbers(value: Any) -> bool:
    return type(value) is np.ndarray and value.dtype.kind in "biufc"


def _is_same(result: Any, given: Any, original: Any) -> bool:
    """Whether a transform returned its input unchanged. It may have changed it in place."""
    if result is not given:
        return False
    if is_tensor(result):
        import torch

        return not result._version or (is_tensor(original) and torch.equal(result, original))
    return not isinstance(result, list | dict) or repr(result) == repr(original)


def _mask_tensor(pixels: Array, flat: bool) -> Any:
    pixels = pixels[..., None] if pixels.ndim == 2 else pixels
    native = _SIGNED.get(pixels.dtype.name, pixels.dtype.name)
    planes = as_input(pixels.astype(native, copy=False), "tensor")
    return planes[0] if flat and len(planes) == 1 else planes


def _narrowed(mask: Any, original: Array) -> Any:
    """Convert a mask back to the unsigned type that it came in, unless a step gave it another."""
    import torch

    signed = _SIGNED.get(original.dtype.name)
    if signed and is_tensor(mask) and mask.dtype == getattr(torch, signed.__name__):
        return mask.to(getattr(torch, original.dtype.name))
    return mask
