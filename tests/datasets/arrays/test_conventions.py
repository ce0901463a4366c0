"""Detectors' master files, MATLAB's files, and rows of varying length."""

import io

import h5py
import hdf5plugin
import numpy as np
import PIL.Image
import pytest

from dataserver_client.common.folders import cache_folder
from dataserver_client.errors import DatasetError
from support.arrays import assert_same, noise, write_hdf5
from support.reading import decode, fingerprint, load, opened

FRAMES = noise((12, 12, 9), "uint32")  # A mask has as many rows as there are frames.
SETTINGS = "entry/instrument/detector/detectorSpecific/"


def warnings_of(path, **settings):
    with opened(path, **settings) as dataset:
        return " ".join(dataset.facts.get("warnings", ()))


def write_scan(folder, counts, virtual=False, **options):
    layout, first = h5py.VirtualLayout(FRAMES.shape, FRAMES.dtype), 0
    with h5py.File(folder / "scan_master.h5", "w") as master:
        for number, count in enumerate(counts, 1):
            name, link = f"scan_data_{number:06}.h5", f"entry/data/data_{number:06}"
            part = FRAMES[first : first + count]
            write_hdf5(folder / name, {"entry/data/data": part}, chunks=(1, 12, 9), **options)
            master[link] = h5py.ExternalLink(name, "entry/data/data")
            layout[first : (first := first + count)] = h5py.VirtualSource(".", link, part.shape)
        if virtual:
            master.create_virtual_dataset("entry/data/data", layout)
        master[SETTINGS + "nimages"], master[SETTINGS + "pixel_mask"] = 12, FRAMES[0]
        master[SETTINGS + "countrate_table"] = np.arange(500.0)
        master["entry/sample/omega"] = np.arange(12.0)
    return folder / "scan_master.h5"


@pytest.mark.parametrize("virtual", [False, True])
@pytest.mark.parametrize("counts", [(4, 4, 4), (5, 5, 2), (7, 5)])
def test_a_scans_parts_are_joined(tmp_path, counts, virtual):
    master = write_scan(tmp_path, counts, virtual, **hdf5plugin.Bitshuffle())
    with opened(master) as dataset:
        columns = decode(dataset)
        assert list(columns) == ["data", "omega"] and "warnings" not in dataset.facts
        assert_same(columns["data"], FRAMES)
        assert_same(dataset.constants["pixel_mask"], FRAMES[0])
    assert_same(load(master, select={"frames": "data"})["frames"], FRAMES)
    assert_same(load(tmp_path)["data"], FRAMES)
    assert len(load(master, select="entry/data/data_000001")["key"]) == counts[0]


@pytest.mark.parametrize("virtual", [False, True])
def test_a_missing_part(tmp_path, virtual):
    master = write_scan(tmp_path, (5, 5, 2), virtual)
    (tmp_path / "scan_data_000003.h5").unlink()
    assert_same(load(master)["data"], FRAMES[:10])
    assert "data_000003, which cannot be found, so only the 10 frames" in warnings_of(master)
    (tmp_path / "scan_data_000001.h5").unlink()
    with pytest.raises(DatasetError, match=r"link to scan_data_000001\.h5"):
        load(master)


def test_nexus_names_its_frames(tmp_path):
    others = {"entry/monitor/time": np.arange(99), "entry/monitor/counts": np.arange(99)}
    path = write_hdf5(tmp_path / "x.nxs", {"entry/plot/frames": FRAMES, **others})
    with h5py.File(path, "r+") as file:
        file["entry/plot"].attrs.update(NX_class="NXdata", signal="frames")
    assert_same(load(path)["frames"], FRAMES)


def test_column_vectors(tmp_path):
    labels = np.arange(12.0)
    path = write_hdf5(tmp_path / "x.mat", {"X": FRAMES, "y": labels[None]})
    assert_same(load(path, select=["X", "y"])["y"], labels)
    with opened(path) as dataset:
        assert [field.name for field in dataset.schema if not field.on_request] == ["X"]
        assert_same(decode(dataset)["y"], labels)
    assert "select = ['X', 'y']" in warnings_of(path)
    write_hdf5(path, {"frames/y": FRAMES, "y": labels[None]})  # Both would be called y.
    assert_same(load(path)["y"], FRAMES)
    table = noise((12, 5))
    write_hdf5(path, {"X": table.T, "y": labels[None]})
    assert "y (1, 12) could be records" in warnings_of(path)
    assert_same(load(path, select=["X", "y"])["X"], table)


@pytest.mark.parametrize("options", [{}, {"compression": "gzip"}])
@pytest.mark.parametrize(("dtype", "part"), [("c8", "f4"), ("c16", "f8")])
def test_complex_pairs(tmp_path, options, dtype, part):
    waves = noise((5, 4, 6), dtype)
    pairs = waves.view([("real", part), ("imag", part)])
    path = write_hdf5(tmp_path / "x.mat", {"wave": pairs, "probe": pairs[0]}, **options)
    with opened(path) as dataset:
        assert_same(decode(dataset)["wave"], waves)
        assert_same(dataset.constants["probe"], waves[0])


def test_cell_arrays(tmp_path):
    cells, words = [noise((3, 5 + n), seed=n) for n in range(30)], [f"é{n}" for n in range(30)]
    with h5py.File(tmp_path / "x.mat", "w") as file:
        file.create_dataset("cells", (1, 30), h5py.ref_dtype)
        file.create_dataset("words", (30, 1), h5py.ref_dtype)
        for n in range(30):
            file["cells"][0, n] = file.create_dataset(f"#refs#/{-n}", data=cells[n]).ref
            text = file.create_dataset(f"#refs#/w{n}", data=np.uint16([[ord(x)] for x in words[n]]))
            text.attrs["MATLAB_class"] = np.bytes_("char")
            file["words"][n, 0] = text.ref
    columns = load(tmp_path / "x.mat")
    assert columns["words"] == words
    for found, expected in zip(columns["cells"], cells, strict=True):
        assert_same(found, expected)


def write_rows(path, rows, dtype, file_options=None, **options):
    with h5py.File(path, "w", **file_options or {}) as file:
        stored = file.create_dataset("rows", (len(rows),), h5py.vlen_dtype(dtype), **options)
        for number, row in enumerate(rows):
            if len(row):
                stored[number] = row
        file["label"] = np.arange(len(rows))
    return path


@pytest.mark.parametrize(
    ("file_options", "options", "copies"),
    [
        ({}, {}, 0),
        ({"userblock_size": 512}, {"chunks": (7,), "compression": "gzip"}, 0),
        ({"libver": "latest"}, {"maxshape": (None,)}, 0),
        ({}, {"compression": "lzf"}, 1),
    ],
)
def test_rows_of_numbers(tmp_path, file_options, options, copies):
    rows = [noise(n * n % 1700, "int32", n) for n in range(60)]
    path = write_rows(tmp_path / "x", rows, "int32", file_options, **options)
    before = len(list(cache_folder().glob("unpacked/*")))
    for found, expected in zip(load(path)["rows"], rows, strict=True):
        assert_same(found, expected)
    assert len(list(cache_folder().glob("unpacked/*"))) - before == copies


def encoded(pixels, format):
    PIL.Image.fromarray(pixels).save(file := io.BytesIO(), format)
    return file.getvalue()


@pytest.mark.parametrize("storage", ["rows", "opaque", "strings", "matrix", "arrays", "scalars"])
@pytest.mark.parametrize("format", ["JPEG", "PNG", "BMP"])
def test_image_files(tmp_path, storage, format):
    pictures = [noise((9 + n, 8, 3), "uint8", n) for n in range(4)]
    for picture in pictures:
        picture[0] = 0  # So a BMP file ends in zeros.
    files = [encoded(picture, format) for picture in pictures]
    rows, width = [np.frombuffer(file, np.uint8) for file in files], max(map(len, files)) + 5
    path, padded = tmp_path / "x", np.array(files, f"S{width}")
    match storage:
        case "rows":
            write_rows(path, rows, "uint8")
        case "arrays":
            write_hdf5(path, {f"rows/{n}.img": row for n, row in enumerate(rows)})
        case "scalars":
            write_hdf5(path, {f"rows/{n}": np.void(file) for n, file in enumerate(files)})
        case _:
            types = {"opaque": f"V{width}", "strings": padded.dtype, "matrix": ("u1", width)}
            write_hdf5(path, {"rows": np.frombuffer(padded, types[storage])})
    declared = load(path, kinds={"rows": "image"})["rows"]
    found = declared if storage in ("strings", "matrix") else load(path)["rows"]
    for file, *served in zip(files, declared, found, strict=True):
        for pixels in served:
            assert_same(pixels, np.asarray(PIL.Image.open(io.BytesIO(file))))


def test_a_lesser_array_of_a_new_kind_changes_no_default(tmp_path):
    path = write_hdf5(tmp_path / "x", {"frames": FRAMES})
    before = fingerprint(path)
    with h5py.File(path, "r+") as file:
        file.create_dataset("peaks", (12,), h5py.vlen_dtype("i4"))[3] = [1, 2]
        file["probe"] = np.zeros((12, 9), [("real", "f4"), ("imag", "f4")])[1:]
    with opened(path) as dataset:
        assert [field.name for field in dataset.schema if not field.on_request] == ["frames"]
        assert dataset.fingerprint == before and "probe" in dataset.constants
        assert decode(dataset)["peaks"][3].tolist() == [1, 2]
    assert "select = ['frames', 'peaks']" in warnings_of(path)


@pytest.mark.parametrize(
    ("other", "is_named"),
    [((5, 12, 9), True), ((11,), True), ((3, 12), True), ((12, 9), False), ((3,), False)],
)
def test_a_constant_that_could_be_records_is_named(tmp_path, other, is_named):
    frames = noise((12 + (other == (12, 9)), 12, 9))
    path = write_hdf5(tmp_path / "x", {"x": frames, "y": frames[:, 0, 0], "z": noise(other)})
    assert (f"z {other} could be records" in warnings_of(path)) is is_named
    assert not warnings_of(path, select=["x", "y"])


def test_strings_in_another_encoding(tmp_path):
    words = ["café crème", "déjà vu à l'été", "garçon"]
    stored = np.array([word.encode("cp1252") for word in words], h5py.string_dtype("ascii"))
    path = write_hdf5(tmp_path / "x", {"word": stored})
    assert load(path)["word"] == words and "cp1252" in warnings_of(path)
    assert load(path, encoding="cp1251")["word"][0] == "cafй crиme"


def test_parts_with_shorter_numbers_are_joined(tmp_path):
    parts = {f"entry/data/data_{n + 1:04}": FRAMES[4 * n : 4 * n + 4] for n in range(3)}
    assert_same(load(write_hdf5(tmp_path / "x", parts))["data"], FRAMES)


def test_a_scans_files_without_its_master_or_with_two(tmp_path):
    master = write_scan(tmp_path, (4, 4, 4))
    assert_same(load(tmp_path / "*_data_*.h5")["data"], FRAMES)
    assert "twice" not in warnings_of(tmp_path)
    (tmp_path / "scan.nxs").write_bytes(master.read_bytes())
    assert "twice" in warnings_of(tmp_path)


def write_mat(path, **arrays):
    with h5py.File(path, "w") as file:
        for name, values in arrays.items():
            file.create_dataset(name, data=values).attrs["MATLAB_class"] = np.bytes_("single")
    return path


def test_matlabs_vectors_and_matrices_in_select(tmp_path):
    frames, places, square, y = (noise(x) for x in ((6, 8, 9), (2, 6), (6, 6), (1, 6)))
    path = write_mat(tmp_path / "x.mat", frames=frames, places=places, square=square, y=y)
    assert_same(load(path, select="y")["y"], y[0])
    assert_same(load(write_mat(tmp_path / "y.mat", y=y))["y"], y[0])
    assert_same(load(path, select=["frames", "places"])["places"], places.T)
    assert not warnings_of(path, select=["frames", "places", "y"])
    assert_same(load(path, select=["square", "y"])["square"], square.T)
    assert "first and its last axis" in warnings_of(path, select=["square", "y"])
    assert_same(load(path, select=["square", "y"], axis=0)["square"], square)


@pytest.mark.parametrize(
    ("part", "whole"), [("<i2", "complex64"), (">i4", "complex128"), ("<f2", "complex64")]
)
def test_complex_pairs_that_numpy_lacks_are_widened(tmp_path, part, whole):
    waves = noise((6, 8, 9), whole)
    pairs = np.empty(waves.shape, [("real", part), ("imag", part)])
    pairs["real"], pairs["imag"] = waves.real, waves.imag
    path = write_hdf5(tmp_path / "x.mat", {"wave": pairs, "probe": pairs[0]}, compression="gzip")
    with opened(path) as dataset:
        assert_same(decode(dataset)["wave"], waves)
        assert_same(dataset.constants["probe"], waves[0])


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("longer", noise((100,))),
        ("names", np.array([b"a"] * 19)),
        ("larger", noise((2, 5, 5))),
        ("val_labels", noise((3,))),
    ],
)
def test_other_lengths_and_splits_could_be_records(tmp_path, name, values):
    path = write_hdf5(tmp_path / "x", {"x": noise((20, 4, 4)), "y": np.arange(20), name: values})
    assert f"{name} {values.shape} could be records" in warnings_of(path)
