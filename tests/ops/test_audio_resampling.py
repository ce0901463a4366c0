"""Changes the sample rate of audio, with the same bytes on every route."""

import hashlib

import numpy as np
import pytest

from dataserver.codecs.waveform import ArrayWaveform
from dataserver.native import extension
from dataserver.native.polyphase import polyphase
from dataserver.ops.audio_resampling import ResampledWaveform
from dataserver_client.errors import BadRecordError

RATES = [(44100, 16000), (48000, 16000), (8000, 16000), (22050, 24000)]
NOISE = (np.random.default_rng(0).integers(-9999, 9999, (2, 3001)) / 32768).astype(np.float32)


def tone(frequency, rate):
    return np.sin(2 * np.pi * frequency * np.arange(rate // 4) / rate)[None]


def resampled(samples, old, new):
    return ResampledWaveform(ArrayWaveform(samples, old), new)


@pytest.mark.parametrize(("old", "new"), RATES)
@pytest.mark.parametrize("share", [0.05, 0.87])
def test_a_tone_keeps_its_level_and_phase(old, new, share):
    frequency = share * min(old, new) / 2
    got = resampled(tone(frequency, old), old, new).whole()
    np.testing.assert_allclose(got[:, 200:3600], tone(frequency, new)[:, 200:3600], 0, 1e-4)


@pytest.mark.parametrize("frequency", [8010, 9000, 15000])
def test_what_the_new_rate_cannot_hold_is_stopped_by_90_db(frequency):
    assert abs(resampled(tone(frequency, 44100), 44100, 16000).whole()[:, 200:-200]).max() < 3.2e-5


@pytest.mark.parametrize(("old", "new"), RATES)
def test_a_part_has_the_bytes_of_the_whole(old, new):
    waveform = resampled(NOISE, old, new)
    whole = waveform.whole()
    assert whole.shape == (2, -(-3001 * new // old))
    for start in (0, 1, 333, waveform.length - 100):
        assert waveform.samples(start, start + 100).tobytes() == whole[:, start:][:, :100].tobytes()


def test_the_bytes_are_pinned_with_and_without_the_extension(monkeypatch):
    def digest():
        content = b"".join(resampled(NOISE, *rates).whole().tobytes() for rates in RATES)
        return hashlib.sha256(content).hexdigest()[:16]

    digests = {digest()}
    if extension.MODE == "avx2":
        extension.compiled.use_avx2(False)
        try:
            digests.add(digest())
        finally:
            extension.compiled.use_avx2(True)
    monkeypatch.setattr(extension, "compiled", None)
    assert digests | {digest()} == {"2a7a14bbc82b6b9b"}


def test_a_senseless_rate_is_a_bad_record():
    for rate in (1, 2**31 - 1, 999_983):
        with pytest.raises(BadRecordError, match="cannot be resampled"):
            resampled(NOISE, rate, 16000)


@pytest.mark.parametrize("compiled", [extension.compiled, None])
@pytest.mark.parametrize(
    ("source", "taps", "down", "phase"),
    [(45, 32, 3, 1), (99, 33, 3, 0), (99, 32, 0, 0), (99, 32, 3, 2), (99, 32, 3, -1)],
)
def test_arguments_that_do_not_fit_are_refused(monkeypatch, compiled, source, taps, down, phase):
    monkeypatch.setattr(extension, "compiled", compiled)
    weights, target = np.zeros((2, taps), np.float32), np.zeros(10, np.float32)
    with pytest.raises(ValueError, match=r"too short|not valid"):
        polyphase(np.zeros(source, np.float32), weights, down, phase, target)
