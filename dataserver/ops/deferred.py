"""A column of images that a device will make. Ops add instructions to it instead of running."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver_client.common.instructions import Opcode, instructions
from dataserver_client.common.schema import Array, Indices


class NeedsHost(Exception):
    """No kernel supports this op on these images, so the worker has to make the task's rows."""


@dataclass(frozen=True, eq=False)
class DeviceImages:
    """One image for each row: a decoded file, or the result of one instruction on `parent`.

    Several columns may share a parent, as views do. An instruction holds its row's size even if it
    is a SKIP. On the device, floats of any dtype are held as float32.
    """

    sizes: Indices
    channels: int
    dtype: str = "uint8"
    parent: "DeviceImages | None" = None
    instructions: Array | None = None
    # This is the kernel's constant data: one array for all rows, or one for each row.
    constant: Array | list[Array] | None = None
    # The instruction reads only this box of the parent. Its first two ints are then a corner.
    reads: Indices | None = None
    scratch_bytes: Indices | int = 0
    # A LOOK_UP also keeps its table in the result's dtype, so that it can fuse with the output.
    table: Array | None = None

    def __len__(self) -> int:
        return len(self.sizes)

    def then(self, recorded: Array | Opcode, **changes: Any) -> Any:
        """The column after one more instruction. `changes` are other fields of the result."""
        if isinstance(recorded, Opcode):
            recorded = instructions(recorded, self.sizes)
        form: dict[str, Any] = {"channels": self.channels, "dtype": self.dtype} | changes
        sizes = recorded["size"].astype(np.int64)
        return DeviceImages(sizes, parent=self, instructions=recorded, **form)

    def rounded(self) -> Any:
        """Round the result of float32 arithmetic to the values that the column's dtype holds."""
        return self.then(Opcode.ROUND_TO_HALF) if self.dtype == "float16" else self

    def looked_up(self, table: Array, dtype: str) -> Any:
        """`table` is (channels, 256), and holds bfloat16 as its bits."""
        is_bits = table.dtype == np.uint16
        floats = (table.astype(np.uint32) << 16).view(np.float32) if is_bits else table
        return self.then(
            Opcode.LOOK_UP, dtype=dtype, constant=floats.astype(np.float32), table=table
        )
