"""timm's RandAugment and AutoAugment, whose magnitudes are continuous and may be noisy.

Saved states replay their draws, so how those are used must never change.
"""

import bisect
import functools
import itertools
import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver import native
from dataserver.ops.base import Draws, Path
from dataserver.ops.instruction_op import InstructionOp
from dataserver.ops.rotation import rotation
from dataserver_client import transforms as T
from dataserver_client.common.augmenting import affine_packed, packed, unpacked
from dataserver_client.common.instructions import Opcode
from dataserver_client.common.schema import Array, Indices

Operation = tuple[str, float, float]  # a name, its probability and its magnitude

_DRAWS = 5  # for each step: the operation, whether it runs, its magnitude, its sign, its filter
_FULL_MAGNITUDE = 10
_QUANTILE_BITS = 12
_PLAIN = {"AutoContrast": Opcode.AUTOCONTRAST, "Equalize": Opcode.EQUALIZE, "Invert": Opcode.INVERT}
_ENHANCERS = {
    "Color": Opcode.SATURATION,
    "Contrast": Opcode.CONTRAST,
    "Brightness": Opcode.BRIGHTNESS,
    "Sharpness": Opcode.SHARPNESS,
}
_MOVING = ("Rotate", "Shear", "Translate")


class _TimmPolicyOp(InstructionOp):
    needs_colors = True

    def __init__(self, transform: Any, path: Path, ops: Sequence[Operation], steps: int) -> None:
        super().__init__(transform, path)
        self._steps = steps
        if any(name.startswith(_MOVING) for name, _, _ in ops):
            self.mover = self.name
            self.per_channel = "fill", len(transform.fill)

    @abstractmethod
    def _choose(self, drawn: list[float]) -> Sequence[Operation]:
        """One row's operations, from one draw for each step."""

    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        steps: list[list[bytes]] = [[] for _ in range(self._steps)]
        every = draws.uniform(_DRAWS * self._steps).tolist() if steps else []
        for drawn, size in zip(every, sizes.tolist(), strict=False):
            chosen, skip = self._choose(drawn[::_DRAWS]), packed(Opcode.SKIP, size)
            for n, step in enumerate(steps):
                runs, noise, sign, kernel = drawn[_DRAWS * n + 1 : _DRAWS * (n + 1)]
                if n < len(chosen) and runs < chosen[n][1]:
                    magnitude = self._magnitude(chosen[n][2], noise)
                    step.append(self.instruction(chosen[n][0], magnitude, size, sign, kernel))
                else:
                    step.append(skip)
        return list(map(unpacked, steps))

    def _magnitude(self, mean: float, drawn: float) -> float:
        spread: float = self.transform.magnitude_std
        if spread == math.inf:
            mean *= drawn
        elif spread:
            mean += spread * _normal_quantiles()[int(drawn * (1 << _QUANTILE_BITS))]
        return float(max(0.0, min(mean, self.transform.magnitude_max)))

    def instruction(
        self, name: str, magnitude: float, size: Sequence[int], sign: float, kernel: float
    ) -> bytes:
        """`sign` and `kernel` are random draws. GaussianBlurRand uses `sign` for its radius."""
        level = magnitude / _FULL_MAGNITUDE
        signed, kind = -level if sign > 0.5 else level, name.removesuffix("Increasing")
        if name in _PLAIN:
            return packed(_PLAIN[name], size)
        if kind in _ENHANCERS:
            factor = level * 1.8 + 0.1 if kind == name else max(0.1, 1 + signed * 0.9)
            return packed(_ENHANCERS[kind], size, reals=[factor])
        match name:
            case "Posterize" | "PosterizeIncreasing" | "PosterizeOriginal":
                bits = int(level * 4)
                bits = {"Posterize": bits, "PosterizeIncreasing": 4 - bits}.get(name, 4 + bits)
                return packed(Opcode.POSTERIZE if bits < 8 else Opcode.SKIP, size, [max(bits, 0)])
            case "Solarize" | "SolarizeIncreasing":
                threshold = min(256, int(level * 256))
                return packed(
                    Opcode.SOLARIZE, size, [threshold if kind == name else 256 - threshold]
                )
            case "SolarizeAdd":
                return packed(Opcode.SOLARIZE_ADD, size, [min(128, int(level * 110))])
            case "Desaturate":
                return packed(Opcode.SATURATION, size, reals=[1 - min(1, 0.5 + 0.5 * level)])
            case "GaussianBlur":
                return packed(Opcode.BOX_BLUR, size, reals=[min(2, 0.1 + 1.9 * level)])
            case "GaussianBlurRand":
                return packed(Opcode.BOX_BLUR, size, reals=[0.1 + (2 * min(1, level) - 0.1) * sign])
            case "Rotate" if not signed * 30 % 360:
                return packed(Opcode.SKIP, size)
        filters, fill = self.transform.interpolation, self.transform.fill
        matrix = self._matrix(name, signed, size)
        return affine_packed(matrix, size, filters[int(kernel * len(filters))], fill)

    def _matrix(self, name: str, signed: float, size: Sequence[int]) -> Sequence[float]:
        if name == "Rotate":
            return rotation(signed * 30, size)[0]
        matrix, axis = [1.0, 0.0, 0.0, 0.0, 1.0, 0.0], int("Y" in name)
        if name.startswith("Shear"):
            matrix[1 + 2 * axis] = signed * 0.3
        elif name.endswith("Rel"):
            matrix[2 + 3 * axis] = signed * self.transform.translate_pct * size[axis]
        else:
            matrix[2 + 3 * axis] = signed * self.transform.translate_const
        return matrix


class TimmRandAugmentOp(_TimmPolicyOp, runs=T.TimmRandAugment):
    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path, transform.ops, transform.num_layers)

    def _choose(self, drawn: list[float]) -> Sequence[Operation]:
        ops = self.transform.ops
        if self.transform.choice_weights is None:
            return [ops[int(each * len(ops))] for each in drawn]
        weights, chosen = list(self.transform.choice_weights), []
        for each in drawn:
            ends = list(itertools.accumulate(weights))
            index = bisect.bisect(ends, each * ends[-1], hi=ends.index(ends[-1]))
            weights[index] = 0
            chosen.append(ops[index])
        return chosen


class TimmAutoAugmentOp(_TimmPolicyOp, runs=T.TimmAutoAugment):
    def __init__(self, transform: Any, path: Path) -> None:
        ops = [op for each in transform.policy for op in each]
        super().__init__(transform, path, ops, max(map(len, transform.policy)))

    def _choose(self, drawn: list[float]) -> Sequence[Operation]:
        policy: Sequence[Sequence[Operation]] = self.transform.policy
        return policy[int(drawn[0] * len(policy))]


@functools.cache
def _normal_quantiles() -> list[float]:
    """Evenly likely values of a standard normal variable, which are the same on every CPU."""
    half = 1 << (_QUANTILE_BITS - 1)
    upper = native.normal_of((np.arange(half, dtype=np.uint32) * 2 + 1) << (24 - _QUANTILE_BITS))
    return [*(-upper).tolist(), *upper[::-1].tolist()]
