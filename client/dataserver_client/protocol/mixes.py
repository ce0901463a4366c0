"""How a worker tells a device what MixUp and CutMix have drawn for a batch."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.schema import Array
from dataserver_client.errors import ProtocolError

# Every row of this column has a line of float64 for each mix: its kind, its weight and its box.
MIXES = "\0mixes"
LINE = 6
_NONE, _BLEND, _PASTE = range(3)


class Mix(NamedTuple):
    """What one MixUp or CutMix does to one batch."""

    weight: float  # This weighs a row's own label and, if there is no box, its own pixels.
    box: tuple[int, int, int, int] | None = None  # left, top, right and bottom


def write_mixes(column: Array, mixes: Sequence[Mix]) -> None:
    column[...] = _NONE
    for number, (weight, box) in enumerate(mixes):
        column[:, number] = (_PASTE, weight, *box) if box else (_BLEND, weight, 0, 0, 0, 0)


def read_mixes(column: Any) -> list[Mix]:
    if not len(column):
        return []
    lines = np.asarray(column[0], np.float64)
    if lines.shape[1:] != (LINE,) or not np.isfinite(lines).all():
        raise ProtocolError("a batch's MixUp or CutMix parameters are malformed")
    return [
        Mix(weight, (int(left), int(top), int(right), int(bottom)) if kind == _PASTE else None)
        for kind, weight, left, top, right, bottom in lines.tolist()
        if kind != _NONE
    ]
