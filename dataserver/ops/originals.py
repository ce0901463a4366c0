"""Runs torchvision's own transform where the built-in that replaced it would give other pixels.

The built-ins give what torchvision gives for a PIL image. Only a worker can see that a dataset's
images are tensors instead, or arrays that the built-in does not take.
"""

import copy
import dataclasses
import importlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from dataserver.codecs.base import ArrayImage
from dataserver.ops.base import Draws, Op, Step, run_steps
from dataserver.ops.column_names import title_of
from dataserver.ops.deferred import DeviceImages, NeedsHost
from dataserver.ops.python.function import PythonOp
from dataserver.ops.rows import RowBatch
from dataserver.usercode.traits import MAX_CHANNELS, PLAIN, TENSOR, Traits
from dataserver_client import transforms as T
from dataserver_client.errors import UsageError
from dataserver_client.usercode.from_torchvision import FunctionChain
from dataserver_client.usercode.known_steps import COLORS, POLICIES
from dataserver_client.usercode.pickles import pickle_code
from dataserver_client.usercode.provenance import every_transform, is_from_v2, source_of

_TURNS = ("RandomRotation", "RandomAffine")


class OriginalSteps:
    """The fallback for some fused ops. `fused` makes the step that runs such ops natively."""

    def __init__(self, ops: Sequence[Op], fused: Callable[[Sequence[Op]], Step]) -> None:
        self._ops, self._fused = ops, fused
        self._may_differ = any(map(_has_original, every_transform([op.transform for op in ops])))
        self._steps: dict[str, list[Step]] = {}

    def ran(self, rows: RowBatch, draws: Draws) -> bool:
        """Run the ops and return True, if the images need torchvision's own transforms."""
        form = self._may_differ and self._form_needed(rows)
        if not form:
            return False
        if form not in self._steps:
            self._steps[form] = [self._step(op, form) for op in self._ops]
        run_steps(self._steps[form], rows, draws, rows.allocate)
        return True

    def _form_needed(self, rows: RowBatch) -> str:
        """Return the `input` of a T.Python for these images, or "" if the built-ins take them."""
        for name in rows.named("image"):
            column = rows.columns[name]
            if isinstance(column, DeviceImages):
                if self._form_of(np.empty((0, 0, column.channels), np.uint8), PLAIN):
                    raise NeedsHost
                continue
            forms = set(map(self._form_of, column, rows.traits_of(name)))
            if len(forms) > 1:
                raise UsageError(
                    f"{self._ops[0].name} is given {title_of(name)} in different types or with "
                    "different channels. Make the dataset convert all images in the same way"
                )
            if any(forms):
                return forms.pop()
        return ""

    def _form_of(self, image: Any, traits: Traits) -> str:
        pixels = image.array if isinstance(image, ArrayImage) else image
        if traits.form == TENSOR:
            return "tensor"
        if traits.mode or self._ops[0].is_geometric or not isinstance(pixels, np.ndarray):
            return ""
        if pixels.dtype != np.uint8 or pixels.shape[2] > MAX_CHANNELS:
            return "tensor"
        return "" if pixels.shape[2] in (1, 3) else "pil"

    def _step(self, op: Op, form: str) -> Step:
        if op.transform._nested:
            splitting = copy.copy(op)
            splitting.gives_instructions = False  # Each op inside then decides for itself.
            return splitting
        if not _has_original(op.transform):
            return self._fused([op])
        code = pickle_code(FunctionChain([_original(op.transform)]), op.name)
        return PythonOp(T.Python(code, form), op.path)


def _has_original(transform: T.Transform) -> bool:
    return bool(source_of(transform)) and type(transform).__name__ in (*COLORS, *POLICIES, *_TURNS)


def _original(transform: T.Transform) -> Any:
    version = ".v2" if is_from_v2(source_of(transform)) else ""
    library = importlib.import_module(f"torchvision.transforms{version}")
    arguments = {x.name: getattr(transform, x.name) for x in dataclasses.fields(transform)}
    arguments.pop("mask_fill", None)
    conversions: dict[str, Callable[[Any], Any]] = {
        "interpolation": library.InterpolationMode,
        "policy": library.AutoAugmentPolicy,
        "fill": lambda fill: fill[0] if len(fill) == 1 else list(fill),
    }
    given = {k: conversions.get(k, lambda x: x)(v) for k, v in arguments.items() if v is not None}
    return getattr(library, type(transform).__name__)(**given)
