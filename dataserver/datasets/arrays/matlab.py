"""What MATLAB's version 7.3 files add to HDF5: complex pairs and cell arrays."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from dataserver.datasets.arrays.stored import MemoryArray, Piece, StoredArray
from dataserver_client.common.schema import Array, Column
from dataserver_client.errors import DatasetError

_PAIRS = {("real", "imag"), ("re", "im"), ("r", "i"), ("real", "imaginary")}


def is_internal(name: str) -> bool:
    """Whether MATLAB keeps this array for another one, such as the content of a cell."""
    return name.startswith(("#refs#/", "#subsystem#/"))


def complex_dtype(dtype: np.dtype[Any]) -> np.dtype[Any] | None:
    """Return the complex type that holds a pair of numbers exactly, if this is such a pair."""
    if not dtype.names or tuple(name.lower() for name in dtype.names) not in _PAIRS:
        return None
    part = dtype[0]
    if part.kind not in "iuf" or part.itemsize > (8 if part.kind == "f" else 4):
        return None
    if dtype != np.dtype([(name, part) for name in dtype.names]):
        return None
    if part.kind == "f" and part.itemsize > 2:
        return np.dtype(f"{part.str[0]}c{dtype.itemsize}")
    return np.result_type(part, np.complex64)


def as_complex(pairs: Array, dtype: np.dtype[Any]) -> Array:
    """Widen pairs of integers or of half floats, for which NumPy has no complex type."""
    values = np.empty(pairs.shape, dtype)
    values.real, values.imag = (pairs[name] for name in pairs.dtype.names or ())
    return values


def cell_array(array: Any, wrap: Callable[[Any], StoredArray]) -> StoredArray | None:
    """Return h5py's vector of references to arrays as one record a reference, if it is that."""
    import h5py

    count = math.prod(array.shape)
    if h5py.check_ref_dtype(array.dtype) is not h5py.Reference or count not in array.shape:
        return None
    cells = _CellArray(array, wrap)
    return cells if count and cells.adopt_first() else None


class _CellArray(StoredArray):
    is_optional = True

    def __init__(self, array: Any, wrap: Callable[[Any], StoredArray]) -> None:
        self._array, self._wrap, self._file = array, wrap, array.file
        self.shape, self.stamps = (math.prod(array.shape),), wrap(array).stamps
        self._cell_bytes = 0

    def adopt_first(self) -> bool:
        """Take the type of the first cell. Returns False if that cannot be served."""
        if first := self._cell(self._array[(0,) * len(self._array.shape)]):
            self.dtype, self._cell_bytes = first.dtype, first.nbytes
            self.varies = first.dtype.kind != "O"
        return first is not None

    @property
    def nbytes(self) -> int:
        return self.shape[0] * self._cell_bytes

    def _cell(self, reference: Any) -> StoredArray | None:
        found = self._file[reference] if reference else None
        if found is None or not hasattr(found, "dtype"):
            return None
        cell, is_empty = self._wrap(found), found.attrs.get("MATLAB_empty")
        if found.attrs.get("MATLAB_class") in (b"char", "char"):
            codes = b"" if is_empty else np.asarray(cell.load(), "<u2").T.tobytes()
            return MemoryArray([codes.decode("utf-16-le", "surrogatepass")])
        if is_empty:  # Such a cell holds its shape in place of values.
            return MemoryArray(np.empty((0, 0), np.uint8))
        return None if cell.flaw or cell.dtype.kind not in "biufc" else cell

    def _cells(self) -> Any:
        for number, reference in enumerate(self._array[()].flat):
            cell = self._cell(reference)
            if cell is None or (cell.dtype.kind != "O") != self.varies:
                raise DatasetError(
                    f"cell {number + 1} of {self._array.name} in {self.stamps[0].path} is not of "
                    "the kind of its first. Leave that array out with `select`"
                )
            yield number, cell

    def load(self) -> Column:
        return [cell.load()[0] if not self.varies else cell.load() for _, cell in self._cells()]

    def pieces(self, axis: int) -> list[Piece]:
        if not self.varies:
            return MemoryArray(self.load(), self.stamps).pieces(0)
        pieces = []
        for number, cell in self._cells():
            self.dtype = np.promote_types(self.dtype, cell.dtype)
            pieces.append(cell.whole_piece(compare=not number))
        return pieces
