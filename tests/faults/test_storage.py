"""Disks that fail or stall, and data that changes under a running loader."""

import os
import shutil
import time

import numpy as np
import pytest

from dataserver_client import DataChangedError, ReadError
from dataserver_client import transforms as T
from support.daemon import Daemon, digest, digests, eventually
from support.data import datum, image_file, picture, write_datums, write_folder, write_values
from support.faults import RAW, FaultyDaemon, disturbed


def test_a_passing_read_error_is_retried(faulty, unbroken):
    switch = faulty.switches / "fail-raw-once"
    assert disturbed(faulty.loader("raw", **RAW), {2: switch.touch}) == unbroken.raw
    assert not switch.exists()


def test_a_lasting_read_error_is_raised_and_is_no_bad_record(faulty, unbroken):
    with faulty.loader("raw", on_error="skip", prefetch=64, **RAW) as loader:
        batches = iter(loader)
        len(loader)
        with faulty.fault("fail-raw"), pytest.raises(ReadError, match="Input/output error"):
            next(batches)
        assert [*map(digest, [*batches, *loader])] == unbroken.raw
        assert not loader.stats()["bad_records"]
    assert faulty.log.count("trying again") < 20  # not three times for each of the 64


def test_a_stalled_disk_stops_no_other_and_is_taken_up_again(stock, tmp_path):
    other = write_datums(tmp_path / "other", stock.pixels, range(100, 196))
    config = f'[datasets.both]\nsources=["{stock.raw}", "{other}"]\nmix="ready"'
    with FaultyDaemon(tmp_path, config=config) as daemon, daemon.loader("both", **RAW) as both:
        assert len(both) == 24
        with daemon.fault("stall-raw"):
            for images, labels in [*both, *both]:
                assert labels.min() >= 100
                np.testing.assert_array_equal(images, stock.pixels[labels - 100])
        eventually(lambda: any(batch.label.min() < 100 for batch in both))


def test_a_stalled_disk_is_given_up_on(stock, unbroken, tmp_path):
    with (
        FaultyDaemon(tmp_path, *stock.served, config="read_timeout=1") as daemon,
        daemon.loader("raw", **RAW) as loader,
    ):
        len(loader)
        with daemon.fault("stall-raw"), pytest.raises(ReadError, match="not answered for 1 s"):
            list(loader)
        eventually(lambda: daemon.status()["sources"][1]["bytes_read"])
        assert digests(loader, 2) == unbroken.raw


def jpegs(first):
    return [
        datum(picture(n, 32, 32).transpose(2, 0, 1), 0, "jpeg") for n in range(first, first + 40)
    ]


def overwrite(folder):
    with open(folder / "class_001/000039.jpg", "r+b") as file:
        file.seek(-40, os.SEEK_END)
        file.write(bytes(8))


def replace(folder):
    shutil.rmtree(folder)
    write_values(folder, jpegs(40))


CHANGES = {
    "written": (lambda path: write_values(path, jpegs(0)), lambda x: write_values(x, jpegs(40))),
    "replaced": (lambda path: write_values(path, jpegs(0)), replace),
    "overwritten": (lambda path: write_folder(path, 40, size=(32, 32)), overwrite),
}


@pytest.mark.parametrize("cache", ["0", "8MB"])
def test_changed_data_is_noticed_and_never_mixed_in(tmp_path, cache):
    paths = {name: make(tmp_path / name) for name, (make, _) in CHANGES.items()}
    served = [f"{name}={path}" for name, path in paths.items()]
    with Daemon(*served, f"--pixel-cache={cache}", "--workers=1") as daemon:
        for name, (_, change) in CHANGES.items():
            with daemon.loader(name, 40, prefetch=1) as loader:
                (before,) = {digest(batch) for _ in range(3) for batch in loader}
                change(paths[name])
                deadline = time.monotonic() + 20
                with pytest.raises(DataChangedError, match="was changed"):
                    while time.monotonic() < deadline:
                        assert digest(next(iter(loader))) == before
            assert digests(daemon.loader(name, 40)) != [before]
        assert bool(daemon.status()["caches"]["pixels"]["hits"]) == (cache != "0")


def test_a_new_mode_link_or_neighbour_is_no_change(tmp_path):
    folder = write_folder(tmp_path / "photos", 8, size=(32, 32))
    with Daemon(f"x={folder}", "--pixel-cache=0") as daemon, daemon.loader("x", 8) as loader:
        before = digest(next(iter(loader)))
        (folder / "class_000/000000.jpg").chmod(0o400)
        os.link(folder / "class_000/000002.jpg", folder / "class_000/new.jpg")
        assert {digest(batch) for _ in range(8) for batch in loader} == {before}


def test_keys_with_control_characters_stay_text(tmp_path, caplog):
    (folder := tmp_path / "photos").mkdir()
    for number in range(8):
        (folder / f"{number}.jpg").write_bytes(image_file(picture(number, 32, 32)))
    (odd := folder / "\x1b[2J\nforged\x9b.jpg").write_bytes(b"no picture")
    with Daemon(f"x={folder}", "--pixel-cache=0") as daemon:
        options = {"transforms": T.CenterCrop(8), "on_error": "skip"}
        with daemon.loader("x", 9, **options) as loader, pytest.raises(DataChangedError) as raised:
            list(loader)
            odd.unlink()
            for _ in range(20):
                list(loader)
        for text in (caplog.text, str(raised.value)):
            assert r"\x1b[2J\nforged\x9b" in text
        assert "\x1b" not in daemon.log and "\nforged" not in daemon.log
