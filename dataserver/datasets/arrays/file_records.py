"""Finds the records of one open file: along an axis, or one for each array or group."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import numpy as np

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.arrays.detector import choose_scan
from dataserver.datasets.arrays.field_selection import (
    FieldSelection,
    choose,
    field_names,
    listed,
    selected,
)
from dataserver.datasets.arrays.matlab import is_internal
from dataserver.datasets.arrays.record_axis import (
    LABEL_NAMES,
    MANY,
    AxisGuess,
    Member,
    guess_axis,
    is_colour_picture,
    is_grey_picture,
    is_picture,
    largest,
)
from dataserver.datasets.arrays.series import (
    Key,
    Series,
    find_series,
    matching_keys,
    name_of,
    names_splits,
    pattern_fields,
    sorted_keys,
)
from dataserver.datasets.arrays.stored import (
    ArrayFile,
    JoinedArray,
    MemoryArray,
    OneRecord,
    StoredArray,
)
from dataserver.sources.base import evenly_spaced
from dataserver_client.common.schema import Column
from dataserver_client.errors import DatasetError, UsageError, unknown_name
from dataserver_client.spec import DatasetSpec

SAMPLED_MEMBERS = 8
_COMPARED_EVERY = 256
_MAX_OTHERS = 1000
_AS_CLASSES = 'If the groups are classes, set select = {"image": "*/*", "label": "*"}'
_AS_PICTURES = 'If each array is one record, set select="*" and axis="new"'
_BOTH_WAYS = 'Set axis="new" if each is one record, or axis=0 to join their rows end to end'


def records_of(file: ArrayFile, spec: DatasetSpec, where: str) -> Iterator[FieldSelection]:
    """Yield the file's records in runs. Each must be used before the next is asked for."""
    names = selected(spec).values()
    if scan := choose_scan(file, spec, where):
        yield scan
    elif has_patterns(file, spec):
        yield from _selected_series(file, spec, where)
    elif spec.axis in (None, "new") and not (names and all(map(file.find, names))):
        yield from _found_series(file, spec, where)
    elif spec.axis == "new":
        yield whole_file(file, spec, where, 0)
    else:
        yield _along_axis(file, spec, where)


def has_patterns(file: ArrayFile, spec: DatasetSpec) -> bool:
    return any("*" in name and not file.find(name) for name in selected(spec).values())


def whole_file(file: ArrayFile, spec: DatasetSpec, where: str, number: int) -> FieldSelection:
    """Make the file one record. `number` counts the files that came before it."""
    wanted, choice = selected(spec), FieldSelection({}, is_one_record=True)
    if isinstance(spec.select, tuple):
        wanted = {name.lstrip("@").replace("@", "_"): x for name, x in wanted.items()}
    if not wanted:
        arrays = {x: OneRecord(y) for x, y in file.arrays().items() if not is_internal(x)}
        choice.leave_out({name: x.flaw for name, x in arrays.items() if x.flaw}, where)
        names = field_names(name for name, array in arrays.items() if not array.flaw)
        if not names:
            raise DatasetError(f"{where} has no array that can be served: {choice.warnings}")
        wanted = {name: stored for stored, name in names.items()}
        wanted |= _label_attribute(file, ["", *wanted.values()], (), wanted, choice, where)
    for name, stored in wanted.items():
        if (array := _array_or_attribute(file, stored)) is None:
            raise UsageError(f"in {where}: {unknown_name('array', stored, file.names)}"[:2000])
        choice.fields[name] = _one_record(array, number, f"{stored} in {where}")
    return choice


def _along_axis(file: ArrayFile, spec: DatasetSpec, where: str) -> FieldSelection:
    arrays = file.arrays(selected(spec).values(), strict=not spec.select)
    try:
        return choose(arrays, spec, where)
    except DatasetError:
        if spec.select or (signal := _signal(file)) is None:
            raise
    return choose(file.arrays([signal]), replace(spec, axis=spec.axis or 0), where, main=signal)


def _as_table(file: ArrayFile, spec: DatasetSpec, where: str) -> FieldSelection:
    """Serve the arrays as fields, with a warning if they all look like single pictures."""
    choice = _along_axis(file, spec, where)
    arrays = {name: array for name, (array, _) in choice.fields.items()}
    are_pictures = all(is_colour_picture("", x) or is_grey_picture(x) for x in arrays.values())
    if are_pictures and len(arrays) > 1 and not spec.select:
        choice.warnings.append(
            f"{listed(arrays)} in {where} look like images, but each of their rows is served as "
            f"a record. Set axis=0 to confirm that. {_AS_PICTURES}"
        )
    return choice


def _signal(file: ArrayFile) -> str | None:
    """Return the one stack of frames that a NeXus file marks as its data, if there is one."""

    def text(group: str, attribute: str) -> str:
        found = file.attribute(group, attribute)
        value = np.asarray(found.load()).flat[0] if found and found.nbytes else ""
        return value.decode("ascii", "replace") if isinstance(value, bytes) else str(value)

    groups = {name.rpartition("/")[0] for name in file.names}
    names = [
        f"{group}/{text(group, 'signal') or 'data'}"
        for group in groups
        if text(group, "NX_class") == "NXdata"
    ]
    stacks = [name for name in names if (array := file.find(name)) and len(array.shape) > 2]
    return stacks[0] if len(stacks) == 1 else None


def _found_series(file: ArrayFile, spec: DatasetSpec, where: str) -> Iterator[FieldSelection]:
    """Serve a series if the file holds one, and otherwise serve its arrays as fields."""
    series = find_series(file.names)
    guess, is_asked = AxisGuess(None), spec.axis == "new"
    if series is not None:
        series = _with_classes(file, series)
        members = _sampled(file, series)
        if _is_main_content(file, series, members, is_asked):
            guess = _guess(series, members)
        else:
            series = None
    if series is None:
        yield whole_file(file, spec, where, 0) if is_asked else _as_table(file, spec, where)
        return
    count, is_even = len(series.keys), _share_length(members)
    found = f"{where} holds {count:,} of {', '.join(series.patterns.values())[:200]}"
    # Arrays of one length could be fields, as they have been since the first release.
    least = MANY if is_even and not guess.is_sure else 3
    if is_asked or (guess.axis == "new" and count >= least):
        _require_one_series(series, found)
        warnings = [] if is_asked or spec.select else _doubts(series, members[0], guess, found)
        yield from _one_each(file, series, spec, where, warnings)
    elif guess == AxisGuess(0, True) and (count >= least or not is_even) and not series.rivals:
        yield _joined(file, series, spec, where)
    else:
        example = f"select = {series.patterns}"[:500]
        advice = f"{found}. If they are not the fields of a table, set {example}. {_BOTH_WAYS}"
        is_table = len(members[0][largest(members[0])].shape) < 2
        if count > 2 and not (is_even or is_table or spec.select):
            raise DatasetError(f"{advice}. They are {listed(file.arrays(strict=False))}")
        try:
            choice = _as_table(file, spec, where)
        except DatasetError as error:
            raise DatasetError(f"{error}. {advice}") from None
        if not spec.select and count >= (4 * MANY if is_table else 3):
            choice.warnings = [*(x for x in choice.warnings if _AS_PICTURES not in x), advice]
        yield choice


def _require_one_series(series: Series, found: str) -> None:
    if series.rivals or names_splits(series.patterns.values()):
        others = f"and {', '.join(series.rivals[:6])}, " * bool(series.rivals)
        raise DatasetError(
            f"{found}, {others}which are not parts of the same records. Name those to serve, as in "
            f'select = "{next(iter(series.patterns.values()))}". {_AS_CLASSES}'
        )


def _doubts(series: Series, member: Member, guess: AxisGuess, found: str) -> list[str]:
    """Say what else a series could be, that is served with one record for each member."""
    if not guess.is_sure:
        return [
            f'{found}, and each is served as one record. Set axis="new" to confirm that, or axis=0 '
            "if they are fields"
        ]
    kinds = {(array.dtype, len(array.shape)) for array in member.values()}
    if (
        len(member) > 1
        and len(kinds) == 1
        and all(x.endswith("*") for x in series.patterns.values())
    ):
        return [
            f'{found}, which are served as fields. Set axis="new" to confirm that. {_AS_CLASSES}'
        ]
    return []


def _guess(series: Series, members: list[Member]) -> AxisGuess:
    name = name_of(series.patterns[largest(members[0])], series.keys[0])
    if len(series.patterns) > 1:  # Then `image` is the name of a field, and not of a record.
        name = next((x for x in name.split("/") if series.keys[0][-1] in x), name)
    return guess_axis(members, len(series.keys), name)


def _sampled(file: ArrayFile, series: Series) -> list[Member]:
    """Return the arrays of a few members, by field."""
    keys = [series.keys[n] for n in evenly_spaced(len(series.keys), SAMPLED_MEMBERS).tolist()]
    found = ({x: file.find(name_of(y, key)) for x, y in series.patterns.items()} for key in keys)
    return [{x: array for x, array in each.items() if array and not array.flaw} for each in found]


def _share_length(members: list[Member]) -> bool:
    return len({member[largest(member)].shape[:1] for member in members}) == 1


def _others(file: ArrayFile, series: Series) -> dict[str, StoredArray]:
    """Return the arrays that belong to no member."""
    taken = series.names()
    names = [name for name in file.names if name not in taken and not is_internal(name)]
    return {name: array for name in names[:_MAX_OTHERS] if (array := file.find(name))}


def _is_main_content(
    file: ArrayFile, series: Series, members: list[Member], is_asked: bool
) -> bool:
    """Tell a series from ordinary arrays whose names or places happen to be alike."""
    if not all(members):
        return False
    main = largest(members[0])
    first = members[0][main]
    if not series.is_numbered and not _are_alike(file, series, main, is_asked):
        return False
    others = _others(file, series).values()
    if any(x.nbytes > first.nbytes * len(series.keys) for x in others):
        return False
    # A label for each row of the arrays shows that they are fields.
    rows = first.shape[:1] if _share_length(members) else ()
    is_labelled = rows not in ((), (len(series.keys),)) and any(x.shape[:1] == rows for x in others)
    return is_asked or not is_labelled or (len(series.keys) > 2 * MANY and rows[0] <= 4)


def _are_alike(file: ArrayFile, series: Series, main: str, is_asked: bool) -> bool:
    """Whether arrays that share nothing but their place are enough, and all of one kind."""
    keys, pattern = series.keys, series.patterns[main]
    is_plain = "*/" not in pattern and not has_image_suffix(keys[0][-1])
    first = file.find(name_of(pattern, keys[0]))
    is_likely = is_asked or (first is not None and is_picture(first.shape))
    least = 3 if not is_plain or (is_likely and pattern != "*") else MANY if is_likely else 2 * MANY
    if len(keys) < least or (len(keys) < 2 * MANY and names_splits(key[-1] for key in keys)):
        return False
    kinds = set()
    for number in evenly_spaced(len(keys), _MAX_OTHERS).tolist():
        if (array := file.find(name_of(pattern, keys[number]))) is None:
            return False
        # Pictures may be grey among coloured ones.
        kinds.add((array.dtype.kind, 2 if is_picture(array.shape) else len(array.shape)))
    return len(kinds) == 1


def _with_classes(file: ArrayFile, series: Series) -> Series:
    """Take groups of differently named arrays as classes, as the folders of pictures are."""
    names = [name for name in file.names if not is_internal(name)]
    parents = {name.rpartition("/")[0].rpartition("/")[0] for name in names}
    groups = {name.rpartition("/")[0] for name in names}
    if len(parents) != 1 or len(groups) < 2 or "" in groups or names_splits(groups):
        return series
    lasts = [name.rpartition("/")[2] for name in names]
    if len(set(lasts)) < len(lasts) or not series.rivals:
        return series
    # `images/image_1` and `masks/mask_1` are one record, though a mask may be missing.
    numbers = ["".join(filter(str.isdigit, name)) for name in lasts]
    if len(groups) < 4 and len(set(numbers)) < 0.6 * len(numbers) and all(numbers):
        return series
    group = f"{parents.pop()}/*".lstrip("/")
    keys = sorted_keys(matching_keys(f"{group}/*", names))
    return Series({"data": f"{group}/*", "label": group}, keys)


def _selected_series(file: ArrayFile, spec: DatasetSpec, where: str) -> Iterator[FieldSelection]:
    assert spec.select is not None
    patterns = pattern_fields(spec.select) if isinstance(spec.select, tuple) else dict(spec.select)
    patterns = {name: pattern.strip("/") for name, pattern in patterns.items()}
    stars = max(pattern.count("*") for pattern in patterns.values())
    keys: set[Key] = set()
    for pattern in patterns.values():
        path = pattern.rpartition("@")[0] or pattern
        own = matching_keys(path, [*file.names, *file.broken_links])
        if "*" in path and not own:
            raise UsageError(f"{pattern!r} matches no array of {where}, such as {file.names[:3]}")
        keys |= own if pattern.count("*") == stars else set()
    series = Series(patterns, sorted_keys(keys))
    axis, members = spec.axis, _sampled(file, series)
    if axis is None:
        axis = _guess(series, members).axis if all(members) else "new"
    if axis == "new":
        yield from _one_each(file, series, replace(spec, select=tuple(patterns)), where, [])
    elif axis == 0:
        yield _joined(file, series, replace(spec, select=tuple(patterns)), where)
    else:
        raise UsageError(
            f"`select` matches {len(keys):,} arrays or groups in {where}. {_BOTH_WAYS}"
        )


def _wanted(file: ArrayFile, series: Series, spec: DatasetSpec, where: str) -> dict[str, str]:
    """Return each field's pattern. `select` may name the fields of a series that was found."""
    if not spec.select:
        return dict(series.patterns)
    asked = selected(spec)
    if isinstance(spec.select, tuple):
        asked = {name: name for name in spec.select}
    for name in asked.values():
        if name not in series.patterns and not file.find(name):
            raise UsageError(f"in {where}: {unknown_name('field', name, series.patterns)}"[:2000])
    return {name: series.patterns.get(usual, usual) for name, usual in asked.items()}


def _joined(file: ArrayFile, series: Series, spec: DatasetSpec, where: str) -> FieldSelection:
    """Join the members' rows end to end."""
    wanted, arrays = _wanted(file, series, spec, where), _others(file, series)
    lengths = set()
    for pattern in wanted.values():
        if "*" in pattern:
            parts = {(x := name_of(pattern, key)): _needed(file, x, where) for key in series.keys}
            if all(part.shape for part in parts.values()):
                arrays[pattern] = JoinedArray(parts, where)
                lengths.add(tuple(part.shape[0] for part in parts.values()))
                continue
            raise DatasetError(f"{pattern} in {where} has no rows. Leave it out with `select`")
        arrays[pattern] = _needed(file, pattern, where)
    if len(lengths) > 1:
        raise DatasetError(
            f"the parts of {', '.join(wanted.values())} in {where} differ in length, so their rows "
            "do not belong together. Check `select`"
        )
    choice = choose(arrays, replace(spec, select=wanted, axis=0), where)
    if not spec.select:
        for stored, name in field_names(arrays).items():
            if stored not in wanted.values() and arrays[stored].shape[:1] == (choice.length,):
                choice.fields.setdefault(name, (arrays[stored], 0))
    return choice


def _one_each(
    file: ArrayFile, series: Series, spec: DatasetSpec, where: str, warnings: list[str]
) -> Iterator[FieldSelection]:
    """Make each member one record."""
    wanted, count = _wanted(file, series, spec, where), len(series.keys)
    others = {name: x for name, x in _others(file, series).items() if not x.flaw and not x.varies}
    choice = FieldSelection({}, warnings=warnings, is_one_record=True)
    if not spec.select:
        if file.broken_links:
            raise next(iter(file.broken_links.values()))
        wanted = _default_fields(file, series, others, choice, where)
    columns = {x: _column(file, x, count, where) for x in wanted.values() if "*" not in x}
    constants = field_names(name for name in others if name not in columns)
    choice.constants = {name: others[stored] for stored, name in constants.items()}
    labels = {x: found for x in wanted.values() if (found := _group_labels(file, series, x))}
    choice.classes = [name.rpartition("/")[2] for name in next(iter(labels.values()), ())]
    named_by = next(x for x in series.patterns.values() if x.count("*") == len(series.keys[0]))
    named_by = named_by[: (named_by + "/").index("/", named_by.rindex("*"))].partition("@")[0]
    for number, key in enumerate(series.keys):
        for name, pattern in wanted.items():
            stored = name_of(pattern, key)
            if pattern in columns:
                choice.fields[name] = MemoryArray(columns[pattern][number : number + 1]), 0
            elif pattern in labels:
                choice.fields[name] = MemoryArray(np.array([labels[pattern][stored]])), 0
            else:
                array = _needed(file, stored, where)
                choice.fields[name] = _one_record(array, number, f"{stored} in {where}")
        choice.key = name_of(named_by, key)
        yield choice
        choice = FieldSelection({}, is_one_record=True)


def _default_fields(
    file: ArrayFile,
    series: Series,
    others: Mapping[str, StoredArray],
    choice: FieldSelection,
    where: str,
) -> dict[str, str]:
    """Return the series' own fields and its labels, and warn of all else that could be a field."""
    wanted, key, count = dict(series.patterns), series.keys[0], len(series.keys)
    for name, pattern in series.patterns.items():
        if (array := file.find(name_of(pattern, key))) and (flaw := OneRecord(array).flaw):
            choice.leave_out({wanted.pop(name): flaw}, where)
    groups = {
        x[: x.index("/", x.rindex("*"))] for x in wanted.values() if "/" in x[x.rindex("*") :]
    }
    wanted |= _label_attribute(
        file, [*sorted(groups), *wanted.values()], key, wanted, choice, where
    )
    for stored, name in field_names(others).items():
        if others[stored].shape[:1] == (count,) and series.counts_up() and name not in wanted:
            wanted[name] = stored
    rest = {name: x for name, x in others.items() if x.shape and name not in wanted.values()}
    if rest:
        choice.warnings.append(
            f"in {where}, {listed(rest)} belong to no record, and are in `constants`. To serve one "
            f"that has a row for each record, add it to select = {wanted}"
        )
    return wanted


def _label_attribute(
    file: ArrayFile,
    owners: Iterable[str],
    key: Key,
    wanted: Mapping[str, str],
    choice: FieldSelection,
    where: str,
) -> dict[str, str]:
    """Return the attribute that holds a record's label, if any, and tell of the other ones."""
    found = [
        f"{owner}@{name}"
        for owner in owners
        for name in file.attribute_names(name_of(owner, key))
        if not name.startswith(("MATLAB_", "NX_", "_")) and not name.isupper()
    ]
    labels = {x.rpartition("@")[2]: x for x in found if x.rpartition("@")[2] in LABEL_NAMES}
    labels = {name: x for name, x in labels.items() if name not in wanted}
    if rest := [x for x in found if x not in labels.values()]:
        choice.warnings.append(
            f"the attributes {', '.join(rest[:6])} of {where} are not served. To serve one for "
            "each record, name it in `select`"
        )
    return labels


def _group_labels(file: ArrayFile, series: Series, pattern: str) -> dict[str, int]:
    """If a pattern names the groups that the members lie in, return each group's number."""
    first = name_of(pattern, series.keys[0])
    if not 0 < pattern.count("*") < len(series.keys[0]) or _array_or_attribute(file, first):
        return {}
    groups = sorted({name_of(pattern, key) for key in series.keys})
    return {} if "@" in pattern else {name: number for number, name in enumerate(groups)}


def _column(file: ArrayFile, name: str, count: int, where: str) -> Column:
    array = _needed(file, name, where)
    if array.flaw or array.varies or count not in (array.shape[:1] or (0,)):
        raise DatasetError(
            f"{name} in {where} {array.flaw or f'is {array.shape}'}, but the patterns in `select` "
            f"match {count:,} records. Leave it out"
        )
    return array.load()


def _array_or_attribute(file: ArrayFile, name: str) -> StoredArray | None:
    owner, at, attribute = name.rpartition("@")
    return file.find(name) or (file.attribute(owner, attribute) if at else None)


def _needed(file: ArrayFile, name: str, where: str) -> StoredArray:
    if (array := _array_or_attribute(file, name)) is None:
        raise DatasetError(
            f"{where} has no {name}, though other records have theirs. Name only the fields that "
            "all records have with `select`"
        )
    return array


def _one_record(array: StoredArray, number: int, label: str) -> tuple[StoredArray, int]:
    # Comparing every array with the library's reading would read the whole dataset twice.
    record = OneRecord(array, number < 2 or not number % _COMPARED_EVERY)
    if record.flaw:
        raise DatasetError(f"{label} {record.flaw}")
    return record, 0
