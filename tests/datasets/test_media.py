"""Tells audio and video from other files, and allows the settings for video only with video."""

import io

import numpy as np
import pytest
import soundfile

from dataserver.datasets.media import HEAD_BYTES, common_media_role, media_role
from dataserver_client.errors import DatasetError, UsageError
from support.reading import load, opened


@pytest.mark.parametrize(
    "format", ["WAV", "FLAC", "OGG", "MP3", "AIFF", "AU", "CAF", "W64", "RF64", "NIST"]
)
def test_audio_is_told_by_its_first_bytes(format):
    file = io.BytesIO()
    soundfile.write(file, np.zeros(2000), 16000, format=format)
    assert media_role(head=file.getvalue()[:HEAD_BYTES]) == "audio"


@pytest.mark.parametrize(
    ("name", "head", "role"),
    [
        ("a/B.WAV", b"", "audio"),
        ("a.m4a", b"\0\0\0\x18ftypmp42", "audio"),
        ("a", b"\0\0\0\x18ftypmp42", "video"),
        ("a.webm", b"", "video"),
        ("a", b"\0\0\0\x18ftypheic", None),
        ("a", b"RIFF\0\0\0\0WEBP", None),
        ("a", b"\xff\xd8\xff\xe0", None),
        ("a.txt", "Go on".encode("utf-16"), None),
    ],
)
def test_the_name_counts_before_the_content(name, head, role):
    assert media_role(name, head) == role


def test_most_of_a_sample_decides():
    assert common_media_role([b"fLaC\0", b"", b"", b"fLaC\0", b"junk"]) == "audio"
    assert common_media_role([b"fLaC\0", b"junk"]) is None


@pytest.mark.parametrize("settings", [{"frames": 4}, {"start": 0}, {"frames": 4, "stride": 2}])
def test_settings_for_video_need_video(settings):
    with pytest.raises(UsageError, match="applies only to video"):
        load(None, arrays={"x": np.zeros(3)}, **settings)


def test_one_file_is_no_dataset(tmp_path):
    soundfile.write(tmp_path / "long.flac", np.zeros(2000), 16000)
    with pytest.raises(DatasetError, match=r"one audio file.*/\*\.flac"):
        load(tmp_path / "long.flac")


@pytest.mark.parametrize(("column", "count"), [("offset", 1), ("start_time", 1), ("speed", 0)])
def test_a_table_of_parts_of_files_gets_a_warning(column, count, tmp_path):
    soundfile.write(tmp_path / "a.wav", np.zeros(2000), 16000)
    (tmp_path / "parts.csv").write_text(f"path,{column},label\na.wav,0.0,3\na.wav,0.1,5\n")
    with opened(tmp_path / "parts.csv") as dataset:
        assert sum("whole file" in x for x in dataset.facts.get("warnings", ())) == count


def test_a_clip_has_a_limit():
    with pytest.raises(UsageError, match="frames must be"):
        load("videos", frames=10**9, short_videos="repeat")
