"""Decides whether a recipe's images are decoded by the workers or by the client's GPU."""

from collections.abc import Sequence
from typing import NamedTuple

from dataserver import native
from dataserver.datasets.base import Dataset
from dataserver.ops.compiler import CompiledOps
from dataserver.ops.gpu_route import PacketLimits
from dataserver_client.common.schema import Field
from dataserver_client.errors import UsageError
from dataserver_client.protocol import packets
from dataserver_client.protocol.messages import Recipe

# A file is an outlier if it is larger than both this and this many times the dataset's mean.
_USUAL_FILE_BYTES, _OUTLIER_FACTOR = 1 << 20, 8
_NO_EXTENSION = "the daemon's C extension is not built, so its workers decode every JPEG"


class DecodeRoute(NamedTuple):
    """The workers decode the images, unless the route has `limits`."""

    fields: tuple[str, ...] = ()
    limits: PacketLimits | None = None
    cpu_reason: str = ""
    notes: tuple[str, ...] = ()


def choose_route(
    recipe: Recipe,
    ops: CompiledOps,
    dataset: Dataset,
    schema: Sequence[Field],
    record_bytes: int,
) -> DecodeRoute:
    """Choose the route. Raise UsageError if decode="gpu" needs work that only the host can do."""
    if recipe.decode == "cpu":
        return DecodeRoute()
    insists = recipe.decode == "gpu"
    collates = "the dataset's collate_fn makes the batches" if dataset.collated else ""
    if reason := collates or _obstacle(recipe, ops):
        if insists:
            raise UsageError(
                f'decode="gpu" cannot be used, because {reason}. Change that, or pass '
                'decode="auto" or "cpu", which give the same batches from the CPU'
            )
        return DecodeRoute(cpu_reason=reason)
    # A dataset's own transform, such as Caffe's, turns its files' pixels into floats.
    makes_floats = dataset.compressed and bool(dataset.leading)
    fields = [x.name for x in schema if x.kind == "image" and (x.dtype == "uint8" or makes_floats)]
    fields = [name for name in fields if name in (recipe.fields or fields)]
    # Only a worker will see which images a Python dataset gives.
    is_python = any(op.runs_python for op in ops.leading)
    if is_python and not (insists or ops.host or ops.device):
        return DecodeRoute(cpu_reason="the dataset runs Python, and the loader has no transforms")
    if not fields and not is_python:
        reason = "the batches hold no 8-bit images"
        return DecodeRoute(
            cpu_reason=reason, notes=(f'decode="gpu" has no effect: {reason}',) * insists
        )
    if not insists and not dataset.compressed and not is_python:
        return DecodeRoute(cpu_reason="the images are stored as pixels")
    if not insists and native.MODE == "python":
        return DecodeRoute(cpu_reason=_NO_EXTENSION)
    quarter = recipe.decode_memory // 4
    largest_file = max(_USUAL_FILE_BYTES, _OUTLIER_FACTOR * record_bytes)
    # The quarter for one batch also holds its instructions, and the client's spare room.
    limits = PacketLimits(quarter, quarter // 2, largest_file)
    return DecodeRoute(tuple(fields), limits, notes=(_NO_EXTENSION,) * (native.MODE == "python"))


def _obstacle(recipe: Recipe, ops: CompiledOps) -> str:
    if recipe.packets != packets.VERSION or not recipe.ragged:
        return "the daemon and the client are of different releases"
    if ops.leading and recipe.color and not ops.runs_python:
        return "`color` is applied on the host, after the dataset's own transform"
    return ops.needs_host()
