"""Clips as tensors, and torchvision's transforms on them."""

import numpy as np
import pytest
from torchvision import tv_tensors
from torchvision.transforms import v2

import torch
from dataserver_client import DatasetSpec, Loader
from dataserver_client import transforms as T

CLIPS = torch.from_numpy(np.random.default_rng(0).integers(0, 256, (4, 5, 3, 24, 32), np.uint8))
STORED = DatasetSpec(arrays={"clip": CLIPS.numpy()}, kinds={"clip": "video"})


class Tensors:
    def __init__(self, wrap):
        self.wrap = wrap

    def __len__(self):
        return len(CLIPS)

    def __getitem__(self, record):
        return self.wrap(CLIPS[record]), record


def first_clips(spec, transforms):
    with Loader(spec, 4, shuffle=False, seed=0, transforms=transforms, output="torch") as loader:
        return next(iter(loader))[0]


@pytest.mark.parametrize("wrap", [torch.clone, tv_tensors.Video, list])
def test_a_python_dataset_of_tensors(wrap):
    spec = DatasetSpec(python=Tensors(wrap), kinds={"0": "video"})
    clips = first_clips(spec, [T.CenterCrop(8), T.RandomHorizontalFlip(1)])
    assert torch.equal(clips, CLIPS[..., 8:16, 12:20].flip(-1))


def test_a_compose_gives_all_frames_one_draw():
    stills = DatasetSpec(arrays={"clip": CLIPS[:, [0] * 3].numpy()}, kinds={"clip": "video"})
    steps = [v2.RandomResizedCrop(16), v2.RandomPerspective(p=1), v2.RandomChannelPermutation()]
    steps += [v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.5], [0.2])]
    clips = first_clips(stills, v2.Compose(steps))
    assert clips.shape == (4, 3, 3, 16, 16)
    assert torch.equal(clips, clips[:, :1].expand_as(clips))


def test_a_transform_of_the_whole_sample_gets_a_video():
    clips = first_clips(STORED, [T.Python(v2.UniformTemporalSubsample(3), input="sample")])
    assert torch.equal(clips, CLIPS[:, ::2])


def test_bfloat16():
    wide, narrow = (
        first_clips(STORED, [T.Normalize((0.5,), (0.2,), dtype=x)]) for x in ("float32", "bfloat16")
    )
    assert torch.equal(narrow, wide.bfloat16())
