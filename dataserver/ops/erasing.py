"""The ops that overwrite random rectangles.

Saved states replay their draws, so how those are used must never change.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver.ops.base import Draws, Path
from dataserver.ops.crop_resize_flip import root_ratios
from dataserver.ops.instruction_op import InstructionOp
from dataserver.ops.rows import RowBatch
from dataserver_client import transforms as T
from dataserver_client.common.augmenting import ErasingMode, packed, unpacked
from dataserver_client.common.instructions import Opcode
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import UsageError

_ATTEMPTS = 10
_DRAWS = 4 + 2 * _ATTEMPTS  # for one rectangle: its corner, its noise, and each attempt's shape
_TIMM_MODES = {"const": ErasingMode.VALUES, "rand": ErasingMode.COLOR, "pixel": ErasingMode.NOISE}


class _ErasingOp(InstructionOp):
    needs_bytes = False
    only_erases = True

    _chance: float
    _counts = (1, 1)  # the least and most rectangles, which share the area
    _scale: Sequence[float]
    _ratio: Sequence[float]
    _mode: ErasingMode
    _values: Sequence[float] = (0.0,)

    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        fewest, most = self._counts
        drawn = draws.uniform(2 + most * _DRAWS)
        listed = sizes.tolist()
        made = [[packed(Opcode.SKIP, size) for size in listed] for _ in range(most)]
        # Most rows are not erased, and the first attempt usually fits. So a loop is faster than
        # computing all attempts as arrays, especially for a single row.
        for row in (drawn[:, 0] < self._chance).nonzero()[0].tolist():
            own, size = drawn[row].tolist(), listed[row]
            count = fewest + int(own[1] * (most - fewest + 1))
            for number in range(count):
                if found := self._rectangle(own[2 + number * _DRAWS :], size, count):
                    made[number][row] = found
        return list(map(unpacked, made))

    def _rectangle(self, drawn: list[float], size: list[int], count: int) -> bytes | None:
        """An instruction, or None if no attempt fitted."""
        (least, most), roots = self._scale, root_ratios(*self._ratio)
        for attempt in range(4, _DRAWS, 2):
            share = least + (most - least) * drawn[attempt]
            side = math.sqrt(size[0] * size[1] * share / count)
            root = roots.item(int(drawn[attempt + 1] * len(roots)))
            width, height = round(side / root), round(side * root)
            if width < size[0] and height < size[1]:
                left = int(drawn[0] * (size[0] - width + 1))
                top = int(drawn[1] * (size[1] - height + 1))
                keys = int(drawn[2] * (1 << 31)), int(drawn[3] * (1 << 31))
                ints = (left, top, width, height, self._mode, len(self._values), *keys)
                return packed(Opcode.ERASE, size, ints, self._values)
        return None


class RandomErasingOp(_ErasingOp, runs=T.RandomErasing):
    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self._chance, self._scale, self._ratio = transform.p, transform.scale, transform.ratio
        self._mode = ErasingMode.NOISE if transform.value == "random" else ErasingMode.VALUES
        if self._mode == ErasingMode.VALUES:
            self._values, self.per_channel = transform.value, ("value", len(transform.value))

    def check_image(self, dtype: np.dtype[Any], channels: int, rows: RowBatch) -> None:
        super().check_image(dtype, channels, rows)
        if dtype.kind in "iu" and any(self._values):
            limits = np.iinfo(dtype.name)
            if not all(limits.min <= int(value) <= limits.max for value in self._values):
                raise UsageError(
                    f"RandomErasing's value {self._values} is outside the range of {dtype}. If it "
                    "is meant for normalised images, put RandomErasing after Normalize"
                )


class TimmErasingOp(_ErasingOp, runs=T.TimmRandomErasing):
    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self._chance, self._mode = transform.probability, _TIMM_MODES[transform.mode]
        self._counts = transform.min_count, transform.max_count
        self._scale = transform.min_area, transform.max_area
        self._ratio = sorted((transform.min_aspect, transform.max_aspect))
