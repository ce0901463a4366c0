"""Groups a list of transforms into the steps that run it."""

import itertools
from collections.abc import Sequence

from dataserver.transforms.placing import FIXED, PLACERS
from dataserver.transforms.steps import Move, Path, Room, Rows, Step, scratch, step_for
from dataserver_client import transforms as T


def numbered(
    transforms: Sequence[T.Transform], within: Path = ()
) -> list[tuple[Path, T.Transform]]:
    return [((*within, number), transform) for number, transform in enumerate(transforms)]


def fixed_count(transforms: Sequence[T.Transform]) -> int:
    """How many transforms come before the first whose result must not be cached."""
    return len(list(itertools.takewhile(lambda transform: type(transform) in FIXED, transforms)))


def compile_steps(transforms: Sequence[tuple[Path, T.Transform]]) -> list[Step]:
    steps: list[Step] = []
    for moves, group in itertools.groupby(transforms, lambda pair: type(pair[1]) in PLACERS):
        if moves:
            steps.append(Move(list(group)))
        else:
            steps += [step_for(transform, path) for path, transform in group]
    return steps


def run(steps: Sequence[Step], rows: Rows, room: Room) -> None:
    """Only the last step writes to `room`."""
    for number, step in enumerate(steps, 1):
        step(rows, room if number == len(steps) else scratch)
