"""The form in which the trainer receives a batch."""

import functools
import logging
from collections.abc import Sequence
from typing import Any

import numpy as np

from dataserver_client.common.padding import SIZES
from dataserver_client.common.schema import SPATIAL_KINDS, Columns, length_field_of
from dataserver_client.common.shm import tensor_over
from dataserver_client.errors import UsageError
from dataserver_client.jax_arrays import JaxConverter
from dataserver_client.protocol.messages import Opened
from dataserver_client.ragged import RaggedFields, RowList, add_sizes
from dataserver_client.usercode.nesting import (
    BFLOAT16,
    FIELDS,
    OPENING,
    PLAIN,
    STORED,
    TreeSpec,
    batch_type,
    place_of,
    tree_of,
    unwrap_cell,
)

log = logging.getLogger("dataserver")

_NO_BFLOAT16 = 'NumPy and CuPy have no bfloat16. Use output="torch" or "jax", or float16'
_NUMBERS = (int, float, np.number, np.bool_)


@functools.lru_cache(16)
def _tree_of(names: tuple[str, ...]) -> TreeSpec:
    """Return the columns' structure. Our "record", "key" and "range" replace a sample's own."""
    ours = tuple(name + OPENING for name in ("record", "key", "range") if name in names)
    tree = tree_of(name for name in names if not name.startswith((*ours, SIZES)))
    if sizes := [name for name in names if name.startswith(SIZES)]:
        add_sizes(tree, sizes)
    return tree


def import_torch() -> Any:
    try:
        import torch
    except ImportError:
        raise UsageError('output="torch" needs PyTorch: `pip install torch`') from None
    return torch


class BatchBuilder:
    """Turns columns into a named tuple, or into the structure of a Python dataset's samples.

    On the host, a tensor costs no copy. Only a `trusted` daemon's pickles are opened. `keeps_form`
    is for a sampler whose empty batches have all their columns.
    """

    def __init__(
        self,
        opened: Opened,
        output: str,
        trusted: bool = False,
        keeps_form: bool = False,
        ragged: RaggedFields | None = None,
    ) -> None:
        self._fields = {field.name: field for field in opened.schema}
        self._marks = {field.name: field.dtype for field in opened.schema}
        if output not in ("torch", "jax") and BFLOAT16 in self._marks.values():
            raise UsageError(_NO_BFLOAT16)
        self._names = tuple(self._marks)
        audio = (field.name for field in opened.schema if field.audio)
        self._measured = {(name,) for name in audio if length_field_of(name) in self._fields}
        self._collated = opened.collated
        if ragged and self._collated:
            raise UsageError(
                "with a collate_fn, a batch is what that function returns. Leave out `ragged`"
            )
        self._ragged = ragged
        self._was_list: dict[str, bool | None] = {}  # None means that a warning has been given.
        # Most batches are just their blocks.
        self._plain = bool(self._names) and not self._collated and not ragged
        self._trusted = trusted
        self._keeps_form = keeps_form
        self._torch = import_torch() if output == "torch" else None
        self._to_jax = JaxConverter() if output == "jax" else None

    def __call__(self, columns: Columns) -> Any:
        """Build the batch. For a Python dataset, return None if all records were skipped."""
        if self._plain and columns.keys() == self._marks.keys():
            blocks = [columns[name] for name in self._names]
            if list not in map(type, blocks):
                if self._torch is not None or self._to_jax is not None:
                    blocks = list(map(self._array, blocks, self._marks.values()))
                return batch_type(self._names)._make(blocks)
        columns = self._without_audio_sizes(columns)
        tree = _tree_of(tuple(name for name, column in columns.items() if _is_present(column)))
        has_rows = self._keeps_form or any(map(len, columns.values()))
        if self._ragged and has_rows:
            self._ragged.check_names(columns)
        if not has_rows:  # A nested structure would depend on earlier batches, so omit it.
            columns = self._without_audio_sizes({**columns, **self._padded_without_rows()})
            tree = _tree_of(tuple(name for name in columns if OPENING not in name))

        def build(node: TreeSpec) -> Any:
            return node.build(lambda name: self._checked_leaf(name, columns), self._trusted)

        members = {str(key): node for key, node in tree.members.items()}
        sizes = self._sizes_among(members) if self._ragged else ()
        if tree.form == STORED:
            names = (*self._names, *sizes) if self._names else tuple(members)
        elif tree.form.startswith(FIELDS):  # A transform may have added or dropped some.
            added = sorted(members.keys() - self._names, key=lambda name: members[name].number)
            names = (*(name for name in self._names if name in members), *added)
        elif self._names and (members.keys() <= {*self._names, *sizes}):
            names = (*self._names, *sizes)
        else:
            return build(tree)
        for name in set(names) - members.keys() if has_rows else ():
            raise UsageError(f"the dataset's samples have no field {name!r}")
        if not names:
            return None
        return batch_type(names)._make(
            build(members[name]) if name in members else self._without_rows(name) for name in names
        )

    def _without_audio_sizes(self, columns: Columns) -> Columns:
        """Drop the sizes of padded audio if the batch already has a field with its lengths."""
        if not self._measured or not self._ragged:
            return columns
        return {
            name: column
            for name, column in columns.items()
            if not name.startswith(SIZES)
            or place_of(name.removeprefix(SIZES)).keys not in self._measured
        }

    def _sizes_among(self, members: dict[str, TreeSpec]) -> tuple[str, ...]:
        """The sizes of the padded fields, in the order of those fields."""
        added = members.keys() - self._names
        return tuple(f"{name}_size" for name in self._names if f"{name}_size" in added)

    def _padded_without_rows(self) -> Columns:
        """Return empty padded columns for a batch whose records were all skipped."""
        columns: Columns = {}
        for name, field in self._fields.items():
            if self._ragged and self._ragged.pads(field):
                is_picture = field.kind in SPATIAL_KINDS
                dtype = np.uint16 if field.dtype == BFLOAT16 else field.dtype or None
                columns[name] = np.empty((0, 0, 0, 0) if is_picture else (0, 0), dtype)
                if field.audio:
                    columns[name] = np.empty((0, field.audio.channels[0], 0), dtype)
                columns[SIZES + name] = np.empty((0, 2) if is_picture else 0, np.int64)
        return columns

    def _without_rows(self, name: str) -> Any:
        """Return an empty field. All records were skipped, so its shape comes from the schema."""
        field = self._fields[name]
        shape = (0,) * (3 + (field.role == "video")) if field.kind in SPATIAL_KINDS else field.shape
        listed = shape and self._ragged and self._ragged.includes(name, field)
        if field.kind == "text" or shape is None or not field.dtype or listed:
            return []
        dtype = np.int16 if field.dtype == BFLOAT16 else field.dtype
        return self._array(np.empty((0, *shape), dtype), field.dtype)

    def _checked_leaf(self, name: str, columns: Columns) -> Any:
        """Return a leaf, and complain if its rows' sizes decide between an array and a list."""
        leaf = self._leaf(name, columns)
        if self._collated or type(columns[name]) is RowList:
            return leaf
        is_list = isinstance(leaf, list)
        if is_list and not any(map(_has_size, leaf)):
            return leaf
        key = place_of(name).keys[-1]
        if is_list and self._ragged:
            raise UsageError(
                f"the rows of {key!r} differ in size or dtype, so they cannot be one array. Add "
                f"{key!r} to `ragged`, or give all rows the same size and dtype"
            )
        if self._was_list.setdefault(name, is_list) == (not is_list):
            self._was_list[name] = None
            log.warning(
                "dataserver: %r is one array in batches whose rows have the same size, and a list "
                "in the others. Pass ragged=[%r] to always get a list",
                key,
                key,
            )
        return leaf

    def _leaf(self, name: str, columns: Columns) -> Any:
        column, place = columns[name], place_of(name)
        if name.startswith(SIZES):
            return self._array(column, "")
        mark = place.mark or self._marks.get(name, "")
        if name in self._marks:
            return self._stored(column, mark)
        if self._collated and place.links[0].form != STORED:
            if not isinstance(column, list):
                return self._array(column[0, ...], mark)
            return unwrap_cell(column[0], self._trusted, lambda x, own: self._array(x, own or mark))
        if not isinstance(column, list):
            return self._array(column, mark)
        return self._listed(column, mark)

    def _stored(self, column: Any, mark: str) -> Any:
        if not isinstance(column, list):
            return self._array(column, mark)
        # A Python transform's values start with a tag. Rows of stored text are plain lists.
        if any(isinstance(cell, list) and cell and type(cell[0]) is int for cell in column):
            return self._listed(column, mark)
        return [self._array(cell, mark) for cell in column]

    def _listed(self, cells: list[Any], mark: str) -> Any:
        def array(value: Any, own: str) -> Any:
            is_number = isinstance(value, np.ndarray) and not value.ndim and not (own or mark)
            return value.item() if is_number else self._array(value, own or mark)

        values = [unwrap_cell(cell, self._trusted, array) for cell in cells]
        block = None if type(cells) is RowList else _numbers(values)
        return values if block is None else self._array(block, "")

    def _array(self, value: Any, mark: str) -> Any:
        if self._to_jax is not None:
            return self._to_jax(value, mark == BFLOAT16)
        if mark == BFLOAT16 and self._torch is None:
            raise UsageError(_NO_BFLOAT16)
        if self._torch is None:
            return value
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
            return value
        tensor = tensor_over(value.astype(value.dtype.newbyteorder("="), copy=False))
        return tensor.view(self._torch.bfloat16) if mark == BFLOAT16 else tensor


def _has_size(value: Any) -> bool:
    """Whether it is an array, or a list of numbers."""
    while isinstance(value, list | tuple) and value:
        value = value[0]
        if isinstance(value, _NUMBERS):
            return True
    return bool(getattr(value, "shape", ()))


def _is_present(column: Any) -> bool:
    """Whether a column has values. A slot laid out for an earlier batch may have extra columns."""
    return not (isinstance(column, list) and column and all(cell is None for cell in column))


def as_block(column: Any) -> Any:
    """Return the array that a column of lists of numbers becomes, or else the column."""
    if not isinstance(column, list) or type(column) is RowList:
        return column
    if not all(isinstance(cell, list) and len(cell) == 2 and cell[0] == PLAIN for cell in column):
        return column
    block = _numbers([cell[1] for cell in column])
    return column if block is None else block


def _numbers(values: Sequence[Any]) -> Any:
    """Return one array of numbers, or of equally shaped lists of numbers, or else None."""
    first: Any = values
    while isinstance(first, list | tuple) and first:
        first = first[0]
    if not isinstance(first, _NUMBERS):
        return None
    try:
        block = np.array(values)
    except ValueError:
        return None
    # If no integer dtype holds all the integers, NumPy makes them floats, which rounds them.
    exact = block.dtype.kind != "f" or isinstance(first, float) or not (abs(block) >= 2**53).any()
    return block if block.dtype.kind in "biufc" and exact else None
