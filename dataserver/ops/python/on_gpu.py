"""Finds which of the images that a Python dataset gave can be left to a GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from dataserver.ops.base import Draws
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.ops.rows import RowBatch, images_of
from dataserver.ops.to_uint8 import has_bytes
from dataserver.usercode.traits import ARRAY

# The kernels know nothing of palettes, alpha, or torch's arithmetic for tensors.
_KERNELS_FORMS = ("", "L", "RGB", ARRAY)


def images_for_gpu(rows: RowBatch) -> list[str]:
    """The columns of 8-bit images that the batch keeps. Any others stay on the host."""
    return [
        name
        for name in rows.named("image")
        if rows.keeps(name) and all(map(has_bytes, images_of(rows.columns[name])))
    ]


class FormCheck(NamedTuple):
    """A first step that sends a task to the host if the kernels do not support its image modes."""

    names: Sequence[str]

    def run(self, rows: RowBatch, draws: Draws) -> None:
        for name in self.names:
            is_plain = all(x.form in _KERNELS_FORMS for x in rows.traits.get(name, ()))
            if not is_plain and isinstance(rows.columns[name], DeviceImages):
                raise NeedsHost
