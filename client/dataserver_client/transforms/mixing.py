"""The transforms that mix the rows of a whole batch, and so come after all others."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from dataserver_client.common.checks import check_int
from dataserver_client.errors import UsageError
from dataserver_client.transforms.branches import RandomApply, RandomChoice
from dataserver_client.transforms.descriptions import Transform, _SameSize
from dataserver_client.transforms.lookups import paths_of

_MOST_CLASSES = 1 << 24


@dataclass(frozen=True)
class _MixRows(_SameSize):
    """`num_classes` defaults to the number of the dataset's classes.

    `labels_getter` is a field's name or index, a path such as "1.label", or a function that only
    looks the labels up, such as `lambda batch: batch["target"]`.
    """

    alpha: float = 1.0
    num_classes: int | None = None
    labels_getter: Any = "default"

    def __post_init__(self) -> None:
        alpha = self._number("alpha", 1e-6, 1e6)
        if self.num_classes is not None:
            title = self._title("num_classes")
            self._set(num_classes=check_int(title, self.num_classes, 1, _MOST_CLASSES))
        self._set(alpha=alpha, labels_getter=self._label_path(self.labels_getter))

    def _label_path(self, getter: Any) -> str:
        paths = paths_of(getter if callable(getter) else lambda batch: batch[getter])
        if len(paths) != 1:
            raise UsageError(
                f'{self._title("labels_getter")} must name a field, such as "target", or be a '
                f"function that only looks one up, not {getter!r}"
            )
        return paths[0]


class MixUp(_MixRows):
    """Blends each image and its label with those of the row before, with one weight per batch."""


class CutMix(_MixRows):
    """Pastes a box from the previous row into each image, and blends the labels by the box's area.

    All rows of a batch get the same box.
    """


def mixers_in(transforms: Sequence[Transform]) -> list[Any]:
    """Every MixUp and CutMix, however deep it lies."""
    found: list[Transform] = []
    for each in transforms:
        found += [each] if isinstance(each, _MixRows) else []
        found += [mixer for nested in each._nested for mixer in mixers_in(nested)]
    return found


def split_off_mixing(
    transforms: Sequence[Transform],
) -> tuple[tuple[Transform, ...], tuple[Transform, ...]]:
    """The transforms that work on each record, and then those that work on the batch."""
    first = next((n for n, each in enumerate(transforms) if mixers_in([each])), len(transforms))
    _require_only_mixing(transforms[first:])
    return tuple(transforms[:first]), tuple(transforms[first:])


def _require_only_mixing(transforms: Sequence[Transform]) -> None:
    for each in transforms:
        if isinstance(each, RandomApply | RandomChoice):
            for nested in each._nested:
                _require_only_mixing(nested)
        elif not isinstance(each, _MixRows):
            raise UsageError(
                f"MixUp and CutMix work on a whole batch, so {type(each).__name__} cannot follow "
                "them, contain them or be an alternative to them. Put them last, alone or in "
                "RandomChoice or RandomApply"
            )
