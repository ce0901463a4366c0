"""Cut points into boxes of equal count."""

import numpy as np

from dataserver_client.planning.positions import Ints


def even_bounds(total: int, parts: int) -> Ints:
    """Return the parts + 1 bounds of runs whose sizes are within one, largest first."""
    size, larger = divmod(total, parts)
    numbers = np.arange(parts + 1, dtype=np.int64)
    return numbers * size + np.minimum(numbers, larger)


def into_cells(points: Ints, count: int) -> Ints:
    """Order the points so that `even_bounds` cuts them into `count` boxes, none of them empty.

    Groups of boxes are halved across their widest axis, so boxes that are close in the order
    are mostly close in space. All groups of one level are halved together.
    """
    total = points.shape[1]
    bounds = even_bounds(total, count)
    order = np.arange(total, dtype=np.int64)
    cuts = np.array([0, count])
    while len(cuts) <= count:
        starts, sizes = bounds[cuts[:-1]], np.diff(bounds[cuts])
        group = np.repeat(np.arange(len(sizes)), sizes)
        placed = points[:, order]
        means = np.add.reduceat(placed, starts, axis=1) // sizes
        widths = np.add.reduceat(np.abs(placed - means[:, group]), starts, axis=1)
        along = placed[widths.argmax(axis=0)[group], np.arange(total)]
        order = order[np.lexsort((along, group))]
        cuts = np.union1d(cuts, (cuts[:-1] + cuts[1:]) // 2)
    return order
