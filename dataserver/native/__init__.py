"""The hottest loops, in C where the extension is built and in Python otherwise.

Both give the same bytes. Arguments that do not fit together raise ValueError. A source and its
target must not overlap.
"""

from dataserver.native.blending import blend_row
from dataserver.native.crops import cut
from dataserver.native.draws import uniforms
from dataserver.native.extension import MODE
from dataserver.native.fallback import apply_to_array, apply_to_pil
from dataserver.native.interpreter import affine, affine_instructions, run_instructions
from dataserver.native.jpeg import jpeg_marks, jpeg_pack, jpeg_packed_size, jpeg_splice
from dataserver.native.levels import lookup, subtract_scale
from dataserver.native.noise import erase, normal_of
from dataserver.native.reads import gather, gather_files, read_files, stat_files
from dataserver.native.resampler import resize, resize_batch

__all__ = [
    "MODE",
    "affine",
    "affine_instructions",
    "apply_to_array",
    "apply_to_pil",
    "blend_row",
    "cut",
    "erase",
    "gather",
    "gather_files",
    "jpeg_marks",
    "jpeg_pack",
    "jpeg_packed_size",
    "jpeg_splice",
    "lookup",
    "normal_of",
    "read_files",
    "resize",
    "resize_batch",
    "run_instructions",
    "stat_files",
    "subtract_scale",
    "uniforms",
]
