"""A new loader never gets what a cache kept of a file that has changed since."""

import contextlib
import os
import re
import sys
import threading
import time

import numpy as np
import pytest

from dataserver.sources import files
from dataserver.sources.registry import Opener, Registry
from dataserver_client import DataChangedError
from dataserver_client import transforms as T
from support.daemon import Daemon
from support.data import datum, image_file, picture, write_folder, write_values
from support.reading import decode, opened

pytestmark = pytest.mark.slow

COUNT, VICTIM = 24, 7
# This daemon treats a few files as it would millions: it samples them, and the fingerprint too.
AS_IF_LARGE = """
from dataserver.sources import files, index
files.CHECKED_AT_OPEN, files._SAMPLED, files._CHECKED_AT_ONCE = 0, 2, 4
index._HASHED_BYTES = 1
import sys
def counted(folder, index, checked, progress, check=files._any_changed):
    print(f"checked {len(checked)} files", file=sys.stderr, flush=True)
    return check(folder, index, checked, progress)
files._any_changed = counted
from dataserver.cli import main
main()
"""


def flat(value):
    return np.full((16, 16, 3), value, np.uint8)


def swap(file, old, new):
    """Edit it in place, and put its modification time back."""
    before, content = file.stat(), file.read_bytes()
    assert len(old) == len(new) and content.count(old) == 1
    with file.open("r+b") as stream:
        stream.write(content.replace(old, new))
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


def bitmaps(top, kind):
    """The dataset's path, and the file that holds the victim's bytes."""
    contents = [image_file(flat(number), "bmp") for number in range(COUNT)]
    if kind == "lmdb":
        values = [datum(flat(n).transpose(2, 0, 1), 0, "bmp") for n in range(COUNT)]
        return write_values(top, values), top / "data.mdb"
    top.mkdir()
    for number, content in enumerate(contents):
        (top / f"{number:02}.bmp").write_bytes(content)
    listed = top.with_suffix(".txt")
    listed.write_text("".join(f"{file} 0\n" for file in sorted(top.iterdir())))
    return listed if kind == "list" else top, top / f"{VICTIM:02}.bmp"


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    top = tmp_path_factory.mktemp("stale")
    made = {kind: bitmaps(top / kind, kind) for kind in ("folder", "list", "lmdb")}
    made["jpeg"] = write_folder(top / "jpeg", COUNT, 0, (96, 96)), top / f"jpeg/{VICTIM:06}.jpg"
    names = [f"{name}={path}" for name, (path, _) in made.items()]
    command = [sys.executable, "-c", AS_IF_LARGE]
    with Daemon(*names, "--pixel-cache=8MB", "--workers=1", command=command) as daemon:
        yield daemon, made


@pytest.mark.parametrize("kind", ["folder", "list", "lmdb"])
def test_pixels_and_shared_batches(served, kind):
    daemon, made = served
    with daemon.loader(kind, COUNT, shuffle=False) as old:
        hits = daemon.status()["caches"]["pixels"]["hits"]
        for _ in range(8):
            assert next(iter(old)).image[VICTIM].max() == VICTIM
        assert daemon.status()["caches"]["pixels"]["hits"] > hits
        swap(made[kind][1], image_file(flat(VICTIM), "bmp"), image_file(flat(200), "bmp"))
        with daemon.loader(kind, COUNT, shuffle=False) as new:
            assert next(iter(new)).image[VICTIM].max() == 200


def test_a_jpeg_that_is_replaced(served):
    daemon, made = served

    def victim():
        with daemon.loader("jpeg", COUNT, shuffle=False, transforms=T.RandomCrop(16)) as loader:
            return [next(iter(loader)).image[VICTIM].copy() for _ in range(3)][-1]

    assert victim().min() < 200
    made["jpeg"][1].write_bytes(image_file(np.full_like(picture(0, 96, 96), 255)))
    assert victim().min() == 255


@pytest.fixture
def without_pixel_cache(tmp_path):
    folder, victim = bitmaps(tmp_path / "folder", "folder")
    command = [sys.executable, "-c", AS_IF_LARGE]
    with Daemon(f"folder={folder}", "--pixel-cache=0", "--workers=1", command=command) as daemon:
        yield lambda: daemon.loader("folder", COUNT, shuffle=False), daemon, victim


def test_files_that_no_cache_holds_are_checked_only_when_read(without_pixel_cache):
    loader, daemon, victim = without_pixel_cache
    for _ in range(2):
        with loader() as each:
            assert len(list(each)) == 1
    assert set(re.findall(r"checked (\d+) files", daemon.log)) == {"2"}
    victim.write_bytes(image_file(flat(200), "bmp"))
    with loader() as new, contextlib.suppress(DataChangedError):
        assert next(iter(new)).image[VICTIM].max() == 200
    with loader() as new:
        assert next(iter(new)).image[VICTIM].max() == 200


def test_shared_batches_without_a_pixel_cache(without_pixel_cache):
    loader, daemon, victim = without_pixel_cache
    with loader() as ahead, loader() as behind:
        for each in (ahead, behind) * 3 + (ahead,) * 3:
            assert len(list(each)) == 1
        assert daemon.status()["caches"]["shared"]["hits"]
        swap(victim, image_file(flat(VICTIM), "bmp"), image_file(flat(200), "bmp"))
        with loader() as new:
            assert [next(iter(new)).image[VICTIM].max() for _ in range(12)] == [200] * 12


def test_a_leveldb_table_that_is_edited_in_place(tmp_path):
    path = write_values(tmp_path / "db", [b"a value"], "leveldb")
    with opened(path, format="raw") as dataset:
        source = dataset.reads(np.arange(1))[0].source
        assert not source.outdated(print)
        time.sleep(0.02)
        swap(next(path.glob("*.log")), b"a value", b"another")
        assert source.outdated(print)


def test_only_files_that_were_read_are_checked(tmp_path, monkeypatch):
    for name, value in {"CHECKED_AT_OPEN": 0, "_SAMPLED": 1}.items():
        monkeypatch.setattr(files, name, value)
    folder = write_folder(tmp_path / "photos", 6, 0)
    with opened(folder):  # so that the next opening finds an index, and reads nothing
        pass
    with opened(folder) as dataset:
        source = dataset.reads(np.arange(1))[0].source
        decode(dataset, [2])
        os.utime(folder / "000004.jpg", (1, 1))
        assert not source.outdated(print)
        os.utime(folder / "000002.jpg", (1, 1))
        assert source.outdated(print)


def test_ranks_that_open_together_share_a_check(tmp_path):
    checks, registry = [], Registry()

    class Slow:
        def outdated(self, progress):
            checks.append(time.sleep(0.3))

    def open_it():
        Opener(registry).open(tmp_path, Slow)

    open_it()
    ranks = [threading.Thread(target=open_it) for _ in range(8)]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(20)
    assert 1 <= (shared := len(checks)) <= 3
    open_it()
    assert len(checks) == shared + 1
