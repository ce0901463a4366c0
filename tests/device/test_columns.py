"""What each kind of column becomes."""

import numpy as np
import pytest

from dataserver_client.common import normalize
from dataserver_client.common.schema import Field
from dataserver_client.errors import ProtocolError, UsageError
from dataserver_client.sampling.base import SamplerState
from dataserver_client.transforms import Normalize
from dataserver_client.usercode.nesting import (
    BFLOAT16,
    DICT,
    MARKED,
    SCALAR,
    LeafPath,
    PathEntry,
    name_of,
)
from support.slot_feed import SlotFeed, numbered


@pytest.fixture
def moved(feeding):
    def moved(columns, device, **settings):
        with feeding(SlotFeed(lambda step: dict(columns)), device, **settings) as feed:
            return feed.take(SamplerState(0))[0].columns

    return moved


def assert_same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_numbers_move_whatever_their_type_and_order(gpu, moved, read):
    values = np.arange(30).reshape(5, 6)
    columns = {kind: values.astype(kind) for kind in [*"?bHqedFD", ">i4"]}
    columns |= {"image": values.astype(">f4"), "strided": values.T[::2], "none": values[:0]}
    result = moved(columns, gpu)
    assert list(result) == list(columns)
    for name, column in columns.items():
        assert_same(read(result[name]), column.astype(column.dtype.newbyteorder("=")))


def test_text_stays_and_ragged_rows_move(gpu, moved, read):
    rows = [np.arange(3), np.ones((2, 2), "f4"), np.array(7), np.zeros(0)]
    names = np.array(["a", "bc"])
    result = moved({"key": ["a", b"b"], "names": names, "boxes": [*rows, [rows[0], None]]}, gpu)
    assert result["key"] == ["a", b"b"]
    assert result["names"] is names
    for actual, expected in zip(result["boxes"][:4], rows, strict=True):
        assert_same(read(actual), expected)
    assert_same(read(result["boxes"][4][0]), rows[0])
    assert result["boxes"][4][1] is None


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("channels", [1, 3])
def test_a_closing_normalize_equals_the_workers(gpu, moved, read, dtype, layout, channels):
    if dtype == "bfloat16" and gpu.output != "torch":
        pytest.skip("CuPy has no bfloat16")
    closing = Normalize((0.485, 0.456, 0.406)[:channels], (0.2, 0.3, 0.4)[:channels], dtype=dtype)
    pixels = numbered(1, (5, 17, 13, channels))["image"]
    axes = (0, 3, 1, 2) if layout == "NCHW" else (0, 1, 2, 3)
    image = moved({"image": pixels.transpose(axes)}, gpu, closing=closing, layout=layout)["image"]
    assert str(image.dtype).removeprefix("torch.") == dtype
    assert_same(read(image), normalize.normalized(pixels, closing).transpose(axes))


def test_only_images_are_normalized_each_by_one_kernel(simulated, moved, read):
    pixels, closing = numbered(0)["image"], Normalize(0.5, 0.25)
    schema = [Field("image", "image", "uint8"), Field("image_mask", "mask", "uint8")]
    schema += [Field("image/depth", "array", "uint8"), Field("none", "image", "uint8")]
    columns = dict.fromkeys(["image", "image/1", "image_mask", "image/depth"], pixels)
    result = moved(columns | {"none": pixels[:0]}, simulated, closing=closing, schema=schema)
    for name in ("image", "image/1"):
        assert_same(read(result[name]), normalize.normalized(pixels, closing))
    for name in ("image_mask", "image/depth"):
        assert_same(read(result[name]), pixels)
    assert_same(read(result["none"]), np.zeros((0, 3, 8, 8), "f4"))
    assert simulated.kernels == 2
    assert max(copy.size for copy in simulated.copies) < 4 * pixels.size + 2 * 3072


def test_bits_of_bfloat16_get_their_type_back(simulated, moved, read):
    bits = np.arange(8, dtype=np.uint16)
    schema = [Field("image", "image", "bfloat16"), Field("label", "array", "uint16")]
    result = moved({"image": bits, "label": bits}, simulated, schema=schema)
    assert (result["image"].dtype, result["label"].dtype) == ("bfloat16", "uint16")
    assert_same(read(result["image"]), bits)


def test_a_python_samples_marks_are_honoured(simulated, moved, read):
    bits, number = np.arange(8, dtype=np.uint16), np.array(3)
    name = name_of(LeafPath((PathEntry(DICT, 0, "x"),), BFLOAT16))
    result = moved({name: bits, "y": [[MARKED, bits, BFLOAT16], bits, [SCALAR, number]]}, simulated)
    marked, plain, scalar = result["y"]
    assert (result[name].dtype, marked[1].dtype, plain.dtype) == (BFLOAT16, BFLOAT16, "uint16")
    assert_same(read(marked[1]), bits)
    assert scalar[1] is number
    simulated.output = "cupy"
    with pytest.raises(UsageError, match='output="torch"'):
        moved({name: bits}, simulated)


def test_bfloat16_needs_torch(simulated, moved):
    simulated.output = "cupy"
    with pytest.raises(UsageError, match='output="torch"'):
        moved(numbered(0), simulated, closing=Normalize(dtype="bfloat16"))


def test_a_normalize_that_does_not_fit_is_an_error(simulated, moved):
    with pytest.raises(UsageError, match="3 channels"):
        moved(numbered(0), simulated, closing=Normalize((0.1, 0.2)))
    with pytest.raises(ProtocolError, match="not uint8"):
        moved({"image": np.ones((1, 3, 2, 2), "f4")}, simulated, closing=Normalize())
