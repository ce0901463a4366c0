"""The kernels' CUDA C++ sources, which NVRTC compiles for a GPU and a C++ compiler for the host."""

import functools
from importlib import resources
from typing import NamedTuple

# A fused multiply-add would round differently from the CPU route.
NVRTC_OPTIONS = ("--fmad=false", "--std=c++17")

# The files of each module, in order. They are joined, because a compiler's cache that is keyed by
# the source would not notice a change in an included file.
MODULES = {
    "look_up": ("look_up.cu",),
    "delay": ("delay.cu",),
    "decode": (
        "instruction.h",
        "augment_pixel.h",
        "packet.h",
        "common.cu",
        "huffman.cu",
        "reconstruct.cu",
        "picture.cu",
        "geometry.cu",
        "colors.cu",
        "filters.cu",
        "affine.cu",
        "interpreter.cu",
    ),
    "finishing": ("instruction.h", "packet.h", "common.cu", "picture.cu", "finishing.cu"),
}


class Kernel(NamedTuple):
    """All of a kernel's parameters are 64 bits wide."""

    module: str
    name: str
    threads: int


# By the size of the table's items.
LOOK_UP = {size: Kernel("look_up", f"look_up_{size}", 256) for size in (2, 4)}
DECODE = (
    Kernel("decode", "decode_huffman", 512),
    Kernel("decode", "reconstruct_pixels", 256),
    Kernel("decode", "run_instructions", 256),
)
DELAY = Kernel("delay", "delay", 1)
FILL_MARGINS = Kernel("finishing", "fill_margins", 256)
MIX_ROWS = Kernel("finishing", "mix_rows", 256)
KERNELS = (DELAY, FILL_MARGINS, MIX_ROWS, *LOOK_UP.values(), *DECODE)


def read(name: str) -> str:
    return f'#line 1 "{name}"\n' + resources.files(__name__).joinpath(name).read_text("utf-8")


@functools.cache
def source(module: str) -> str:
    return "".join(map(read, MODULES[module]))
