"""Array files whose records are files, groups or rows of varying length, against the mock."""

import h5py
import numpy as np

from support.arrays import assert_same, noise, write_hdf5
from support.reading import fingerprint, load


def test_whole_arrays_and_varying_rows_are_served_as_from_a_disk(bucket):
    pictures = [noise((9 + n, 8, 3), "uint8", n) for n in range(11)]
    (bucket / "each").mkdir()
    for number, picture in enumerate(pictures):
        np.savez_compressed(bucket / f"each/{number}.npz", x=picture)
    write_hdf5(bucket / "one.h5", {f"x{n}": x for n, x in enumerate(pictures)}, compression="gzip")
    with h5py.File(bucket / "rows.h5", "w") as file:
        rows = file.create_dataset("x", (11,), h5py.vlen_dtype("uint8"))
        for number, picture in enumerate(pictures):
            rows[number] = picture.ravel()
    for name in ("each", "each/*.npz", "one.h5", "rows.h5"):
        for found, picture in zip(load(f"s3://data/{name}")["x"], pictures, strict=True):
            assert_same(found, picture.ravel() if name == "rows.h5" else picture)
        assert fingerprint(f"s3://data/{name}") == fingerprint(bucket / name)
