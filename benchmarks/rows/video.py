"""Clips of 16 frames, every fourth, through RandomResizedCrop(224) and a flip: uint8, batch 8."""

import io
import os
import random
from pathlib import Path

import numpy as np
from PIL import Image

from benchmarks import peers
from benchmarks.daemon import PHOTO_RECIPE, Daemon
from benchmarks.data import Data, _kept
from benchmarks.harness import Row, Trial
from benchmarks.timing import endless, rate

_FRAMES, _STRIDE, _BATCH = 16, 4, 8
_SIZE, _RATE = (340, 256), 30


@_kept
def video_folder(data: Data, path):
    """As Kinetics is usually kept: ten seconds at 340x256, with x264's default settings.

    Each pans and zooms over a photograph, with a camera's noise. Its copies are links.
    """
    import av

    noise = np.random.default_rng(0).integers(-3, 4, (7, *_SIZE[::-1], 3), np.int16)
    for number in range(data._count(6, 2)):
        photo = Image.open(io.BytesIO(data._photo(number))).convert("RGB").resize((680, 512))
        (path / str(number)).mkdir()
        with av.open(str(first := path / str(number) / "0.mp4"), "w") as file:
            stream = file.add_stream("libx264", _RATE)
            stream.codec_context.width, stream.codec_context.height = _SIZE
            for n in range(data._count(10, 3) * _RATE):
                left, top, zoom = 100 + 90 * np.sin(n / 40), 70 + 60 * np.sin(n / 55), 1 + n / 900
                box = left, top, left + _SIZE[0] * zoom, top + _SIZE[1] * zoom
                pixels = np.asarray(photo.resize(_SIZE, Image.BILINEAR, box)) + noise[n % 7]
                frame = av.VideoFrame.from_ndarray(pixels.clip(0, 255).astype(np.uint8), "rgb24")
                file.mux(stream.encode(frame))
            file.mux(stream.encode())
        for copy in range(1, 128):
            os.link(first, first.with_stem(str(copy)))


def clips(seconds, folder):
    with (
        Daemon(path=folder, frames=_FRAMES, stride=_STRIDE) as daemon,
        daemon.loader(_BATCH, **PHOTO_RECIPE) as loader,
    ):
        return {"rate": rate(endless(loader), seconds)}


class SeekingClips:
    """It seeks to the keyframe before the clip, and converts only the frames that it keeps."""

    def __init__(self, folder):
        from av.video.reformatter import VideoReformatter
        from torchvision.transforms import v2

        self.files = sorted(Path(folder).glob("*/*.mp4"))
        self.reformatter = VideoReformatter()
        steps = [v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()]
        self.transform = v2.Compose(steps)

    def __len__(self):
        return len(self.files)

    def __getitem__(self, record):
        import av

        import torch

        frames = []
        with av.open(str(self.files[record])) as file:
            stream = file.streams.video[0]
            stream.thread_count = 1
            ticks = int(1 / (stream.average_rate * stream.time_base))
            first = random.randrange(stream.frames - (_FRAMES - 1) * _STRIDE)
            file.seek(first * ticks, stream=stream)
            for frame in file.decode(stream):
                if frame.pts >= (first + len(frames) * _STRIDE) * ticks:
                    rgb = self.reformatter.reformat(frame, format="rgb24", threads=1)
                    frames.append(rgb.to_ndarray())
                    if len(frames) == _FRAMES:
                        break
        # torchvision resizes bytes fastest while their channels lie last.
        clip = torch.from_numpy(np.stack(frames)).permute(0, 3, 1, 2)
        return self.transform(clip), int(self.files[record].parent.name)


def pyav(seconds, folder):
    return peers.torch_rate(SeekingClips(folder), seconds, _BATCH)


ROWS = [
    Row(
        "video",
        "Clips of 16 frames at 224 from H.264",
        "clips/s",
        Trial("dataserver", clips, folder=video_folder)["rate"],
        Trial("DataLoader with PyAV", pyav, "torchvision", folder=video_folder)["rate"],
        at_least=1.5,
    )
]
