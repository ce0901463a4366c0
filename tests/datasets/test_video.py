"""Video files in folders, tables, shards and Parquet give the same clips."""

import io
import json
import sys
import tarfile

import numpy as np
import pyarrow as pa
import pytest
from pyarrow import parquet

from dataserver_client import DatasetSpec, Loader
from dataserver_client.errors import DatasetError, UsageError
from support.reading import fingerprint, opened
from support.videos import full_decode, video_bytes

NAMES = ["diving/a.mp4", "diving/b.webm", "rowing/c.avi"]
LABELS = [0, 0, 1]


@pytest.fixture(scope="module")
def files():
    kinds = ["h264.mp4", "vp9.webm", "mpeg4.avi"]
    return [video_bytes(kind, 14, seed=n) for n, kind in enumerate(kinds)]


def folder(path, files):
    for name, content in zip(NAMES, files, strict=True):
        (path / name).parent.mkdir(exist_ok=True)
        (path / name).write_bytes(content)
    return path


def table(path, files):
    lines = [f"{name},{label}" for name, label in zip(NAMES, LABELS, strict=True)]
    (folder(path, files) / "train.csv").write_text("\n".join(["path,label", *lines]))
    return path / "train.csv"


def plain_list(path, files):
    lines = [f"{name} {label}\n" for name, label in zip(NAMES, LABELS, strict=True)]
    (folder(path, files) / "train.txt").write_text("".join(lines))
    return path / "train.txt"


def shard(path, files):
    with tarfile.open(path / "0.tar", "w") as tar:
        for number, content in enumerate(files):
            for suffix, member in (("mp4", content), ("cls", b"%d" % LABELS[number])):
                info = tarfile.TarInfo(f"{number}.{suffix}")
                info.size = len(member)
                tar.addfile(info, io.BytesIO(member))
    return path / "0.tar"


def hugging_face(path, files):
    videos = [{"bytes": x, "path": name} for x, name in zip(files, NAMES, strict=True)]
    features = json.dumps({"info": {"features": {"video": {"_type": "Video"}}}})
    rows = pa.table({"video": videos, "label": LABELS}, metadata={"huggingface": features})
    parquet.write_table(rows, path / "train.parquet")
    return path / "train.parquet"


@pytest.mark.parametrize("write", [folder, table, plain_list, shard, hugging_face])
def test_each_format_gives_clips(write, files, tmp_path):
    options = {"frames": 3, "stride": 2, "layout": "NHWC", "output": "numpy", "shuffle": False}
    fields = "video", "label", "frame_numbers"
    with Loader(write(tmp_path, files), 3, fields=fields, **options) as loader:
        clips, labels, numbers = next(iter(loader))
    assert labels.tolist() == LABELS
    assert (np.diff(numbers) == 2).all()
    for clip, content, own in zip(clips, files, numbers, strict=True):
        np.testing.assert_array_equal(clip, full_decode(content)[own])


def test_two_videos_of_a_record_share_their_frames(files):
    arrays = {"colour": files, "depth": files[::-1]}
    spec = DatasetSpec(arrays=arrays, kinds=dict.fromkeys(arrays, "video"), frames=2)
    fields = "colour_frame_numbers", "depth_frame_numbers"
    with Loader(spec, 3, fields=fields, seed=0, output="numpy") as loader:
        colour, depth = next(iter(loader))
    assert colour.tolist() == depth.tolist()
    assert len(set(colour[:, 0])) > 1


def test_the_fingerprint_is_pinned_and_follows_the_settings():
    stored = {"arrays": {"clip": np.zeros((2, 9, 5, 5), np.uint8)}, "kinds": {"clip": "video"}}
    changes = [{}, {"frames": 3}, {"stride": 2}, {"start": 0}, {"short_videos": "repeat"}]
    found = [fingerprint(None, **stored, **{"frames": 2, **change}) for change in changes]
    assert len(set(found)) == len(changes)
    assert found[0] == "0726c69cc42c599d4cb30e630580fa1a"


def test_files_need_the_extra(files, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    with (
        pytest.raises(DatasetError, match="extra `video`"),
        opened(None, arrays={"x": files}, kinds={"x": "video"}),
    ):
        pass


def test_a_random_start_cannot_stay_on_a_device(files):
    settings = {"arrays": {"x": files}, "kinds": {"x": "video"}, "frames": 2}
    with (
        pytest.raises(UsageError, match="resident"),
        Loader(DatasetSpec(**settings), 3, device="emulated", resident=True) as loader,
    ):
        next(iter(loader))


def test_a_column_under_its_own_name_comes_only_on_request(files, tmp_path):
    (tmp_path / "a.mp4").write_bytes(files[0])
    (tmp_path / "pairs.csv").write_text("left,right,label\na.mp4,a.mp4,3\n")
    with opened(tmp_path / "pairs.csv") as dataset:
        videos = [field for field in dataset.schema if field.role == "video"]
    assert sum(not field.on_request for field in videos) == 2
