"""MixUp's arithmetic, against the same sums in float64 with each rounding written out."""

import numpy as np
import pytest

from dataserver import native
from dataserver_client.common.bfloat16 import to_bfloat16

NARROW = {"bfloat16": lambda x: to_bfloat16(x.astype(np.float32))}


def narrowed(values, dtype):
    with np.errstate(over="ignore"):
        return NARROW.get(dtype, lambda x: x.astype(np.float32).astype(dtype))(values)


def widened(values):
    is_bits = values.dtype == np.uint16
    return ((values.astype(np.uint32) << 16).view(np.float32) if is_bits else values).astype(float)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("count", [0, 5, 8, 1003])
def test_each_product_and_the_sum_are_rounded(any_mode, dtype, count):
    random = np.random.default_rng(count)
    values = random.normal(size=(2, count)) * 10.0 ** random.integers(-7, 4, (2, count))
    for weight in (0.0, 1.0, 1e-30, *random.random(4)):
        target, other = narrowed(values, dtype)
        parts = [
            widened(narrowed(widened(row) * float(np.float32(factor)), dtype))
            for row, factor in ((other, 1 - weight), (target, weight))
        ]
        native.blend_row(target, other, weight)
        assert target.tobytes() == narrowed(parts[0] + parts[1], dtype).tobytes()


@pytest.mark.parametrize(
    "rows",
    [
        (np.zeros(4, "f4"), np.zeros(5, "f4")),
        (np.zeros(4, "f4"), np.zeros(4, "f2")),
        (np.zeros(4, "u1"), np.zeros(4, "u1")),
        (np.zeros(8, "f4")[::2], np.zeros(4, "f4")),
    ],
)
def test_rows_that_do_not_fit_are_refused(any_mode, rows):
    with pytest.raises(ValueError, match=r"rows|contiguous"):
        native.blend_row(*rows, 0.5)
