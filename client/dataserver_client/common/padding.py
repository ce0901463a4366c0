"""Defines ragged="pad" for client and daemon: the fields, their fill, and their size columns."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from dataserver_client.common.bfloat16 import to_bfloat16
from dataserver_client.common.schema import Array
from dataserver_client.errors import UsageError

SIZES = "\0sizes:"  # Before a padded column's name, this names the column of its rows' sizes.


@dataclass(frozen=True)
class RowPadding:
    """A field is named by any key or index on the way to it, as text. The innermost one counts."""

    fields: dict[str, bool] | None = None  # None means all whose size the dataset does not fix.
    value: tuple[Any, ...] = (0,)  # A fill is one number, or one for each channel of an image.
    values: dict[str, tuple[Any, ...]] = field(default_factory=dict)

    def pads(self, keys: Sequence[object], may_vary: bool) -> bool:
        return may_vary if self.fields is None else bool(_innermost(self.fields, keys))

    def fill(self, keys: Sequence[object], dtype: str, channels: int = 1) -> Array:
        """The fill for each channel. bfloat16 comes as its bits."""
        given = _innermost(self.values, keys) or self.value
        is_bits = dtype == "bfloat16"
        try:
            with np.errstate(over="raise", invalid="raise"):
                fill = np.array(given, np.float32 if is_bits else dtype)
            fits = fill.ndim == 1 and (fill.dtype.kind not in "biu" or (fill == given).all())
        except (ArithmeticError, TypeError, ValueError):
            fits = False
        if not fits or len(given) not in (1, channels):
            shown = given[0] if len(given) == 1 else given
            cause = f"takes a fill of length {channels}" if fits else f"holds {dtype}"
            raise UsageError(
                f"the field {keys[-1]!r} {cause}, and cannot be padded with {shown}. Give each "
                f"field its own fill, as in pad_value={{{keys[-1]!r}: 0}}"
            )
        if fill.dtype.kind in "SU":
            return np.zeros(1, dtype)
        return to_bfloat16(fill) if is_bits else fill


def _innermost(table: dict[str, Any], keys: Sequence[object]) -> Any:
    return next((table[key] for key in map(str, reversed(keys)) if key in table), None)
