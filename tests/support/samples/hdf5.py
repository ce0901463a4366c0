"""The data of the page on arrays."""

import h5py
import numpy as np

from support.arrays import noise, write_hdf5


def write(folder):
    (folder / "rooms").mkdir()
    for number in range(4):
        arrays = {"rgb": noise((3, 8, 9), "uint8", number), "depth": noise((8, 9), seed=number)}
        write_hdf5(folder / "rooms" / f"{number}.h5", arrays)
    with h5py.File(folder / "patients.h5", "w") as file:
        for number in range(4):
            file[f"patient_{number}/scan"] = noise((40 + number, 40), "uint8")
            file[f"patient_{number}"].attrs["age"] = 40 + number
    write_hdf5(folder / "digits.mat", {"X": noise((6, 8, 9)), "y": np.arange(6.0)[None]})
