"""MixUp and CutMix. Each task makes its labels one-hot, and one worker then mixes the batch."""

import decimal
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, NamedTuple

import numpy as np

from dataserver import native
from dataserver.ops.base import Path
from dataserver.ops.column_names import title_of
from dataserver.ops.coordinates import find_coordinates, values_of
from dataserver.ops.pairs import prepare_images
from dataserver.ops.rows import RowBatch
from dataserver.usercode.columns import as_array
from dataserver_client import transforms as T
from dataserver_client.common.hashing import DRAWS, uniforms
from dataserver_client.common.schema import Array, Column, Field
from dataserver_client.errors import BadRecordError, UsageError
from dataserver_client.protocol.mixes import Mix
from dataserver_client.transforms.mixing import mixers_in
from dataserver_client.usercode.nesting import ALONE, BFLOAT16, NAMED, place_of

# Decimal's logarithm and exponential are correctly rounded, so no CPU or library changes a weight.
_EXACT = decimal.Context(24, decimal.ROUND_HALF_EVEN, decimal.MIN_EMIN, decimal.MAX_EMAX, traps=[])


@dataclass(frozen=True)
class BatchMixing:
    """The mixing transforms at the end of a recipe. `first` is the index of the first one."""

    transforms: tuple[T.Transform, ...]
    first: int
    labels: str
    classes: int | None
    needs_labels: bool  # It is false if `fields` may have left the labels out.

    @classmethod
    def of(
        cls,
        transforms: tuple[T.Transform, ...],
        first: int,
        fields: Sequence[Field],
        dataset_classes: int,
        has_all_fields: bool,
    ) -> "BatchMixing":
        mixers = mixers_in(transforms)
        getters = {each.labels_getter for each in mixers}
        counts = {each.num_classes for each in mixers} - {None}
        if len(getters) > 1 or len(counts) > 1:
            raise UsageError("give every MixUp and CutMix the same num_classes and labels_getter")
        (labels,) = getters
        if labels.isdecimal() and int(labels) < len(fields):
            labels = fields[int(labels)].name
        classes = counts.pop() if counts else dataset_classes or None
        return cls(transforms, first, labels, classes, has_all_fields or labels != "default")

    @property
    def name(self) -> str:
        return type(mixers_in(self.transforms)[0]).__name__

    def output_fields(self, fields: Sequence[Field]) -> tuple[Field, ...]:
        name = self._label_column([field.name for field in fields])
        return tuple(self._soft_field(x) if x.name == name and x.dtype else x for x in fields)

    def _soft_field(self, field: Field) -> Field:
        is_float = field.dtype.startswith(("float", BFLOAT16))
        shape = (self.classes,) if self.classes else field.shape
        return replace(field, dtype=field.dtype if is_float else "float32", shape=shape)

    @property
    def most_mixes(self) -> int:
        return len(mixers_in(self.transforms))

    def prepare(self, rows: RowBatch, decoded_later: list[str]) -> tuple[list[str], list[str]]:
        """Make a task's labels soft, and return the names of the image and label columns.

        `rows` lacks the images that a device will decode.
        """
        if not decoded_later:
            prepare_images(rows, self.name)
        found = find_coordinates(rows)
        masks = [
            x for x in rows.columns if rows.kinds[x] == "mask" or rows.role_of(x) == "class_mask"
        ]
        for title in (*map(title_of, (*masks, *found.typed)), *found.plain):
            raise UsageError(
                f"{self.name} cannot mix masks, boxes or keypoints. Leave {title} out of `fields`"
            )
        if not (images := [*rows.named("image"), *decoded_later]):
            raise UsageError(
                f"{self.name} needs the images. Add them to `fields`. If an array field holds "
                'them, mark it as "image" in `kinds`'
            )
        name = self._label_column([name for name in rows.columns if name not in images])
        if name is not None:
            rows.columns[name] = self._soft(rows.columns[name], name)
        elif self.needs_labels:
            raise UsageError(
                f"{self.name} finds no labels among {', '.join(map(title_of, rows.columns))}. Name "
                "the labels' field in labels_getter"
            )
        return images, [] if name is None else [name]

    def _label_column(self, names: Sequence[str]) -> str | None:
        if self.labels != "default":
            return next((name for name in names if _is_at(name, self.labels)), None)
        keys = {name: str(place_of(name).keys[-1]).lower() for name in names}
        found = itertools.chain(
            (name for name in names if place_of(name).keys == (1,)),
            (name for name in names if keys[name] in ("label", "labels")),
            (name for name in names if "label" in keys[name]),
            (name for name in names if _is_at(name, "1")),
        )
        return next(found, None)

    def _soft(self, column: Column, name: str) -> Array:
        labels = _as_numbers(column)
        is_numbered = labels is not None and labels.ndim == 1 and labels.dtype.kind in "biu"
        if labels is None or not (is_numbered or labels.ndim == 2):
            raise UsageError(
                f"{self.name} needs labels that are whole numbers, or one probability for each "
                f"class, which {title_of(name)} does not hold. Name their field in labels_getter"
            )
        if not is_numbered:
            if self.classes not in (None, labels.shape[1]):
                raise UsageError(
                    f"{title_of(name)} has {labels.shape[1]} values a record, but {self.name} has "
                    f"{self.classes} classes. Correct num_classes"
                )
            is_float = labels.dtype.kind == "f" or place_of(name).mark == BFLOAT16
            return labels if is_float else labels.astype(np.float32)
        if self.classes is None:
            raise UsageError(f"{self.name} needs num_classes, since the dataset names no classes")
        for label in labels[(labels < 0) | (labels >= self.classes)]:
            raise BadRecordError(
                f"its label is {label}, but {self.name} has {self.classes} classes"
            )
        soft = np.zeros((len(labels), self.classes), np.float32)
        soft[np.arange(len(labels)), labels.astype(np.int64)] = 1
        return soft

    def check_images(self, name: str, is_float: bool) -> None:
        """Check the dtype whatever was drawn, or else a loader would fail only now and then."""
        if not is_float and any(isinstance(each, T.MixUp) for each in mixers_in(self.transforms)):
            raise UsageError(
                f"MixUp needs images of floats, but {title_of(name)} holds integers. Put Normalize "
                "before MixUp"
            )

    def draw(self, seed: int, position: int, width: int, height: int) -> list[Mix]:
        """A batch's draws follow from the position of its first record."""
        draws = _BatchDraws(seed, position)
        chosen = _chosen(self.transforms, (), self.first, draws)
        return [_mix_of(each, path, draws, width, height) for each, path in chosen]


def _is_at(name: str, path: str) -> bool:
    """Whether a column is at this dotted path. A number indexes a tuple, but never a dict."""
    links = [link for link in place_of(name).links if link.form != ALONE]
    keys = path.split(".")
    if links and str(links[-1].key) == path and not path.isdecimal():
        return True
    return len(keys) == len(links) and all(
        key == str(link.key) or (link.form.startswith(NAMED) and key == str(link.number))
        for key, link in zip(keys, links, strict=True)
    )


def _as_numbers(column: Column) -> Array | None:
    if isinstance(column, list):
        values = values_of(column) or column
        try:
            column = np.array([x if (array := as_array(x)) is None else array for x in values])
        except ValueError:
            return None
    return np.asarray(column) if column.dtype.kind in "biuf" else None


class _BatchDraws(NamedTuple):
    seed: int
    position: int

    def uniform(self, count: int, *keys: int) -> list[float]:
        numbers = uniforms(np.array([self.position]), count, self.seed, DRAWS, *keys)
        return numbers[0].tolist()  # type: ignore[no-any-return]


def _chosen(
    transforms: Sequence[Any], within: Path, first: int, draws: _BatchDraws
) -> Iterator[tuple[Any, Path]]:
    """The MixUps and CutMixes that this batch goes through."""
    for number, each in enumerate(transforms, first):
        path = (*within, number)
        if not isinstance(each, T.RandomApply | T.RandomChoice):
            yield each, path
            continue
        weights: Any = (each.p, 1 - each.p) if isinstance(each, T.RandomApply) else each.p
        ends = np.cumsum(weights)
        branch = int((ends / ends[-1]).searchsorted(draws.uniform(1, *path)[0], "right"))
        yield from _chosen(each._branches[branch], (*path, branch), 0, draws)


def _mix_of(transform: Any, path: Path, draws: _BatchDraws, width: int, height: int) -> Mix:
    weight = float(np.float32(_symmetric_beta(transform.alpha, path, draws)))
    if isinstance(transform, T.MixUp):
        return Mix(weight)
    across, down = draws.uniform(2, *path)
    x, y, half = int(across * width), int(down * height), 0.5 * math.sqrt(1 - weight)
    left, right = max(x - int(half * width), 0), min(x + int(half * width), width)
    top, bottom = max(y - int(half * height), 0), min(y + int(half * height), height)
    share = (right - left) * (bottom - top) / (width * height)
    return Mix(1 - share, (left, top, right, bottom))


def _symmetric_beta(alpha: float, path: Path, draws: _BatchDraws) -> float:
    """Cheng's rejection method BA, from "Generating beta variates" (1978), for equal shapes."""
    with decimal.localcontext(_EXACT):
        shape = Decimal(alpha)
        scale = 1 / shape if shape <= 1 else 1 / shape.sqrt()
        attempt = 0
        while True:
            first, second = map(Decimal, draws.uniform(2, *path, attempt))
            attempt += 1
            if not first or not second:
                continue
            logit = scale * (first / (1 - first)).ln()
            odds = logit.exp()
            bound = 2 * shape * (2 / (1 + odds)).ln() + (shape + 1 / scale) * logit
            if bound >= (4 * first * first * second).ln():
                return float(odds / (1 + odds))


def blend_rows(rows: Sequence[Array], weight: float) -> None:
    """Blend each row with the original of the row before it, and the first with the last."""
    for row, before in zip(rows[::-1], [*rows[-2::-1], rows[-1].copy()], strict=True):
        native.blend_row(row, before, weight)


def mix_images(rows: Sequence[Array], mix: Mix, channels_first: bool) -> None:
    if mix.box is None:
        blend_rows(rows, mix.weight)
        return
    left, top, right, bottom = mix.box
    boxes = [
        x[..., top:bottom, left:right] if channels_first else x[..., top:bottom, left:right, :]
        for x in rows
    ]
    for box, before in zip(boxes[::-1], [*boxes[-2::-1], boxes[-1].copy()], strict=True):
        box[...] = before
