"""The op for v2's `ToDtype(torch.uint8)`. It leaves uint8 alone, so a file stays undecoded."""

from dataclasses import replace
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.ops.base import Op
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.ops.rows import RowBatch, images_of, whole_pixels
from dataserver.usercode.traits import TENSOR, Traits, as_input
from dataserver_client.common.schema import Field
from dataserver_client.transforms.to_uint8 import ToUint8


class ToUint8Op(Op, runs=ToUint8):
    is_random = False
    has_kernel = True

    def output_field(self, field: Field) -> Field:
        return replace(field, dtype="uint8") if field.kind == "image" else field

    def apply(self, params: None, rows: RowBatch) -> None:
        for name in rows.named("image"):
            column = rows.columns[name]
            if isinstance(column, DeviceImages | np.ndarray) and column.dtype == "uint8":
                continue
            if isinstance(column, DeviceImages):
                raise NeedsHost
            if all(map(has_bytes, images_of(column))):
                continue
            images, traits = list(images_of(column)), list(rows.traits_of(name))
            for row, image in enumerate(images):
                if not has_bytes(image):
                    images[row] = self._converted(whole_pixels(image, rows.clock))
                    traits[row] = Traits(TENSOR if traits[row].form == TENSOR else "")
            rows.columns[name] = images
            if name in rows.traits:
                rows.traits[name] = traits

    def _converted(self, pixels: Any) -> ArrayImage:
        from torchvision.transforms.v2.functional import to_dtype

        import torch

        planes = to_dtype(as_input(pixels, "tensor"), torch.uint8, self.transform.scale)
        return ArrayImage(planes.numpy().transpose(1, 2, 0))


def has_bytes(image: object) -> bool:
    """Whether an image is uint8, without decoding it. A file with no `dtype` is uint8."""
    while hasattr(image, "inner") and not hasattr(image, "dtype"):  # A wrapper keeps the dtype.
        image = image.inner
    return bool(getattr(getattr(image, "array", image), "dtype", "uint8") == "uint8")
