"""The fingerprints that release 645cda8 gave to a dataset of each format and combinator.

A saved state holds its dataset's fingerprint, which hashes the `repr` of some private classes. So
renaming one of those, or one of its fields, would make stored states unusable.

No library's version decides the bytes here: nothing is random, and nothing that is hashed is
compressed. To add a case, run this file as a script with the release's source on PYTHONPATH.
"""

import base64
import gzip
import json
import tarfile
import tempfile
import zlib
from pathlib import Path

import h5py
import msgpack
import numpy as np
import pytest

from dataserver.datasets.catalog import FORMATS, open_dataset
from dataserver.sources.registry import Opener
from dataserver_client import DatasetSpec
from support import shards
from support.annotations import voc_xml
from support.arrays import write_hdf5
from support.data import write_datums, write_entries
from support.folders import silence, write_tree
from support.layouts import scene_text
from support.prototxt import blob, layer, write_net
from support.tables import write_megatron

STORED = Path(__file__).with_name("fingerprints_v1.json")


def numbers(*shape, dtype="uint8"):
    return (np.arange(np.prod(shape)) ** 2 * 37 % 251).astype(dtype).reshape(shape)


FILES = [b"P6 8 6 255\n" + pixels.tobytes() for pixels in numbers(4, 6, 8, 3)]
MASKS = [b"P5 8 6 255\n" + pixels.tobytes() for pixels in numbers(4, 6, 8)]
WORDS = ["one", "twö", "three", "four"]
ARRAYS = {"data": numbers(4, 3, 6, 8, dtype="float32"), "label": numbers(4, dtype="int64")}
LINES = [f"class{n % 2}/{n}.ppm" for n in range(4)]
LISTED = 'batch_size: 2 root_folder: "folder/"'
# Three rows, as pyarrow once wrote them. They are kept deflated, since its versions differ.
TABLES = {
    "parquet": (
        "eNp1kM0KgkAQgEeTpUOnYBYXPEjgUqBiUXTx0jHoEJ67bCoUlJr282ZBb9esGZ0amPlg+GZ22O0qmSLDOc53BGjT"
        "Qhg6AMAMAz5hdux1JG2Eo38TSpe9LilaIl6AzZr0kJ8VWqR6pm0UgAPNxoONnuNMOMKX4JDvMRBkIDV5xjPZXzv0"
        "AqAJ8YQJCYx8bQ46s2nNhCfy9DNp4dflT4Mz2SfA2K1Ufbnl1yCtqkDVdflw73ndHMvCnS3DKIyET+foi16UW/qb"
        "NyMMI5U="
    ),
    "arrow": (
        "eNp1T8kNwjAQHDt2EkV++BGhPFIAT0pIK8AX8aEpSqEEujGzqwUsC0Zaj2ft2aOUUu4AMgQTEnpEjLwRLlCDauQZ"
        "7AQ8Y7P7k35+jOJfLKdWxk110FzGTH+PQStm6+e88Nr4rtozMQbtKenN3tmuPMiz6YSdTZy0MrqgcxzwxkSddHrZ"
        "6WK7dvgi4j+Whtt8Nt4b13V9o/FDu+pv++6qGsfT+bO/8Avu7RdO"
    ),
}


class Squares:
    __module__ = "user_code"  # the same whether this file is a test or a script

    def __init__(self):
        self.values, self.names, self.scale = numbers(4, 2), WORDS, 2

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.values[index] ** self.scale


CASES = {
    "folder": {"path": "folder"},
    "folder, upright": {"path": "folder", "exif_orientation": True},
    "folder, captions": {"path": "described", "select": ["image", "text"]},
    "folder, metadata": {"path": "described", "select": ["image", "age"]},
    "folder of audio": {"path": "sounds"},
    "list": {"path": "labels.txt", "root": "folder"},
    "list of floats": {"path": "floats.txt", "root": "folder"},
    "list of pairs": {"path": "pairs.txt", "root": "folder"},
    "text-list": {"path": "labels.txt", "root": "folder", "format": "text-list"},
    "coco": {"path": "annotated/coco.json"},
    **{name: {"path": "annotated", "format": name} for name in ("yolo", "voc")},
    "caffe": {"path": "lmdb"},
    "caffe, RGB": {"path": "lmdb", "stored_color": "rgb"},
    "caffe, LevelDB": {"path": "leveldb"},
    "raw": {"path": "lmdb", "format": "raw"},
    **{name: {"path": name} for name in ("scene-text", "mmocr", "basicsr", "lsun")},
    **{name: {"path": name} for name in ("tensorpack", "folder2lmdb")},
    "stylegan2": {"path": "stylegan2", "size": 8},
    "arrays": {"arrays": {**ARRAYS, "text": WORDS, "bytes": FILES}},
    "npy": {"path": "data.npy"},
    "npy, gzipped": {"path": "data.npy.gz"},
    "npy, along another axis": {"path": "data.npy", "axis": 2},
    "npz": {"path": "plain.npz"},
    "npz, compressed": {"path": "compressed.npz", "select": {"image": "data"}},
    "hdf5": {"path": "contiguous.h5"},
    "hdf5, chunked": {"path": "chunked.h5"},
    "hdf5, a chunk a record": {"path": "rows.h5"},
    "hdf5, text": {"path": "text.h5"},
    "hdf5-list": {"path": "hdf5.txt"},
    "cxi": {"path": "scan.cxi"},
    "hdf5, an array a record": {"path": "pictures.h5", "axis": "new"},
    "array-files": {"path": "samples", "axis": "new"},
    "zip by key": {"zip": {"image": "folder", "mask": "masks"}},
    "zip by order": {"zip": ["data.npy", "folder"], "pair_by": "order"},
    "concat": {"sources": ["lmdb", "leveldb"]},
    "weighted": {"sources": ["lmdb", "folder"], "weights": [1, 2.5]},
    "arrays as images": {"path": "plain.npz", "kinds": {"data": "image"}},
    "arrays as masks": {"path": "plain.npz", "kinds": {"data": "mask"}, "channels": "last"},
    "images as masks": {"path": "masks", "kinds": {"image": "mask"}},
    "images as arrays": {"path": "lmdb", "kinds": {"image": "array"}},
    "prototxt": {"path": "plain.prototxt"},
    "prototxt, mean_file": {"path": "mean.prototxt", "phase": "train"},
    "prototxt, ImageData": {"path": "listed.prototxt", "phase": "test"},
    "prototxt, HDF5Data": {"path": "hdf5.prototxt"},
    "python": {"python": Squares()},
    "decoder": {"path": "lmdb", "decoder": max},
    **{name: {"path": f"{name}.shard"} for name in ("webdataset", "tar", "zip-archive")},
    **{name: {"path": f"{name}.shard"} for name in ("tfrecord", "recordio", "mds")},
    **{name: {"path": f"{name}.table"} for name in ("parquet", "arrow")},
    "windows of tokens": {"path": "bare.bin", "dtype": "uint16", "window": 5, "stride": 4},
    "sequences of tokens": {"path": "megatron.idx"},
}


def write_files(folder):
    files = {f"folder/{name}": file for name, file in zip(LINES, FILES, strict=True)}
    files |= {f"masks/{n}.pgm": mask for n, mask in enumerate(MASKS)}
    image = {"id": 5, "file_name": "a.ppm", "width": 8, "height": 6}
    shapes = {"bbox": [1, 2, 3, 4], "segmentation": [[1, 2, 4, 2, 4, 6]], "keypoints": [2, 3, 1]}
    coco = {"images": [image], "annotations": [{"image_id": 5, "category_id": 3, **shapes}]}
    files["annotated/coco.json"], files["annotated/a.ppm"] = json.dumps(coco).encode(), FILES[0]
    files["annotated/a.txt"] = b"1 0.5 0.5 0.25 0.75\n"
    files["annotated/a.xml"] = voc_xml(("cat", (1, 2, 4, 6)), size=(8, 6)).encode()
    files["mean.binaryproto"] = blob(numbers(3, 6, 8) / 2)
    for name, ending in {"labels": "{0}", "floats": "0.5 {0}", "pairs": "{1}"}.items():
        lines = [f"{line} {ending.format(n, LINES[n - 1])}\n" for n, line in enumerate(LINES)]
        files[f"{name}.txt"] = "".join(lines).encode()
    files |= {"hdf5.txt": b"contiguous.h5\nchunked.h5\n", "basicsr/meta_info.txt": b""}
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def write_databases(folder):
    write_datums(folder / "lmdb", numbers(4, 3, 6, 8), range(4))
    write_datums(folder / "leveldb", numbers(5, 3, 6, 8), range(5), "leveldb")
    records = [msgpack.packb([file, 7]) for file in FILES]
    layouts = {
        "scene-text": (b"", [], scene_text(FILES, WORDS)),
        "mmocr": (b"%d", [f"a.jpg {word}".encode() for word in WORDS], {b"total_number": b"4"}),
        "stylegan2": (b"8-%05d", FILES, {b"length": b"4"}),
        "basicsr": (b"picture%d", FILES, {}),
        "lsun": (b"%040x", FILES, {}),
        "tensorpack": (b"%08d", records, {b"__keys__": b"\x90"}),
        "folder2lmdb": (b"%d", records, {b"__keys__": b"\x90", b"__len__": b"\x04"}),
    }
    for name, (key, values, others) in layouts.items():
        entries = {key % number: value for number, value in enumerate(values)} | others
        write_entries(folder / name, entries.items())


def write_arrays(folder):
    np.save(folder / "data.npy", ARRAYS["data"])
    (folder / "data.npy.gz").write_bytes(gzip.compress((folder / "data.npy").read_bytes()))
    np.savez(folder / "plain.npz", **ARRAYS, mean=numbers(6, 8))
    np.savez_compressed(folder / "compressed.npz", **ARRAYS)
    write_hdf5(folder / "contiguous.h5", ARRAYS)
    write_hdf5(folder / "chunked.h5", ARRAYS, chunks=(2, 3, 3, 8), shuffle=True, fletcher32=True)
    write_hdf5(folder / "rows.h5", ARRAYS, chunks=(1, 3, 6, 8))
    texts = {"free": np.array(WORDS, h5py.string_dtype()), "fixed": np.array(LINES, "S")}
    write_hdf5(folder / "text.h5", texts)
    scan = {
        "entry_1/data_1/data": numbers(4, 6, 8, dtype="uint16"),
        "entry_1/data_1/translation": numbers(3, 4, dtype="float64"),
        "entry_1/instrument_1/detector_1/mask": numbers(6, 8),
    }
    write_hdf5(folder / "scan.cxi", scan)
    write_hdf5(folder / "pictures.h5", {f"picture{n}": numbers(5 + n, 8, 3) for n in range(3)})
    (folder / "samples").mkdir()
    for number, sample in enumerate(ARRAYS["data"]):
        np.save(folder / f"samples/{number}.npy", sample)


def write_nets(folder):
    augmented = 'mean_file: "mean.binaryproto" crop_size: 4 mirror: true scale: 0.5'
    resized = f"{LISTED} new_height: 5 new_width: 7 is_color: false"
    layers = {
        "plain": layer("lmdb"),
        "mean": layer("lmdb", augmented),
        "listed": layer("labels.txt", "mean_value: 104 crop_size: 4", resized, "ImageData"),
        "hdf5": layer("hdf5.txt", kind="HDF5Data"),
    }
    for name, text in layers.items():
        write_net(folder, text, name=f"{name}.prototxt")


def write_shards(folder):
    pictures = list(zip(LINES, FILES, strict=True))
    samples = [(f"{n}.{x}", y) for n in range(4) for x, y in (("ppm", FILES[n]), ("cls", b"7"))]
    shards.write_tar(folder / "webdataset.shard", samples, format=tarfile.USTAR_FORMAT)
    shards.write_tar(folder / "tar.shard", pictures, format=tarfile.USTAR_FORMAT)
    shards.write_zip(folder / "zip-archive.shard", pictures)
    shards.write_tfrecord(folder / "tfrecord.shard", [shards.example({"x": [x]}) for x in FILES])
    shards.write_recordio(folder / "recordio.shard", enumerate(FILES))
    shards.write_mds(folder / "mds.shard", {"x": ("bytes", None)}, [[[x] for x in FILES]])


def write_folders(folder):
    write_tree(folder / "described", {"a.ppm": FILES[0], "a.txt": WORDS[1]})
    write_tree(folder / "described", {"metadata.csv": "file_name,age\na.ppm,7\n"})
    write_tree(folder / "sounds", {"no/a.wav": silence(8), "yes/a.wav": silence(9)})


def write_tables(folder):
    for name, text in TABLES.items():
        (folder / f"{name}.table").write_bytes(zlib.decompress(base64.b64decode(text)))
    numbers(40, dtype="uint16").tofile(folder / "bare.bin")
    write_megatron(folder / "megatron", numbers(4, 3))


def open_all(folder):
    """Each case's format and fingerprint."""
    for write in (
        write_files,
        write_databases,
        write_arrays,
        write_shards,
        write_folders,
        write_tables,
        write_nets,
    ):
        write(folder)
    found = {}
    for case, settings in CASES.items():
        with Opener() as opener:
            dataset = open_dataset(DatasetSpec(**settings)._anchored(str(folder)), opener)
            found[case] = [dataset.format, dataset.fingerprint]
    return found


@pytest.fixture(scope="module")
def today(tmp_path_factory):
    return open_all(tmp_path_factory.mktemp("fingerprints"))


def test_every_fingerprint_is_the_released_one(today):
    assert today == json.loads(STORED.read_text())


def test_every_format_has_a_case(today):
    # A dataset with `kinds` reports the format of the one that it wraps, and bare tokens
    # are "tokens".
    assert {format for format, _ in today.values()} == FORMATS.keys() - {"kinds", "bare-tokens"}


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        rows = [f" {json.dumps(k)}: {json.dumps(v)}" for k, v in open_all(Path(scratch)).items()]
    print("{\n" + ",\n".join(rows) + "\n}")
