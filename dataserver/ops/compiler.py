"""Decides where each transform runs and what may be cached, and fuses neighbouring ops."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from dataserver.codecs.clips import FRAME_NUMBERS
from dataserver.ops.base import Draws, Op, Path, PixelOp, Step
from dataserver.ops.column_names import refuse_bfloat16
from dataserver.ops.fused_geometry import FusedGeometry
from dataserver.ops.instruction_op import ErasingInPlace, FusedInstructions
from dataserver.ops.pairs import MaskSizeCheck, prepare_images
from dataserver.ops.rows import RowBatch
from dataserver_client.common.schema import SPATIAL_KINDS, Field
from dataserver_client.errors import UsageError
from dataserver_client.transforms import Transform, to_dict

# The path of a dataset's own ops starts with this, so that their draws differ from the loader's.
_LEADING = (1 << 32,)


class Placement(NamedTuple):
    name: str
    place: Literal["host", "device"]
    reason: str
    cacheable: bool = False


class HostSteps(NamedTuple):
    """`whole` gives the same bytes as `cached` followed by `uncached`."""

    leading: list[Step]
    cached: list[Step]
    uncached: list[Step]
    whole: list[Step]


class CompiledOps:
    """A loader's transforms as ops: first those that run on the host, then those on the device.

    `cached` is the start of `host` whose result the pixel cache may keep. `leading` holds the
    dataset's own ops, which run before all others. Neither split changes a byte of a batch.
    """

    def __init__(
        self,
        transforms: Sequence[Transform],
        schema: Sequence[Field],
        leading: Sequence[Transform] = (),
        on_device: bool = False,
    ) -> None:
        self._schema = schema
        self.leading, ops = ops_for(leading, _LEADING), ops_for(transforms)
        self._host_reasons = self._why_on_host(ops, on_device)
        self.host, self.device = ops[: len(self._host_reasons)], ops[len(self._host_reasons) :]
        cacheable = itertools.takewhile(lambda op: op.is_cacheable, self.host)
        self.cached = [] if leading else list(cacheable)
        self.is_random = any(op.is_random for op in (*self.leading, *ops))
        self.runs_python = any(op.runs_python for op in (*self.leading, *ops))
        roles = [field.role for field in schema]
        roles += [
            role for step in leading for role in (getattr(step, "kinds", None) or {}).values()
        ]
        self.has_clips = "video" in roles or FRAME_NUMBERS in roles
        self.reads_tags = any(op.reads_tags for op in ops) and not leading
        self.reads_all_fields = any(op.reads_all_fields for op in ops)
        # If this is true, the sizes of masks are checked after the first op instead of before it.
        self.may_resize_masks = any(op.may_resize_masks for op in ops[:1])

    def needs_host(self) -> str:
        """Return why these ops cannot all run on a GPU that decodes, or "" if they can."""
        if self.has_clips:
            return "video is decoded and transformed on the CPU"
        # A Python dataset runs in the worker, and its images reach the GPU after that.
        leading = [op for op in self.leading if not op.runs_python]
        reasons = (op.host_reason for op in (*leading, *self.host, *self.device))
        return next(filter(None, reasons), "")

    def _why_on_host(self, ops: Sequence[Op], on_device: bool) -> list[str]:
        """Return one reason for each op that stays on the host. Later ops go to the device."""
        images = [field for field in self._schema if field.kind == "image"]
        unknown = "the dataset's own transform" if self.leading else ""
        reasons = []
        for op in ops:
            if op.runs_python:
                reasons.append("it runs Python")
            elif not op.runs_on_device:
                reasons.append("it has no kernel for a device")
            elif not on_device:
                reasons.append("the loader has no device")
            elif unknown:
                reasons.append(f"its input comes from {unknown}, and is not known in advance")
            elif {field.dtype for field in images} != {"uint8"}:
                reasons.append("it is not given images of uint8")
            else:
                reasons.append("")
            images = list(map(op.output_field, images))
            unknown = unknown or ("" if op.keeps_columns else op.name)
        while reasons and not reasons[-1]:
            reasons.pop()
        return [reason or "a later transform runs on the host" for reason in reasons]

    def placements(self) -> list[Placement]:
        """Where each of the loader's transforms runs, and why."""
        hosted = enumerate(zip(self.host, self._host_reasons, strict=True))
        return [
            *(Placement(op.name, "host", why, n < len(self.cached)) for n, (op, why) in hosted),
            *(Placement(op.name, "device", "nothing later needs the host") for op in self.device),
        ]

    def output_field(self, field: Field) -> Field:
        """A field of the dataset, as the trainer gets it."""
        for op in (*self.host, *self.device):
            field = op.output_field(field)
        return field

    def cache_key(self) -> list[object]:
        """Return everything about these ops that affects the content of the pixel cache."""
        cached = [[to_dict(op.transform), op.source] for op in self.cached]
        return [cached, self.reads_tags, self.may_resize_masks]

    def host_steps(self) -> HostSteps:
        after_python = any(op.runs_python for op in self.leading)
        cached, uncached = fuse(self.cached), fuse(self.host[len(self.cached) :], after_python)
        if self.may_resize_masks:
            uncached[0] = MaskSizeCheck(uncached[0])
        # When a record's images differ in size, their geometry is rounded where a fused step ends.
        # So with several images, the steps must end at the same op with and without a cache.
        if not cached or sum(field.kind in SPATIAL_KINDS for field in self._schema) > 1:
            whole = [*cached, *uncached]
        else:
            whole = fuse(self.host)
        return HostSteps(fuse(self.leading), cached, uncached, whole)


def ops_for(transforms: Sequence[Transform], within: Path = ()) -> list[Op]:
    return [Op.of(transform, (*within, number)) for number, transform in enumerate(transforms)]


def fuse(ops: Sequence[Op], after_python: bool = False) -> list[Step]:
    """Return the steps that run these ops. Neighbouring geometric or instruction ops fuse."""
    for number, op in enumerate(ops):
        if op.must_be_last and not all(later.only_erases for later in ops[number + 1 :]):
            raise UsageError(op.must_be_last)
    steps: list[Step] = []
    kinds = itertools.groupby(ops, lambda op: (op.is_geometric, op.gives_instructions))
    for (is_geometric, gives_instructions), neighbours in kinds:
        members = list(neighbours)
        if gives_instructions:
            last = steps[-1] if steps else None
            if isinstance(last, PixelOp) and all(op.only_erases for op in members):
                steps[-1] = ErasingInPlace(last, FusedInstructions(members))
                continue
            steps += [_ImageCheck(members[0].name)] * after_python + [FusedInstructions(members)]
            continue
        for group in [members] if is_geometric else [[op] for op in members]:
            first = group[0]
            if after_python and first.needs_images:
                steps.append(_ImageCheck(first.name))
            steps.append(FusedGeometry(group) if is_geometric else first)
            after_python = after_python or not first.keeps_columns
    return steps


@dataclass(frozen=True)
class _ImageCheck:
    """Finds the images among the columns that Python or Views made, for the op that follows."""

    op_name: str

    def run(self, rows: RowBatch, draws: Draws) -> None:
        prepare_images(rows, self.op_name)
        for name in rows.named("image"):
            refuse_bfloat16(name)
