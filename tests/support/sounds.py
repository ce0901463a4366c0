"""Makes audio files, with soundfile and with PyAV."""

import io

import av
import numpy as np
import soundfile


def sound(length, channels=1, seed=0):
    """A tone with noise, as (channels, length). Its values survive 16 bits unchanged."""
    noise = np.random.default_rng(seed).normal(0, 600, (channels, length))
    tone = 8000 * np.sin(np.arange(length) * (0.05 + seed % 7 / 100))
    return (np.rint(tone + noise) / 32768).astype(np.float32)


def encoded(samples, rate=16000, format="FLAC", subtype=None):
    file = io.BytesIO()
    soundfile.write(file, samples.T, rate, format=format, subtype=subtype)
    return file.getvalue()


def encoded_by_ffmpeg(samples, format, codec, rate=16000, bit_rate=32000, **options):
    file, layout = io.BytesIO(), "mono" if len(samples) == 1 else "stereo"
    with av.open(file, "w", format=format, options=options) as container:
        stream = container.add_stream(codec, rate=rate, layout=layout)
        stream.codec_context.bit_rate = bit_rate
        frame = av.AudioFrame.from_ndarray(samples, "fltp", layout)
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def decoded(content):
    return soundfile.read(io.BytesIO(content), dtype="float32", always_2d=True)[0].T


def write_sounds(folder, sounds, rate=16000):
    """`sounds` maps each file's path to its samples, or to those and their rate."""
    for name, given in sounds.items():
        samples, own = given if isinstance(given, tuple) else (given, rate)
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / name, samples.T, own)
    return folder
