"""Clips from files and arrays, through a Loader."""

import numpy as np
import pytest

from dataserver_client import DatasetSpec, Loader
from dataserver_client import transforms as T
from dataserver_client.errors import BadRecordError, UsageError
from support.transforming import transformed
from support.videos import full_decode, moving_pictures, video_bytes

NUMBERED = ("video", "frame_numbers", "record")
AUGMENTED = [
    T.RandomResizedCrop(24),
    T.RandomHorizontalFlip(),
    T.RandomApply([T.RandomRotation(20)]),
    T.ColorJitter(0.4, 0.4, 0.4, 0.1),
    T.RandAugment(),
    T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)),
    T.RandomErasing(),
]
CLIPS = np.stack([moving_pictures(5, (32, 24), seed) for seed in range(6)])
STORED = DatasetSpec(arrays={"clip": CLIPS, "label": np.arange(6)}, kinds={"clip": "video"})


@pytest.fixture(scope="module")
def files():
    kinds = ["h264.mp4", "open-gop.mp4", "vp9.webm", "mpeg4.avi"]
    return [video_bytes(kind, 20 + 3 * n, seed=n) for n, kind in enumerate(kinds)]


@pytest.fixture(scope="module")
def decoded(files):
    return list(map(full_decode, files))


def spec_of(files, **settings):
    arrays = {"video": files, "label": np.arange(len(files))}
    return DatasetSpec(arrays=arrays, kinds={"video": "video"}, **settings)


def first_batch(spec, size=6, **options):
    with Loader(
        spec, size, **{"output": "numpy", "shuffle": False, "seed": 0, **options}
    ) as loader:
        return next(iter(loader))


def as_single_images(transforms, clips):
    """Each frame alone at its record's position, as (rows, frames, height, width, channels)."""
    rows = [
        transformed(transforms, [position] * len(clip), image=list(clip))[0]
        for position, clip in enumerate(clips)
    ]
    return np.array(rows)


@pytest.mark.parametrize(("start", "firsts"), [(2, [2, 2, 2, 2]), ("center", [5, 6, 8, 9])])
def test_a_fixed_start(files, decoded, start, firsts):
    batch = first_batch(spec_of(files, frames=4, stride=3, start=start), fields=NUMBERED)
    assert batch.frame_numbers.tolist() == [[x, x + 3, x + 6, x + 9] for x in firsts]
    expected = [whole[numbers] for whole, numbers in zip(decoded, batch.frame_numbers, strict=True)]
    np.testing.assert_array_equal(batch.video, np.transpose(expected, (0, 1, 4, 2, 3)))


def test_random_starts_are_pinned_and_resume(files, decoded):
    options = {"fields": NUMBERED, "layout": "NHWC", "output": "numpy", "seed": 3, "shuffle": True}
    spec = spec_of(files, frames=3, stride=2)
    with Loader(spec, 2, **options) as loader:
        batches = list(loader)
        batches.append(next(epoch := iter(loader)))
        state = loader.state_dict()
        batches += epoch
    for batch in batches:
        for clip, numbers, record in zip(*batch, strict=True):
            np.testing.assert_array_equal(clip, decoded[record][numbers])
    assert [x for batch in batches[:3] for x in batch.frame_numbers[:, 0]] == [5, 16, 13, 9, 8, 10]
    with Loader(spec, 2, **options) as loader:
        loader.load_state_dict(state)
        np.testing.assert_array_equal(next(iter(loader)).video, batches[-1].video)


def test_the_default_fields_and_frames(files):
    batch = first_batch(spec_of(files))
    assert batch._fields == ("video", "label")
    assert batch.video.shape == (4, 16, 3, 48, 64)


def test_frames_get_the_draws_that_an_image_would(files, decoded):
    batch = first_batch(spec_of(files, frames=3), fields=NUMBERED, transforms=AUGMENTED)
    clips = [whole[numbers] for whole, numbers in zip(decoded, batch.frame_numbers, strict=True)]
    expected = as_single_images(AUGMENTED, clips)
    np.testing.assert_array_equal(batch.video, expected.transpose(0, 1, 4, 2, 3))


def test_a_short_video_is_bad_unless_it_may_repeat(files, decoded):
    with pytest.raises(BadRecordError, match=r"has 20 frames, but the clip needs 22.*short_videos"):
        first_batch(spec_of(files, frames=4, stride=7))
    spec = spec_of(files, frames=4, stride=7, short_videos="repeat")
    batch = first_batch(spec, fields=NUMBERED, layout="NHWC")
    assert batch.frame_numbers[0].tolist() == [0, 7, 14, 19]
    np.testing.assert_array_equal(batch.video[0], decoded[0][[0, 7, 14, 19]])


def test_a_damaged_file_is_skipped(files):
    spec = spec_of([files[0], files[1][:3000], b"", files[2]], frames=2)
    assert first_batch(spec, on_error="skip").label.tolist() == [0, 3]


@pytest.mark.parametrize("axes", [(0, 1, 2, 3, 4), (0, 1, 4, 2, 3)])
def test_clips_stored_as_arrays(axes, tmp_path):
    np.save(tmp_path / "clip.npy", CLIPS.transpose(axes))
    (name,) = first_batch(str(tmp_path / "clip.npy"))._fields
    spec = DatasetSpec(tmp_path / "clip.npy", kinds={name: "video"})
    (batch,) = first_batch(spec, transforms=AUGMENTED, layout="NHWC")
    np.testing.assert_array_equal(batch, as_single_images(AUGMENTED, CLIPS))


def test_part_of_a_stored_grey_clip():
    arrays = {"clip": CLIPS[..., 0]}
    spec = DatasetSpec(arrays=arrays, kinds={"clip": "video"}, frames=2, stride=2, start=1)
    np.testing.assert_array_equal(first_batch(spec).clip, CLIPS[:, 1:4:2, None, :, :, 0])


def test_an_array_whose_frames_may_be_its_channels_is_refused():
    spec = DatasetSpec(arrays={"clip": np.zeros((2, 3, 8, 9, 9))}, kinds={"clip": "video"})
    with pytest.raises(UsageError, match="frames must run along its first axis"):
        first_batch(spec)


def test_masks_and_boxes_follow_the_clip():
    boxes = np.tile(np.float32([[[2, 3, 10, 12]]]), (6, 1, 1))
    arrays = {"clip": CLIPS, "mask": CLIPS[:, 0, :, :, 0], "boxes": boxes}
    spec = DatasetSpec(arrays=arrays, kinds={"clip": "video", "mask": "mask", "boxes": "boxes"})
    batch = first_batch(spec, transforms=[T.RandomHorizontalFlip(), T.RandomCrop((20, 32))])
    np.testing.assert_array_equal(batch.mask[:, 0], batch.clip[:, 0, 0])
    assert {box[0, 0] for box in batch.boxes} == {2, 22}


def test_views_and_colour():
    views = T.Views([T.CenterCrop(8)], [T.RandomHorizontalFlip(1)])
    small, flipped = first_batch(STORED, transforms=[views], layout="NHWC", color="bgr").clip
    np.testing.assert_array_equal(small, CLIPS[:, :, 8:16, 12:20, ::-1])
    np.testing.assert_array_equal(flipped, CLIPS[:, :, :, ::-1, ::-1])


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("mixer", [T.MixUp, T.CutMix])
def test_mixing_treats_each_frame_as_an_image(mixer, layout):
    transforms = [T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4)), mixer(num_classes=6)]
    batch = first_batch(STORED, transforms=transforms, layout=layout)
    stills = DatasetSpec(arrays={"x": CLIPS[:, 3], "label": np.arange(6)}, kinds={"x": "image"})
    expected = first_batch(stills, transforms=transforms, layout=layout)
    np.testing.assert_array_equal(batch.clip[:, 3], expected.x)
    np.testing.assert_array_equal(batch.label, expected.label)


def test_videos_of_unequal_size(files, decoded):
    small = video_bytes(count=3, size=(32, 16))
    spec = spec_of([files[0], small], frames=2, start=0)
    with pytest.raises(UsageError, match="must be of one size"):
        first_batch(spec)
    listed = first_batch(spec, ragged="list", layout="NHWC").video
    np.testing.assert_array_equal(listed[1], full_decode(small)[:2])
    batch = first_batch(spec, ragged="pad", layout="NHWC", pad_value=7)
    assert batch.video_size.tolist() == [[48, 64], [16, 32]]
    np.testing.assert_array_equal(batch.video[1, :, :16, :32], listed[1])
    assert (batch.video[1, :, 16:] == 7).all()


class Clips:
    def __init__(self, form):
        self.form = form

    def __len__(self):
        return len(CLIPS)

    def __getitem__(self, record):
        clip = CLIPS[record, : 2 + record % 3]
        return {"clip": list(clip) if self.form == "list" else clip, "label": record}


@pytest.mark.parametrize("form", ["array", "list"])
def test_a_python_dataset_with_clips_of_unequal_length(form):
    spec = DatasetSpec(python=Clips(form), kinds={"clip": "video"})
    batch = first_batch(spec, transforms=AUGMENTED, layout="NHWC", ragged={"clip": "list"})
    for record, expected in enumerate(as_single_images(AUGMENTED, CLIPS)):
        np.testing.assert_array_equal(batch["clip"][record], expected[: 2 + record % 3])


def test_what_a_python_dataset_cannot_have_is_refused():
    settings = {"python": Clips("array"), "kinds": {"clip": "video"}}
    with pytest.raises(UsageError, match="chooses its clips itself"):
        first_batch(DatasetSpec(**settings, frames=2))
    with pytest.raises(UsageError, match="differ in their number of frames"):
        first_batch(DatasetSpec(**settings), ragged="pad")


def test_python_gets_each_frame_or_the_whole_clip():
    def shifted(frame):
        return np.roll(frame, np.random.randint(1, 30), 1)

    def backwards(sample):
        return {**sample, "clip": sample["clip"][::-2]}

    steps = [
        T.Python(shifted, input="numpy"),
        T.Python(backwards, input="sample"),
        T.CenterCrop((24, 32)),
    ]
    for clip, stored in zip(
        first_batch(STORED, transforms=steps, layout="NHWC").clip, CLIPS, strict=True
    ):
        assert any(np.array_equal(clip, np.roll(stored[::-2], n, 2)) for n in range(1, 30))


def test_python_of_a_whole_sample_is_refused_inside_views():
    views = T.Views([T.Python(lambda sample: sample, input="sample")])
    with pytest.raises(UsageError, match="cannot take video"):
        first_batch(STORED, transforms=[views])


def test_a_mix_passes_its_settings_to_sources_without_their_own(files, decoded):
    spec = DatasetSpec(
        sources=[spec_of(files[:1], start=3), spec_of(files[1:2])], frames=2, start=9
    )
    batch = first_batch(spec, fields=NUMBERED, layout="NHWC")
    assert batch.frame_numbers.tolist() == [[3, 4], [9, 10]]
    np.testing.assert_array_equal(batch.video, [decoded[0][3:5], decoded[1][9:11]])


def test_parts_keep_their_own_settings(tmp_path):
    (tmp_path / "a.mp4").write_bytes(video_bytes(rotation=90))
    upright = DatasetSpec(tmp_path, exif_orientation=True)
    stored = DatasetSpec(tmp_path, exif_orientation="ignore")
    batch = first_batch(DatasetSpec(zip={"upright": upright, "stored": stored}, frames=2))
    np.testing.assert_array_equal(batch.upright, np.rot90(batch.stored, 1, (3, 4)))
    assert first_batch(DatasetSpec(sources=[upright, upright])).video.shape == (2, 16, 3, 64, 48)
    fixed = DatasetSpec(tmp_path, start=3)
    batch = first_batch(DatasetSpec(sources=[fixed, stored]), fields=NUMBERED)
    assert batch.frame_numbers[0].tolist() == list(range(3, 19))
    with pytest.raises(UsageError, match="no effect"):
        first_batch(DatasetSpec(zip={"a": fixed, "b": fixed}, frames=2))


def test_the_gpu_route_is_refused_by_name():
    with pytest.raises(UsageError, match="video is decoded and transformed on the CPU"):
        first_batch(STORED, decode="gpu", device="emulated")


@pytest.mark.parametrize("layout", ["NCHW", "NHWC"])
@pytest.mark.parametrize("last", ["", "mix", "pad"])
def test_a_device_normalises_clips(files, layout, last):
    small = video_bytes(count=3, size=(32, 16))
    spec = spec_of([files[0], small if last == "pad" else files[1]], frames=2)
    steps = [T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4))]
    steps += [T.MixUp(num_classes=2), T.CutMix(num_classes=2)] * (last == "mix")
    options = {"transforms": steps, "layout": layout, "ragged": "pad" if last == "pad" else None}
    there = first_batch(spec, **options, device="emulated", output=None)
    np.testing.assert_array_equal(np.asarray(there.video), first_batch(spec, **options).video)
