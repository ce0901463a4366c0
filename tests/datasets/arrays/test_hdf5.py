import os
import shutil

import h5py
import hdf5plugin
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver_client.common.folders import cache_folder
from dataserver_client.errors import BadRecordError, DataChangedError, DatasetError
from support.arrays import assert_same, noise, write_hdf5
from support.reading import decode, fingerprint, load, opened

FRAMES = noise((23, 9, 7), "int32")
SOME = [22, 3, 3, 0, 11, 4]


def copies():
    return set(cache_folder().glob("unpacked/*"))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"chunks": (1, 9, 7)},
        {"chunks": (5, 9, 7)},
        {"chunks": (5, 4, 3)},
        {"chunks": (1, 9, 7), "compression": "gzip"},
        {"chunks": (4, 4, 7), "compression": "gzip", "shuffle": True, "fletcher32": True},
        {"chunks": (4, 9, 7), "compression": "lzf", "shuffle": True},
        {"chunks": (4, 9, 7), "scaleoffset": 0},
        {"chunks": (4, 9, 7), **hdf5plugin.Zstd()},
        {"chunks": (4, 9, 7), **hdf5plugin.Bitshuffle()},
        {"chunks": (4, 9, 7), **hdf5plugin.Blosc()},
        {"chunks": (4, 9, 7), **hdf5plugin.LZ4()},
    ],
)
def test_every_storage_is_read_in_place(tmp_path, options):
    before = copies()
    with opened(write_hdf5(tmp_path / "x", {"x": FRAMES}, **options)) as dataset:
        assert_same(decode(dataset, SOME)["x"], FRAMES[SOME])
        assert_same(decode(dataset)["x"], FRAMES)
    assert copies() == before


@settings(max_examples=60)
@given(st.data())
def test_any_shape_axis_chunks_and_type(tmp_path_factory, data):
    shape = data.draw(st.lists(st.integers(2, 9), min_size=2, max_size=4))
    chunks = data.draw(st.none() | st.tuples(*(st.integers(1, side) for side in shape)))
    axis = data.draw(st.integers(0, len(shape) - 1))
    values = noise(shape, data.draw(st.sampled_from(["u1", ">i4", "f8", "c8", ">c16", "?", "f2"])))
    filters = {name: data.draw(st.booleans()) for name in ("shuffle", "fletcher32") if chunks}
    records = data.draw(st.lists(st.integers(0, shape[axis] - 1), min_size=1, max_size=8))
    path = write_hdf5(tmp_path_factory.mktemp("h") / "x", {"x": values}, chunks=chunks, **filters)
    with opened(path, axis=axis) as dataset:
        expected = np.moveaxis(values, axis, 0)[records].astype(values.dtype.newbyteorder("="))
        assert_same(decode(dataset, records)["x"], expected)


def test_chunks_that_a_filter_skipped(tmp_path):
    values = np.random.default_rng(0).integers(0, 256, (8, 500), np.uint8)
    values[2:4] = values[6:] = 0
    path = write_hdf5(tmp_path / "x", {"x": values}, chunks=(2, 500), compression="lzf")
    with h5py.File(path) as file:
        assert [file["x"].id.get_chunk_info(n).filter_mask for n in range(4)] == [1, 0, 1, 0]
    assert_same(load(path)["x"], values)


@pytest.mark.parametrize("chunks", [None, (2, 50), (2, 20)])
def test_what_was_never_written_is_the_fill_value(tmp_path, chunks):
    with h5py.File(tmp_path / "x", "w") as file:
        array = file.create_dataset("x", (6, 50), "f4", chunks=chunks, fillvalue=-7)
        if chunks:
            array[2] = 1
        expected = array[()]
    assert_same(load(tmp_path / "x")["x"], expected)


@pytest.mark.parametrize("chunks", [None, (2, 9, 7)])
def test_user_block(tmp_path, chunks):
    with h5py.File(tmp_path / "x.mat", "w", userblock_size=1024) as file:
        file.create_dataset("x", data=FRAMES, chunks=chunks)
    assert_same(load(tmp_path / "x.mat")["x"], FRAMES)


def test_integers_of_an_odd_width(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        kind = h5py.h5t.STD_I32LE.copy()
        kind.set_precision(24)
        kind.set_offset(3)
        h5py.h5d.create(file.id, b"x", kind, h5py.h5s.create_simple(FRAMES.shape))
        file["x"][...] = -FRAMES
    assert_same(load(tmp_path / "x")["x"], -FRAMES)


def test_each_chunk_is_read_once_and_only_for_wanted_fields(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        file.create_dataset("a", data=FRAMES, chunks=(4, 5, 7), compression="gzip")
        file.create_dataset("b", data=FRAMES, chunks=(6, 9, 7), compression="gzip")
        file.create_dataset("label", data=np.arange(23), chunks=(23,), compression="gzip")
    records = np.random.default_rng(0).permutation(23)
    with opened(tmp_path / "x") as dataset:
        groups = dataset.chunks(records)
        reads = [dataset.reads(records[groups == group]) for group in set(groups)]
        assert len(reads) == 2
        for field, count in enumerate([12, 4]):
            entries = np.concatenate([read[field].entries for read in reads])
            assert len(entries) == len(set(entries)) == count
        labels = dataset.only(["label"])
        (read,) = labels.reads(records)
        assert read.source.sizes(read.entries).sum() == 23 * 8
        assert labels.chunks(records) is None
        assert (dataset.compressed, labels.compressed) == (True, False)


@pytest.mark.parametrize("filters", [{"compression": "gzip"}, {"fletcher32": True}])
def test_a_damaged_chunk_costs_only_its_records(tmp_path, filters):
    path = write_hdf5(tmp_path / "x", {"x": FRAMES}, chunks=(4, 9, 7), **filters)
    with h5py.File(path) as file:
        offset = file["x"].id.get_chunk_info(1).byte_offset
    with path.open("r+b") as file:
        file.seek(offset + 40)
        file.write(b"oops")
    with opened(path) as dataset:
        assert_same(decode(dataset, [3, 8])["x"], FRAMES[[3, 8]])
        with pytest.raises(BadRecordError, match="in x, its HDF5 chunk is damaged"):
            decode(dataset, [5])


def test_unknown_filter_and_truncation_are_named(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        file.create_dataset("x", (4, 99), "f4", compression=40000, allow_unknown_filter=True)
    with pytest.raises(DatasetError, match=r"\(40000\), which is not installed"):
        load(tmp_path / "x")
    os.truncate(write_hdf5(tmp_path / "cut", {"x": FRAMES}), 4000)
    with pytest.raises(DatasetError, match="cut short"):
        load(tmp_path / "cut")


def test_text_groups_constants_and_what_is_left_out(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        file["train/x"], file["again"], file["scale"] = FRAMES[:3], h5py.SoftLink("/train"), 0.5
        file["train/name"] = np.array(["é", "", "three"], h5py.string_dtype())
        file["train/code"] = np.array([b"a", b"bc", b""])
        file["train/loop"], file["note"] = h5py.SoftLink("/"), "hello"
        file["table"] = np.zeros(3, [("p", "i4")])
    with opened(tmp_path / "x") as dataset:
        columns = decode(dataset, [2, 0])
        assert (columns["name"], columns["code"]) == (["three", "é"], [b"", b"a"])
        assert list(columns) == ["code", "name", "x"]
        assert dataset.constants == {"scale": 0.5, "note": "hello"}
        assert "columns p" in dataset.facts["left out"]["table"]
    with pytest.raises(DatasetError, match=r"table in .* is a table"):
        load(tmp_path / "x", select=["table"])


def test_external_links(tmp_path):
    other = write_hdf5(tmp_path / "other.h5", {"frames": FRAMES})
    with h5py.File(tmp_path / "x", "w") as file:
        file["x"], file["y"] = h5py.ExternalLink("other.h5", "/frames"), np.arange(23)
    with opened(tmp_path / "x") as dataset:
        assert_same(decode(dataset)["x"], FRAMES)
        other.unlink()
        with pytest.raises(DataChangedError, match=r"other\.h5"):
            decode(dataset)
    with pytest.raises(DatasetError, match=r"link to other\.h5:/frames, which cannot be found"):
        load(tmp_path / "x")
    assert load(tmp_path / "x", select="y")["y"].tolist() == list(range(23))


@pytest.mark.parametrize("step", [1, 2], ids=["stacked", "interleaved"])
def test_virtual_arrays(tmp_path, step):
    layout = h5py.VirtualLayout((20, 9, 7), "i4")
    for number in range(2):
        write_hdf5(tmp_path / f"{number}.h5", {"x": FRAMES + number}, compression="gzip")
        place = slice(number, None, 2) if step == 2 else slice(number * 10, number * 10 + 10)
        layout[place] = h5py.VirtualSource(f"{number}.h5", "x", FRAMES.shape)[3:13]
    with h5py.File(tmp_path / "x", "w") as file:
        file.create_virtual_dataset("x", layout)
    expected = np.stack([FRAMES[3:13], FRAMES[3:13] + 1], step - 1).reshape(20, 9, 7)
    before = copies()
    with opened(tmp_path / "x") as dataset:
        assert_same(decode(dataset, range(19, -1, -1))["x"], expected[::-1])
    assert len(copies() - before) == step - 1
    write_hdf5(tmp_path / "1.h5", {"x": FRAMES[:5]})
    with pytest.raises(DatasetError, match="takes more from"):
        load(tmp_path / "x")
    (tmp_path / "1.h5").unlink()
    with pytest.raises(DatasetError, match=r"1\.h5:x cannot be found, so it would read as zeros"):
        load(tmp_path / "x")


def test_changes_are_noticed_and_copies_are_alike(tmp_path):
    path = write_hdf5(tmp_path / "x", {"x": FRAMES, "y": np.arange(23)})
    original = fingerprint(path)
    assert fingerprint(shutil.copy(path, tmp_path / "copy")) == original
    with opened(path) as dataset:
        with h5py.File(path, "r+") as file:  # so no lock is held either
            file["x"][9, 0, 0] = -1
        os.utime(path, ns=(1, 1))
        assert dataset.reads(np.arange(1))[0].source.changed()
        for field in "xy":
            with pytest.raises(DataChangedError):
                decode(dataset.only([field]))
    assert fingerprint(path) != original


def test_a_file_that_this_process_has_open(tmp_path):
    with h5py.File(write_hdf5(tmp_path / "x", {"x": FRAMES})):
        assert_same(load(tmp_path / "x")["x"], FRAMES)


@pytest.fixture
def two_files(tmp_path):
    (tmp_path / "d").mkdir()
    write_hdf5(tmp_path / "d/a.h5", {"data": FRAMES[:9], "label": np.arange(9, dtype="f4")})
    rest = {"data": FRAMES[9:], "label": np.arange(9, 23, dtype="u1")}
    write_hdf5(tmp_path / "d/b.h5", rest, chunks=(4, 9, 7), compression="gzip")
    return tmp_path


@pytest.mark.parametrize(
    "content",
    [
        b"d/a.h5\nd/b.h5",
        b"d/a.h5 d/b.h5\n",
        b'\xef\xbb\xbfFiles\r\n\r\n# one\r\nd\\a.h5\r\n"d/b.h5"\r\n',
        "d/a.h5\nd/b.h5\n".encode("utf-16"),
    ],
)
def test_list_of_files(two_files, content):
    (two_files / "list.txt").write_bytes(content)
    with opened(two_files / "list.txt") as dataset:
        columns = decode(dataset, SOME)
        assert_same(columns["data"], FRAMES[SOME])
        assert_same(columns["label"], np.float32(SOME))
        assert dataset.keys(np.array([9, 8])) == ["b.h5[0]", "a.h5[8]"]
        assert dataset.chunks(np.array([7, 8, 9, 12, 13])).tolist() == [7, 8, 9, 9, 13]


def test_where_a_lists_paths_start(two_files, monkeypatch):
    (path := two_files / "list.txt").write_text("a.h5\nb.h5\n")
    with pytest.raises(DatasetError, match=r"line 1 .* Set `root`"):
        load(path)
    assert len(load(path, root=two_files / "d")["key"]) == 23
    monkeypatch.chdir(two_files / "d")
    assert len(load(path)["key"]) == 23
    write_hdf5("b.h5", {"data": FRAMES[:, :2], "label": np.arange(23)})
    with pytest.raises(DatasetError, match=r"data is int32 \(2, 7\) in .*b\.h5"):
        load(path)


@pytest.mark.parametrize("transposed", [False, True])
def test_cxi(tmp_path, transposed):
    frames, positions = noise((8, 8, 8)), noise((8, 3))
    arrays = {
        "instrument_1/detector_1/data": frames,
        "instrument_1/detector_1/mask": noise((8, 8), "uint32"),  # as many rows as frames
        "instrument_1/source_1/probe": noise((2, 8, 8), "complex64"),
        "instrument_1/source_1/energy": 2e-15,
        "sample_1/geometry/translation": positions.T if transposed else positions,
    }
    path = write_hdf5(tmp_path / "x", {f"entry_1/{name}": x for name, x in arrays.items()})
    with opened(path) as dataset:
        assert [field.name for field in dataset.schema] == ["data", "position"]
        assert_same(decode(dataset)["position"], positions)
        assert dataset.constants.keys() == {"mask", "probe", "energy"}
    assert_same(load(path, select={"frames": "data"})["frames"], frames)
    with h5py.File(path, "r+") as file:
        file["entry_1/data_1/data"] = frames[:7]
    with pytest.raises(DatasetError, match="7 frames, but its translations are"):
        load(path)
    assert_same(load(path, select=["data"])["data"], frames[:7])
