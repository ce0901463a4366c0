"""torchvision's RandAugment, TrivialAugmentWide and AutoAugment.

Their magnitudes are binned. So each instruction for an image of one size is made only once, and a
row picks from those. Saved states replay the draws, so how those are used must never change.
"""

import functools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver.ops.base import Draws, Path
from dataserver.ops.instruction_op import InstructionOp
from dataserver.ops.learnt_policies import POLICIES
from dataserver.ops.rotation import rotation
from dataserver_client import transforms as T
from dataserver_client.common.augmenting import affine_packed, packed, unpacked
from dataserver_client.common.instructions import Opcode
from dataserver_client.common.schema import Array, Indices
from dataserver_client.usercode.provenance import is_from_v2

_ENHANCERS = {
    "Brightness": Opcode.BRIGHTNESS,
    "Color": Opcode.SATURATION,
    "Contrast": Opcode.CONTRAST,
    "Sharpness": Opcode.SHARPNESS,
}
_PLAIN = {
    "Identity": Opcode.SKIP,
    "AutoContrast": Opcode.AUTOCONTRAST,
    "Equalize": Opcode.EQUALIZE,
    "Invert": Opcode.INVERT,
}
OPERATIONS = (
    *("Identity", "ShearX", "ShearY", "TranslateX", "TranslateY", "Rotate", *_ENHANCERS),
    *("Posterize", "Solarize", "AutoContrast", "Equalize"),
)
_REMEMBERED = 2048  # This many instructions are cached. TrivialAugmentWide has 868 per size.


class _PolicyOp(InstructionOp):
    needs_colors = True

    # These are the magnitudes of the last bin.
    _shear, _degrees, _change, _lost_bits = 0.3, 30.0, 0.9, 4

    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self.mover = self.name
        self.per_channel = "fill", len(transform.fill)
        self._bins = getattr(transform, "num_magnitude_bins", 10)
        self._instruction = functools.lru_cache(_REMEMBERED)(self.instruction)

    @abstractmethod
    def choices(self, draws: Draws) -> Sequence[Sequence[tuple[str, int, bool]]]:
        """For each step and row: an operation, its bin, and whether its magnitude is negated."""

    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        make, listed = self._instruction, sizes.tolist()
        return [
            unpacked([make(*chosen, *size) for chosen, size in zip(step, listed, strict=True)])
            for step in self.choices(draws)
        ]

    def instruction(self, name: str, level: int, negated: bool, width: int, height: int) -> bytes:
        size, sign = (width, height), -1 if negated else 1

        def up_to(most: float) -> float:
            return sign * _spaced(0, most, self._bins, level)

        if name in _PLAIN:
            return packed(_PLAIN[name], size)
        if name in _ENHANCERS:
            return packed(_ENHANCERS[name], size, reals=[1 + up_to(self._change)])
        matrix: Sequence[float]
        match name:
            case "Posterize":
                lost = np.float32(level) / np.float32((self._bins - 1) / self._lost_bits)
                bits = round(8 - lost) if is_from_v2(self.source) else 8 - round(lost)
                return packed(Opcode.POSTERIZE, size, [bits])
            case "Solarize":
                # The two versions round differently, which moves some thresholds by a level.
                top = 1 if is_from_v2(self.source) else 255
                threshold = 255 / top * _spaced(top, 0, self._bins, level)
                return packed(Opcode.SOLARIZE, size, [math.ceil(threshold)])
            case "ShearX":
                matrix = 1, up_to(self._shear), 0, 0, 1, 0
            case "ShearY":
                matrix = 1, 0, 0, up_to(self._shear), 1, 0
            case "TranslateX":
                matrix = 1, 0, -int(up_to(self._farthest(width))), 0, 1, 0
            case "TranslateY":
                matrix = 1, 0, 0, 0, 1, -int(up_to(self._farthest(height)))
            case _:
                if not level:
                    return packed(Opcode.SKIP, size)
                matrix, _ = rotation(up_to(self._degrees), size)
        return affine_packed(matrix, size, self.transform.interpolation, self.transform.fill)

    def _farthest(self, side: int) -> float:
        return 150 / 331 * side


class RandAugmentOp(_PolicyOp, runs=T.RandAugment):
    def choices(self, draws: Draws) -> Sequence[Sequence[tuple[str, int, bool]]]:
        drawn = draws.uniform(self.transform.num_ops).T * (2 * len(OPERATIONS))
        level, steps = self.transform.magnitude, drawn.astype(np.intp).tolist()
        return [[(OPERATIONS[n >> 1], level, n & 1) for n in step] for step in steps]


class TrivialAugmentOp(_PolicyOp, runs=T.TrivialAugmentWide):
    _shear, _degrees, _change, _lost_bits = 0.99, 135.0, 0.99, 6

    def choices(self, draws: Draws) -> Sequence[Sequence[tuple[str, int, bool]]]:
        drawn = (draws.uniform(2) * (2 * len(OPERATIONS), self._bins)).astype(np.intp).tolist()
        return [[(OPERATIONS[n >> 1], level, n & 1) for n, level in drawn]]

    def _farthest(self, side: int) -> float:
        return 32.0


class AutoAugmentOp(_PolicyOp, runs=T.AutoAugment):
    def __init__(self, transform: T.AutoAugment, path: Path) -> None:
        super().__init__(transform, path)
        self._pairs = [
            [(name, float(chance), int(level)) for name, chance, level in map(str.split, pair)]
            for pair in (x.split(",") for x in POLICIES[transform.policy].strip().splitlines())
        ]

    def choices(self, draws: Draws) -> Sequence[Sequence[tuple[str, int, bool]]]:
        steps: list[list[tuple[str, int, bool]]] = [[], []]
        for which, *drawn in draws.uniform(5).tolist():
            for n, (name, chance, level) in enumerate(self._pairs[int(which * len(self._pairs))]):
                steps[n].append(
                    (name if drawn[n] < chance else "Identity", level, drawn[2 + n] < 0.5)
                )
        return steps


def _spaced(first: float, last: float, count: int, index: int) -> float:
    """One value of `torch.linspace`, which works in float32 and from the nearer end."""
    start, end = np.float32(first), np.float32(last)
    step = float((end - start) / np.float32(count - 1))
    if index < count // 2:
        return float(np.float32(float(start) + step * index))
    return float(np.float32(float(end) - step * (count - 1 - index)))
