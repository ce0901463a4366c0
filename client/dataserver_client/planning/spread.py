"""Batches that each resemble the whole: every batch takes one point from every small box."""

import numpy as np

from dataserver_client.planning.cells import into_cells
from dataserver_client.planning.positions import Ints, squared_lengths


def spread_order(points: Ints, count: int) -> Ints:
    """Order the points so that `even_bounds` cuts them into `count` batches that look alike."""
    total = points.shape[1]
    size, larger = divmod(total, count)
    # Only some batches get an extra point. The most central ones shift their means least.
    from_mean = points - points.sum(axis=1, keepdims=True) / total
    central_first = np.argsort(squared_lengths(from_mean), kind="stable")
    extras, others = central_first[:larger], np.sort(central_first[larger:])
    cells = others[into_cells(points[:, others], size)].reshape(size, count)
    batches = _balanced(points, cells).T
    with_extra = np.column_stack([batches[:larger], extras])
    return np.concatenate([with_extra.ravel(), batches[larger:].ravel()])


def _balanced(points: Ints, cells: Ints) -> Ints:
    """Permute each row of `cells` so that all columns have nearly the same sum of coordinates.

    Neighbouring groups of rows are merged in pairs. The column with the highest sum in the first
    group is joined to the column with the lowest sum in the second, so the errors cancel at every
    scale instead of adding up.
    """
    rows, count = cells.shape
    lean = points[:, cells]  # (dimensions, groups, columns)
    lean -= lean.sum(axis=2, keepdims=True) // count
    rows_a_group = 1
    while rows_a_group < rows:
        lean = np.pad(lean, ((0, 0), (0, lean.shape[1] % 2), (0, 0)))
        widths = np.abs(lean).sum(axis=2)
        axes = np.minimum(widths[:, 0::2], widths[:, 1::2]).argmax(axis=0).repeat(2)
        along = lean[axes, np.arange(len(axes))]
        along[1::2] *= -1
        columns = np.argsort(along, axis=1, kind="stable")
        cells = np.take_along_axis(cells, columns[np.arange(rows) // rows_a_group], axis=1)
        lean = np.take_along_axis(lean, columns[None], axis=2)
        lean = lean[:, 0::2] + lean[:, 1::2]
        rows_a_group *= 2
    return cells
