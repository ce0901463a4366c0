import itertools
from collections import Counter

import numpy as np
import pytest

from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from dataserver_client.transforms import from_dict
from support.data import datum, write_datums, write_values
from support.nets import tops_of, transformed
from support.prototxt import blob, delimited, layer, write_net
from support.reading import fingerprint, opened

RANDOM = np.random.default_rng(0)


def images(*shape):
    return np.random.default_rng(1).integers(0, 256, shape, np.uint8)


def moves_of(got, whole):
    """Each (row, column, mirrored) that gives `got` from the whole transformed image."""
    side = got.shape[1]
    rows, columns = (range(length - side + 1) for length in whole.shape[1:])
    return [
        (y, x, step < 0)
        for y, x, step in itertools.product(rows, columns, (1, -1))
        if np.array_equal(got, whole[:, y : y + side, x : x + side][..., ::step])
    ]


@pytest.mark.parametrize("form", ["raw", "float", "png"])
@pytest.mark.parametrize("side", [6, 80], ids=["small", "large"])
@pytest.mark.parametrize("mean_kind", ["file", "values"])
@pytest.mark.parametrize("phase", ["train", "test"])
def test_mean_is_taken_at_the_source_pixel_before_the_mirror(
    tmp_path, form, side, mean_kind, phase
):
    stored = images(5, 3, side + 1, side + 3)
    if form == "png":
        write_datums(tmp_path / "db", stored[:, ::-1], range(5), encode="png")
    else:
        stored = stored.astype(np.float32) / 3 if form == "float" else stored
        write_datums(tmp_path / "db", stored, range(5))
    if mean_kind == "file":
        mean, setting = RANDOM.random(stored.shape[1:], np.float32) * 255, 'mean_file: "mean"'
        (tmp_path / "mean").write_bytes(blob(mean))
    else:
        mean, setting = np.float32([1.5, 20, 99])[:, None, None], "mean_value: [1.5, 20, 99]"
    net = write_net(tmp_path, layer("db", f"crop_size: {side} mirror: true scale: .017 {setting}"))
    records = np.arange(160) % 5
    with opened(net, phase=phase) as dataset:
        tops = transformed(dataset, records, np.arange(160))
        assert (dataset.schema[0].dtype, dataset.schema[0].shape) == ("float32", (side, side, 3))
        alone = transformed(dataset, [2], [77])
        reseeded = transformed(dataset, records, np.arange(160), seed=1)
    assert tops["data"].dtype == tops["label"].dtype == np.float32
    assert tops["label"].tolist() == records.tolist()
    assert np.array_equal(alone["data"][0], tops["data"][77])
    assert not np.array_equal(reseeded["data"], tops["data"])
    wholes = (stored - mean) * np.float32(0.017)
    moves = Counter()
    for got, record in zip(tops["data"], records, strict=True):
        (move,) = moves_of(got, wholes[record])
        moves[move] += 1
    places = (range(2), range(4)) if phase == "train" else ([0], [1])
    assert set(moves) == set(itertools.product(*places, (False, True)))
    assert 60 < sum(count for move, count in moves.items() if move[2]) < 100


def test_sizes_may_differ(tmp_path):
    stored = [images(2, 9, 7), images(2, 4, 12)]
    write_datums(tmp_path / "db", stored, [0, 1])
    whole = tops_of(write_net(tmp_path, layer("db", "mean_value: 1")))["data"]
    assert all(np.array_equal(got, want - 1.0) for got, want in zip(whole, stored, strict=True))
    cropped = tops_of(write_net(tmp_path, layer("db", "crop_size: 4")))["data"]
    assert np.array_equal(cropped, [stored[0][:, 2:6, 1:5], stored[1][:, :, 4:8]])
    with opened(write_net(tmp_path, layer("db", "crop_size: 5"))) as dataset:
        assert transformed(dataset, [0])["data"].shape == (1, 2, 5, 5)
        with pytest.raises(BadRecordError, match=r"2x4x12.*too small for crop_size 5"):
            transformed(dataset)


@pytest.mark.parametrize(
    ("transform", "mean", "reason"),
    [
        ("crop_size: 9", b"", "too small for crop_size 9"),
        ("mean_value: [1, 2]", b"", "mean_value is given 2 times"),
        ('crop_size: 4 mean_file: "m"', blob(np.ones((3, 4, 4))), "3x8x9.*mean_file is 3x4x4"),
        ('mean_file: "m"', blob(np.ones((3, 8, 9)))[:-5], "cut off"),
        ('mean_file: "m"', b"", "no values"),
        ('mean_file: "m"', blob(np.ones((3, 8, 9))) + b"\x10\x02", r"\(1, 2, 8, 9\).*216 values"),
        ('mean_file: "absent"', b"", "mean_file in .* is 'absent'.*dataserver mean"),
    ],
)
def test_what_would_abort_caffe_is_refused_at_opening(tmp_path, transform, mean, reason):
    write_datums(tmp_path / "db", images(3, 3, 8, 9), range(3))
    (tmp_path / "m").write_bytes(mean)
    with pytest.raises(DatasetError, match=reason):
        fingerprint(write_net(tmp_path, layer("db", transform)))


@pytest.mark.parametrize("dims", [(1, 1, 2, 3), (1, 2, 3)])
def test_mean_with_a_shape_and_doubles(tmp_path, dims):
    stored, mean = images(2, 1, 2, 3), np.arange(6.0)
    write_datums(tmp_path / "db", stored, [0, 0])
    ignored = delimited(5, bytes(24))
    content = ignored + delimited(7, delimited(1, bytes(dims))) + delimited(8, mean.tobytes())
    (tmp_path / "m").write_bytes(content)
    got = tops_of(write_net(tmp_path, layer("db", 'mean_file: "m"')))["data"]
    assert np.array_equal(got, stored - mean.reshape(2, 3))


def test_raw_and_encoded_records_may_mix(tmp_path):
    image = images(3, 4, 5)
    write_values(tmp_path / "db", [datum(image, -3), datum(image[::-1], 300, "png")])
    tops = tops_of(write_net(tmp_path, layer()))
    assert np.array_equal(tops["data"], [image, image])
    assert tops["label"].tolist() == [-3, 300]


def test_fingerprint_covers_what_changes_a_record_and_nothing_else(tmp_path):
    def of(transform, phase="train", mean=1, own="batch_size: 4", folder="a"):
        net = write_net(tmp_path / folder, layer("db", transform, own))
        if not (net.parent / "db").exists():
            write_datums(net.parent / "db", images(3, 3, 8, 8), range(3))
        (net.parent / "m").write_bytes(blob(np.full((3, 8, 8), mean)))
        return fingerprint(net, phase=phase)

    settings = ["", "scale: 2", "mirror: true", "crop_size: 4", "mean_value: 1", 'mean_file: "m"']
    prints = [*map(of, settings), of("crop_size: 4", "test"), of('mean_file: "m"', mean=2)]
    assert len(set(prints)) == len(prints)
    assert of('mean_file: "m"', own="batch_size: 9", folder="copy") == prints[5]


@pytest.mark.parametrize("name", ["Transformer", "_Transformer"])
def test_a_client_cannot_name_the_transformer(name):
    with pytest.raises(UsageError, match="unknown transform"):
        from_dict({"name": name, "top": "data"})
