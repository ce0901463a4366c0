"""Groups a list of transforms into the steps that run it."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass

from dataserver.ops.geometric import FIXED, PLACERS
from dataserver.ops.pairs import prepare_pictures
from dataserver.ops.steps import Move, Path, Room, RowBatch, Step, scratch, step_for
from dataserver.ops.views import Branch
from dataserver.usercode import dataset, function  # noqa: F401  (they register their steps)
from dataserver.usercode.records import BFLOAT16_LAST, refuse_bfloat16
from dataserver_client import transforms as T
from dataserver_client.errors import UsageError
from dataserver_client.usercode.nesting import BFLOAT16, OPENING, name_of, place_of
from dataserver_client.usercode.provenance import every_transform, list_sources


def numbered(
    transforms: Sequence[T.Transform], within: Path = ()
) -> list[tuple[Path, T.Transform]]:
    return [((*within, number), transform) for number, transform in enumerate(transforms)]


def fixed_count(transforms: Sequence[T.Transform]) -> int:
    """How many transforms come before the first whose result must not be cached."""
    return len(list(itertools.takewhile(lambda transform: type(transform) in FIXED, transforms)))


def cache_key(transforms: Sequence[T.Transform]) -> list[object]:
    """All that decides what the pixel cache holds for a loader with these transforms."""
    fixed = transforms[: fixed_count(transforms)]
    steps = [T.to_dict(each) for each in fixed]
    return [steps, list_sources(fixed), reads_exif(transforms), starts_with_sample(transforms)]


def starts_with_sample(transforms: Sequence[T.Transform]) -> bool:
    return any(isinstance(step, T.Python) and step.input == "sample" for step in transforms[:1])


def reads_exif(transforms: Sequence[T.Transform]) -> bool:
    """Whether a function is given PIL images, which must then have their files' tags."""
    steps = every_transform(transforms)
    return any(isinstance(step, T.Python) and step.input == "pil" for step in steps)


def compile_steps(transforms: Sequence[tuple[Path, T.Transform]]) -> list[Step]:
    if any(isinstance(step, T.Normalize) and step.dtype == BFLOAT16 for _, step in transforms[:-1]):
        raise UsageError(BFLOAT16_LAST)
    steps: list[Step] = []
    for moves, group in itertools.groupby(transforms, lambda pair: type(pair[1]) in PLACERS):
        if moves:
            members = list(group)
            steps += [_Prepare(members[0][1]), Move(members)]
            continue
        for path, transform in group:
            if isinstance(transform, T.Normalize | T.Views):
                steps.append(_Prepare(transform, within_views=len(path) > 1))
            steps.append(step_for(transform, path))
    return steps


def run(steps: Sequence[Step], rows: RowBatch, room: Room) -> None:
    """Only the last step writes to `room`."""
    for number, step in enumerate(steps, 1):
        step(rows, room if number == len(steps) else scratch)


@dataclass(frozen=True)
class _Prepare:
    """Readies the columns that Python or Views made for a built-in transform."""

    transform: T.Transform
    within_views: bool = False

    def __call__(self, rows: RowBatch, room: Room) -> None:
        prepare_pictures(rows, type(self.transform).__name__)
        makes_bfloat16 = getattr(self.transform, "dtype", None) == BFLOAT16
        for name in rows.named("image"):
            refuse_bfloat16(name)
            # The schema gives the dtype of a plain field. Any other column's name must.
            if makes_bfloat16 and (self.within_views or OPENING in name):
                marked = name_of(place_of(name)._replace(mark=BFLOAT16))
                rows.columns[marked], rows.kinds[marked] = rows.columns.pop(name), "image"


@step_for.register
def _views(transform: T.Views, path: Path) -> Step:
    chains = (compile_steps(numbered(view, (*path, n))) for n, view in enumerate(transform.views))
    labels = (step.fn.label for step in every_transform([transform]) if isinstance(step, T.Python))
    drops_objects = any("Sanitize" in label for label in labels)
    return Branch([functools.partial(run, steps) for steps in chains], drops_objects)
