"""Audio and video files in the records of shards."""

import pytest

from dataserver.datasets.catalog import FORMATS
from dataserver.datasets.context import OpenContext
from dataserver.sources.registry import Opener
from dataserver_client import DatasetSpec
from support import shards
from support.reading import decode

WAV = b"RIFF\0\0\0\0WAVEfmt " + bytes(40)
FLAC = b"fLaC\0" + bytes(50)
MP4 = b"\0\0\0\x18ftypisom" + bytes(40)


def stored(format, path):
    """Each field's role and rows, as the format offers them to the media decoders."""
    with Opener() as opener:
        dataset = FORMATS[format].open(OpenContext(path, DatasetSpec(path), opener, None))
        assert dataset.compressed
        columns = decode(dataset)
        return {
            x.name: (x.role, [bytes(row) if x.role else row for row in columns[x.name]])
            for x in dataset.schema
        }


def test_a_sample_has_one_sound_and_one_video_in_any_format(tmp_path):
    members = [("0.wav", WAV), ("0.mp4", MP4), ("0.txt", b"a")]
    members += [("1.flac", FLAC), ("1.mp4", MP4), ("1.txt", b"b")]
    assert stored("webdataset", shards.write_tar(tmp_path / "a.tar", members)) == {
        "audio": ("audio", [WAV, FLAC]),
        "video": ("video", [MP4, MP4]),
        "text": (None, ["a", "b"]),
    }


def test_several_sounds_of_a_sample_are_named_by_their_extensions(tmp_path):
    members = [(f"{n}.{x}", y) for n in range(2) for x, y in (("a.wav", WAV), ("b.flac", FLAC))]
    assert stored("webdataset", shards.write_tar(tmp_path / "a.tar", members)) == {
        "a_wav": ("audio", [WAV] * 2),
        "b_flac": ("audio", [FLAC] * 2),
    }


@pytest.mark.parametrize("format", ["tfrecord", "mds"])
def test_bytes_are_told_by_their_content(tmp_path, format):
    path, row = tmp_path / "a", {"clip": MP4, "name": b"plain", "speech": FLAC}
    if format == "mds":
        shards.write_mds(path, dict.fromkeys(row, ("bytes", None)), [[list(row.values())] * 2])
    else:
        shards.write_tfrecord(path, [shards.example({x: [y] for x, y in row.items()})] * 2)
    assert stored(format, path) == {
        "clip": ("video", [MP4] * 2),
        "name": (None, [b"plain"] * 2),
        "speech": ("audio", [FLAC] * 2),
    }
