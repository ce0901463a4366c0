"""Runs T.Python: a user's function of an image, or of a whole sample."""

import itertools
from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np

from dataserver.ops.coordinates import cannot_move, find_coordinates, refuse_plain
from dataserver.ops.pairs import prepare_pictures
from dataserver.ops.renderer import sizes_of
from dataserver.ops.rows import RowBatch, title_of
from dataserver.ops.steps import Path, Room, Step, step_for
from dataserver.ops.traits import ARRAY, TENSOR, as_input, check_for_pil
from dataserver.usercode import vision
from dataserver.usercode.albumentations import OnImage, check_keys
from dataserver.usercode.call import call_each, load, seeds_for
from dataserver.usercode.columns import Cells, leaves
from dataserver.usercode.images import collated_already, put_values
from dataserver.usercode.move_detector import Follower, Watcher
from dataserver.usercode.records import column_pixels, column_values, copied, put_samples
from dataserver.usercode.tv_samples import run_jointly, views_of
from dataserver_client import transforms as T
from dataserver_client.common.schema import Array
from dataserver_client.errors import UsageError
from dataserver_client.usercode.from_torchvision import FunctionChain, flattened, is_albumentations
from dataserver_client.usercode.nesting import place_of, tree_of
from dataserver_client.usercode.pickles import label_of

_INPUTS = {ARRAY: "numpy", TENSOR: "tensor"}
_LATER_RUN = 1 << 32  # keys a run's draws apart from those of any view


class _Run(NamedTuple):
    """Neighbouring steps that are all given the whole sample, or all the image alone."""

    steps: Sequence[Any]
    path: Path
    input: str
    as_they_are: tuple[str, ...]  # the forms of image that are not turned into `input`
    whole: bool = False
    watcher: Watcher | None = None


class _Apply:
    def __init__(self, transform: T.Python, path: Path) -> None:
        self._code, self._input, self._path = transform.fn, transform.input, path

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
            return [OnImage(fn)]
        return fn.steps if isinstance(fn, FunctionChain) else list(flattened(fn))

    @cached_property
    def _alone(self) -> _Run:
        """For a record in which nothing must follow the image."""
        if is_albumentations(self._fn):
            return _Run(self._steps, self._path, "numpy", ())
        chained = isinstance(self._fn, FunctionChain) and self._input == "pil"
        forms = vision.forms_taken(self._steps) if chained else ()
        return _Run([self._fn], self._path, self._input, forms)

    @cached_property
    def _runs(self) -> list[_Run]:
        """For a record with masks, boxes or keypoints."""
        runs: list[_Run] = []
        for whole, group in itertools.groupby(self._steps, vision.takes_sample):
            steps = list(group)
            run = self._alone._replace(steps=steps, whole=whole)
            if runs:  # it is given whatever the run before it returned
                # Most v2 steps would pass over an array, and move its mask alone.
                forms = tuple(_INPUTS) if not whole or vision.converts(steps[0]) else (TENSOR,)
                path = (*self._path, _LATER_RUN, len(runs))
                run = run._replace(path=path, input="pil", as_they_are=forms)
            elif whole and run.input != "pil":
                run = run._replace(input="tensor")
            if not whole and (opaque := vision.opaque(steps)):
                label = self._code.label if len(self._steps) == 1 else label_of(opaque[0])
                run = run._replace(watcher=Watcher(label))
            runs.append(run)
        return runs

    def __call__(self, rows: RowBatch, room: Room) -> None:
        fn, whole = self._fn, self._input == "sample"
        self._code.enter()
        if whole and not is_albumentations(fn) and not vision.is_v2(fn):
            self._on_samples(rows, fn)
            return
        prepare_pictures(rows, self._code.label)
        if whole and is_albumentations(fn):
            if any(place_of(name).keys == ("image",) for name in rows.columns):
                check_keys(rows, fn)
                self._on_samples(rows, lambda sample: {**sample, **fn(**sample)})
                return
            if rows.named("mask"):
                raise UsageError(
                    'albumentations needs a sample that is a dict with "image" and "mask". Name '
                    'them in a function of your own: T.Python(fn, input="sample")'
                )
        if not rows.named("image"):
            raise UsageError(
                f"{self._code.label} is a transform of images, but the fields are "
                f'{list(rows.columns)}. For those, use T.Python(fn, input="sample")'
            )
        found = find_coordinates(rows)
        followers = [Follower(title_of(x), False) for x in found.typed if rows.keeps(x)]
        followers += [Follower(title, False) for title in found.plain]
        followers += [Follower(title_of(x), True) for x in rows.named("mask") if rows.keeps(x)]
        if followers:
            for step in vision.moving(self._steps):
                refuse_plain(found, label_of(step))
                _check_can_move(rows, step, followers[0].title)
            self._with_followers(rows, followers[0])
        elif whole and vision.is_v2(fn):
            self._on_samples(rows, fn)
        else:
            _on_images(rows, self._alone)

    def _with_followers(self, rows: RowBatch, follower: Follower) -> None:
        for run in self._runs:
            if run.whole:
                names = rows.named("image")
                images = {x: _inputs(rows, x, column_pixels(rows, x), run) for x in names}
                run_jointly(rows, run.steps, images, partial(_seeds, rows, run))
            else:
                _on_images(rows, run, follower)

    def _on_samples(self, rows: RowBatch, fn: Callable[[Any], Any]) -> None:
        if any(isinstance(x, Cells) and not x.values for x in rows.columns.values()):
            raise collated_already(self._code.label)
        values = {name: column_values(rows, name) for name in rows.columns}
        tree = tree_of(values)

        def sample(row: int) -> Any:
            return tree.build(lambda name: copied(values[name][row]), trusted=True)

        seeds = seeds_for(rows.positions, rows.seed, *self._path)
        results = call_each(lambda row: fn(sample(row)), seeds)
        if any(result is None for result in results):
            raise UsageError(f"{self._code.label} returned None. It must return the sample")
        put_samples(rows, tree, results)


def _check_can_move(rows: RowBatch, step: Any, title: str) -> None:
    label = label_of(step)
    if not vision.is_v2(step):
        raise cannot_move(f"torchvision's v1 {label}", title)
    if vision.moves_only_images(step):
        raise UsageError(
            f"{label} moves the image, but cannot move {title}. Use steps that can, such as v2's "
            "RandomAffine and ColorJitter, or leave that field out of `fields`"
        )
    firsts: dict[tuple[int, ...], str] = {}
    for name in rows.named("image", "mask") if vision.needs_one_size(step) else ():
        first = firsts.setdefault(views_of(name), name)
        if not np.array_equal(sizes_of(rows.columns[first]), sizes_of(rows.columns[name])):
            raise UsageError(
                f"{label} cannot move {title_of(name)} with {title_of(first)}, since their sizes "
                "differ. Use the built-in crops and resizes, which keep a whole factor"
            )


def _seeds(rows: RowBatch, run: _Run, views: tuple[int, ...]) -> list[int]:
    """A record's images share their draws, as partners must. Its views do not."""
    return seeds_for(rows.positions, rows.seed, *run.path, *views)


def _inputs(rows: RowBatch, name: str, images: Sequence[Array], run: _Run) -> Callable[[int], Any]:
    traits = rows.traits_of(name)
    forms = [_INPUTS[x.form] if x.form in run.as_they_are else run.input for x in traits]
    for pixels, form, own in zip(images, forms, traits, strict=True):
        if form == "pil":
            check_for_pil(pixels, own)

    def make(row: int) -> Any:
        value = as_input(images[row], forms[row], traits[row])
        is_flat = traits[row].form == ARRAY and traits[row].flat and ARRAY in run.as_they_are
        return value[..., 0] if is_flat else value

    return make


def _on_images(rows: RowBatch, run: _Run, follower: Follower | None = None) -> None:
    fn = FunctionChain(run.steps)
    for name in rows.named("image"):
        images = column_pixels(rows, name)
        make = _inputs(rows, name, images, run)
        seeds = _seeds(rows, run, views_of(name))
        results = call_each(lambda row: fn(make(row)), seeds)  # noqa: B023  (it is called at once)
        found = list(leaves(results, place_of(name).links))
        del rows.columns[name]
        others = set(rows.columns)
        put_values(rows, found, dict.fromkeys((links for links, _ in found), "image"))
        for made in rows.named("image"):
            if run.watcher and follower and made not in others and not place_of(made).mark:
                run.watcher.check(follower, images, column_pixels(rows, made))


@step_for.register
def _apply(transform: T.Python, path: Path) -> Step:
    return _Apply(transform, path)
