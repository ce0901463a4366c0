"""A column whose pixels a device will make. Ops record instructions on it in place of running."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from dataserver_client.common.instructions import Opcode, instructions
from dataserver_client.common.schema import Array, Indices


class NeedsHost(Exception):
    """No kernel does this to such images, so the worker makes the task's rows itself."""


@dataclass(frozen=True, eq=False)
class DeviceImages:
    """One image for each row: a file as decoded, or what one instruction makes of `parent`'s.

    Several may have one parent, as views do. An instruction gives its row's size even if it is a
    SKIP. On the device, floats of any dtype are held as float32.
    """

    sizes: Indices
    channels: int
    dtype: str = "uint8"
    parent: "DeviceImages | None" = None
    instructions: Array | None = None
    # What the kernel finds as its constant: one array for all rows, or one for each.
    constant: Array | list[Array] | None = None
    # The box that it reads of its parent, if not all. Its first two ints are then a corner.
    reads: Indices | None = None
    scratch_bytes: Indices | int = 0
    # Of a LOOK_UP, the table in the result's own dtype, so that it can be fused with the output.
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
        """Call it after arithmetic in float32, to get the values that its dtype would hold."""
        return self.then(Opcode.ROUND_TO_HALF) if self.dtype == "float16" else self

    def looked_up(self, table: Array, dtype: str) -> Any:
        """`table` is (channels, 256), and holds bfloat16 as its bits."""
        is_bits = table.dtype == np.uint16
        floats = (table.astype(np.uint32) << 16).view(np.float32) if is_bits else table
        return self.then(
            Opcode.LOOK_UP, dtype=dtype, constant=floats.astype(np.float32), table=table
        )
