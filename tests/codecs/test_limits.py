"""An image that is too large is a bad record, found from its header."""

import io
import resource
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from dataserver.codecs.base import Box
from dataserver.codecs.images import all_pixels, open_image
from dataserver.codecs.masks import as_stored
from dataserver_client import BadRecordError, DatasetSpec, Loader, UsageError
from dataserver_client import transforms as T
from support.arrays import noise, write_pictures
from support.daemon import Daemon
from support.data import datum_class, image_file, picture, write_values
from support.prototxt import layer, write_net

pytestmark = pytest.mark.slow

SMALL = image_file(picture(0, 8, 8), "png")


def black_png(side):
    """One bit a pixel, so that a small file holds a huge image."""
    header = struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0)
    chunks = [b"IHDR" + header, b"IDAT" + zlib.compress(bytes((1 + side // 8) * side), 1), b"IEND"]
    framed = (struct.pack(">I", len(x) - 4) + x + struct.pack(">I", zlib.crc32(x)) for x in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def write_files(folder, *contents):
    folder.mkdir()
    for number, content in enumerate(contents):
        (folder / f"{number}.png").write_bytes(content)
    return folder


def peak_bytes(daemon):
    (worker,) = daemon.workers()
    status = Path(f"/proc/{worker}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) << 10


def reasons(loader):
    with loader:
        list(loader)
        return {bad["record"]: bad["reason"] for bad in loader.stats()["bad_records"]}


def test_an_image_beyond_the_budget_is_skipped_by_every_codec(tmp_path):
    files = SMALL, black_png(12_000), SMALL
    write_files(tmp_path / "folder", *files)
    write_files(tmp_path / "small", SMALL, SMALL, SMALL)
    datums = (datum_class()(data=x, encoded=True, label=0).SerializeToString() for x in files)
    write_values(tmp_path / "db", datums)
    write_net(tmp_path, layer(transform="force_gray: true"))
    (tmp_path / "config.toml").write_text(
        '[datasets]\nfolder = "folder"\ndatums = "db"\nnet = "net.prototxt"\n'
        'masks = { zip = { image = "small", mask = "folder" } }'
    )
    with Daemon(tmp_path / "config.toml", "--memory", "256MB", "--workers", 1) as daemon:
        for name in ("folder", "datums", "net", "masks"):
            found = reasons(daemon.loader(name, 3, on_error="skip", last="even"))
            assert list(found) == [1] and "12000x12000" in found[1] and "`memory`" in found[1]
        with pytest.raises(BadRecordError, match=r"1\.png"):
            list(daemon.loader("folder", 3))
        assert peak_bytes(daemon) < 128 << 20


def test_an_image_within_the_budget_stays_within_it(tmp_path):
    folder = write_files(tmp_path / "d", black_png(7000))
    with Daemon(f"d={folder}", "--memory", "256MB", "--workers", 1) as daemon:
        with daemon.loader("d", 1, transforms=[T.Resize(8)]) as loader:
            assert next(iter(loader)).image.shape == (1, 3, 8, 8)
        assert peak_bytes(daemon) < 256 << 20


def test_the_address_space_is_a_limit_too(tmp_path):
    folder = write_files(tmp_path / "d", SMALL, black_png(32_000))
    (tmp_path / "config.toml").write_text('[datasets]\nd = { path = "d", max_pixels = 2000000000 }')

    def confine():
        resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))

    arguments = tmp_path / "config.toml", "--memory", "64GB", "--pixel-cache", 0, "--workers", 1
    with Daemon(*arguments, preexec_fn=confine) as daemon:
        found = reasons(daemon.loader(folder.name, 2, on_error="skip"))
    assert list(found) == [1] and "ulimit -v" in found[1]


def test_max_pixels_holds_for_parts_unless_they_have_their_own(tmp_path):
    sides = {"a.png": 4, "b.png": 8, "c.png": 16}
    folder = write_pictures(tmp_path, {x: picture(0, side, side) for x, side in sides.items()})
    roomy = {"path": folder, "max_pixels": 256}

    def bad(data, **settings):
        return reasons(Loader(data, 1, on_error="skip", workers=1, timeout=60, **settings))

    with Loader([0], workers=1, timeout=60) as keeps_the_daemon:
        len(keeps_the_daemon)
        assert not bad(folder)
        assert "`max_pixels`" in bad(folder, max_pixels=64)[2]
        assert list(bad(DatasetSpec(zip={"image": roomy, "mask": folder}, max_pixels=63))) == [1, 2]
        assert list(bad(DatasetSpec(sources=[roomy, folder], max_pixels=64))) == [5]
        with pytest.raises(UsageError, match="`max_pixels` does not apply"):
            bad([0], max_pixels=64)


@pytest.mark.parametrize("mode", ["1", "L", "P", "RGBA", "I;16"])
def test_strips_give_the_pixels_of_the_whole(mode, monkeypatch):
    colours = Image.fromarray(noise((37, 29, 3), "uint8"))
    image = Image.fromarray(noise((37, 29), "uint16")) if mode == "I;16" else colours.convert(mode)
    image.save(file := io.BytesIO(), "png")
    opened = open_image(np.frombuffer(file.getvalue(), np.uint8))
    wholes = [all_pixels(opened), all_pixels(as_stored(opened))]
    monkeypatch.setattr("dataserver.codecs.pillow._STRIP_PIXELS", 100)
    for each, whole in zip((opened, as_stored(opened)), wholes, strict=True):
        np.testing.assert_array_equal(
            each.pixels(Box(3, 2, 20, 33)), whole[2:35, 3:23], strict=True
        )
