import os
import pickle
import struct
import tracemalloc
from collections import OrderedDict
from contextlib import suppress

import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from dataserver.codecs.plain import nested_array
from dataserver.codecs.serialized import deserialize
from dataserver_client.errors import BadRecordError
from support.layouts import Touches, packed_with_msgpack

PROTOCOLS = st.integers(2, 5)
PLAIN = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats(allow_nan=False)
    | st.text()
    | st.binary(),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(st.text(), inner),
    max_leaves=8,
)
DTYPES = (
    arrays.boolean_dtypes()
    | arrays.integer_dtypes()
    | arrays.floating_dtypes()
    | arrays.complex_number_dtypes()
)
ARRAYS = arrays.arrays(DTYPES, arrays.array_shapes(min_dims=0, min_side=0, max_side=3))


@settings(max_examples=50)
@given(PLAIN, PROTOCOLS)
def test_plain_pickles(value, protocol):
    assert deserialize(pickle.dumps(value, protocol)) == value


@given(ARRAYS, PROTOCOLS, st.data())
def test_arrays(array, protocol, data):
    array = array.transpose(data.draw(st.permutations(range(array.ndim))))
    for content in pickle.dumps([array, array], protocol), packed_with_msgpack([array, array]):
        for found in deserialize(content):
            assert found.dtype.name == array.dtype.name
            np.testing.assert_array_equal(found, array, strict=False)
            assert found.shape == array.shape


@pytest.mark.parametrize("protocol", [2, 5])
def test_scalars_and_other_spellings_of_plain_data(protocol):
    value = [np.int16(-3), np.float32(0.5), np.str_("é"), bytearray(b"ab"), OrderedDict(a=b"")]
    assert deserialize(pickle.dumps(value, protocol)) == value


def test_a_pickle_of_python_2_and_numpy_1():
    content = (
        b"\x80\x02cnumpy.core.multiarray\n_reconstruct\ncnumpy\nndarray\nK\x00\x85U\x01b\x87R"
        b"(K\x01K\x02\x85cnumpy\ndtype\nU\x02u1K\x00K\x01\x87R"
        b"(K\x03U\x01|NNNJ\xff\xff\xff\xffJ\xff\xff\xff\xffK\x00tb\x89U\x02\xff\x07tb."
    )
    assert deserialize(content).tolist() == [255, 7]


@pytest.mark.parametrize("protocol", [2, 3, 4, 5])
@pytest.mark.parametrize("wrap", [lambda code: [b"x", code], lambda code: np.array([code], object)])
def test_code_is_refused_unrun(tmp_path, protocol, wrap):
    marker = tmp_path / "marker"
    content = pickle.dumps(wrap(Touches(marker)), protocol)
    with pytest.raises(BadRecordError, match=r"mkdir.*can run code|not a type of number"):
        deserialize(content)
    assert not marker.exists()
    pickle.loads(content)
    assert marker.exists()


def test_a_pickle_inside_msgpack_is_refused_unrun(tmp_path):
    inner = pickle.dumps(Touches(tmp_path / "marker"))
    array = {b"nd": True, b"type": "|O", b"kind": b"O", b"shape": [1], b"data": inner}
    with pytest.raises(BadRecordError, match="not a type of number"):
        deserialize(msgpack.packb([array]))
    assert not os.listdir(tmp_path)


def doubled(times):
    value = [1]
    for _ in range(times):
        value = [value, value]
    return value


def test_small_values_take_little_memory():
    endless = []
    endless.append(endless)
    text = b"X" + struct.pack("<I", 20_000) + b"a" * 20_000
    contents = [
        b"\x80\x04Nr\xff\xff\xff\x7f.",  # a memo of two thousand million places
        b"\x80\x04\x8e" + struct.pack("<Q", 1 << 33) + b".",
        b"\x80\x05\x96" + struct.pack("<Q", 1 << 33) + b".",
        b"\x80\x02cbuiltins\nbytearray\nJ\xff\xff\xff\x7f\x85R.",
        b"\x80\x02cnumpy\nndarray\nJ\xff\xff\xff\x7f\x85R.",
        b"\x80\x02c_codecs\nencode\nq\x00" + text + b"\x85q\x01" + b"h\x00h\x01R" * 2000 + b".",
        pickle.dumps(doubled(30)),
        pickle.dumps(endless),
        (b"\xdc\xea\x60" * 500).ljust(61_000, b"\xc0"),  # lists that each declare 60,000 items
    ]
    for content in contents:
        tracemalloc.start()
        try:
            with pytest.raises(BadRecordError):
                nested_array(deserialize(content), 32 * len(content))
            assert tracemalloc.get_traced_memory()[1] < 4 << 20
        finally:
            tracemalloc.stop()


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_damage_gives_no_other_error():
    record = [b"abc", np.arange(6).reshape(2, 3).T, {"a": (1.5, np.int8(2))}, "é"]
    random = np.random.default_rng(0)
    for content in (*(pickle.dumps(record, p) for p in (2, 4, 5)), packed_with_msgpack(record)):
        for cut in range(2, len(content)):  # one byte of a pickle is msgpack's empty map
            with pytest.raises(BadRecordError):
                deserialize(content[:cut])
        for _ in range(500):
            damaged = bytearray(content)
            damaged[random.integers(len(content))] = random.integers(256)
            with suppress(BadRecordError):
                deserialize(bytes(damaged))
