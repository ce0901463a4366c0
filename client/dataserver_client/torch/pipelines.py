"""Translates the drop-in's transforms into built-in transforms that give the same bytes."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils import data

import torch
from dataserver_client import transforms as T
from dataserver_client.common.normalize import NormalizeTable
from dataserver_client.common.pillow_order import order_is_known
from dataserver_client.usercode import known_steps
from dataserver_client.usercode.from_torchvision import FIRST_DRAWING, transform_list
from dataserver_client.usercode.known_steps import CHANGE_NOTHING, Holds, NoBuiltIn, Role
from dataserver_client.usercode.level_tables import dtype_name, level_table
from dataserver_client.usercode.patches import (
    NeedsPython,
    require_unpatched_object,
    require_unpatched_steps,
)
from dataserver_client.usercode.pickles import label_of
from dataserver_client.usercode.provenance import every_transform, list_sources


@dataclass(frozen=True)
class TranslatedPipeline:
    steps: tuple[tuple[str, str], ...]  # the name of each of the user's steps, and a note on it
    transforms: tuple[T.Transform, ...]
    sources: tuple[str, ...]
    dtype: Any

    def routes(self) -> list[dict[str, Any]]:
        return [
            {"name": name, "route": "built-in", **({"note": note} if note else {})}
            for name, note in self.steps
        ]


def translate(transform: Any, exactly: bool = False) -> TranslatedPipeline:
    """Raise NeedsPython if any transform has no built-in counterpart.

    With `exactly`, that includes transforms whose counterpart gives slightly different pixels.
    """
    try:
        return _translate(list(_flattened(transform)), exactly)
    except NoBuiltIn as reason:
        raise NeedsPython(f"its {reason}") from None


def _translate(steps: list[Any], exactly: bool) -> TranslatedPipeline:
    require_unpatched_steps()
    if not order_is_known():
        raise NeedsPython("this release of Pillow resizes in a way that dataserver does not know")
    before: list[T.Transform] = []
    after: list[T.Transform] = []
    by_level: list[Any] = []
    noted: list[tuple[str, str]] = []
    on_pil: list[Any] = []
    made_on_pil = 0
    holds: Holds = "pil"
    for step in steps:
        name, note = known_steps.name_of(step), ""
        if name in CHANGE_NOTHING or (
            holds in ("image", "bytes") and known_steps.keeps_bytes(step)
        ):
            by_level.append(step)
        elif known_steps.role_of(step) in (Role.CONVERTS, Role.BY_LEVEL):
            if any(type(x).__name__ not in known_steps.FLIPS for x in every_transform(after)):
                raise NoBuiltIn(f"{label_of(step)} comes after RandomErasing")
            by_level.append(step)
            is_first = holds == "pil" and name in known_steps.TO_BYTES
            holds = "floats" if not is_first else "image" if name == "ToImage" else "bytes"
        else:
            built_ins = known_steps.translated(step, holds)
            (after if holds == "floats" else before).extend(built_ins)
            if holds == "pil":
                on_pil.append(step)
                made_on_pil = len(before)
            if holds == "image" and known_steps.differs_on_bytes(step):
                note = known_steps.TO_IMAGE_NOTE
            for leaf in known_steps.leaves(step):
                _check_fill(leaf)
                if exactly and (note or known_steps.name_of(leaf) == "GaussianBlur"):
                    raise NoBuiltIn(f"{label_of(leaf)} would give slightly different pixels")
        noted.append((label_of(step), note))
    lookup, dtype = _table(by_level, _channels(before))
    if any(known_steps.name_of(step) in FIRST_DRAWING for step in on_pil[2:]):
        before[:made_on_pil] = transform_list(on_pil)  # It keeps the first release's draws.
    transforms = (*before, *lookup, *after)
    return TranslatedPipeline(tuple(noted), transforms, list_sources(transforms), dtype)


def _flattened(step: Any) -> Iterator[Any]:
    step = known_steps.unwrapped(step)
    if known_steps.role_of(step) is None:
        raise NoBuiltIn(f"transform {label_of(step)} has no built-in counterpart")
    require_unpatched_object(step)
    if known_steps.name_of(step) not in ("Compose", "Sequential"):
        yield step
        return
    if type(members := known_steps.members_of(step)) not in (list, tuple):
        raise NoBuiltIn("Compose does not hold a plain list")
    for member in members:
        yield from _flattened(member)


def _check_fill(step: Any) -> None:
    """A fill must be whole numbers from 0 to 255, which Pillow takes as they are."""
    fill: Any = step._fill["others"] if hasattr(step, "_fill") else getattr(step, "fill", 0)
    levels = list(fill) if type(fill) in (list, tuple) else [0 if fill is None else fill]
    if len(levels) not in (1, 3) or not all(
        type(x) in (int, float) and x in range(256) for x in levels
    ):
        raise NoBuiltIn(f"{label_of(step)} has a fill that is not a colour: {fill!r}")


def _channels(transforms: list[T.Transform]) -> int:
    channels = 3
    for transform in transforms:
        if isinstance(transform, T.Grayscale):
            channels = transform.num_output_channels
        elif any(
            getattr(x, "num_output_channels", channels) != channels
            for x in every_transform([transform])
        ):
            raise NoBuiltIn("Grayscale leaves some images with fewer channels than others")
    return channels


def _table(steps: list[Any], channels: int) -> tuple[list[NormalizeTable], Any]:
    table = level_table(steps, channels)
    sample = torch.zeros((1, 1, 1)).as_subclass(table.kind)
    if type(data.default_collate([sample])) is not torch.Tensor:
        raise NoBuiltIn("transform does not give a plain tensor")
    if table.values is None:
        return [], table.dtype
    return [NormalizeTable(table.values.tobytes(), dtype_name(table.dtype))], table.dtype
