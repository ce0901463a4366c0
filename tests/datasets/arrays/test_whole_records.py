"""Datasets in which each file, group or array is one record."""

import h5py
import numpy as np
import pytest

from dataserver.codecs.images import all_pixels
from dataserver_client.errors import BadRecordError, DataChangedError, DatasetError, UsageError
from support.arrays import assert_same, noise, write_hdf5, write_pictures
from support.reading import decode, fingerprint, load, opened

PICTURES = noise((12, 8, 9, 3), "uint8")
UNEQUAL = [noise((6 + n, 20 - n, 3), "uint8", n) for n in range(12)]
SAVERS = {
    ".h5": write_hdf5,
    ".gzip.h5": lambda path, arrays: write_hdf5(path, arrays, compression="gzip"),
    ".npz": lambda path, arrays: np.savez(path, **arrays),
    ".deflated.npz": lambda path, arrays: np.savez_compressed(path, **arrays),
}


def assert_rows(found, expected):
    for one, other in zip(found, expected, strict=True):
        assert_same(one, other)


def write_samples(folder, suffix, samples):
    folder.mkdir(exist_ok=True)
    for number, arrays in enumerate(samples):
        SAVERS[suffix](folder / f"{number}{suffix}", arrays)
    (folder / "all.txt").write_text("".join(f"{n}{suffix}\n" for n in range(len(samples))))
    return folder


@pytest.mark.parametrize("suffix", SAVERS)
def test_one_sample_a_file(tmp_path, suffix):
    rgb, depth = noise((11, 3, 8, 9)), noise((11, 8, 9), "uint16")
    samples = [{"rgb": rgb[n], "depth": np.asfortranarray(depth[n])} for n in range(11)]
    write_samples(tmp_path, suffix, samples)
    for path in (tmp_path, tmp_path / "all.txt", tmp_path / f"*{suffix}"):
        with opened(path) as dataset:
            columns = decode(dataset, [10, 2, 2, 0])
            assert_same(columns["rgb"], rgb[[10, 2, 2, 0]])
            assert_same(columns["depth"], depth[[10, 2, 2, 0]])
            assert dataset.keys(np.array([10])) == [f"10{suffix}"]
            assert "warnings" not in dataset.facts
    assert list(load(tmp_path, select={"d": "depth"})) == ["d", "key"]
    with opened(tmp_path) as dataset:
        (tmp_path / f"4{suffix}").unlink()
        with pytest.raises(DataChangedError):
            decode(dataset, [4])


def test_a_damaged_member_is_a_bad_record(tmp_path):
    write_samples(tmp_path, ".deflated.npz", [{"x": noise((99, 99, 3), "uint8")}] * 3)
    content = bytearray((path := tmp_path / "1.deflated.npz").read_bytes())
    content[20_000] ^= 1
    path.write_bytes(content)
    with opened(tmp_path) as dataset, pytest.raises(BadRecordError, match="damaged"):
        decode(dataset, [1])


def test_npy_files_in_class_folders(tmp_path):
    rows = [noise((5 + n, 7), seed=n) for n in range(4)]
    for name, row in zip(["a/2", "a/10", "b/1", "b/3"], rows, strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, row)
    with opened(tmp_path) as dataset:
        assert_rows(decode(dataset)["data"], rows)
        assert decode(dataset)["label"].tolist() == [0, 0, 1, 1]
        assert dataset.facts["classes"] == ["a", "b"]
    with pytest.raises(DatasetError, match='Set axis="new" if each file is one record, or axis=0'):
        load(tmp_path / "a")
    assert_rows(load(tmp_path / "a", axis="new")["data"], rows[:2])
    assert_same(load(tmp_path / "a", axis=0)["data"], np.concatenate(rows[:2]))
    write_pictures(tmp_path, {"a/one.png": PICTURES[0]})
    with opened(tmp_path) as dataset:
        assert (dataset.format, dataset.length) == ("folder", 1)


def test_a_list_stays_joined_and_names_what_it_drops(tmp_path):
    frames = noise((2, 3, 8, 9))
    write_samples(tmp_path, ".h5", [{"data": x, "mask": np.ones((8, 9))} for x in frames])
    with opened(tmp_path / "all.txt") as dataset:
        assert_same(decode(dataset)["data"], frames.reshape(6, 8, 9))
        assert any("mask (8, 9)" in warning for warning in dataset.facts["warnings"])
    assert_same(load(tmp_path / "all.txt", axis="new")["data"], frames)


@pytest.mark.parametrize("select", [None, "x"])
@pytest.mark.parametrize(
    ("shape", "labels"), [((6, 50, 4), (6, 9)), ((3, 8, 9), (3,)), ((6, 8, 3), (6, 2, 2))]
)
def test_rows_that_look_like_a_picture_stay_rows(tmp_path, shape, labels, select):
    write_samples(tmp_path, ".h5", [{"x": noise(shape, "uint8"), "y": noise(labels, "uint8")}] * 2)
    assert load(tmp_path / "all.txt", select=select)["x"].shape == (2 * shape[0], *shape[1:])


def test_files_that_are_fields_are_not_taken_for_records(tmp_path):
    np.save(tmp_path / "x.npy", noise((20, 5)))
    np.save(tmp_path / "y.npy", noise((20, 2)))
    with pytest.raises(DatasetError, match="If each is a field, use `zip`"):
        load(tmp_path)
    for number, picture in enumerate(PICTURES):
        np.save(tmp_path / f"{number}_rgb.npy", picture)
        np.save(tmp_path / f"{number}_flow.npy", picture + 1)
    with opened(tmp_path / "*_*.npy") as dataset:
        assert "files of several kinds" in dataset.facts["warnings"][0]
    parts = {name: tmp_path / f"*_{name}.npy" for name in ("rgb", "flow")}
    assert_same(load(None, zip=parts)["flow"], PICTURES + 1)


def test_several_files_with_an_array_for_each_picture(tmp_path):
    parts = [{f"img{n}": x + part for n, x in enumerate(PICTURES)} for part in range(2)]
    columns = load(write_samples(tmp_path, ".h5", parts) / "all.txt")
    assert_same(columns["img"], np.concatenate([PICTURES, PICTURES + 1]))
    assert columns["key"][-1] == "1.h5/img11"


def test_splits_are_not_joined(tmp_path):
    for split, pictures in {"train": PICTURES[:3], "test": PICTURES[3:5]}.items():
        write_samples(tmp_path / split, ".npz", [{"x": x} for x in pictures])
    with pytest.raises(UsageError, match="has the splits"):
        load(tmp_path)
    assert_same(load(tmp_path, split="test")["x"], PICTURES[3:5])
    path = write_hdf5(
        tmp_path / "x.h5", {f"{x}/{n}": PICTURES[n] for x in ("train", "test") for n in range(9)}
    )
    with pytest.raises(DatasetError, match="not parts of the same records"):
        load(path)
    assert_same(load(path, select="train/*")["train"], PICTURES[:9])


@pytest.mark.parametrize("suffix", SAVERS)
@pytest.mark.parametrize("pictures", [PICTURES, UNEQUAL], ids=["equal", "unequal"])
@pytest.mark.parametrize(
    ("name", "field"), [("picture_{}", "picture"), ("{}", "data"), ("images/x{}.jpg", "x")]
)
def test_one_array_a_picture(tmp_path, suffix, pictures, name, field):
    arrays = {name.format(n): picture for n, picture in enumerate(pictures)}
    SAVERS[suffix](path := tmp_path / f"x{suffix}", arrays | {"labels": np.arange(12)})
    columns = load(path)
    assert_rows(columns[field], pictures)
    assert (columns["key"], columns["labels"].tolist()) == (list(arrays), list(range(12)))


def test_one_group_a_sample(tmp_path):
    with h5py.File(tmp_path / "x", "w") as file:
        for n, picture in enumerate(UNEQUAL):
            group = file.create_group(f"set/s{n}")
            group.update(rgb=picture, mask=picture[..., 0], caption=f"é{n}", weight=n / 2)
            group.attrs.update(label=n, site=f"site {n}")
    with opened(tmp_path / "x", kinds={"rgb": "image", "mask": "mask"}) as dataset:
        columns = decode(dataset)
        assert "set/s*@site" in dataset.facts["warnings"][0]
        assert dataset.keys(np.array([11])) == ["set/s11"]
    assert_rows(columns["rgb"], UNEQUAL)
    assert_rows(map(all_pixels, columns["mask"]), [x[..., :1] for x in UNEQUAL])
    assert (columns["caption"][11], columns["weight"][11], columns["label"][11]) == ("é11", 5.5, 11)
    assert load(tmp_path / "x", select={"w": "weight"})["w"][3] == 1.5
    assert load(tmp_path / "x", select=["set/*/rgb", "set/*@site"])["site"][10] == "site 10"
    with h5py.File(tmp_path / "x", "r+") as file:
        del file["set/s4/mask"]
    with pytest.raises(DatasetError, match=r"set/s\*/mask"):
        load(tmp_path / "x")


def test_groups_of_pictures_are_classes(tmp_path):
    names = ["cat/tom.jpg", "cat/felix.jpg", "dog/rex.jpg", "dog/fido.jpg", "dog/spot.jpg"]
    with opened(write_hdf5(tmp_path / "x", dict(zip(names, PICTURES, strict=False)))) as dataset:
        assert_same(decode(dataset)["data"], PICTURES[[1, 0, 3, 2, 4]])
        assert decode(dataset)["label"].tolist() == [0, 0, 1, 1, 1]
        assert dataset.facts["classes"] == ["cat", "dog"]


def test_numbered_pictures_in_groups_may_be_classes(tmp_path):
    names = [f"{group}/{n}" for group in ("cat", "dog") for n in range(6)]
    with opened(write_hdf5(tmp_path / "x", dict(zip(names, PICTURES, strict=True)))) as dataset:
        assert list(decode(dataset)) == ["cat", "dog"]
        assert "If the groups are classes" in dataset.facts["warnings"][0]
    columns = load(tmp_path / "x", select={"image": "*/*", "label": "*"})
    assert_same(columns["image"], PICTURES)
    assert columns["label"].tolist() == [0] * 6 + [1] * 6


@pytest.mark.parametrize("encoding", ["utf-8", "cp1252"])
def test_names_with_accents(tmp_path, encoding):
    names = [f"café crème {n}" for n in range(12)]
    arrays = {name.encode(encoding): x for name, x in zip(names, PICTURES, strict=True)}
    columns = load(write_hdf5(tmp_path / "x", arrays))
    assert columns["key"] == names
    assert_same(columns["café crème"], PICTURES)


def test_numbered_batches_are_joined(tmp_path):
    arrays = {}
    for n, rows in enumerate(np.split(np.arange(12), [5, 10])):
        arrays |= {f"batch_{n + 8}/x": PICTURES[rows], f"batch_{n + 8}/y": rows}
    columns = load(write_hdf5(tmp_path / "x", arrays))
    assert_same(columns["x"], PICTURES)
    assert_same(columns["y"], np.arange(12))


@pytest.mark.parametrize(
    ("name", "count", "shape", "others", "warns"),
    [
        ("feature_{}", 30, (20,), {}, False),
        ("image_{}", 2, (20, 8, 3), {}, True),
        ("band_{}", 12, (20, 8, 3), {"label": np.arange(20)}, False),
        ("layer_{}", 12, (20, 16), {}, True),
    ],
)
def test_numbered_fields_stay_fields(tmp_path, name, count, shape, others, warns):
    arrays = {name.format(n): noise(shape, "uint8", n) for n in range(count)} | others
    with opened(write_hdf5(tmp_path / "x", arrays)) as dataset:
        assert (dataset.length, len(dataset.schema)) == (20, len(arrays))
        assert ('axis="new"' in str(dataset.facts.get("warnings"))) is warns


def test_unlike_arrays_in_one_group_are_no_records(tmp_path):
    scalars = {f"setting_{letter}": 1.0 for letter in "abcdefghijklmnopqrstuvwxyz"}
    with opened(write_hdf5(tmp_path / "x", scalars | {"setting_bb": noise((5, 2))})) as dataset:
        assert (dataset.length, len(dataset.constants)) == (5, 26)
    with opened(write_hdf5(tmp_path / "x", {"x1": noise((5, 2)), "x2": 0.5})) as dataset:
        assert (dataset.length, list(dataset.constants)) == (5, ["x2"])
    columns = {name: noise((30, 2 + n)) for n, name in enumerate(scalars)}
    with opened(write_hdf5(tmp_path / "x", columns)) as dataset:
        assert (dataset.length, len(dataset.schema)) == (30, 26)


def test_doubt_names_the_setting(tmp_path):
    rows = [noise((3 + n, 5), seed=n) for n in range(4)]
    path = write_hdf5(tmp_path / "x", {f"run{n}": row for n, row in enumerate(rows)})
    with pytest.raises(DatasetError, match=r"select = {'run': 'run\*'}\. Set axis=\"new\""):
        load(path)
    assert_rows(load(path, axis="new")["run"], rows)
    assert_same(load(path, select="run*", axis=0)["run"], np.concatenate(rows))


def test_the_fingerprint_covers_names_and_values(tmp_path):
    arrays = {f"{n}.jpg": picture for n, picture in enumerate(PICTURES)}
    variants = [arrays, arrays | {"5.jpg": PICTURES[0]}, {f"0{x}": y for x, y in arrays.items()}]
    found = [fingerprint(write_hdf5(tmp_path / str(n), x)) for n, x in enumerate(variants)]
    assert len(set(found)) == 3
    assert fingerprint(write_hdf5(tmp_path / "copy", arrays)) == found[0]


@pytest.mark.parametrize(
    ("rgb", "others"),
    [
        ((3, 8, 9), {"depth": (8, 9)}),
        ((8, 9, 3), {"depth": (8, 9)}),
        ((3, 8, 9), {"depth": (1, 8, 9)}),
        ((8, 9, 3), {"flow": (8, 9, 2)}),
        ((3, 8, 9), {"depth": (8, 9), "camera": (3, 3)}),
    ],
)
def test_a_picture_beside_larger_floats_is_one_sample(tmp_path, rgb, others):
    samples = [
        {"rgb": noise(rgb, "uint8", n)} | {x: noise(shape, seed=n) for x, shape in others.items()}
        for n in range(3)
    ]
    for path in (write_samples(tmp_path, ".h5", samples), tmp_path / "all.txt"):
        columns = load(path)
        for name in samples[0]:
            assert_rows(columns[name], [sample[name] for sample in samples])


@pytest.mark.parametrize("suffix", [".h5", ".npz"])
def test_files_of_one_array_have_their_folders_class(tmp_path, suffix):
    for name, pictures in (("cat", PICTURES[:2]), ("dog", PICTURES[2:5])):
        write_samples(tmp_path / name, suffix, [{"image": x} for x in pictures])
    columns = load(tmp_path)
    assert_same(columns["image"], PICTURES[:5])
    assert columns["label"].tolist() == [0, 0, 1, 1, 1]


@pytest.mark.parametrize("pictures", [PICTURES[:3], PICTURES[:3, ..., 0]])
def test_a_few_named_pictures_get_a_warning_whose_advice_works(tmp_path, pictures):
    path = write_hdf5(tmp_path / "x", dict(zip(("ant", "bee", "cat"), pictures, strict=True)))
    with opened(path) as dataset:
        assert 'select="*" and axis="new"' in dataset.facts["warnings"][0]
    assert_same(load(path, select="*", axis="new")["data"], pictures)
    with opened(path, axis=0) as dataset:
        assert "warnings" not in dataset.facts


@pytest.mark.parametrize("rest", [(), (4,), (2, 3)])
def test_a_list_of_unequal_arrays_in_memory(rest):
    rows = [noise((length, *rest), seed=n) for n, length in enumerate((2, 5, 5, 1))]
    with opened(None, arrays={"x": [*rows, []], "y": range(5)}) as dataset:
        columns = decode(dataset, [4, 2, 0, 2, 1])
        assert_rows(columns["x"], [rows[0][:0], rows[2], rows[0], rows[2], rows[1]])
        assert columns["y"].tolist() == [4, 2, 0, 2, 1]
    changed = [*rows[:3], rows[3] + 1]
    assert fingerprint(None, arrays={"x": rows}) != fingerprint(None, arrays={"x": changed})
