"""The Python that python.toml names."""

import numpy as np
from PIL import ImageOps


class Waves:
    """Sine waves, labelled with their frequency."""

    def __len__(self):
        return 1000

    def __getitem__(self, number):
        frequency = 1 + number % 10
        angles = np.linspace(0, 2 * np.pi * frequency, 256) + number
        return np.sin(angles).astype(np.float32), frequency


def negative(picture):
    return ImageOps.invert(picture)
