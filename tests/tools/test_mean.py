import errno
import os

import numpy as np
import pytest
import typer
from typer.testing import CliRunner

from dataserver.cli.mean import mean
from dataserver.codecs.blob import parse_mean
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from support.data import datum, image_file, write_datums, write_values
from support.nets import tops_of
from support.prototxt import blob, layer, write_net

IMAGES = np.random.default_rng(0).integers(0, 256, (7, 4, 5, 6), np.uint8)


@pytest.fixture
def out(tmp_path):
    (tmp_path / "results").mkdir()
    return tmp_path / "results" / "mean.npy"


def run(*arguments):
    app = typer.Typer()
    app.command()(mean)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_binaryproto_is_laid_out_as_caffe_writes_it(tmp_path, out):
    wanted, out = IMAGES[:, :3].mean(axis=0), out.with_suffix(".binaryproto")
    said = run(write_datums(tmp_path / "db", IMAGES[:, :3], range(7)), out).splitlines()
    assert out.read_bytes() == blob(wanted)
    assert os.listdir(out.parent) == [out.name]
    assert "3x5x6 mean of 7 records" in said[0]
    values = [float(line.removeprefix("mean_value: ")) for line in said[1:]]
    assert values == pytest.approx(wanted.mean(axis=(1, 2)))


@pytest.mark.parametrize("order", [[0], [2, 1, 0], [2, 1, 0, 3]])
def test_encoded_records_keep_their_channels_in_caffe_order(tmp_path, out, order):
    run(write_datums(tmp_path / "db", IMAGES[:, : len(order)], range(7), encode="png"), out)
    assert np.array_equal(np.load(out), IMAGES[:, order].mean(axis=0))


@pytest.mark.parametrize("greys", [0, 2, 7])
def test_folder(tmp_path, out, greys):
    (tmp_path / "images").mkdir()
    wanted = IMAGES[:, :3].copy()
    wanted[:greys] = wanted[:greys, :1]
    for number, image in enumerate(wanted.transpose(0, 2, 3, 1)):
        file = image_file(image[..., 0] if number < greys else image, "png")
        (tmp_path / "images" / f"{number}.png").write_bytes(file)
    run(tmp_path / "images", out)
    assert np.array_equal(np.load(out), wanted.mean(axis=0)[::-1][: 1 if greys == 7 else 3])


def test_sums_are_exact_where_single_precision_is_not(tmp_path, out):
    values = [datum(np.full((1, 1, 1), 255, np.uint8), 0)] * 70_000
    run(write_values(tmp_path / "db", values), out)
    assert np.load(out).tolist() == [[[255.0]]]


def test_a_net_gets_the_mean_file_that_it_lacks(tmp_path):
    write_datums(tmp_path / "db", IMAGES, range(7))
    write_datums(tmp_path / "other", IMAGES[:1], [0])
    transform = 'crop_size: 3 scale: 2 mean_file: "m.binaryproto"'
    net = write_net(
        tmp_path,
        layer("other", transform, rules="include { phase: TEST }"),
        layer("db", transform, rules="include { phase: TRAIN }"),
    )
    run(net, tmp_path / "m.binaryproto")
    wanted = (IMAGES[:1] - IMAGES.mean(axis=0))[..., 1:4, 1:4] * 2
    assert np.abs(tops_of(net, phase="test")["data"] - wanted).max() < 1e-4


@pytest.mark.parametrize(
    ("odd", "reason"),
    [(datum(IMAGES[0, :, :4], 0), "it is 4x4x6 .* 4x5x6"), (b"junk", "it is not a Caffe Datum")],
    ids=["size", "damage"],
)
def test_an_odd_record_is_named_and_nothing_is_written(tmp_path, out, odd, reason):
    values = [datum(image, 0) for image in IMAGES]
    values[4] = odd
    with pytest.raises(BadRecordError, match=rf"record 4 \(00000004\): {reason}"):
        run(write_values(tmp_path / "db", values), out)
    assert not os.listdir(out.parent)


def test_output_is_new_and_whole_or_absent(tmp_path, out, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    database = write_datums(tmp_path / "db", IMAGES, range(7))
    with pytest.raises(UsageError, match=r"must end in \.binaryproto or \.npy"):
        run(database, out.with_suffix(".png"))
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DatasetError, match=r"cannot write .*No space"):
        run(database, out)
    assert not os.listdir(out.parent)
    out.write_text("mine")
    with pytest.raises(UsageError, match="exists already"):
        run(database, out)
    assert out.read_text() == "mine"


@pytest.mark.parametrize(
    ("database", "made_by_caffe"),
    [
        ("caffe-oracle/raw_lmdb", "caffe-oracle/mean.binaryproto"),
        ("caffe-oracle/raw_leveldb", "caffe-oracle/mean.binaryproto"),
        ("caffe-oracle/png_lmdb", "caffe-oracle/mean.binaryproto"),
        ("lmdb/eyes/train_lmdb", "lmdb/eyes/mean.binaryproto"),
        ("lmdb/space/train_lmdb", "lmdb/space/coiss384Mean.binaryproto"),
    ],
)
def test_real_means(real_data, out, database, made_by_caffe):
    out, wanted = out.with_suffix(".binaryproto"), (real_data / made_by_caffe).read_bytes()
    run(real_data / database, out)
    assert np.array_equal(parse_mean(out.read_bytes()), parse_mean(wanted))
    assert out.read_bytes() == wanted
