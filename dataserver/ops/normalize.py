"""The ops that turn integer pixel values into floating-point values."""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver import native
from dataserver.ops.base import Op, Path, PixelOp
from dataserver.ops.column_names import BFLOAT16_LAST
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.ops.rows import RowBatch
from dataserver_client import transforms as T
from dataserver_client.common import normalize
from dataserver_client.common.instructions import Opcode
from dataserver_client.common.schema import Array, Field
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import BFLOAT16, OPENING, name_of, place_of

_table = functools.lru_cache(16)(normalize.table)


class NormalizeTableOp(PixelOp, runs=normalize.NormalizeTable):
    """Looks each pixel value up in a table."""

    is_random = False
    has_kernel = True
    is_cacheable = False  # Floats would take up to four times the room, to save one lookup.

    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self.dtype = transform.dtype

    def apply(self, params: None, rows: RowBatch) -> None:
        super().apply(params, rows)
        for name in rows.named("image") if rows.traits else ():
            rows.traits.pop(name, None)  # The values fit none of Pillow's modes any more.

    def apply_pixels(self, params: None, source: Array, target: Array, mode: str) -> None:
        if source.dtype != np.uint8:
            raise UsageError(f"{self.name} needs images of uint8, not of {source.dtype}")
        native.lookup(source, _table(self.transform, source.shape[3]), target)

    def record(self, params: None, images: DeviceImages) -> Any:
        if images.dtype != "uint8":
            raise NeedsHost
        return images.looked_up(_table(self.transform, images.channels), self.transform.dtype)


class NormalizeOp(NormalizeTableOp, runs=T.Normalize):
    """Uses a table for uint8, as the device does, and arithmetic for any other dtype."""

    runs_on_device = True

    def __init__(self, transform: T.Normalize, path: Path) -> None:
        super().__init__(transform, path)
        self.must_be_last = BFLOAT16_LAST if self.dtype == BFLOAT16 else ""

    def output_dtype(self, source: Array, mode: str) -> np.dtype[Any]:
        if self.source and source.dtype != np.uint8:  # torchvision may keep such a dtype.
            return _as_torchvision(source[:1, :1, :1], self.transform, self.source, mode).dtype
        return super().output_dtype(source, mode)

    def apply(self, params: None, rows: RowBatch) -> None:
        for name in rows.named("image") if self.dtype == BFLOAT16 else ():
            # The schema gives the dtype of a plain field. Other columns carry it in their name.
            if len(self.path) > 1 or OPENING in name:
                marked = name_of(place_of(name)._replace(mark=BFLOAT16))
                rows.columns[marked], rows.kinds[marked] = rows.columns.pop(name), "image"
        super().apply(params, rows)

    def apply_pixels(self, params: None, source: Array, target: Array, mode: str) -> None:
        if source.dtype == np.uint8:
            super().apply_pixels(params, source, target, mode)
        elif self.source:
            target[...] = _as_torchvision(source, self.transform, self.source, mode)
        else:
            target[...] = normalize.normalized(source, self.transform)

    def record(self, params: None, images: DeviceImages) -> Any:
        if images.dtype == "uint8" or self.source:
            return super().record(params, images)
        step = self.transform
        _table(step, images.channels)  # It checks the number of channels.
        pairs = np.empty((images.channels, 2), np.float32)
        pairs[:, 0], pairs[:, 1] = step.mean, step.std
        return images.then(Opcode.SUBTRACT_DIVIDE, dtype=step.dtype, constant=pairs).rounded()


def unscaled_notes(ops: Sequence[Op], schema: Sequence[Field]) -> list[str]:
    """Warn if Normalize's mean and std look meant for 0 to 1, but the pixels are not scaled."""
    images = [field for field in schema if field.kind == "image"]
    for op in itertools.takewhile(lambda op: op.keeps_columns, ops):
        step = op.transform
        scales = op.source and not any(name.endswith("ToTensor") for name in op.source)
        is_unscaled = isinstance(op, NormalizeOp) and not scales
        for field in images if is_unscaled and np.abs([*step.mean, *step.std]).max() <= 1 else ():
            if field.dtype != "uint8" and field.dtype.startswith(("uint", "int")):
                return [
                    f"Normalize divides only uint8 by 255, but {field.name} is {field.dtype}, so "
                    "its mean and std are taken in stored units. If they are meant for values "
                    "from 0 to 1, multiply both by the largest pixel value, such as 65535"
                ]
        images = list(map(op.output_field, images))
    return []


def _as_torchvision(values: Array, step: T.Normalize, source: Sequence[str], mode: str) -> Array:
    """Return what the torchvision transforms in `source` make of values that are not uint8."""
    values = values.astype(values.dtype.newbyteorder("="), copy=False)
    for version, _, name in (each.partition(".") for each in source):
        if name == "ToTensor":  # ToTensor scales only uint8.
            values = values.astype(np.int16) if mode == "I;16" else values
        elif name == "Normalize":
            values = _normalized(values, step)
        elif values.dtype.kind in "iu":
            largest, floats = np.iinfo(values.dtype.name).max, values.astype(np.float32)
            values = floats * np.float32(1 / largest) if version == "v2" else floats / largest
        else:
            values = values.astype(np.float32, copy=False)
    return values


def _normalized(values: Array, step: T.Normalize) -> Array:
    in_float32 = normalize.normalized(values, step)  # This also checks the channels.
    if values.dtype.name not in ("float16", "float64"):
        return in_float32
    mean, std = (np.array(x, values.dtype) for x in (step.mean, step.std))
    result: Any = (values - mean) / std
    return np.asarray(result)
