"""The ops that compile to instructions, and the steps that run them on the host."""

import functools
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from dataserver import native
from dataserver.ops.base import Draws, Op, PixelOp
from dataserver.ops.column_names import title_of
from dataserver.ops.coordinates import find_coordinates
from dataserver.ops.deferred import DeviceImages
from dataserver.ops.originals import OriginalSteps
from dataserver.ops.rows import OutputRows, RowBatch, images_of, sizes_of, whole_pixels
from dataserver.usercode.traits import NATIVE_MODES, Traits, as_pil, pixels_of_pil, traits_of
from dataserver_client.common.augmenting import MIXES_CHANNELS, unpacked
from dataserver_client.common.instructions import Opcode
from dataserver_client.common.schema import Array, Indices
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.usercode.nesting import BFLOAT16

# What the kernels need as scratch memory for each pixel, by opcode.
_SCRATCH_BYTES = np.zeros(max(Opcode) + 1, np.int64)
_SCRATCH_BYTES[[Opcode.GAUSSIAN_BLUR, Opcode.BOX_BLUR]] = 16, 4
_FLOAT = np.dtype(np.float32)


class InstructionOp(Op):
    """Changes images in ways that instructions describe, and keeps their sizes.

    A record's images get the same draws. Its other fields stay as they are.
    """

    gives_instructions = has_kernel = True
    needs_bytes = True  # whether it takes only images of uint8
    needs_colors = False  # whether it must know which channels are red, green and blue
    mover = ""  # the name of an op inside that moves pixels, which masks and boxes cannot follow
    channels = 0  # the result's number of channels, if it differs from the input's
    per_channel: tuple[str, int] = ("", 1)  # the name and length of a per-channel argument

    @abstractmethod
    def sample_params(self, draws: Draws, sizes: Indices) -> list[Array]:
        """Arrays that each hold one instruction for every row, in the order that they run."""

    def apply(self, params: list[Array], rows: RowBatch) -> None:
        for name in rows.named("image"):
            _run_column([self], _stacked(params, len(rows.records), rows), rows, name)

    def run(self, rows: RowBatch, draws: Draws) -> None:
        FusedInstructions([self]).run(rows, draws)

    def check_image(self, dtype: np.dtype[Any], channels: int, rows: RowBatch) -> None:
        """Raises UsageError if the op cannot take such an image. The draws must not matter."""
        if self.needs_bytes and dtype != np.uint8:
            raise UsageError(
                f"{self.name} needs images of uint8, not of {dtype}. Put it before Normalize, "
                "or convert the images first"
            )
        if self.needs_colors and channels not in (1, 3):
            raise UsageError(
                f"{self.name} needs images of 1 or 3 channels, not of {channels}. If the last "
                'one is alpha, set color="rgb"'
            )
        if self.needs_colors and channels == 3 and rows.bgr is None:
            raise UsageError(
                f"{self.name} cannot take a record with both RGB and BGR images. Set the "
                "Loader's color"
            )
        argument, count = self.per_channel
        if count not in (1, channels):
            raise UsageError(f"{self.name}'s {argument} has {count} values for {channels} channels")


class FusedInstructions:
    """Takes each image through all the ops' instructions while it is in the CPU's cache."""

    def __init__(self, ops: Sequence[Any]) -> None:
        self.ops: Sequence[InstructionOp] = ops
        self._mover = next((op.mover for op in ops if op.mover), "")
        self._originals = OriginalSteps(ops, FusedInstructions)

    def run(self, rows: RowBatch, draws: Draws) -> None:
        if self._originals.ran(rows, draws):
            return
        for name, program in self.programs(rows, draws).items():
            _run_column(self.ops, program, rows, name)

    def programs(self, rows: RowBatch, draws: Draws) -> dict[str, Array]:
        """The instructions for each column of images, with the shape (steps, rows)."""
        sizes = {name: sizes_of(rows.columns[name]) for name in rows.named("image")}
        if self._mover:
            _refuse_followers(self._mover, rows, sizes)
        programs = {}
        for name, own in sizes.items():
            arrays = [each for op in self.ops for each in op.sample_params(draws.of(op), own)]
            programs[name] = _stacked(arrays, len(own), rows)
        return programs


class ErasingInPlace(NamedTuple):
    """Runs an op that makes new images, such as Normalize, and erases in those without a copy."""

    first: PixelOp
    erasing: FusedInstructions

    def run(self, rows: RowBatch, draws: Draws) -> None:
        self.first.run(rows, draws)
        bfloat16 = self.first.dtype == BFLOAT16
        for name, program in self.erasing.programs(rows, draws).items():
            column: Any = rows.columns[name]
            if isinstance(column, DeviceImages):
                rows.columns[name] = _recorded(self.erasing.ops, program, column, rows)
                continue
            images = column if isinstance(column, np.ndarray) else [x.array for x in column]
            for pixels in images[:1] if images is column else images:
                for op in self.erasing.ops:
                    op.check_image(_FLOAT if bfloat16 else pixels.dtype, pixels.shape[2], rows)
            for step, row in zip(*program["op"].nonzero(), strict=True):
                native.erase(images[row], program[step, row], bfloat16)


def skip_unless(chosen: Array, made: Array) -> Array:
    """Change `made` in place, so that the rows that are not chosen are skipped."""
    made["op"] *= chosen
    return made


def _stacked(arrays: Sequence[Array], count: int, rows: RowBatch) -> Array:
    # NumPy's own functions take far longer to join structured arrays.
    program = unpacked([array.tobytes() for array in arrays]).reshape(len(arrays), count)
    if rows.bgr:
        program["ints"][np.isin(program["op"], MIXES_CHANNELS), 1] = 1
    return program


def _refuse_followers(step: str, rows: RowBatch, sizes: dict[str, Indices]) -> None:
    names = rows.named("mask")
    titles: list[str] = []
    if rows.outside or rows.has_arrays():
        found = find_coordinates(rows)
        names, titles = [*names, *found.typed], found.plain
    for title in (*(title_of(name) for name in names if rows.keeps(name)), *titles):
        raise UsageError(
            f"{step} may move the image, but cannot move {title}. Use RandomAffine and the colour "
            "transforms instead, or leave that field out of `fields`"
        )
    kept = [name for name in sizes if rows.keeps(name)]
    for name in kept[1:]:
        if not np.array_equal(sizes[name], sizes[kept[0]]):
            raise BadRecordError(
                f"{step} cannot move {title_of(kept[0])} and {title_of(name)} together, because "
                "their sizes differ. Put a Resize before it"
            )


def _checked_channels(ops: Sequence[InstructionOp], pixels: Array, rows: RowBatch) -> int:
    """The number of channels that the ops leave. Raises UsageError if one cannot take the image."""
    channels: int = pixels.shape[-1]
    for op in ops:
        op.check_image(pixels.dtype, channels, rows)
        channels = op.channels or channels
    return channels


def _recorded(
    ops: Sequence[InstructionOp], program: Array, images: DeviceImages, rows: RowBatch
) -> Any:
    like = np.empty((0, images.channels), np.uint8 if images.dtype == "uint8" else _FLOAT)
    channels, areas = _checked_channels(ops, like, rows), images.sizes.prod(axis=1)
    for line, opcodes in zip(program, program["op"], strict=True):
        if opcodes.any():
            scratch_bytes = _SCRATCH_BYTES[opcodes] * areas
            images = images.then(line, channels=channels, scratch_bytes=scratch_bytes).rounded()
    return images


def _run_column(ops: Sequence[InstructionOp], program: Array, rows: RowBatch, name: str) -> None:
    column, traits = rows.columns[name], list(rows.traits.get(name, ()))
    is_native = [own.mode in NATIVE_MODES for own in traits]
    if isinstance(column, DeviceImages):
        rows.columns[name] = _recorded(ops, program, column, rows)
    elif isinstance(column, np.ndarray) and column.dtype == np.uint8 and all(is_native):
        shape = (*column.shape[:3], _checked_channels(ops, column, rows))
        rows.columns[name] = target = rows.allocate(name, shape, column.dtype)
        native.run_instructions(column, target, program)
    else:
        output = OutputRows(len(column), functools.partial(rows.allocate, name))
        for row, image in enumerate(images_of(column)):
            pixels = whole_pixels(image, rows.clock)
            if traits and not is_native[row]:
                pixels, traits[row] = _in_own_mode(ops, program[:, row], pixels, traits[row])
                output.next_row(pixels.shape, pixels.dtype)[...] = pixels
                continue
            shape = (*pixels.shape[:2], _checked_channels(ops, pixels, rows))
            target = output.next_row(shape, pixels.dtype)
            if pixels.dtype == np.uint8:
                native.run_instructions(pixels[None], target[None], program[:, row : row + 1])
            else:
                target[...] = functools.reduce(native.apply_to_array, program[:, row], pixels)
        rows.columns[name] = output.column()
    if channels := next((op.channels for op in reversed(ops) if op.channels), 0):
        traits = [x._replace(form="L" if channels == 1 else "RGB") if x.mode else x for x in traits]
    if traits:
        rows.traits[name] = traits


def _in_own_mode(
    ops: Sequence[InstructionOp], program: Array, pixels: Array, traits: Traits
) -> tuple[Array, Traits]:
    """Run the instructions with Pillow, which has its own rules for alpha, palettes and so on."""
    for instruction in program:
        try:
            if instruction["op"] in (Opcode.SKIP, Opcode.GAUSSIAN_BLUR, Opcode.ERASE):
                pixels = native.apply_to_array(pixels, instruction)
                continue
            image = native.apply_to_pil(as_pil(pixels, traits), instruction)
        except (OSError, ValueError, NotImplementedError) as error:
            raise BadRecordError(
                f"{' or '.join(op.name for op in ops)} cannot take an image of Pillow's mode "
                f'{traits.mode} ({error}). Set color="rgb", or convert it first'
            ) from None
        pixels, traits = pixels_of_pil(image), traits_of(image)
    return pixels, traits
