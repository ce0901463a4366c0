"""Random windows of one second from FLAC files of thirty."""

import random
from pathlib import Path

import numpy as np

from benchmarks import peers
from benchmarks.data import _kept
from benchmarks.harness import Row, Trial
from benchmarks.timing import endless, rate

_RATE = 16_000
_LENGTH = 30 * _RATE
_CLASSES = 10


@_kept
def flac_folder(data, path):
    """A wavering tone and bursts of noise, which compress to about 60%, as speech does."""
    import soundfile

    times = np.arange(_LENGTH) / _RATE
    tone = 0.1 * np.sin(1400 * times * (1 + 0.1 * np.sin(times))) * (1 + np.sin(3 * times))
    noise = np.random.default_rng(0).normal(0, 0.002, _LENGTH) * np.where(times % 1 < 0.5, 8, 1)
    for record in range(data._count(640, 128)):
        folder = path / str(record % _CLASSES)
        folder.mkdir(exist_ok=True)
        soundfile.write(folder / f"{record}.flac", np.roll(tone + noise, 701 * record), _RATE)


def ours(seconds, folder):
    from benchmarks.daemon import Daemon
    from dataserver_client import transforms as T

    recipe = {"shuffle": True, "transforms": [T.RandomWindow(1.0)]}
    with Daemon(path=folder) as daemon, daemon.loader(**recipe) as loader:
        return {"rate": rate(endless(loader), seconds)}


class SoundFileWindows:
    """A dataset for torch's loader. It opens each file once, and decodes straight to float32."""

    def __init__(self, folder, seeks):
        self._files = [(str(x), int(x.parent.name)) for x in sorted(Path(folder).rglob("*.flac"))]
        self._seeks = seeks

    def __len__(self):
        return len(self._files) * 100  # The workers then never wait for an epoch to start.

    def __getitem__(self, index):
        import soundfile

        path, label = self._files[index % len(self._files)]
        with soundfile.SoundFile(path) as file:
            start = random.randrange(file.frames - _RATE + 1)
            if self._seeks:
                file.seek(start)
                return file.read(_RATE, "float32")[None], label
            return file.read(dtype="float32")[None, start : start + _RATE], label


def torch_soundfile(seconds, folder, seeks):
    return peers.torch_rate(SoundFileWindows(folder, seeks), seconds)


_ours = Trial("dataserver", ours, folder=flac_folder)["rate"]
_whole, _seeking = (
    Trial(f"torch, soundfile {how}", torch_soundfile, "torchvision", folder=flac_folder, seeks=x)
    for how, x in (("reading whole files", False), ("seeking", True))
)
_WHAT = "One-second windows of 30 s FLAC files"

ROWS = [
    Row("audio-whole", _WHAT, "windows/s", _ours, _whole["rate"], at_least=5),
    Row("audio-seeking", _WHAT, "windows/s", _ours, _seeking["rate"], at_least=1.2),
]
