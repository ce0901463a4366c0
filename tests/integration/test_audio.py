"""Audio from files and arrays, through a Loader."""

import logging

import numpy as np
import pytest

from dataserver.codecs.waveform import ArrayWaveform
from dataserver.ops.audio_resampling import ResampledWaveform
from dataserver_client import DatasetSpec, LengthBuckets, Loader
from dataserver_client import transforms as T
from dataserver_client.errors import BadRecordError, UsageError
from support.sounds import encoded, sound

LENGTHS = [9000, 500, 4000, 12000]
SOUNDS = [sound(length, seed=n) for n, length in enumerate(LENGTHS)]
FILES = list(map(encoded, SOUNDS))
MIXED_SOUNDS = [(sound(9000), 16000), (sound(30000, 2), 44100), (sound(700), 22050)]
MIXED = [encoded(*each) for each in MIXED_SOUNDS]


def spec_of(files, **more):
    arrays = {"audio": files, "label": np.arange(len(files)), **more}
    return DatasetSpec(arrays=arrays, kinds={"audio": "audio"})


def batches(spec, transforms=(), size=64, **options):
    spec = spec_of(spec) if isinstance(spec, list) else spec
    with Loader(spec, size, transforms=transforms, output="numpy", seed=0, **options) as loader:
        return list(loader)


def batch_of(*arguments, **options):
    (batch,) = batches(*arguments, **options)
    return batch


def place_in(whole, part):
    places = np.flatnonzero(whole[0, : whole.shape[1] - part.shape[1] + 1] == part[0, 0])
    (start,) = (n for n in places if np.array_equal(whole[:, n : n + part.shape[1]], part))
    return start


def test_whole_files_come_as_a_list_with_their_lengths():
    batch = batch_of(FILES)
    assert batch._fields == ("audio", "audio_length", "label")
    assert batch.audio_length.tolist() == LENGTHS
    for got, wanted in zip(batch.audio, SOUNDS, strict=True):
        np.testing.assert_array_equal(got, wanted, strict=True)


def test_random_windows_are_slices_and_short_files_are_padded():
    batch = batch_of(FILES * 8, [T.RandomWindow(0.25)])
    assert (batch.audio.shape, batch.audio.dtype) == ((32, 1, 4000), np.float32)
    assert batch.audio_length.tolist() == [4000, 500, 4000, 4000] * 8
    rows = zip(SOUNDS * 8, batch.audio, batch.audio_length, strict=True)
    starts = [place_in(whole, row[:, :length]) for whole, row, length in rows]
    assert len(set(starts[::4])) == 8
    assert max(starts[3::4]) > 4000
    assert not batch.audio[1::4, :, 500:].any()
    by_samples = batches(FILES * 8, [T.RandomWindow(samples=4000)], size=5)
    np.testing.assert_array_equal(np.concatenate([x.audio for x in by_samples]), batch.audio)


def test_a_resumed_loader_draws_the_same_windows():
    options = {"transforms": [T.RandomWindow(0.1)], "shuffle": True, "output": "numpy"}
    with Loader(spec_of(FILES * 3), 3, **options) as loader:
        stream = iter(loader)
        next(stream)
        state, rest = loader.state_dict(), [batch.audio.tobytes() for batch in stream]
    with Loader(spec_of(FILES * 3), 3, **options) as loader:
        loader.load_state_dict(state)
        assert [batch.audio.tobytes() for batch in loader] == rest


@pytest.mark.parametrize(
    ("window", "starts"),
    [
        (T.Window(0.125), [0, 0, 0, 0]),
        (T.Window(0.125, start=0.1875), [3000] * 4),
        (T.Window(samples=2000, start=3000), [3000] * 4),
        (T.Window(0.125, start="center"), [3500, 0, 1000, 5000]),
    ],
)
def test_fixed_windows(window, starts):
    batch = batch_of(FILES, [window])
    for row, length, whole, start in zip(*batch[:2], SOUNDS, starts, strict=True):
        part = whole[:, start : start + 2000]
        assert length == part.shape[1]
        np.testing.assert_array_equal(row, np.pad(part, [(0, 0), (0, 2000 - length)]))


def test_resampling_before_a_window_gives_the_bytes_of_the_whole():
    steps = [T.Mono(), T.Resample(16000)]
    whole = batch_of(MIXED, steps, fields=("audio", "audio_length", "sample_rate"))
    assert whole.audio_length.tolist() == [9000, 10885, 508]
    assert whole.sample_rate.tolist() == [16000] * 3
    np.testing.assert_array_equal(whole.audio[0], MIXED_SOUNDS[0][0])
    mono = ArrayWaveform(MIXED_SOUNDS[1][0].mean(axis=0, keepdims=True), 44100)
    np.testing.assert_array_equal(whole.audio[1], ResampledWaveform(mono, 16000).whole())
    windows = batch_of(MIXED, [*steps, T.RandomWindow(0.1)])
    assert windows.audio_length.tolist() == [1600, 1600, 508]
    rows = zip(whole.audio, *windows[:2], strict=True)
    assert any([place_in(full, row[:, :length]) for full, row, length in rows])  # noqa: C419


def test_a_window_before_resampling_is_equally_long_from_every_rate():
    batch = batch_of(MIXED, [T.RandomWindow(0.1234), T.Resample(16000), T.Mono()])
    assert batch.audio.shape == (3, 1, 1974)
    assert batch.audio_length.tolist() == [1974, 1974, 508]
    assert not batch.audio[2, :, 508:].any()


def test_the_length_alone_follows_the_transforms():
    batch = batch_of(FILES, [T.Resample(8000), T.RandomWindow(0.3)], fields=("audio_length",))
    assert batch.audio_length.tolist() == [2400, 250, 2000, 2400]


def test_padding_adds_sizes_only_without_the_lengths():
    batch = batch_of(FILES, ragged="pad")
    assert batch._fields == ("audio", "audio_length", "label")
    for row, whole in zip(batch.audio, SOUNDS, strict=True):
        np.testing.assert_array_equal(row, np.pad(whole, [(0, 0), (0, 12000 - whole.shape[1])]))
    assert batch_of(FILES, ragged="pad", fields=("audio",)).audio_size.tolist() == LENGTHS


@pytest.mark.parametrize("by", [None, "audio", "audio_length"])
def test_length_buckets(by):
    found = batches(FILES * 3, batches=LengthBuckets(24000, by), ragged="pad")
    assert sorted(n for batch in found for n in batch.label) == list(range(12))
    assert all(batch.audio.size <= 24000 for batch in found)
    assert len(found) < 9


def test_mixed_rates_and_channels_are_refused_or_told(caplog):
    for options in ({"transforms": [T.Mono(), T.RandomWindow(samples=99)]}, {"ragged": "pad"}):
        with pytest.raises(UsageError, match=r"16000, 22050 and 44100 Hz.*T.Resample"):
            batches(MIXED, **options)
    with pytest.raises(UsageError, match=r"1 and 2 channels.*T.Mono"):
        batches(MIXED, [T.Resample(16000)], ragged="pad")
    with pytest.raises(UsageError, match="sample rates"):
        batches(spec_of(MIXED, sample_rate=np.array([1, 2, 3])), [T.Mono()], ragged="pad")
    with caplog.at_level(logging.WARNING):
        assert [len(row) for row in batch_of(MIXED).audio] == [1, 2, 1]
    assert "each record comes at its own" in caplog.text
    told = batch_of(MIXED, [T.Mono()], ragged="pad", fields=("audio", "sample_rate"))
    assert told.sample_rate.tolist() == [16000, 44100, 22050]


@pytest.mark.parametrize(
    ("odd", "reason"),
    [
        (encoded(sound(500), 8000), "8000 Hz.*Resample"),
        (encoded(sound(500, 2)), "2 channel.*Mono"),
        (FILES[0][:-3000], "cut short"),
        (b"not audio at all", "unknown format"),
    ],
    ids=["rate", "channels", "cut", "junk"],
)
def test_an_odd_file_outside_the_sample_is_a_bad_record(odd, reason):
    files = [FILES[1], odd, *[FILES[1]] * 98]
    with pytest.raises(BadRecordError, match=reason):
        batches(files, [T.RandomWindow(0.01)], on_error="raise")
    batch = batch_of(files, [T.RandomWindow(0.01)], size=100, on_error="skip")
    assert batch.label.tolist() == [0, *range(2, 100)]


def test_a_batch_of_only_bad_records_keeps_its_fields():
    for batch in batches([FILES[1], b"junk"], size=1, ragged="pad", on_error="skip"):
        assert batch._fields == ("audio", "audio_length", "label")


def test_python_gets_the_samples_and_the_length_follows():
    def frames(audio):
        return abs(audio).reshape(1, 1, -1, 100).max(axis=-1)

    windows = batch_of(FILES, [T.Window(0.25)])
    batch = batch_of(FILES, [T.Python(lambda x: x * 2), T.Window(0.25), T.Python(frames)])
    np.testing.assert_array_equal(batch.audio, [frames(x * 2) for x in windows.audio])
    assert batch.audio_length.tolist() == [40, 5, 40, 40]


def test_python_gets_whole_samples():
    def described(sample):
        seconds = sample["audio_length"] / sample["sample_rate"]
        return {**sample, "audio": -sample["audio"], "seconds": seconds}

    steps = [T.Resample(8000), T.Python(described, input="sample")]
    batch = batch_of(FILES, steps, fields=("audio", "audio_length", "seconds", "sample_rate"))
    assert batch.seconds.tolist() == [length / 16000 for length in LENGTHS]
    np.testing.assert_array_equal(batch.audio[2], -batch_of(FILES, steps[:1]).audio[2])
    assert batch_of(FILES, steps, fields=("audio", "sample_rate"), ragged="pad").audio.ndim == 3


def test_a_record_has_one_window_for_all_its_audio():
    arrays = {"noisy": FILES, "clean": [encoded(x / 2, 16000, "WAV", "FLOAT") for x in SOUNDS]}
    spec = DatasetSpec(arrays=arrays, kinds=dict.fromkeys(arrays, "audio"))
    batch = batch_of(spec, [T.RandomWindow(0.1)])
    assert batch._fields == ("noisy", "noisy_length", "clean", "clean_length")
    np.testing.assert_array_equal(batch.noisy / 2, batch.clean)


def test_audio_and_images_in_one_record():
    images = np.random.default_rng(0).integers(0, 256, (4, 8, 8, 3), np.uint8)
    spec = DatasetSpec(
        arrays={"image": images, "audio": FILES}, kinds={"image": "image", "audio": "audio"}
    )
    steps = [T.Window(0.25), T.CenterCrop(4), T.Python(lambda image: image), T.Normalize()]
    batch = batch_of(spec, steps)
    assert batch.image.shape == (4, 3, 4, 4)
    np.testing.assert_array_equal(batch.audio, batch_of(FILES, steps[:1]).audio)


def test_arrays_as_audio():
    stored = np.random.default_rng(0).integers(-30000, 30000, (3, 800, 2)).astype(np.int16)
    wanted = stored.transpose(0, 2, 1) / np.float32(32768)
    np.testing.assert_array_equal(batch_of(spec_of(stored)).audio, wanted, strict=True)
    with pytest.raises(UsageError, match="needs the sample rate"):
        batches(spec_of(stored), [T.RandomWindow(0.01)])
    rated = spec_of(stored, sample_rate=np.array([8000, 4000, 8000]))
    batch = batch_of(rated, [T.Resample(8000), T.Window(0.05)], fields=("audio",))
    np.testing.assert_array_equal(batch.audio[::2], wanted[::2, :, :400])
    assert not np.array_equal(batch.audio[1], wanted[1, :, :400])


@pytest.mark.parametrize(
    ("spec", "steps", "message"),
    [
        (FILES, [T.Resize(8)], "no image for Resize"),
        (FILES, [T.Python(abs), T.Normalize()], "no image for Normalize"),
        (FILES, [T.Views([T.RandomWindow(1)])], "cannot hold RandomWindow"),
        (FILES, [T.Python(dict, input="sample"), T.Mono()], "Mono must come before"),
        (DatasetSpec(arrays={"x": np.zeros((2, 99))}), [T.Mono()], "no audio for Mono"),
        (DatasetSpec(python=[(np.zeros(9), 0)], kinds={0: "audio"}), [], "own Python"),
        (spec_of(np.zeros((2, 99), np.int64)), [], "audio is one of"),
    ],
)
def test_what_cannot_work_is_refused(spec, steps, message):
    with pytest.raises(UsageError, match=message):
        batches(spec, steps)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: T.RandomWindow(16000), r"RandomWindow\(samples=16000\)"),
        (lambda: T.RandomWindow(16000.0), "very long"),
        (lambda: T.RandomWindow(400), "For seconds, write 400.0"),
        (lambda: T.RandomWindow(samples=5), "seconds=5"),
        (lambda: T.RandomWindow(samples=1.5), "whole number"),
        (lambda: T.RandomWindow(1, 16000), "one length"),
        (lambda: T.RandomWindow(0), "above 0"),
        (lambda: T.Window(1, start=8000), "in `samples` too"),
        (lambda: T.Resample(16), "in Hz"),
        (lambda: T.Resample(44.1), "in Hz"),
    ],
)
def test_a_number_that_looks_like_another_unit_is_refused(make, message):
    with pytest.raises(UsageError, match=message):
        make()
