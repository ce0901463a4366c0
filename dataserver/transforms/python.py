"""Runs T.Python: a user's function of an image, or of a whole sample."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from dataserver.transforms.calling import call_each, load, seeds_for
from dataserver.transforms.pictures import (
    as_input,
    check_for_pil,
    collated_already,
    find_pictures,
    put_values,
)
from dataserver.transforms.rendering import images_of, whole_pixels
from dataserver.transforms.samples import Cells, Links, Stacked, is_tensor, leaves
from dataserver.transforms.steps import Path, Room, Rows, Step, step_for
from dataserver_client import transforms as T
from dataserver_client.errors import UsageError
from dataserver_client.schema import Kind
from dataserver_client.usercode.nesting import (
    BFLOAT16,
    DICT,
    FIELDS,
    STORED,
    VIEWS,
    Link,
    place_of,
    tree_of,
)
from dataserver_client.usercode.translating import is_albumentations

BFLOAT16_LAST = "no transform can read bfloat16 images. If one makes them, put it last"


class _Apply:
    def __init__(self, transform: T.Python, path: Path) -> None:
        self._code, self._input, self._path = transform.fn, transform.input, path

    @cached_property
    def _fn(self) -> Any:
        fn = load(self._code.load, self._code.label)
        if not callable(fn):
            raise UsageError(f"{self._code.label} is a {type(fn).__name__}, not a function")
        return fn

    def __call__(self, rows: Rows, room: Room) -> None:
        fn, form = self._fn, self._input
        self._code.enter()
        if is_albumentations(fn):
            self._with_keywords(rows, fn, form == "sample")
        elif form == "sample":
            self._on_samples(rows, fn)
        else:
            self._on_images(rows, fn, form)

    def _with_keywords(self, rows: Rows, fn: Any, whole: bool) -> None:
        find_pictures(rows, self._code.label)
        if whole and any(place_of(name).keys == ("image",) for name in rows.columns):
            self._on_samples(rows, lambda sample: {**sample, **fn(**sample)})
        elif whole and rows.named("mask"):
            raise UsageError(
                'albumentations needs a sample that is a dict with "image" and "mask". Name them '
                'in a function of your own: T.Python(fn, input="sample")'
            )
        else:
            self._on_images(rows, lambda image: fn(image=image)["image"], "numpy")

    def _on_images(self, rows: Rows, fn: Callable[[Any], Any], form: str) -> None:
        find_pictures(rows, self._code.label)
        names = rows.named("image")
        if not names:
            raise UsageError(
                f"{self._code.label} is a transform of images, but the fields are "
                f'{list(rows.columns)}. For those, use T.Python(fn, input="sample")'
            )
        for name in names:
            links = place_of(name).links
            # A record's images share their draws, as partners must. Its views do not.
            views = [link.number for link in links if link.form.startswith(VIEWS)]
            seeds = seeds_for(rows.positions, rows.seed, *self._path, *views)
            images = _pixels(rows, name)
            for pixels in images if form == "pil" else ():
                check_for_pil(pixels)
            call = partial(_on_image, fn, form, images)
            found = list(leaves(call_each(call, seeds), links))
            del rows.columns[name]
            put_values(rows, found, dict.fromkeys((links for links, _ in found), "image"))

    def _on_samples(self, rows: Rows, fn: Callable[[Any], Any]) -> None:
        if any(isinstance(x, Cells) and not x.values for x in rows.columns.values()):
            raise collated_already(self._code.label)
        values = {name: _values(rows, name) for name in rows.columns}
        tree = tree_of(values)

        def sample(row: int) -> Any:
            return tree.build(lambda name: _copied(values[name][row]), trusted=True)

        seeds = seeds_for(rows.positions, rows.seed, *self._path)
        results = call_each(lambda row: fn(sample(row)), seeds)
        if any(result is None for result in results):
            raise UsageError(f"{self._code.label} returned None. It must return the sample")
        found = list(leaves(results))
        if tree.form == STORED or tree.form.startswith(FIELDS):
            found = [(_as_fields(links), column) for links, column in found]
        kinds = {place_of(name).keys: rows.kinds[name] for name in rows.named("image", "mask")}
        were: dict[Links, Kind] = {
            links: kinds[keys]
            for links, _ in found
            if (keys := tuple(link.key for link in links)) in kinds
        }
        rows.columns = {}
        put_values(rows, found, were)


def _on_image(fn: Callable[[Any], Any], form: str, images: Sequence[Any], row: int) -> Any:
    return fn(as_input(images[row], form))


def _as_fields(links: Links) -> Links:
    """A dict made from stored fields is still those fields, so the batch stays a named tuple."""
    first = links[0]
    if not first.form.startswith(DICT):
        return links
    return (Link(FIELDS + first.form, first.number, str(first.key)), *links[1:])


def _pixels(rows: Rows, name: str) -> list[Any]:
    refuse_bfloat16(name)
    return [whole_pixels(image, rows.clock) for image in images_of(rows.columns[name])]


def refuse_bfloat16(name: str) -> None:
    if place_of(name).mark == BFLOAT16:
        raise UsageError(BFLOAT16_LAST)


def _values(rows: Rows, name: str) -> Sequence[Any]:
    """A column's rows in the form that a function is given them."""
    column, kind = rows.columns[name], rows.kinds.get(name)
    if kind in ("image", "mask"):
        flat = kind == "mask"
        return [x[..., 0] if flat and x.shape[2] == 1 else x for x in _pixels(rows, name)]
    if isinstance(column, Cells | Stacked):
        return column.values
    if isinstance(column, np.ndarray):
        native = column.ndim == 1 and column.dtype.name in ("int64", "float64", "bool")
        return column.tolist() if native else list(column)
    return column


def _copied(value: Any) -> Any:
    """A function may change its argument, which must not reach a dataset's own storage."""
    if type(value) is list:
        return list(map(_copied, value))
    if type(value) is dict:
        return {key: _copied(member) for key, member in value.items()}
    if isinstance(value, np.ndarray):
        return value.copy()
    return value.clone() if is_tensor(value) else value


@step_for.register
def _apply(transform: T.Python, path: Path) -> Step:
    return _Apply(transform, path)
