"""Checks a recipe against a dataset, and works out the program that makes its batches."""

import dataclasses
import hashlib
import pickle
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from dataserver import native
from dataserver.datasets.base import Dataset
from dataserver.datasets.classes import classes_of
from dataserver.datasets.notes import advice_on_fields, notes_of
from dataserver.engine.cache import CacheKey
from dataserver.engine.decode_route import choose_route
from dataserver.engine.worker.finish import Finisher
from dataserver.engine.worker.messages import RowSpecs
from dataserver.engine.worker.pipeline import Program
from dataserver.ops.audio_checks import AudioCheck, described_audio, image_transforms
from dataserver.ops.compiler import CompiledOps
from dataserver.ops.gpu_probes import probes
from dataserver.ops.mixing import BatchMixing
from dataserver.ops.normalize import unscaled_notes
from dataserver.ops.row_padding import BatchPadding
from dataserver.sources.base import Source, evenly_spaced
from dataserver_client.common.schema import COORDINATE_ROLES, SPATIAL_KINDS, Field
from dataserver_client.errors import AccessError, UsageError, unknown_name
from dataserver_client.protocol.messages import Opened, Recipe
from dataserver_client.protocol.serialization import pack
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms import Python, Transform, Views, from_dict, to_dict
from dataserver_client.transforms.mixing import split_off_mixing
from dataserver_client.usercode.nesting import BFLOAT16
from dataserver_client.usercode.provenance import restore_sources

_ALWAYS_THERE = (Field("record", "array", "int64", ()), Field("key", "text", "str"))
_SAMPLED_RECORDS = 64


@dataclass(frozen=True)
class CompiledRecipe:
    """All that the engine needs to serve one recipe on one dataset. It never changes."""

    key: str  # Recipes that give equal batches have equal keys.
    opened: Opened
    dataset: Dataset
    program: Program
    forms: RowSpecs | None  # It is None if the schema does not determine them.
    sends_keys: bool
    runs_python: bool
    pixels: CacheKey | None
    marks: CacheKey | None


def identity_of(dataset: Dataset, sources: Sequence[Source]) -> str:
    """Return an identifier that, unlike a fingerprint, two different datasets never share."""
    content = dataset.schema, dataset.decoder(), dataset.leading
    return _digest(dataset.fingerprint, [id(source) for source in sources], content)


def compile_recipe(
    name: str, dataset: Dataset, identity: str, spec: DatasetSpec, recipe: Recipe, trusted: bool
) -> CompiledRecipe:
    """Raises UsageError for a recipe that does not fit the dataset. No user code is run."""
    configured = tuple(map(from_dict, spec.transforms))
    transforms = configured or dataset.transforms
    if recipe.transforms is not None:
        configured, transforms = (), tuple(map(from_dict, recipe.transforms))
        restore_sources(transforms, recipe.sources)
        if not trusted and any(transform._runs_python for transform in transforms):
            raise AccessError(
                "a standalone daemon runs only the Python code that its config file names. Add "
                "the transform to the dataset's `transforms` in that file, or leave out server="
            )
    transforms, mixers = split_off_mixing(transforms)
    # Padding and mixing follow Normalize, so a client that runs Normalize must do them too.
    on_device = recipe.on_device and (recipe.finishes or not (mixers or recipe.padding))
    ops = CompiledOps(transforms, dataset.schema, dataset.leading, on_device)
    runs_python = ops.runs_python
    if ops.has_clips:
        _refuse_samples_in_views(transforms)
    fields = _fields(name, dataset, recipe.fields, runs_python)
    own = {field.name for field in dataset.schema}
    reads_all = runs_python or dataset.leading or ops.reads_all_fields
    needed = own & {field.name for field in fields}
    if reads_all:
        needed |= {field.name for field in dataset.schema if not field.on_request}
    if transforms and any(field.role in COORDINATE_ROLES for field in fields):
        # Coordinates move with their image, so it is needed even if the batch omits it.
        canvases = [f.name for kind in SPATIAL_KINDS for f in dataset.schema if f.kind == kind]
        needed = needed | set(canvases[:1])
    needed |= described_audio(dataset.schema, needed)
    reduced = dataset.only(sorted(needed)) if needed and needed != own else dataset
    schema = tuple(field for field in dataset.schema if field.name in needed)
    for_images = image_transforms(transforms, dataset.schema)
    if for_images and not runs_python and not any(_is_spatial(field) for field in dataset.schema):
        raise UsageError(
            f"{name} has no image for {for_images[0]} to work on. If an array field holds "
            'images, mark it as "image" in the dataset\'s `kinds`'
        )
    usual = [field.name for field in dataset.schema if not field.on_request]
    record_bytes = _record_bytes(dataset.only(usual) if 0 < len(usual) < len(own) else dataset)
    reduced.prepare()
    route = choose_route(recipe, ops, reduced, schema, record_bytes)
    if route.limits:
        ops = CompiledOps(transforms, dataset.schema, dataset.leading)
    fields = tuple(_as_delivered(field, ops, recipe) for field in fields)
    finisher, fields = _finisher(dataset, recipe, fields, mixers, ops)
    transforms = tuple(op.transform for op in ops.host)
    assert len(ops.device) <= 1, "Opened names only one op for the device"
    closing = to_dict(ops.device[0].transform) if ops.device else None
    audio_check = AudioCheck.of(schema, ops.host, recipe)
    program = Program(
        reduced.decoder(),
        schema,
        dataset.leading,
        recipe.color,
        transforms,
        None if recipe.fields is None else frozenset(recipe.fields),
        recipe.layout == "NCHW",
        recipe.seed,
        dataset.collated,
        recipe.like_pillow,
        finisher=finisher,
        on_gpu=route.fields,
        limits=route.limits,
        audio_check=audio_check,
    )
    defaults = dict(dataset.defaults)
    settings = pack([defaults, [to_dict(transform, code=False) for transform in configured]])
    opened = Opened(
        length=dataset.length,
        schema=fields,
        fingerprint=dataset.fingerprint,
        settings=hashlib.sha256(settings).hexdigest()[:16],
        part_lengths=tuple(dataset.part_lengths),
        record_bytes=record_bytes,
        defaults=defaults,
        constants=dict(dataset.constants),
        closing=closing,
        collated=dataset.collated,
        notes=(
            *_notes(name, schema, recipe, dataset),
            *unscaled_notes(ops.host, schema),
            *route.notes,
            *(audio_check.notes if audio_check else ()),
        ),
        packets=route.limits is not None,
        cpu_reason=route.cpu_reason,
        probes=probes() if route.limits else b"",
        draws=ops.is_random or bool(mixers) or (ops.has_clips and not _has_fixed_start(spec)),
        padding=recipe.padding,
        classes=classes_of(dataset),
        spans=tuple(length for length, _ in dataset.spans),
        whole_spans=tuple(whole for _, whole in dataset.spans),
    )
    sends_keys = "key" not in own and any(field.name == "key" for field in fields)
    cacheable = dataset.compressed and not dataset.leading and any(map(_is_spatial, schema))
    cacheable = cacheable and not route.limits and not ops.has_clips and not audio_check
    prefix = pack([schema, recipe.color, recipe.like_pillow, ops.cache_key()])
    can_crop = cacheable and bool(transforms) and native.MODE != "python"
    return CompiledRecipe(
        _digest(identity, dataclasses.replace(program, fields=None), recipe.fields),
        opened,
        reduced,
        program,
        None if runs_python or dataset.leading or finisher else _known_forms(schema),
        sends_keys,
        runs_python,
        CacheKey("pixels", identity, prefix) if cacheable else None,
        CacheKey("marks", identity, pack(schema)) if can_crop else None,
    )


def _finisher(
    dataset: Dataset,
    recipe: Recipe,
    fields: tuple[Field, ...],
    mixers: tuple[Transform, ...],
    ops: CompiledOps,
) -> tuple[Finisher | None, tuple[Field, ...]]:
    """Return the Finisher that pads and mixes batches, if any, and the fields that it gives."""
    if not mixers and not recipe.padding:
        return None, fields
    if dataset.collated:
        fix = "Call torchvision's MixUp and CutMix in it" if mixers else "Leave out `ragged`"
        raise UsageError(f"with a collate_fn, a batch is what that function returns. {fix}")
    mixing = padding = None
    if mixers:
        first, classes = len(ops.host) + len(ops.device), len(classes_of(dataset))
        mixing = BatchMixing.of(mixers, first, fields, classes, recipe.fields is None)
        fields = mixing.output_fields(fields)
    if recipe.padding:
        fixed = frozenset(x.name for x in fields if x.dtype and x.shape is not None)
        padding = BatchPadding(recipe.padding, fixed)
    bfloat16 = frozenset(field.name for field in fields if field.dtype == BFLOAT16)
    normalized = {x.name: x.dtype for x in fields if ops.device and x.kind == "image"}
    channels_first = recipe.layout == "NCHW"
    return Finisher(padding, mixing, recipe.seed, channels_first, bfloat16, normalized), fields


def _has_fixed_start(spec: DatasetSpec) -> bool:
    """Whether the settings alone show that no clip starts at random."""
    parts = spec.zip.values() if isinstance(spec.zip, Mapping) else spec.zip or spec.sources or ()
    if spec.start in (None, "random"):
        return bool(parts) and all(map(_has_fixed_start, parts))
    return all(_has_fixed_start(x) for x in parts if x.start is not None or x.frames)


def _refuse_samples_in_views(transforms: Sequence[Transform], inside: bool = False) -> None:
    for each in transforms:
        if inside and isinstance(each, Python) and each.input == "sample":
            raise UsageError(
                'inside Views, T.Python(fn, input="sample") cannot take video. Put it before or '
                "after Views"
            )
        for nested in each._nested:
            _refuse_samples_in_views(nested, inside or isinstance(each, Views))


def _is_spatial(field: Field) -> bool:
    return field.kind in SPATIAL_KINDS


def _fields(
    name: str, dataset: Dataset, asked: tuple[str, ...] | None, open_ended: bool
) -> tuple[Field, ...]:
    if asked is None:
        return tuple(field for field in dataset.schema if not field.on_request)
    known = {field.name: field for field in (*dataset.schema, *_ALWAYS_THERE)}
    known |= {field.name: field for field in dataset.schema}
    if dataset.collated:
        raise UsageError(
            "with a collate_fn, a batch is what that function returns. Leave out `fields`"
        )
    for field in asked:
        if field not in known and not open_ended:
            problem = f"{name}: {unknown_name('field', field, known)}"
            raise UsageError(". ".join([problem, *advice_on_fields(dataset)]))
    return tuple(known.get(field, Field(field, "array", "", ())) for field in asked)


def _as_delivered(field: Field, ops: CompiledOps, recipe: Recipe) -> Field:
    if recipe.color and _is_spatial(field):
        color = recipe.color if field.kind == "image" else field.color
        field = dataclasses.replace(field, shape=None, color=color)
    if field.role == "class_mask":
        field = dataclasses.replace(field, dtype="int64", shape=None)
    return ops.output_field(field)


def _known_forms(schema: Sequence[Field]) -> RowSpecs | None:
    if any(map(_is_spatial, schema)):
        return None
    return {
        field.name: (np.dtype(field.dtype).str, field.shape)
        for field in schema
        if field.kind == "array" and field.shape is not None
    }


def _record_bytes(dataset: Dataset) -> int:
    records = evenly_spaced(dataset.length, _SAMPLED_RECORDS)
    reads = dataset.reads(records)
    return sum(read.source.rough_bytes(read.entries) for read in reads) // len(records)


def _notes(name: str, schema: Sequence[Field], recipe: Recipe, dataset: Dataset) -> tuple[str, ...]:
    own = notes_of(dataset, [field.name for field in schema])
    if recipe.color or dataset.format != "caffe" or all(f.color != "bgr" for f in schema):
        return tuple(own)
    return (
        *own,
        f"{name} holds raw Datums, whose channels are served in the stored order, and Caffe "
        'writes BGR. Pass color="rgb" to convert them, or color="bgr" to keep them and silence '
        "this warning",
    )


def _digest(*parts: object) -> str:
    digest = hashlib.sha256()
    digest.update(pickle.dumps(parts, 5, buffer_callback=lambda part: digest.update(part.raw())))
    return digest.hexdigest()
