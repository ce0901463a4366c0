"""The ops that change colours and sharpness.

Saved states replay their draws, so how those are used must never change.
"""

import itertools
import math
from typing import Any

import numpy as np

from dataserver.ops.base import Draws, Path
from dataserver.ops.instruction_op import InstructionOp, skip_unless
from dataserver_client import transforms as T
from dataserver_client.common.instructions import INSTRUCTION, Opcode, instructions
from dataserver_client.common.schema import Array, Indices


class ColorJitterOp(InstructionOp, runs=T.ColorJitter):
    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        names = ("brightness", "contrast", "saturation", "hue")
        spans = {name: span for name in names if (span := getattr(transform, name))}
        self.needs_colors = bool(spans.keys() - {"brightness"})
        self._opcodes = np.array([Opcode[name.upper()] for name in spans])
        self._least = np.array([least for least, _ in spans.values()])
        self._width = np.array([most - least for least, most in spans.values()])
        self._orders = np.array(list(itertools.permutations(range(len(spans)))))

    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        count = len(self._opcodes)
        if not count:
            return []
        drawn = draws.uniform(count + 1)
        # A draw belongs to a place in the order, whichever adjustment comes there.
        order = self._orders[(drawn[:, 0] * len(self._orders)).astype(np.intp)].T
        factors = self._least[order] + self._width[order] * drawn.T[1:]
        made = np.zeros(order.shape, INSTRUCTION)
        made["op"], made["size"], made["reals"][..., 0] = self._opcodes[order], sizes, factors
        made["ints"][..., 0] = factors * 255  # Only hue reads this.
        return list(made)


class GrayscaleOp(InstructionOp, runs=T.Grayscale):
    is_random = False
    needs_colors = True

    def __init__(self, transform: T.Grayscale, path: Path) -> None:
        super().__init__(transform, path)
        self.channels = transform.num_output_channels

    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        made = instructions(Opcode.GRAY, sizes)
        made["ints"][:, 0] = self.channels
        return [made]


class GaussianBlurOp(InstructionOp, runs=T.GaussianBlur):
    needs_bytes = False

    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        (least, most), (across, down) = self.transform.sigma, self.transform.kernel_size
        made = instructions(Opcode.GAUSSIAN_BLUR, sizes)
        made["ints"][:, :2] = across // 2, down // 2
        made["reals"][:, 0] = least + (most - least) * draws.uniform(1)[:, 0]
        return [made]


class _SometimesOp(InstructionOp):
    """Gives each row one fixed instruction, with the probability `p`."""

    _opcode: Opcode

    def _fill(self, made: Array) -> None:
        """Set the instructions' arguments."""

    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        made = instructions(self._opcode, sizes)
        self._fill(made)
        return [skip_unless(draws.uniform(1)[:, 0] < self.transform.p, made)]


class RandomGrayscaleOp(_SometimesOp, runs=T.RandomGrayscale):
    _opcode = Opcode.GRAY
    needs_colors = True


class SolarizeOp(_SometimesOp, runs=T.RandomSolarize):
    _opcode = Opcode.SOLARIZE

    def _fill(self, made: Array) -> None:
        made["ints"][:, 0] = min(math.ceil(self.transform.threshold), 256)


class PosterizeOp(_SometimesOp, runs=T.RandomPosterize):
    _opcode = Opcode.POSTERIZE

    def _fill(self, made: Array) -> None:
        made["ints"][:, 0] = self.transform.bits


class SharpnessOp(_SometimesOp, runs=T.RandomAdjustSharpness):
    _opcode = Opcode.SHARPNESS

    def _fill(self, made: Array) -> None:
        made["reals"][:, 0] = self.transform.sharpness_factor


class AutocontrastOp(_SometimesOp, runs=T.RandomAutocontrast):
    _opcode = Opcode.AUTOCONTRAST


class EqualizeOp(_SometimesOp, runs=T.RandomEqualize):
    _opcode = Opcode.EQUALIZE


class InvertOp(_SometimesOp, runs=T.RandomInvert):
    _opcode = Opcode.INVERT
