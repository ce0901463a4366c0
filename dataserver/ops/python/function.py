"""Runs T.Python: a user's function of an image, or of a whole sample."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dataserver.ops.audio import audio_names, call_on_audio
from dataserver.ops.base import Draws, Op, Path
from dataserver.ops.clips import ClipJoiner, split_clips
from dataserver.ops.column_names import refuse_bfloat16, title_of, views_of
from dataserver.ops.coordinates import cannot_move, find_coordinates, refuse_plain
from dataserver.ops.images import collated_already, put_values
from dataserver.ops.pairs import prepare_images
from dataserver.ops.python.move_detector import MoveDetector, UnmovedField
from dataserver.ops.python.samples import (
    column_pixels,
    column_values,
    copied,
    put_samples,
    run_jointly,
)
from dataserver.ops.rows import RowBatch, sizes_of, to_planar
from dataserver.usercode import torchvision_steps
from dataserver.usercode.call import call_each, load
from dataserver.usercode.columns import Cells, leaves
from dataserver.usercode.traits import ARRAY, TENSOR, as_input, check_for_pil
from dataserver_client import transforms as T
from dataserver_client.common.schema import SPATIAL_KINDS, Array, Indices
from dataserver_client.errors import UsageError
from dataserver_client.usercode.from_torchvision import FunctionChain, flattened, is_albumentations
from dataserver_client.usercode.nesting import place_of, tree_of
from dataserver_client.usercode.pickles import label_of

_INPUTS = {ARRAY: "numpy", TENSOR: "tensor"}
_LATER_GROUP = 1 << 32  # This key keeps a group's seeds distinct from those of any view.


class _CallGroup(NamedTuple):
    """Neighbouring steps that are all given the whole sample, or all the image alone."""

    steps: Sequence[Any]
    keys: tuple[int, ...]  # These keep its seeds distinct from those of the op's other groups.
    input: str
    kept_forms: tuple[str, ...]  # the forms of image that are not converted to `input`
    whole: bool = False
    detector: MoveDetector | None = None


class PythonOp(Op, runs=T.Python):
    """Loads the function at its first call, and seeds every generator before each call."""

    needs_images = False
    keeps_columns = False

    def __init__(self, transform: T.Python, path: Path) -> None:
        super().__init__(transform, path)
        self._code, self._input = transform.fn, transform.input
        self.reads_tags = self._input == "pil"
        self.reads_all_fields = self.may_resize_masks = self._input == "sample"
        self.drops_objects = "Sanitize" in self._code.label

    @cached_property
    def _fn(self) -> Any:
        fn = load(self._code.load, self._code.label)
        if not callable(fn):
            raise UsageError(f"{self._code.label} is a {type(fn).__name__}, not a function")
        return fn

    @cached_property
    def _steps(self) -> Sequence[Any]:
        fn = self._fn
        if is_albumentations(fn):
            return [lambda image: fn(image=image)["image"]]
        return fn.steps if isinstance(fn, FunctionChain) else list(flattened(fn))

    @cached_property
    def _alone(self) -> _CallGroup:
        """The single call for a record that has no masks, boxes or keypoints."""
        if is_albumentations(self._fn):
            return _CallGroup(self._steps, (), "numpy", ())
        chained = isinstance(self._fn, FunctionChain) and self._input == "pil"
        forms = torchvision_steps.forms_taken(self._steps) if chained else ()
        return _CallGroup([self._fn], (), self._input, forms)

    @cached_property
    def _groups(self) -> list[_CallGroup]:
        """The calls for a record with masks, boxes or keypoints."""
        groups: list[_CallGroup] = []
        for whole, members in itertools.groupby(self._steps, torchvision_steps.takes_sample):
            steps = list(members)
            group = self._alone._replace(steps=steps, whole=whole)
            if groups:  # This group is given whatever the group before it returned.
                # Most v2 transforms ignore a NumPy image, and would move only its mask.
                takes_arrays = not whole or torchvision_steps.converts(steps[0])
                forms = tuple(_INPUTS) if takes_arrays else (TENSOR,)
                keys = (_LATER_GROUP, len(groups))
                group = group._replace(keys=keys, input="pil", kept_forms=forms)
            elif whole and group.input != "pil":
                group = group._replace(input="tensor")
            if not whole and (opaque := torchvision_steps.opaque(steps)):
                label = self._code.label if len(self._steps) == 1 else label_of(opaque[0])
                group = group._replace(detector=MoveDetector(label))
            groups.append(group)
        return groups

    def sample_params(self, draws: Draws, sizes: Indices) -> Draws:
        """The function makes its own random choices, so its only parameters are seeds."""
        return draws

    def apply(self, draws: Draws, rows: RowBatch) -> None:
        fn, whole = self._fn, self._input == "sample"
        self._code.enter()
        if whole and not is_albumentations(fn) and not torchvision_steps.is_v2(fn):
            self._on_samples(rows, draws, fn)
            return
        if not whole and audio_names(rows) and not rows.named("image"):
            call_on_audio(rows, fn, draws.seeds(), self._input, self._code.label)
            return
        prepare_images(rows, self._code.label)
        if whole and is_albumentations(fn):
            if any(place_of(name).keys == ("image",) for name in rows.columns):
                _check_albumentations_keys(rows, fn)
                self._on_samples(rows, draws, lambda sample: {**sample, **fn(**sample)})
                return
            if rows.named("mask"):
                raise UsageError(
                    'albumentations needs a sample that is a dict with "image" and "mask". Or pass '
                    'them to it in a function of your own: T.Python(fn, input="sample")'
                )
        if not rows.named("image"):
            raise UsageError(
                f"{self._code.label} is a transform of images, but the fields are "
                f'{list(rows.columns)}. To transform those, use T.Python(fn, input="sample")'
            )
        found = find_coordinates(rows)
        unmoved = [UnmovedField(title_of(x), False) for x in found.typed if rows.keeps(x)]
        unmoved += [UnmovedField(title, False) for title in found.plain]
        unmoved += [UnmovedField(title_of(x), True) for x in rows.named("mask") if rows.keeps(x)]
        if unmoved:
            for step in torchvision_steps.moving(self._steps):
                refuse_plain(found, label_of(step))
                _check_can_move(rows, step, unmoved[0].title)
            self._with_targets(rows, draws, unmoved[0])
        elif whole and torchvision_steps.is_v2(fn):
            self._on_samples(rows, draws, fn)
        else:
            _on_images(rows, draws, self._alone)

    def _with_targets(self, rows: RowBatch, draws: Draws, unmoved: UnmovedField) -> None:
        for group in self._groups:
            if group.whole:
                names = rows.named("image")
                images = {x: _inputs(rows, x, column_pixels(rows, x), group) for x in names}
                run_jointly(rows, group.steps, images, partial(_seeds, draws, group))
            else:
                _on_images(rows, draws, group, unmoved)

    def _on_samples(self, rows: RowBatch, draws: Draws, fn: Callable[[Any], Any]) -> None:
        if any(isinstance(x, Cells) and not x.values for x in rows.columns.values()):
            raise collated_already(self._code.label)
        clips = ClipJoiner().join(rows) if "video" in rows.roles.values() else []
        rows.kinds |= dict.fromkeys(clips, "array")
        values = {name: column_values(rows, name) for name in rows.columns}
        for name in clips:
            refuse_bfloat16(name)
            if torchvision_steps.is_v2(fn):
                values[name] = list(map(_as_tv_video, values[name]))
        tree = tree_of(values)

        def sample(row: int) -> Any:
            return tree.build(lambda name: copied(values[name][row]), trusted=True)

        results = call_each(lambda row: fn(sample(row)), draws.seeds())
        if any(result is None for result in results):
            raise UsageError(f"{self._code.label} returned None. It must return the sample")
        put_samples(rows, tree, results)
        split_clips(rows)


def _as_tv_video(clip: Array) -> Any:
    """Wrap a clip as a Video, because torchvision's v2 transforms ignore a NumPy array."""
    from torchvision import tv_tensors

    return tv_tensors.Video(to_planar(clip).copy())


def _check_can_move(rows: RowBatch, step: Any, title: str) -> None:
    label = label_of(step)
    if not torchvision_steps.is_v2(step):
        raise cannot_move(f"torchvision's v1 {label}", title)
    if torchvision_steps.moves_only_images(step):
        raise UsageError(
            f"{label} moves the image, but cannot move {title}. Use transforms that can, such as "
            "v2's RandomAffine and ColorJitter, or leave that field out of `fields`"
        )
    firsts: dict[tuple[int, ...], str] = {}
    for name in rows.named(*SPATIAL_KINDS) if torchvision_steps.needs_one_size(step) else ():
        first = firsts.setdefault(views_of(name), name)
        if not np.array_equal(sizes_of(rows.columns[first]), sizes_of(rows.columns[name])):
            raise UsageError(
                f"{label} cannot move {title_of(name)} with {title_of(first)}, since their sizes "
                "differ. Use the built-in crops and resizes, which keep the ratio of the sizes"
            )


def _seeds(draws: Draws, group: _CallGroup, views: tuple[int, ...]) -> list[int]:
    """A record's images share their seeds, so that they stay aligned. Its views do not."""
    return draws.seeds(*group.keys, *views)


def _inputs(
    rows: RowBatch, name: str, images: Sequence[Array], group: _CallGroup
) -> Callable[[int], Any]:
    traits = rows.traits_of(name)
    forms = [_INPUTS[x.form] if x.form in group.kept_forms else group.input for x in traits]
    for pixels, form, own in zip(images, forms, traits, strict=True):
        if form == "pil":
            check_for_pil(pixels, own)

    def make(row: int) -> Any:
        value = as_input(images[row], forms[row], traits[row])
        is_flat = traits[row].form == ARRAY and traits[row].flat and ARRAY in group.kept_forms
        return value[..., 0] if is_flat else value

    return make


def _on_images(
    rows: RowBatch, draws: Draws, group: _CallGroup, unmoved: UnmovedField | None = None
) -> None:
    fn = FunctionChain(group.steps)
    for name in rows.named("image"):
        images = column_pixels(rows, name)
        make = _inputs(rows, name, images, group)
        seeds = _seeds(draws, group, views_of(name))
        results = call_each(lambda row: fn(make(row)), seeds)  # noqa: B023  (it is called at once)
        found = list(leaves(results, place_of(name).links))
        del rows.columns[name]
        others = set(rows.columns)
        put_values(rows, found, dict.fromkeys((links for links, _ in found), "image"))
        for made in rows.named("image"):
            if group.detector and unmoved and made not in others and not place_of(made).mark:
                group.detector.check(unmoved, images, column_pixels(rows, made))


def _check_albumentations_keys(rows: RowBatch, transform: Any) -> None:
    """Reject keys that albumentations does not know, since it would silently not move them."""
    if not _albumentations_moves(transform):
        return
    found = find_coordinates(rows)
    titles = [title_of(name) for name in (*rows.named("mask"), *found.typed) if rows.keeps(name)]
    known = set(map(repr, transform.available_keys))
    for title in (*titles, *found.plain):
        if title not in known:
            raise UsageError(
                f"albumentations moves the image, but does not know the key {title}. Call it "
                '"mask", "masks", "bboxes" or "keypoints", or name it in `additional_targets`'
            )


def _albumentations_moves(transform: Any) -> bool:
    bases = {kind.__name__ for kind in type(transform).__mro__}
    if "BaseCompose" in bases:
        return any(map(_albumentations_moves, transform.transforms))
    return "DualTransform" in bases and not bases & {"BaseDropout", "NoOp"}
