"""Makes array files and folders of masks."""

import h5py
import numpy as np
import PIL.Image


def noise(shape, dtype="float32", seed=0):
    values = np.random.default_rng(seed).integers(0, 100, shape)
    return (values + 1j * values[::-1] if np.dtype(dtype).kind == "c" else values).astype(dtype)


def write_hdf5(path, arrays, **options):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values, **(options if np.ndim(values) > 1 else {}))
    return path


def write_pictures(folder, pictures):
    """Save each array, or Pillow image, under its name."""
    for name, picture in pictures.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        image = PIL.Image.fromarray(picture) if isinstance(picture, np.ndarray) else picture
        image.save(folder / name)
    return folder


def with_palette(indices):
    image = PIL.Image.frombytes("P", indices.shape[::-1], indices.tobytes())
    image.putpalette(noise(768, "uint8", seed=9).tobytes())
    return image


def assert_same(found, expected):
    np.testing.assert_array_equal(found, expected, strict=True)
