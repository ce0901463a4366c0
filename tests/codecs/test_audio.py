"""Decodes parts of audio files, and refuses damaged ones."""

import functools
import struct
import sys

import numpy as np
import pytest

from dataserver.codecs import audio
from dataserver.codecs.audio import open_audio
from dataserver_client.errors import BadRecordError, DatasetError
from support.sounds import decoded, encoded, encoded_by_ffmpeg, sound

SOUND = sound(30000, 2)
BY_SOUNDFILE = {
    "wav": ("WAV", "PCM_16"),
    "wav 8": ("WAV", "PCM_U8"),
    "wav float": ("WAV", "FLOAT"),
    "flac": ("FLAC", "PCM_24"),
    "vorbis": ("OGG", "VORBIS"),
    "opus": ("OGG", "OPUS"),
    "mp3": ("MP3", None),
    **{name.lower(): (name, None) for name in ("AIFF", "AU", "W64", "RF64", "NIST")},
}
BY_FFMPEG = {
    "speech opus": ("ogg", "libopus", 16000, 10000),
    "lame": ("mp3", "libmp3lame"),
    "ffmpeg flac": ("flac", "flac"),
}
ONLY_FFMPEG = {"m4a": ("ipod", "aac"), "aac": ("adts", "aac"), "webm": ("webm", "libopus")}


@functools.cache
def file_of(kind):
    if kind in BY_SOUNDFILE:
        return encoded(SOUND, 16000, *BY_SOUNDFILE[kind])
    return encoded_by_ffmpeg(SOUND, *(BY_FFMPEG | ONLY_FFMPEG)[kind])


@pytest.mark.parametrize("kind", [*BY_SOUNDFILE, *BY_FFMPEG])
def test_a_part_equals_that_part_of_a_full_decode(kind):
    whole, waveform = decoded(file_of(kind)), open_audio(np.frombuffer(file_of(kind), np.uint8))
    length = whole.shape[1] if kind == "lame" else 30000  # FFmpeg 9 writes it with some padding.
    assert (waveform.channels, waveform.length, waveform.sample_rate) == (2, length, 16000)
    tolerance = 1e-6 if kind in ("opus", "mp3", "lame") else 0
    for start in (29000, 0, 1, 8191, 17003, 26500):
        part = waveform.samples(start, start + 1000)
        np.testing.assert_allclose(part, whole[:, start : start + 1000], 0, tolerance)


def test_tags_need_not_be_utf_8():
    content = file_of("m4a")
    tagged = content.replace(b"SoundHandler", "Tonspur für ".encode("latin-1"))
    assert tagged != content
    plain, waveform = (open_audio(np.frombuffer(x, np.uint8)) for x in (content, tagged))
    np.testing.assert_array_equal(waveform.samples(0, 30000), plain.samples(0, 30000))


def test_a_window_of_an_mp3_with_tiny_frames_gets_the_bits_that_earlier_frames_hold():
    content = encoded_by_ffmpeg(sound(90000, 2), "mp3", "libmp3lame", 24000, 8000)
    whole, waveform = decoded(content), open_audio(content)
    for start in range(13000, 86000, 7000):
        part = waveform.samples(start, start + 4000)
        np.testing.assert_allclose(part, whole[:, start : start + 4000], 0, 1e-6)


def test_seeking_in_an_mp3_prints_nothing(capfd):
    waveform = open_audio(file_of("mp3"))
    for start in range(9000, 29000, 1000):
        waveform.samples(start, start + 100)
    assert not capfd.readouterr().err


def test_only_the_window_of_a_flac_is_read_behind_a_tag(monkeypatch):
    content, counts = b"ID3\x03\0\0\0\0\x01\0" + bytes(128) + encoded(sound(400_000)), []
    read = audio.BufferFile.readinto
    monkeypatch.setattr(
        audio.BufferFile, "readinto", lambda *given: counts.append(read(*given)) or counts[-1]
    )
    open_audio(content).samples(200_000, 201_000)
    assert 0 < sum(counts) < len(content) / 4


@pytest.mark.parametrize("length", [1, 4096, 8193, 600_000])
@pytest.mark.parametrize("by_ffmpeg", [False, True])
def test_a_window_of_a_usual_flac_needs_no_seek(length, by_ffmpeg, monkeypatch):
    samples, random = sound(length, 2), np.random.default_rng(0)
    samples[:, length // 8 : length // 2] = 0  # The frames then differ a thousandfold in size.
    content = encoded_by_ffmpeg(samples, "flac", "flac") if by_ffmpeg else encoded(samples, 11025)
    monkeypatch.delattr(audio, "BufferFile")
    whole, waveform = decoded(content), open_audio(content)
    assert waveform.length == length
    for start in (0, length - 1, *random.integers(0, length, 30).tolist()):
        stop = min(start + int(random.integers(1, 9000)), length)
        np.testing.assert_array_equal(waveform.samples(start, stop), whole[:, start:stop])


def test_samples_that_look_like_the_header_of_a_flac_frame_mislead_no_window():
    noise = np.random.default_rng(0).integers(-32768, 32768, (1, 40_000)).astype(np.int16)
    clean = encoded(noise)  # Noise is stored as it is.
    at = clean.index(b"\xff\xf8", 42)
    for place in range(100, 40_000, 700):
        fake = clean[at : at + 4] + bytes([place % 9, 0])
        noise[0, place : place + 3] = np.frombuffer(fake, ">i2")
    content = encoded(noise)
    assert content.count(clean[at : at + 4]) > 50
    for start in range(0, 39_000, 1500):
        window = open_audio(content).samples(start, start + 1000)
        np.testing.assert_array_equal(window * 32768, noise[:, start : start + 1000])


@pytest.mark.parametrize("filler", [b"", bytes(300), b"\xff\xf8" * 150])
def test_a_window_of_a_damaged_flac_is_right_or_bad(filler):
    samples, outcomes = sound(40_000), set()
    clean = encoded(samples)
    for place in range(200, len(clean) - 9000, 2500):
        waveform = open_audio(clean[:place] + filler + clean[place + 300 :])
        for start in range(0, 36_000, 3000):
            try:
                window = waveform.samples(start, start + 4000)
            except BadRecordError:
                outcomes.add("bad")
            else:
                outcomes.add(np.array_equal(window, samples[:, start : start + 4000]))
    assert outcomes == {"bad", True}


@pytest.mark.parametrize("kind", ["m4a", "aac", "webm"])
def test_pyav_reads_what_soundfile_cannot(kind):
    waveform = open_audio(file_of(kind))
    assert waveform.channels == 2
    assert waveform.length / waveform.sample_rate == pytest.approx(30000 / 16000, abs=0.15)
    assert waveform.whole().std() == pytest.approx(SOUND.std(), rel=0.1)


@pytest.mark.parametrize("kind", [*BY_SOUNDFILE, *BY_FFMPEG, "m4a", "webm"])
@pytest.mark.parametrize("share", [0, 0.001, 0.4, 0.7])
def test_a_file_that_is_cut_short_is_bad_wherever_the_window_lies(kind, share):
    content = file_of(kind)
    with pytest.raises(BadRecordError, match=r"empty|cut short|damaged"):
        open_audio(content[: int(len(content) * share)])


@pytest.mark.parametrize("kind", ["flac", "vorbis", "opus", "mp3", "lame"])
def test_a_hole_is_not_closed_without_a_word(kind):
    content = bytearray(file_of(kind))
    middle = len(content) // 2
    content[middle : middle + 700] = bytes(700)
    with pytest.raises(BadRecordError, match="damaged"):
        open_audio(bytes(content)).whole()


def test_files_that_were_written_to_a_pipe_do_not_tell_their_length():
    wav, flac = bytearray(file_of("wav")), bytearray(file_of("flac"))
    wav[4:8] = wav[40:44] = struct.pack("<I", 0xFFFFFFFF)
    flac[22:26] = bytes(4)
    for content in (wav, flac):
        np.testing.assert_array_equal(open_audio(bytes(content)).whole(), SOUND)


def test_an_mp3_without_a_length_has_all_the_samples_that_it_decodes_to():
    content = encoded_by_ffmpeg(SOUND, "mp3", "libmp3lame", write_xing="0")
    np.testing.assert_allclose(open_audio(content).whole(), decoded(content), 0, 1e-6)
    assert open_audio(file_of("lame") * 2).length >= 60000


def test_tags_around_a_file_change_nothing():
    tag = b"ID3\x03\0\0\0\0\x01\0" + bytes(128)
    for kind in ("flac", "mp3", "aac"):
        tagged = open_audio(tag + file_of(kind) + b"TAG" + bytes(125))
        np.testing.assert_array_equal(tagged.whole(), open_audio(file_of(kind)).whole())


def test_a_codec_with_no_seeking_is_decoded_whole():
    content = encoded(SOUND[:1], 8000, "WAV", "GSM610")
    np.testing.assert_array_equal(open_audio(content).samples(50, 99), decoded(content)[:, 50:99])


def test_joined_ogg_streams_are_refused():
    with pytest.raises(BadRecordError, match="several streams"):
        open_audio(file_of("vorbis") * 2)


def test_a_missing_library_is_named(monkeypatch):
    flac, m4a = file_of("flac"), file_of("m4a")
    monkeypatch.setattr(audio, "_sound_file", audio._sound_file.__wrapped__)
    monkeypatch.setitem(sys.modules, "soundfile", None)
    monkeypatch.setitem(sys.modules, "av", None)
    with pytest.raises(DatasetError, match="extra `audio`"):
        open_audio(flac)
    with pytest.raises(BadRecordError, match="extra `video`"):
        open_audio(m4a)
