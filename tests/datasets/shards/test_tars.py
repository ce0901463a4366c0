"""WebDataset's shards, read without a daemon."""

import gzip
import io
import os
import pickle
import shutil
import tarfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dataserver.datasets.measured import SizeFile
from dataserver.datasets.shards import tar
from dataserver.datasets.shards.tar_members import walk_tar
from dataserver.sources import unit_cache
from dataserver_client import BadRecordError, DataChangedError, DatasetError, UsageError
from support.data import write_folder
from support.reading import decode, fingerprint, load, opened, was_indexed
from support.shards import picture, samples, write_shards, write_tar


def npy(array, **options):
    np.save(file := io.BytesIO(), array, **options)
    return file.getvalue()


@pytest.mark.parametrize("mode", ["w", "w:gz", "w:bz2", "w:xz"])
def test_shards_hold_what_a_list_of_their_files_holds(tmp_path, mode):
    write_shards(tmp_path / "shards", [3, 0, 5], ".data", mode)
    for number in range(8):
        (tmp_path / f"{number}.jpg").write_bytes(picture(number))
    (tmp_path / "list.txt").write_text("".join(f"{n}.jpg {n}\n" for n in range(8)))
    ours, listed = load(tmp_path / "shards"), load(tmp_path / "list.txt")
    assert list(ours) == ["image", "label", "text", "key"]
    np.testing.assert_array_equal(ours["image"], listed["image"])
    np.testing.assert_array_equal(ours["label"], listed["label"], strict=True)
    assert ours["text"] == [f"caption {n} é" for n in range(8)]
    assert ours["key"] == [f"{n:06}" for n in range(8)]


@settings(max_examples=25)
@given(
    st.lists(st.tuples(st.text("ab/é. ", min_size=1, max_size=130), st.integers(0, 20_000))),
    st.sampled_from([tarfile.GNU_FORMAT, tarfile.PAX_FORMAT]),
    st.sampled_from([0, 1.5]),
)
def test_members_are_found_where_tarfile_finds_them(tmp_path_factory, members, format, mtime):
    path = tmp_path_factory.getbasetemp() / "members.tar"
    write_tar(path, [(f"{x}x", b"\1" * size) for x, size in members], "w", format, mtime)
    with path.open("rb") as file, tarfile.open(path) as theirs:
        names, offsets, sizes = walk_tar(file, "")[:3]
        expected = [(x.name.encode(), x.offset_data, x.size) for x in theirs]
    assert list(zip(names, offsets, sizes, strict=True)) == expected


@pytest.mark.parametrize("mtime", [0, 1.5])
def test_runs_of_small_members_are_found_too(tmp_path, mtime):
    inner = write_tar(tmp_path / "inner", samples([1])).read_bytes()
    members = [(f"{n}.a", b"\1" * (n * 37 % 1100)) for n in range(2400)]
    members[700], members[1500] = ("inner.tar", inner), ("é" * 80 + ".a", b"long")
    path = write_tar(tmp_path / "a", members, mtime=mtime)
    content = path.read_bytes()
    names, offsets, sizes = walk_tar(io.BytesIO(content), "")[:3]
    found = zip(names, offsets, offsets + sizes, strict=True)
    assert [(name.decode(), content[start:stop]) for name, start, stop in found] == members
    with pytest.raises(DatasetError, match="damaged header"):
        walk_tar(io.BytesIO(content.replace(b"\x00100.a", b"\x00109.a")), "")


def test_a_long_ustar_name_and_joined_tars(tmp_path):
    key = "folder/" * 16 + "a"
    first = write_tar(tmp_path / "a", [(f"{key}.cls", b"1")], format=tarfile.USTAR_FORMAT)
    second = write_tar(tmp_path / "b", [("b.cls", b"2")])
    (tmp_path / "both").write_bytes(first.read_bytes() + second.read_bytes())
    assert load(tmp_path / "both")["key"] == [key, "b"]


def test_extensions_decide_the_fields_and_no_pickle_is_loaded(tmp_path):
    stored = pickle.dumps({"a": 1})
    members = [("__meta__/a.txt", b""), ("README", b"")]
    for n in range(2):
        files = {
            "JPG": picture(n),
            "seg.png": picture(n, "PNG"),
            "json": b'{"a": 1}',
            "pkl": stored,
            "txt.gz": gzip.compress(b"hello"),
            "emb.npy": npy(np.arange(3, dtype="float32") + n),
            "ids.npy": npy(np.arange(n + 1)),
        }
        members += [(f"a.b/._{n}.jpg", b"x"), *((f"a.b/{n}.{x}", y) for x, y in files.items())]
    columns = load(write_tar(tmp_path / "a.tar", members))
    assert set(columns) == {"jpg", "seg_png", "json", "pkl", "text", "emb_npy", "ids_npy", "key"}
    assert columns["key"] == ["a.b/0", "a.b/1"] and columns["text"] == ["hello"] * 2
    assert columns["pkl"] == [stored] * 2 and columns["json"] == ['{"a": 1}'] * 2
    assert columns["emb_npy"].tolist() == [[0, 1, 2], [1, 2, 3]]
    assert [row.tolist() for row in columns["ids_npy"]] == [[0], [0, 1]]
    with pytest.raises(BadRecordError, match=r"not a \.npy file of numbers"):
        load(write_tar(tmp_path / "b.tar", [("a.npy", npy(np.array([{}]), allow_pickle=True))]))


def test_the_one_picture_may_differ_in_format(tmp_path):
    write_tar(tmp_path / "0.tar", [("a.jpg", picture(0)), ("b.png", picture(1, "PNG", (5, 4)))])
    write_tar(tmp_path / "1.tar", [("c.webp", picture(2, "WEBP", (7, 6)))])
    columns = load(tmp_path)
    assert [x.shape[1] for x in columns["image"]] == [40, 5, 7]
    assert list(columns) == ["image", "key"] and columns["key"] == ["a", "b", "c"]


def test_select_renames_and_only_those_files_are_read(tmp_path):
    (path,) = write_shards(tmp_path, [3])
    with opened(path, select={"y": "cls", "photo": "image", "caption": "text"}) as dataset:
        assert [field.name for field in dataset.schema] == ["y", "photo", "caption"]
        (read,) = dataset.only(["y"]).reads(np.arange(3))
        assert read.source.sizes(read.entries).max() < 4
        assert decode(dataset.only(["y"]))["y"].tolist() == [0, 1, 2]
    with pytest.raises(UsageError, match=r"lable.*label"):
        load(path, select=["lable"])


def test_a_missing_file_is_a_bad_record_and_an_empty_one_is_not(tmp_path):
    members = [("a.txt", b""), ("b.txt", b"b"), ("b.json", b"1"), ("c.cls", b"x"), ("d.txt", b"d")]
    path = write_tar(tmp_path / "a.tar", members)
    with opened(path) as dataset:
        assert decode(dataset, [0, 1]) == {"text": ["", "b"]}
        assert ".json or .cls" in dataset.facts["warnings"][0]
        with pytest.raises(BadRecordError, match=r"has no \.txt file"):
            decode(dataset, [2])
    with opened(path, select="cls") as dataset, pytest.raises(BadRecordError, match="whole number"):
        decode(dataset, [2])
    with pytest.raises(DatasetError, match=r"a\.txt twice"):
        load(write_tar(tmp_path / "b.tar", [("a.txt", b"1"), ("a.TXT", b"2")][::-1]))


def test_an_img2dataset_folder_is_its_tars(tmp_path):
    for n in range(2):
        write_tar(tmp_path / f"0000{n}.tar", samples([n]))
        (tmp_path / f"0000{n}.parquet").write_bytes(b"PAR1" + bytes(20) + b"PAR1")
        (tmp_path / f"0000{n}_stats.json").write_text('{"count": 5, "successes": 1}')
    assert load(tmp_path)["label"].tolist() == load(tmp_path / "0*")["label"].tolist() == [0, 1]


def test_a_folder_of_pictures_stays_one_beside_its_archive(tmp_path):
    write_folder(tmp_path, 4, classes=2)
    write_shards(tmp_path, [1, 1])
    with opened(tmp_path) as dataset:
        assert (dataset.format, dataset.length) == ("folder", 4)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
def test_a_shard_that_is_cut_anywhere_is_refused_by_name(tmp_path, mode):
    path = write_shards(tmp_path, [2, 3], mode=mode)[1]
    content = path.read_bytes()
    end = len(content.rstrip(b"\0"))
    for length in sorted({0, 100, *range(512, end, 512), end - 1}):
        path.write_bytes(content[:length])
        with pytest.raises(DatasetError, match=r"train-001\.tar is cut short"):
            load(tmp_path)


def test_a_damaged_header_and_a_broken_link_are_refused(tmp_path):
    path = write_shards(tmp_path, [2, 3])[1]
    content = path.read_bytes()
    for damaged in (
        content.replace(b"000003.cls", b"000009.cls"),
        content[:1024] + bytes(512) + content[1536:],
    ):
        path.write_bytes(damaged)
        with pytest.raises(DatasetError, match=r"train-001\.tar has a damaged header"):
            load(tmp_path)
    path.unlink()
    path.symlink_to("nowhere")
    with pytest.raises(DatasetError, match=r"train-001\.tar"):
        load(tmp_path)


@pytest.mark.parametrize("mode", ["w", "w:gz"])
@pytest.mark.parametrize("change", ["rewrite", "remove", "cut"])
def test_a_shard_that_changes_while_in_use_is_noticed(tmp_path, mode, change):
    path = write_shards(tmp_path, [2, 3], mode=mode)[1]
    with opened(tmp_path) as dataset:
        decode(dataset)
        path.chmod(0o600)
        decode(dataset)
        if change == "rewrite":
            write_tar(path, samples([7, 8, 9]), mode)
        else:
            path.unlink() if change == "remove" else os.truncate(path, 600)
        with pytest.raises(DataChangedError, match=r"train-001\.tar was changed"):
            decode(dataset, [3])


def test_the_index_is_kept_until_a_shard_changes_and_a_copy_has_the_fingerprint(tmp_path):
    path = write_shards(tmp_path / "a", [2, 3])[1]
    assert was_indexed(tmp_path / "a") and not was_indexed(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    assert fingerprint(tmp_path / "a") == fingerprint(tmp_path / "b" / "*.tar")
    status = path.stat()
    path.write_bytes(path.read_bytes().replace(b"caption 3", b"caption 9"))
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert was_indexed(tmp_path / "a")
    assert fingerprint(tmp_path / "a") != fingerprint(tmp_path / "b")


def test_the_index_takes_under_40_bytes_a_sample_besides_keys(tmp_path):
    count, sizes = 1500, np.random.default_rng(0).integers(1, 600, 6000).tolist()
    members = [(f"{n // 4:06}.{'abcd'[n % 4]}", bytes(size)) for n, size in enumerate(sizes)]
    with opened(write_tar(tmp_path / "a.tar", members, format=tarfile.USTAR_FORMAT)) as dataset:
        assert dataset.source.index.count("packed") < 20 * count
        assert [len(x) for x in decode(dataset)["c"]] == sizes[2::4]


def test_measured_sizes_are_kept_until_a_shard_changes(tmp_path):
    def size_file():
        with opened(tmp_path) as dataset:
            return SizeFile.of([dataset.source], "", "image")

    (path,) = write_shards(tmp_path, [2])
    before = size_file()
    assert before is not None and size_file() == before
    write_tar(path, samples([3, 4]))
    assert size_file() != before


def write_dali_index(path, skipped=0):
    with tarfile.open(path) as archive:
        files = [f"{x.name[-3:]} {x.offset_data} {x.size} {x.name}" for x in archive]
    lines = [" ".join(files[n : n + 3]) for n in range(0, len(files) - 3 * skipped, 3)]
    path.with_suffix(".idx").write_text("\n".join([f"v1.2 {len(lines)}", *lines]))


def test_a_side_index_is_used_unless_it_is_stale(tmp_path, monkeypatch):
    paths = [write_tar(tmp_path / x / "a.tar", samples(range(4)), mtime=0.5) for x in "abc"]
    write_dali_index(paths[1])
    write_dali_index(paths[2], skipped=1)
    expected = fingerprint(paths[0])
    assert fingerprint(paths[2]) == expected
    monkeypatch.setattr(tar, "walk_tar", None)
    assert fingerprint(paths[1].parent) == expected


def test_unpacking_has_a_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(unit_cache, "_ALWAYS_ALLOWED_BYTES", 1 << 20)
    with pytest.raises(DatasetError, match=r"bomb\.tgz unpacks to more than"):
        load(write_tar(tmp_path / "bomb.tgz", [("a.bin", bytes(8 << 20))], "w:gz"))
    with pytest.raises(BadRecordError, match="unpacks to more than"):
        load(write_tar(tmp_path / "a.tar", [("a.txt.gz", gzip.compress(bytes(65 << 20), 1))]))


def test_real_shards(real_data):
    folder = real_data / "modern/webdataset"
    columns = load(folder / "wds-testdata/sample.tgz")
    assert (len(columns["image"]), columns["label"].sum(), columns["key"][0]) == (90, 392, "10")
    assert load(folder / "clip-retrieval/image{1..4}.tar")["key"][0] == "123_456"
    assert list(load(folder / "pax-dali-idx")) == ["image", "text", "json", "key"]


def test_a_mask_is_never_served_as_the_image(tmp_path):
    photos = [(f"{n}.{x}", picture(n)) for n, x in enumerate(["jpg", "jpeg", "webp"])]
    mask = picture(9, "PNG", (5, 4))

    def with_masks(extension):
        members = [x for n in range(3) for x in (photos[n], (f"{n}.{extension}", mask))]
        return write_tar(tmp_path / f"{extension}.tar", members)

    columns = load(with_masks("seg.png"))
    assert list(columns) == ["image", "seg_png", "key"]
    assert [x.shape[1] for x in columns["image"]] == [40] * 3
    assert list(load(with_masks("png"))) == ["png", "key"]
    members = [("0.jpg", picture(0)), ("0.cls", b"0"), ("1.jpg", picture(1)), ("1.cls", b"1")]
    path = write_tar(tmp_path / "a.tar", [*members, ("2.seg.png", mask), ("2.cls", b"2")])
    with opened(path) as dataset, pytest.raises(BadRecordError, match=r"has no \.jpg file"):
        decode(dataset, [2])


def test_a_shard_with_an_unknown_compression_is_not_left_out(tmp_path):
    write_shards(tmp_path, [2])
    (tmp_path / "train-001.tar.zst").write_bytes(b"\x28\xb5\x2f\xfd" + bytes(600))
    with pytest.raises(DatasetError, match=r"train-001\.tar\.zst is not compressed with gzip"):
        load(tmp_path)


def test_the_splits_of_a_folder_are_not_joined(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pets")
    write_tar(folder / "pets-train-0.tar", samples([0, 1]))
    write_tar(folder / "extra.tar", samples([2]))
    assert load(folder)["label"].tolist() == [2, 0, 1]
    write_tar(folder / "pets-validation-0.tar", samples([3]))
    with pytest.raises(UsageError, match="Choose one"):
        load(folder)
    assert load(folder, split="train")["label"].tolist() == [0, 1]
    assert load(folder, split="val")["label"].tolist() == [3]
    assert load(folder / "*.tar")["label"].tolist() == [2, 0, 1, 3]


def test_records_lost_to_links_or_to_dots_in_names_are_warned_of(tmp_path):
    path = write_tar(tmp_path / "links.tar", [("a.txt", b"a")])
    with tarfile.open(path, "a") as archive:
        link = tarfile.TarInfo("b.txt")
        link.type, link.linkname = tarfile.LNKTYPE, "a.txt"
        archive.addfile(link)
    with opened(path) as dataset:
        assert "are left out: 1 of them" in dataset.facts["warnings"][0]
    members = [(f"{x}/img.{n}.jpg", picture(n)) for x in "ab" for n in range(3)]
    path = write_tar(tmp_path / "dots.tar", members)
    with opened(path) as dataset:
        assert "has only 2 samples" in dataset.facts["warnings"][0]
    assert load(path, format="tar")["label"].tolist() == [0, 0, 0, 1, 1, 1]
