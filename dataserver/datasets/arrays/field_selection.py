"""Decides which of a file's arrays are fields, and along which axis the records run."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dataserver.datasets.arrays.stored import StoredArray
from dataserver_client.errors import DatasetError, UsageError, unknown_name
from dataserver_client.spec import DatasetSpec

log = logging.getLogger("dataserver")

_LISTED = 12


@dataclass
class FieldSelection:
    fields: dict[str, tuple[StoredArray, int]]  # each with its record axis
    constants: dict[str, StoredArray] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason

    @property
    def length(self) -> int:
        array, axis = next(iter(self.fields.values()))
        return array.shape[axis]


def selected(spec: DatasetSpec) -> dict[str, str]:
    """The stored name of each field that the settings ask for."""
    if isinstance(spec.select, Mapping):
        return dict(spec.select)
    return {name: stored for stored, name in field_names(spec.select or ()).items()}


def field_names(stored_names: Iterable[str]) -> dict[str, str]:
    """Name each path by its last part, or if two would clash, by all its parts joined by `_`."""
    last = {name: name.rstrip("/").rpartition("/")[2] for name in stored_names}
    counts = Counter(last.values())
    names = {
        name: short if counts[short] == 1 else re.sub("/+", "_", name.strip("/"))
        for name, short in last.items()
    }
    return names if len(set(names.values())) == len(names) else {name: name for name in names}


def choose(arrays: Mapping[str, StoredArray], spec: DatasetSpec, where: str) -> FieldSelection:
    usable = {name: array for name, array in arrays.items() if not array.flaw}
    axis = _usual_axis(usable) if spec.axis is None else spec.axis
    axes = {name: axis if len(array.shape) > 1 else 0 for name, array in usable.items()}
    lengths = {
        name: array.shape[axes[name]]
        for name, array in usable.items()
        if len(array.shape) > axes[name]
    }
    if axis and not any(axes[name] for name in lengths):
        raise UsageError(f"no array in {where} has an axis {axis}: it holds {_listed(arrays)}")
    wanted = selected(spec)
    if not wanted:
        if not lengths:
            flaws = "".join(f". {name} {x.flaw}" for name, x in arrays.items() if x.flaw)
            raise DatasetError(
                f"{where} has no array of records: it holds {_listed(arrays)}{flaws}"
            )
        names = field_names(_record_arrays(usable, lengths, where))
        wanted = {name: stored for stored, name in names.items()}
    for stored in wanted.values():
        if stored not in arrays:
            raise UsageError(f"in {where}: {unknown_name('array', stored, arrays)}"[:2000])
        if stored not in lengths:
            reason = arrays[stored].flaw or f"has no axis {axis}: it is {arrays[stored].shape}"
            raise DatasetError(f"{stored} in {where} {reason}")
    length, *others = {lengths[stored] for stored in wanted.values()}
    if others:
        raise DatasetError(
            f"the selected arrays of {where} differ in length along axis {axis}: "
            f"{_listed({stored: arrays[stored] for stored in wanted.values()})}. "
            "Check `select` and `axis`"
        )
    if not length:
        raise DatasetError(f"{where} is empty: it holds {_listed(arrays)}")
    constants = field_names(name for name in usable if lengths.get(name) != length)
    left_out = {name: array.flaw for name, array in arrays.items() if array.flaw}
    for name, flaw in list(left_out.items())[: 0 if spec.select else _LISTED]:
        log.warning("%s in %s is left out: it %s", name, where, flaw)
    return FieldSelection(
        {name: (arrays[stored], axes[stored]) for name, stored in wanted.items()},
        {name: arrays[stored] for stored, name in constants.items()},
        left_out,
    )


def _usual_axis(arrays: Mapping[str, StoredArray]) -> int:
    """Return 0, unless all arrays start with axes of length 1 and several agree on the next."""
    shapes = [array.shape for array in arrays.values() if array.shape]
    for axis in range(min(map(len, shapes), default=0)):
        if lengths := Counter(shape[axis] for shape in shapes if shape[axis] != 1):
            return axis if max(lengths.values()) > 1 else 0
    return 0


def _record_arrays(
    arrays: Mapping[str, StoredArray], lengths: Mapping[str, int], where: str
) -> list[str]:
    """Return the arrays that are as long as the largest. Raises if the choice is ambiguous."""
    candidates = [name for name in lengths if lengths[name] != 1] or list(lengths)
    largest = max(candidates, key=lambda name: arrays[name].nbytes)
    shape = arrays[largest].shape

    def like_one_record(other: tuple[int, ...]) -> bool:  # a mask, a probe or a mean
        return 2 <= len(other) < len(shape) and other == shape[-len(other) :]

    sharing = [name for name in lengths if lengths[name] == lengths[largest]]
    other_lengths = Counter(
        lengths[name]
        for name in candidates
        if lengths[name] != lengths[largest] and not like_one_record(arrays[name].shape)
    )
    # An array of length 1 that is the largest could be a single record or a constant.
    larger_exists = any(arrays[name].nbytes > arrays[largest].nbytes for name in lengths)
    if (len(sharing) == 1 and (other_lengths or larger_exists)) or max(
        other_lengths.values(), default=0
    ) > 1:
        raise DatasetError(
            f"the arrays of {where} differ in length, so it is not clear which are the records: "
            f"{_listed(arrays)}. Name the fields, as in select = {sharing[:_LISTED]}, "
            "and set `axis` if the records do not run along the first"
        )
    return sharing


def _listed(arrays: Mapping[str, StoredArray]) -> str:
    shown = [f"{name} {array.shape}" for name, array in list(arrays.items())[:_LISTED]]
    more = f" and {len(arrays) - _LISTED:,} more" if len(arrays) > _LISTED else ""
    return (", ".join(shown) or "no arrays") + more
