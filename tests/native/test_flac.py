"""The extension's windows of FLAC files are libsndfile's, or it gives up."""

import io

import av
import numpy as np
import pytest

from dataserver.native import extension
from dataserver.native.flac import flac_window
from tests.support.sounds import decoded, encoded, sound

pytestmark = pytest.mark.skipif(not extension.compiled, reason="the extension is not built")


def varied(channels):
    """Its parts need constant, verbatim and predicted frames, and each coding of stereo."""
    rng = np.random.default_rng(channels)
    tone, spikes = sound(5000), (rng.random((channels, 5000)) < 0.002) * 0.99
    quiet = rng.normal(0, 0.001, (channels, 5000))
    only_last = np.arange(channels)[:, None] == channels - 1
    parts = [sound(5000, channels), tone + quiet, spikes, np.full((channels, 9000), 0.25)]
    parts += [tone + 9 * quiet * only_last, tone + 9 * quiet * ~only_last]
    parts += [rng.uniform(-1, 0.999, (channels, 9000)), np.rint(sound(9000, channels) * 64) / 64]
    return np.concatenate(parts, axis=1).astype(np.float32)


def by_ffmpeg(samples, **options):
    file = io.BytesIO()
    with av.open(file, "w", format="flac") as container:
        stream = container.add_stream("flac", rate=11025, layout="stereo", options=options)
        frame = av.AudioFrame.from_ndarray(samples, "fltp", "stereo")
        frame.sample_rate, frame.pts = 11025, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


FILES = {
    "mono": lambda: encoded(varied(1)),
    "stereo": lambda: encoded(varied(2), 44100),
    "8 bits, quick": lambda: encoded(varied(2), 9000, subtype="PCM_S8", compression_level=0),
    "24 bits, small": lambda: encoded(varied(2), 12340, subtype="PCM_24", compression_level=1),
    "6 channels": lambda: encoded(varied(6)),
    "long filters": lambda: by_ffmpeg(varied(2), compression_level="11"),
    "many frames": lambda: by_ffmpeg(varied(2), frame_size="20"),
}


@pytest.mark.parametrize("kind", FILES)
def test_windows_equal_a_full_decode(kind):
    content, rng = FILES[kind](), np.random.default_rng(0)
    whole = decoded(content)
    channels, length = whole.shape
    spans = [(0, length), (length - 1, length), (4096, 8192), (4095, 4097)]
    spans += [(start, start + 1 + start % 3000) for start in rng.integers(0, length - 3000, 40)]
    for start, stop in spans:
        window = flac_window(memoryview(content), channels, start, stop)
        np.testing.assert_array_equal(window, whole[:, start:stop], strict=True)


def test_a_damaged_file_gives_the_right_samples_or_none():
    content, rng, refused = FILES["stereo"](), np.random.default_rng(0), 0
    whole = decoded(content)
    for _ in range(300):
        damaged, at = bytearray(content), int(rng.integers(42, len(content)))
        damaged[at : at + int(rng.choice([1, 1, 50, 30000]))] = rng.bytes(1)
        start = int(rng.integers(30000))
        window = flac_window(memoryview(damaged), 2, start, start + 20000)
        refused += window is None
        assert window is None or np.array_equal(window, whole[:, start : start + 20000])
    assert 50 < refused < 250


def test_what_does_not_fit_is_left_to_the_library():
    content = memoryview(encoded(sound(500)))
    for channels, start, stop in [(2, 0, 9), (1, -1, 9), (1, 499, 501), (1, 5, 5)]:
        assert flac_window(content, channels, start, stop) is None
    assert flac_window(memoryview(encoded(sound(500), format="WAV")), 1, 0, 9) is None
