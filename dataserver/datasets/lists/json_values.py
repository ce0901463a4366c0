"""Turns values from Python's `json` into Arrow arrays, for the lines that pyarrow refuses.

Those have NaN or Infinity, very large numbers, half of an emoji, or keys that change their type.
"""

import json
from collections.abc import Iterator, Sequence
from functools import reduce
from itertools import accumulate
from typing import Any

import pyarrow as pa
from pyarrow import types

_SCALARS = {bool: pa.bool_(), int: pa.int64(), float: pa.float64(), str: pa.string()}
# This stands for a key whose values have no type in common. It is served as text.
_MIXED = pa.large_string()
_ONLY_NAN = pa.float32()  # pandas writes NaN for a gap in any column, so it fits any type.


def type_of(values: Sequence[Any]) -> Any:
    """Return the type of a key's values, which may be provisional until it is `settled`."""
    kinds = []
    for kind in set(map(type, values)) - {type(None)}:
        own: list[Any] = [value for value in values if type(value) is kind]
        if kind is dict:
            keys = dict.fromkeys(key for value in own for key in value)
            kinds.append(pa.struct((x, type_of([value.get(x) for value in own])) for x in keys))
        elif kind is list:
            kinds.append(pa.list_(type_of([item for value in own for item in value])))
        elif kind is int and not -(2**63) <= min(own) <= max(own) < 2**63:
            kinds.append(_MIXED)  # Such large values are identifiers, which floats would round.
        else:
            kinds.append(_ONLY_NAN if all(map(_is_nan, own)) else _SCALARS[kind])
    return reduce(common_type, kinds, pa.null())


def common_type(first: Any, second: Any) -> Any:
    pair = {first, second}
    if types.is_struct(first) and types.is_struct(second):
        members = {member.name: member.type for member in first}
        for member in second:
            members[member.name] = common_type(members.get(member.name, pa.null()), member.type)
        return pa.struct(members)
    if types.is_list(first) and types.is_list(second):
        return pa.list_(common_type(first.value_type, second.value_type))
    if len(pair) == 2 and pair <= {pa.int64(), pa.float64(), _ONLY_NAN}:
        return pa.float64()
    for gap in (pa.null(), _ONLY_NAN):
        pair = pair - {gap} or pair
    return pair.pop() if len(pair) == 1 else _MIXED


def settled(kind: Any) -> Any:
    """pyarrow takes a string that looks like a date for one, but in JSON it is text."""
    if types.is_struct(kind):
        return pa.struct((member.name, settled(member.type)) for member in kind)
    if types.is_list(kind):
        return pa.list_(settled(kind.value_type))
    if types.is_timestamp(kind) or kind == _MIXED:
        return pa.string()
    return pa.float64() if kind == _ONLY_NAN else kind


def mixed_keys(kind: Any, name: str = "") -> Iterator[str]:
    if types.is_struct(kind):
        for member in kind:
            yield from mixed_keys(member.type, f"{name}.{member.name}" if name else member.name)
    elif types.is_list(kind):
        yield from mixed_keys(kind.value_type, name)
    elif kind == _MIXED:
        yield name


def array_of(values: Sequence[Any], kind: Any) -> Any:
    """Convert a key's values to its settled type. NaN is a gap, except among numbers."""
    if types.is_floating(kind):
        return pa.array([None if x is None else float(x) for x in values], kind)
    values = [None if _is_nan(value) else value for value in values]
    gaps = pa.array([value is None for value in values], pa.bool_())
    if types.is_struct(kind) and kind.num_fields:
        members = [array_of([(v or {}).get(x.name) for v in values], x.type) for x in kind]
        return pa.StructArray.from_arrays(members, fields=list(kind), mask=gaps)
    if types.is_list(kind):
        items = array_of([item for value in values for item in value or ()], kind.value_type)
        bounds = pa.array(accumulate((len(x or ()) for x in values), initial=0), pa.int32())
        return pa.ListArray.from_arrays(bounds, items, mask=gaps)
    if types.is_string(kind):
        return pa.array([None if value is None else _as_text(value) for value in values], kind)
    return pa.array(values, kind)


def _is_nan(value: object) -> bool:
    return value != value


def _as_text(value: object) -> bytes:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return text.encode(errors="replace")
