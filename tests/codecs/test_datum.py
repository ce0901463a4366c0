import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from dataserver.codecs.datum import DatumRows, encoded_datum, parse_datum, raw_datum
from dataserver_client.errors import BadRecordError
from support.data import datum, datum_class, picture
from support.reading import as_array, packed

labels = st.none() | st.integers(0, 300) | st.integers(-(2**31), 2**31 - 1)
shapes = st.tuples(st.integers(1, 4), st.integers(1, 9), st.integers(1, 9))
forms = st.sampled_from(["raw", "unpacked", "packed"])


def records_of(shape, form, labels):
    images = np.random.default_rng(0).integers(0, 256, (len(labels), *shape), np.uint8)
    images = images if form == "raw" else images.astype(np.float32) / 7
    pairs = zip(images, labels, strict=True)
    return images, [datum(image, label, packed=form == "packed") for image, label in pairs]


@given(shapes, forms, st.lists(labels, min_size=1, max_size=12))
def test_both_parsers_read_what_protobuf_writes(shape, form, labels):
    images, records = records_of(shape, form, labels)
    expected = images.transpose(0, 2, 3, 1), [label or 0 for label in labels]
    singly = [parse_datum(as_array(record)) for record in records]
    batch = packed(records)
    together = DatumRows().parse(batch)
    for pixels, found in (together, ([d.values for d in singly], [d.label for d in singly])):
        np.testing.assert_array_equal(pixels, expected[0], strict=True)
        assert list(found) == expected[1]
    assert together[1].dtype == np.int64
    if form == "raw" or len(set(map(len, records))) == 1:
        assert np.shares_memory(together[0], batch.buffer)


@given(shapes, forms, st.lists(labels, min_size=2, max_size=5), st.data())
def test_a_damaged_record_gets_the_same_answer_by_either_route(shape, form, labels, data):
    _, records = records_of(shape, form, labels)
    rows = DatumRows()
    rows.parse(packed(records))
    row = data.draw(st.integers(0, len(records) - 1))
    damaged = bytearray(records[row])
    reach = min(len(damaged), 24)
    damaged[data.draw(st.integers(-reach, reach - 1))] ^= data.draw(st.integers(1, 255))
    records[row] = bytes(damaged)
    together = rows.parse(packed(records))
    if together is not None:
        alone = parse_datum(as_array(records[row]))
        np.testing.assert_array_equal(together[0][row], alone.values, strict=True)
        assert together[1][row] == alone.label


def test_equal_length_does_not_pass_for_equal_shape():
    records = [datum(np.zeros(shape, np.uint8), 1) for shape in ((1, 2, 6), (1, 6, 2))]
    assert DatumRows().parse(packed(records)) is None


@given(st.binary(max_size=40))
def test_arbitrary_bytes_raise_nothing_but_bad_record(content):
    with pytest.raises(BadRecordError):
        parse_datum(as_array(content + b"\x08\xff\xff\x7f\x38\x00"))


@pytest.mark.parametrize("form", ["raw", "unpacked", "packed"])
def test_every_cut_is_refused(form):
    _, (record,) = records_of((2, 2, 2), form, [None])
    for length in range(len(record)):
        with pytest.raises(BadRecordError):
            parse_datum(as_array(record[:length]))


def test_fields_of_forks_and_scattered_floats():
    head = datum_class()(channels=3, height=1, width=1, float_data=[1]).SerializeToString()
    tail = datum_class(True)(float_data=[2, 3], label=4).SerializeToString()
    parsed = parse_datum(as_array(head + b"\x40\x05\x4a\x02hi" + tail))
    assert (parsed.values.ravel().tolist(), parsed.label) == ([1, 2, 3], 4)


@pytest.mark.parametrize("label", [0, 200, -1])
def test_written_datums_equal_protobufs(label):
    pixels, message = picture(0, 9, 7), datum_class()
    planes = pixels.transpose(2, 0, 1).tobytes()
    raw = message(channels=3, height=7, width=9, data=planes, label=label, encoded=False)
    assert raw_datum(pixels, label) == raw.SerializeToString()
    encoded = message(data=b"file", label=label, encoded=True)
    assert encoded_datum(b"file", label) == encoded.SerializeToString()
