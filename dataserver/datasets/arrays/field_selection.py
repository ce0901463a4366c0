"""Decides which of a file's arrays are fields, and along which axis the records run."""

import math
import re
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

from dataserver.datasets.arrays.matlab import is_internal
from dataserver.datasets.arrays.stored import StoredArray
from dataserver_client.errors import DatasetError, UsageError, unknown_name
from dataserver_client.spec import DatasetSpec

SPLIT_WORDS = re.compile(
    r"(?<![a-z])(?:train(?:ing)?|val|valid|validation|test(?:ing)?|dev|eval)(?![a-z])", re.I
)
_LISTED = 12


@dataclass
class FieldSelection:
    """A run of records, and all else that was found with them."""

    fields: dict[str, tuple[StoredArray, int]]  # each with its record axis
    constants: dict[str, StoredArray] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)  # with the reason
    offered: dict[str, tuple[StoredArray, int]] = field(default_factory=dict)  # only on request
    warnings: list[str] = field(default_factory=list)
    warns_of_constants: bool = False  # if they cannot be kept; not if the user chose the fields
    is_one_record: bool = False  # whether whole arrays make the record, so that shapes may vary
    key: str | None = None  # the name of that record
    classes: list[str] = field(default_factory=list)

    def leave_out(self, flaws: Mapping[str, str], where: str) -> None:
        self.left_out |= flaws
        shown = list(flaws.items())[:_LISTED]
        self.warnings += [f"{name} in {where} is left out: it {flaw}" for name, flaw in shown]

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


def choose(
    arrays: Mapping[str, StoredArray], spec: DatasetSpec, where: str, main: str | None = None
) -> FieldSelection:
    """Choose the fields and constants. `main` names the array of records, if that is known."""
    wanted = selected(spec)
    usable = {name: array for name, array in arrays.items() if not array.flaw}
    optional = _optional(usable, wanted)
    usable = {name: array for name, array in usable.items() if name not in optional}
    visible = {x: y for x, y in usable.items() if not is_internal(x) or x in wanted.values()}
    axis = spec.axis if isinstance(spec.axis, int) else _usual_axis(visible)
    axes = {name: axis if len(array.shape) > 1 else 0 for name, array in visible.items()}
    named = {x: visible[x] for x in wanted.values() if x in visible}
    axes |= _other_axes(named or (visible if len(visible) == 1 else {}), axes, spec)
    lengths = {
        name: array.shape[axes[name]]
        for name, array in visible.items()
        if len(array.shape) > axes[name]
    }
    if axis and not any(axes[name] for name in lengths):
        raise UsageError(f"no array in {where} has an axis {axis}: it holds {listed(arrays)}")
    if not wanted:
        if not lengths:
            reasons = "".join(f". {name} {x.flaw}" for name, x in arrays.items() if x.flaw)
            raise DatasetError(
                f"{where} has no array of records: it holds {listed(arrays)}{reasons}"
            )
        chosen = (
            _beside(main, visible, lengths) if main else _record_arrays(visible, lengths, where)
        )
        wanted = {name: stored for stored, name in field_names(chosen).items()}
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
            f"{listed({stored: arrays[stored] for stored in wanted.values()})}. "
            "Check `select` and `axis`"
        )
    if not length:
        raise DatasetError(f"{where} is empty: it holds {listed(arrays)}")
    choice = FieldSelection({name: (arrays[x], axes[x]) for name, x in wanted.items()})
    rest = {
        name: array
        for name, array in usable.items()
        if lengths.get(name) != length or (main and not spec.select and name not in wanted.values())
    }
    rest |= {x: array for x, array in optional.items() if array.shape[:1] != (length,)}
    for group in (usable, optional):  # An optional array must not rename another.
        own = field_names(x for x in group if x in rest and not rest[x].varies)
        choice.constants = {name: rest[x] for x, name in own.items()} | choice.constants
    flaws = {name: array.flaw for name, array in arrays.items() if array.flaw}
    if spec.select:
        choice.left_out = flaws
        choice.warnings += _doubts_of_axes(choice, where) if spec.axis is None else []
    else:
        choice.leave_out({x: flaw for x, flaw in flaws.items() if not is_internal(x)}, where)
        choice.warns_of_constants = not main
        # Where the records are known, long tables are the instrument's, such as its calibration.
        tables = {x for x, y in rest.items() if main and len(y.shape) < 3}
        tables = {x for x in tables if max(rest[x].shape, default=0) >= 2 * length}
        unserved = {x: y for x, y in (rest | optional).items() if x not in tables}
        _offer_others(choice, unserved, list(wanted.values()), where)
    return choice


def _optional(
    arrays: Mapping[str, StoredArray], wanted: Mapping[str, str]
) -> dict[str, StoredArray]:
    """Return the optional arrays that are not served by default. A file's main content is."""
    found = {x: y for x, y in arrays.items() if y.is_optional and x not in wanted.values()}
    if not found or wanted:
        return found
    visible = [array for name, array in arrays.items() if not is_internal(name) and array.shape]
    sizes = [array.nbytes for array in visible if array.is_optional]
    usual = [x.nbytes for x in visible if not x.is_optional and _vector_axis(x) is None]
    return found if not sizes or max(sizes) < max(usual, default=0) else {}


def _vector_axis(array: StoredArray) -> int | None:
    """Return the one axis that is longer than 1, as in MATLAB's row and column vectors."""
    axes = [axis for axis, side in enumerate(array.shape) if side != 1]
    return axes[0] if len(axes) == 1 else None


def _other_axes(
    chosen: Mapping[str, StoredArray], axes: Mapping[str, int], spec: DatasetSpec
) -> dict[str, int]:
    """Return other axes for arrays that would differ in length, if their shapes settle them."""
    vectors = {name: axis for name, x in chosen.items() if (axis := _vector_axis(x)) is not None}
    lengths = {array.shape[axes[name] :][:1] for name, array in chosen.items()}
    is_matlab = spec.axis is None and any(array.is_matlab for array in chosen.values())
    if len(lengths) < 2:
        return vectors if is_matlab and len(vectors) == len(chosen) else {}
    # A column vector is MATLAB's, and there a table's records are its rows: the last axis here.
    counts = {chosen[name].shape[axis] for name, axis in vectors.items() if axis}
    if is_matlab and not counts:
        ends = ({*array.shape[:1], *array.shape[-1:]} for array in chosen.values())
        counts = set.intersection(*ends) - {1}
    if spec.axis is not None or len(counts) != 1:
        return vectors
    tables = {
        name: len(array.shape) - 1
        for name, array in chosen.items()
        if len(array.shape) > 1 and array.shape[-1] in counts
        if array.shape[0] not in counts or len(array.shape) == 2
    }
    return tables | vectors


def _doubts_of_axes(choice: FieldSelection, where: str) -> list[str]:
    """Warn of arrays whose first and last axes both fit, if the fields' axes differ anyway."""
    if not any(axis for _, axis in choice.fields.values()):
        return []
    return [
        f"{name} {array.shape} in {where} fits along its first and its last axis, and its records "
        f"are taken along axis {axis}. Set `axis` to confirm or change that"
        for name, (array, axis) in choice.fields.items()
        if len(array.shape) > 1 and array.shape[0] == array.shape[-1] == choice.length > 1
    ]


def _offer_others(
    choice: FieldSelection, others: Mapping[str, StoredArray], served: list[str], where: str
) -> None:
    """Warn of each array that is not served, though it could be records."""
    length, offered, doubtful = choice.length, {}, {}
    main, main_axis = max(choice.fields.values(), key=lambda field: field[0].nbytes)
    record = main.record_shape(main_axis)
    for name, array in others.items():
        if is_internal(name) or math.prod(array.shape) < 2:
            continue
        axis = _vector_axis(array) or 0
        if array.shape[axis] == length:
            offered[name] = array, axis
        elif _could_be_records(array, length, record) or SPLIT_WORDS.search(name):
            doubtful[name] = array
    names = field_names([*served, *offered])
    for stored, (array, axis) in offered.items():
        if not like_one_record(array.shape, main.shape):
            if names[stored] not in choice.fields:
                choice.offered[names[stored]] = array, axis
            choice.warnings.append(
                f"{stored} {array.shape} in {where} has a value for each record, but is not served "
                f"by default. To serve it, set select = {[*served[:_LISTED], stored]}"
            )
    if doubtful:
        choice.warnings.append(
            f"{where} has {length:,} records of {', '.join(served[:_LISTED])}. {listed(doubtful)} "
            "could be records too, but differ in length and are not served. Name the fields with "
            '`select`, and set `axis` if the records do not run along the first, or axis="new" if '
            "the whole file is one record"
        )


def _could_be_records(array: StoredArray, length: int, record: tuple[int, ...]) -> bool:
    """Masks, probes, means and names of classes are plainly constants. Much else is not."""
    shape = tuple(side for side in array.shape if side != 1)
    if array.varies or length in shape:
        return array.varies or shape != record[-len(shape) :]
    if shape == record[-len(shape) :]:
        # The records may be the colours of one picture, or the rows of MATLAB's table.
        return (length in (3, 4) and len(shape) == 2) or (len(shape) == 1 and array.shape[0] == 1)
    if len(array.shape) > 1 and array.shape[0] > 1:
        is_stack = len(shape) > 2 and len(array.shape) == len(record) + 1
        return is_stack or array.shape[1:] == record or 2 * array.shape[0] > length
    # A few strings are the names of classes.
    return shape[0] / length > (0.8 if array.dtype.kind in "SUO" else 0.5)


def like_one_record(shape: tuple[int, ...], records: tuple[int, ...]) -> bool:
    """Whether the shape is that of a mask, a probe or a mean."""
    return 2 <= len(shape) < len(records) and shape == records[-len(shape) :]


def _beside(main: str, arrays: Mapping[str, StoredArray], lengths: Mapping[str, int]) -> list[str]:
    """Return `main`, and after it the arrays that have a value for each of its records."""
    if main not in lengths:
        return [main]
    sharing = [name for name in lengths if lengths[name] == lengths[main] and name != main]
    return [
        main,
        *(x for x in sharing if not like_one_record(arrays[x].shape, arrays[main].shape)),
    ]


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
    sharing = [name for name in lengths if lengths[name] == lengths[largest]]
    other_lengths = Counter(
        lengths[name]
        for name in candidates
        if lengths[name] != lengths[largest] and not like_one_record(arrays[name].shape, shape)
    )
    # An array of length 1 that is the largest could be a single record or a constant.
    larger_exists = any(arrays[name].nbytes > arrays[largest].nbytes for name in lengths)
    if (len(sharing) == 1 and (other_lengths or larger_exists)) or max(
        other_lengths.values(), default=0
    ) > 1:
        raise DatasetError(
            f"the arrays of {where} differ in length, so it is not clear which are the records: "
            f"{listed(arrays)}. Name the fields, as in select = {sharing[:_LISTED]}, "
            'and set `axis` if the records do not run along the first. Set axis="new" if each file '
            'is one record, and select="*" as well if each array is'
        )
    return sharing


def listed(arrays: Mapping[str, StoredArray]) -> str:
    shown = [f"{name} {array.shape}" for name, array in list(arrays.items())[:_LISTED]]
    more = f" and {len(arrays) - _LISTED:,} more" if len(arrays) > _LISTED else ""
    return (", ".join(shown) or "no arrays") + more
