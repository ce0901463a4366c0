"""The data of the page on audio."""

from support.sounds import sound, write_sounds


def write(folder):
    commands = {f"{('no', 'yes')[n % 2]}/{n}.wav": sound(12000 + 1500 * n) for n in range(8)}
    write_sounds(folder / "commands", commands)
    forms = [(1, 16000), (2, 44100), (1, 8000), (2, 22050)]
    recordings = {f"{n}.flac": (sound(rate, count), rate) for n, (count, rate) in enumerate(forms)}
    write_sounds(folder / "recordings", recordings)
