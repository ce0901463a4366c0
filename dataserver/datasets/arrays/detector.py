"""A detector's master file, which links one scan's frames as data_000001, data_000002 and so on."""

import re
from contextlib import suppress
from dataclasses import replace

import numpy as np

from dataserver.datasets.arrays.field_selection import (
    FieldSelection,
    choose,
    like_one_record,
    selected,
)
from dataserver.datasets.arrays.stored import ArrayFile, JoinedArray, StoredArray
from dataserver_client.errors import DatasetError
from dataserver_client.spec import DatasetSpec

_PART = re.compile(r"((?:.*/)?data)_([0-9]{1,6})(?![0-9])")
_COUNTS = "entry/instrument/detector/detectorSpecific/"


def choose_scan(file: ArrayFile, spec: DatasetSpec, where: str) -> FieldSelection | None:
    """Serve the parts end to end as `data`. Returns None for any other kind of file."""
    matches = [x for name in (*file.names, *file.broken_links) if (x := _PART.fullmatch(name))]
    # Numbers without leading zeros, as in `data_1` and `data_2`, may be those of two detectors.
    if not matches or min(len(x[2]) for x in matches) < 3 or spec.axis not in (None, 0):
        return None
    whole = matches[0][1]
    numbers = {x[0]: int(x[2]) for x in sorted(matches, key=lambda x: x[2]) if x[1] == whole}
    wanted = {name: x.strip("/") for name, x in selected(spec).items()}
    wanted = {name: whole if x == "data" else x for name, x in wanted.items()}
    # A master file keeps its parts in NeXus's group, or in other files.
    if (wanted and whole not in wanted.values()) or not _is_master(file, whole, list(numbers)):
        return None
    arrays = file.arrays(wanted.values(), strict=False)
    for name in set(numbers) - set(file.broken_links):
        arrays.setdefault(name, _found(file, name))
    if not file.broken_links and (whole in arrays or len(numbers) == 1):
        frames = arrays.get(whole) or arrays[next(iter(numbers))]
        with suppress(DatasetError):
            if not spec.select or whole in arrays:
                choice = choose(arrays, replace(spec, select=wanted or None), where)
                served = [array for array, _ in choice.fields.values()]
                has_mask = any(like_one_record(x.shape, frames.shape) for x in served)
                if frames in served and (spec.select or not has_mask):
                    choice.warnings = [x for x in choice.warnings if not _PART.search(x)]
                    return choice
    parts = {name: arrays.pop(name) for name in numbers if name in arrays}
    warnings = _check_complete(file, numbers, parts, where)
    if whole not in arrays or len(parts) < len(numbers):
        arrays[whole] = JoinedArray(parts, where)
    choice = choose(arrays, replace(spec, select=wanted or None, axis=0), where, main=whole)
    choice.warnings += warnings
    return choice


def _is_master(file: ArrayFile, whole: str, names: list[str]) -> bool:
    if whole == "entry/data/data":
        return True
    first = file.find(names[0]) if names[0] not in file.broken_links else None
    return first is not None and len(first.shape) == 3 and len(first.stamps) > 1


def _found(file: ArrayFile, name: str) -> StoredArray:
    array = file.find(name)
    assert array is not None
    return array


def _check_complete(
    file: ArrayFile, numbers: dict[str, int], parts: dict[str, StoredArray], where: str
) -> list[str]:
    """A scan may stop early, but a gap would shift all later frames against their positions."""
    names = list(numbers)
    for name in names[: max(len(parts), 1)]:
        if name not in parts:
            raise file.broken_links[name]
    present = [numbers[name] for name in parts]
    if gaps := sorted(set(range(min(present[0], 1), present[-1])) - set(present)):
        stem = names[0].rpartition("_")[0]
        raise DatasetError(
            f"{where} links {names[0]} to {names[-1]}, but not part {gaps[0]}. To join the rest, "
            f'set select = {{"data": "{stem}_*"}} and axis = 0'
        )
    count, planned = sum(part.shape[0] for part in parts.values()), _planned_frames(file)
    missing = names[len(parts) :]
    if missing and count != planned:
        return [
            f"{where} links {', '.join(missing[:3])}{' and more' * (len(missing) > 3)}, which "
            f"cannot be found, so only the {count:,} frames before that are served. If the scan "
            "was not stopped early, put the missing files beside the master file"
        ]
    if planned is not None and count < planned:
        return [f"{where} has {count:,} frames, though its scan was to have {planned:,}"]
    return []


def _planned_frames(file: ArrayFile) -> int | None:
    images, triggers = (file.find(_COUNTS + name) for name in ("nimages", "ntrigger"))
    counts = [x for x in (images, triggers) if x and x.dtype.kind in "iu" and set(x.shape) <= {1}]
    return int(np.prod([np.asarray(x.load()).item() for x in counts])) if images in counts else None
