import io
import os
import subprocess
import sys

import lmdb
import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

from dataserver.cli.pack import pack
from dataserver.tools import pack as packing
from dataserver_client.errors import BadRecordError, DatasetError, UsageError
from dataserver_client.spec import DatasetSpec
from support.data import datum_class, image_file, picture, write_folder
from support.reading import load
from support.shards import write_shards


@pytest.fixture
def folder(tmp_path):
    return write_folder(tmp_path / "images", 40, size=(60, 40))


@pytest.fixture
def out(tmp_path):
    (tmp_path / "results").mkdir()
    return tmp_path / "results" / "db"


def run(*arguments):
    app = typer.Typer()
    app.command()(pack)
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)


def stored(path):
    """Keys and Datums, as the LMDB and protobuf libraries read them."""
    with lmdb.open(str(path), readonly=True, lock=False) as database, database.begin() as reading:
        return [(key.decode(), datum_class().FromString(value)) for key, value in reading.cursor()]


def test_default_keeps_the_original_bytes(folder, out, monkeypatch):
    monkeypatch.setattr(packing, "_TRANSACTION_BYTES", 10_000)
    assert "Packed 40 records" in run(folder, out).stdout
    files = sorted(folder.rglob("*.jpg"))
    assert [(key, d.data, d.label, d.encoded) for key, d in stored(out)] == [
        (f"{n:08d}_{file.relative_to(folder)}", file.read_bytes(), n // 20, True)
        for n, file in enumerate(files)
    ]
    np.testing.assert_array_equal(load(out)["image"], load(folder)["image"])
    assert os.listdir(out.parent) == ["db"]


def test_raw_is_bgr_planes_and_is_not_padded(folder, out):
    run(folder, out, "--raw", "--resize", "200x100")
    datum = stored(out)[0][1]
    expected = Image.open(folder / "class_000/000000.jpg").resize((200, 100), Image.BILINEAR)
    planes = np.frombuffer(datum.data, np.uint8).reshape(datum.channels, datum.height, datum.width)
    np.testing.assert_array_equal(planes[::-1].transpose(1, 2, 0), expected)
    assert (out / "data.mdb").stat().st_size < 1.1 * 40 * len(datum.data)


def test_resizing_keeps_the_aspect_and_lossless_files_lossless(tmp_path, out):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.jpg").write_bytes(image_file(picture(0, 61, 40)[..., 0]))
    (tmp_path / "in/b.bmp").write_bytes(image_file(picture(0, 40, 80), "bmp"))
    run(tmp_path / "in", out, "--resize", 20)
    images = [Image.open(io.BytesIO(datum.data)) for _, datum in stored(out)]
    assert [(i.format, i.size) for i in images] == [("JPEG", (30, 20)), ("PNG", (20, 40))]
    run(tmp_path / "in", tmp_path / "rough", "--resize", 20, "--quality", 10)
    assert len(stored(tmp_path / "rough")[0][1].data) < len(stored(out)[0][1].data)


def test_shuffled_list_keeps_each_label_with_its_file(folder, out, tmp_path):
    listed = {str(file.relative_to(folder)): n - 5 for n, file in enumerate(folder.rglob("*.jpg"))}
    (tmp_path / "list").write_text("".join(f"{name} {n}\n" for name, n in listed.items()))
    run(tmp_path / "list", out, "--root", folder, "--shuffle")
    found = {key[9:]: datum.label for key, datum in stored(out)}
    assert found == listed
    assert list(found) != list(listed)


def test_long_names_are_cut_to_the_key_limit(tmp_path, out):
    write_folder(tmp_path.joinpath("in", *["é" * 120] * 3), 2, classes=0)
    run(tmp_path / "in", out)
    assert [len(key.encode()) in (510, 511) for key, _ in stored(out)] == [True, True]


def test_bad_image_stops_it_or_is_skipped(folder, out):
    bad = folder / "class_001/000039.jpg"
    bad.write_bytes(bad.read_bytes()[:-300])
    with pytest.raises(BadRecordError, match=r"000039\.jpg.*--skip-bad"):
        run(folder, out)
    assert not os.listdir(out.parent)
    assert "skipped class_001/000039.jpg" in run(folder, out, "--skip-bad").stderr
    assert len(stored(out)) == 39


def test_interruption_leaves_nothing(folder, out):
    def interrupt(what, done, total):
        if what == "packing" and done:
            assert os.listdir(out.parent) and not out.exists()
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        packing.pack(DatasetSpec(folder), out, progress=interrupt)
    assert not os.listdir(out.parent)


def test_full_disk_leaves_nothing(folder, out):
    script = (
        "import resource, sys\n"
        "from dataserver.tools.pack import DatasetSpec, pack\n"
        "resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, 200_000))\n"
        "pack(DatasetSpec(sys.argv[1]), sys.argv[2], raw=True)"
    )
    result = subprocess.run(
        [sys.executable, "-c", script, folder, out], capture_output=True, timeout=60
    )
    assert b"DatasetError: cannot write" in result.stderr
    assert not os.listdir(out.parent)


def test_existing_output_is_left_alone(folder, out):
    out.mkdir()
    with pytest.raises(UsageError, match="exists already"):
        run(folder, out)
    assert not os.listdir(out)


@pytest.mark.parametrize("option", ["--resize=big", "--resize=0", "--resize=9x0", "--quality=0"])
def test_wrong_options(folder, out, option):
    with pytest.raises(UsageError):
        run(folder, out, option)


@pytest.mark.parametrize("label", ["cat", "0.5", "1 2", str(2**31)])
def test_labels_that_a_datum_cannot_hold(folder, out, label):
    (folder / "list").write_text(f"class_000/000000.jpg {label}\n")
    with pytest.raises(DatasetError, match="Datum"):
        run(folder / "list", out)


def test_nobody_is_told_to_remove_a_folder_that_is_no_database(tmp_path):
    with pytest.raises(UsageError, match=r"name a new folder, such as .*train_lmdb"):
        run(tmp_path / "pictures", tmp_path)


def test_an_archive_is_refused_as_what_it_is(tmp_path, out):
    (path,) = write_shards(tmp_path / "shards", [2])
    with pytest.raises(UsageError, match=r"only a folder or a list .* format 'webdataset'"):
        run(path, out)
