"""The suite's datasets. Each is made at first use and kept. No two records are the same."""

import functools
import hashlib
import io
import itertools
import os
import shutil
import sys
import tarfile

import lmdb
import numpy as np
from PIL import Image

from dataserver.cli.gpu.samples import generated_photo

CLASSES = 100
_NET = """layer {{
  name: "data" type: "Data" top: "data" top: "label" include {{ phase: TRAIN }}
  transform_param {{ crop_size: 227 mirror: true {mean} }}
  data_param {{ source: "{source}" backend: LMDB batch_size: 64 }}
}}
"""


def _message(name, **fields):
    from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

    file = descriptor_pb2.FileDescriptorProto(name=name)
    message = file.message_type.add(name=name)
    for field, (number, kind) in fields.items():
        label = "LABEL_REPEATED" if kind == "FLOAT" else "LABEL_OPTIONAL"
        message.field.add(name=field, number=number, type=f"TYPE_{kind}", label=label)
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return message_factory.GetMessageClass(pool.FindMessageTypeByName(name))


def _numbers(first, *names):
    return {name: (number, "INT32") for number, name in enumerate(names, first)}


Datum = _message(
    "Datum",
    **_numbers(1, "channels", "height", "width"),
    data=(4, "BYTES"),
    label=(5, "INT32"),
    encoded=(7, "BOOL"),
)
_Blob = _message("Blob", **_numbers(1, "num", "channels", "height", "width"), data=(5, "FLOAT"))


def key(record):
    return b"%08d" % record


def _jpeg(pixels, **options):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "jpeg", **options)
    return file.getvalue()


def _write_lmdb(path, count, fields):
    """Sorted by class. `fields(record)` gives the rest of a Datum."""
    with lmdb.open(str(path), map_size=1 << 36, sync=False) as database:
        for first in range(0, count, 1000):
            items = (
                (key(n), Datum(label=n * CLASSES // count, **fields(n)).SerializeToString())
                for n in range(first, min(first + 1000, count))
            )
            with database.begin(write=True) as transaction:
                transaction.cursor().putmulti(items, append=True)


def _write_tar(path, members):
    """As WebDataset's writer does it, with a pax header before each file."""
    with tarfile.open(path, "w") as tar:
        for name, content in members:
            info = tarfile.TarInfo(name)
            info.size, info.mtime = len(content), 0.5
            tar.addfile(info, io.BytesIO(content))


def _kept(make):
    """Turns `make(self, path)` into a method that gives the finished dataset's path."""

    @functools.wraps(make)
    def path_of(self):
        path = self.folder / make.__name__
        if not path.exists():
            print(f"(making {path})", file=sys.stderr)
            unfinished = path.with_suffix(".unfinished")
            shutil.rmtree(unfinished, ignore_errors=True)
            unfinished.mkdir(parents=True)
            make(self, unfinished)
            os.sync()  # or the kernel would write it out during a trial
            unfinished.rename(path)
        return path

    return path_of


class Data:
    def __init__(self, cache, photo_folder, quick):
        self._quick = quick
        self._files = []
        self.origin = "generated, since --data names no folder of real ones"
        if photo_folder:
            found = (p for p in photo_folder.rglob("*") if p.suffix.lower() in (".jpg", ".jpeg"))
            self._files = sorted(found)[:2000]
            if not self._files:
                sys.exit(f"{photo_folder} holds no .jpg or .jpeg file")
            mean_size = np.mean([file.stat().st_size for file in self._files])
            self.origin = f"{len(self._files)} files of {mean_size / 1000:.0f} kB on average"
        identity = [quick, *((file.name, file.stat().st_size) for file in self._files)]
        self.folder = cache.resolve() / hashlib.sha256(repr(identity).encode()).hexdigest()[:12]

    def _count(self, full, quick):
        return quick if self._quick else full

    @functools.cached_property
    def _originals(self):
        if self._files:
            return [file.read_bytes() for file in self._files]
        return list(map(generated_photo, range(self._count(500, 8))))

    def _photo(self, record):
        """A comment makes each copy another file, and leaves the work of decoding it as it was."""
        original = self._originals[record % len(self._originals)]
        return original[:2] + b"\xff\xfe\x00\x0a" + key(record) + original[2:]

    @functools.cached_property
    def _squares(self):
        images = (Image.open(io.BytesIO(photo)).convert("RGB") for photo in self._originals)
        return [np.asarray(image.resize((256, 256))) for image in images]

    def _square(self, record):
        turn, original = divmod(record, len(self._squares))
        return np.roll(self._squares[original], divmod(turn, 256), (0, 1))

    def _write_raw(self, path, count, first=0):
        def fields(record):
            planes = self._square(first + record).transpose(2, 0, 1)[::-1]
            return {"channels": 3, "height": 256, "width": 256, "data": planes.tobytes()}

        _write_lmdb(path, count, fields)

    def _write_small(self, path, count, side):
        random = np.random.default_rng(count)
        blocks = (random.integers(0, 256, (4096, side**2), np.uint8) for _ in itertools.count())
        rows = itertools.chain.from_iterable(blocks)
        shape = {"channels": 1, "height": side, "width": side}
        _write_lmdb(path, count, lambda _: {**shape, "data": next(rows).tobytes()})

    @_kept
    def photo_folder(self, path):
        for record in range(self._count(6400, 1280)):
            folder = path / f"{record % CLASSES:03}"
            folder.mkdir(exist_ok=True)
            (folder / f"{record}.jpg").write_bytes(self._photo(record))

    @_kept
    def photo_parquet(self, path):
        """As `datasets` writes it: groups of 100 MB, with the files uncompressed."""
        import pyarrow as pa
        from pyarrow import parquet

        features = '{"info": {"features": {"image": {"_type": "Image"}}}}'
        for shard, records in enumerate(np.split(np.arange(self._count(6400, 1280)), 2)):
            images = [{"bytes": self._photo(n), "path": f"{n}.jpg"} for n in records.tolist()]
            table = pa.table({"image": images, "label": records % CLASSES})
            parquet.write_table(
                table.replace_schema_metadata({"huggingface": features}),
                path / f"train-{shard:05}-of-00002.parquet",
                row_group_size=900,
                compression="none",
                use_dictionary=False,
            )

    @_kept
    def tokens(self, path):
        count = self._count(200_000_000, 20_000_000)
        np.random.default_rng(0).integers(0, 50_257, count, np.uint16).tofile(path / "train.bin")

    @_kept
    def photo_shards(self, path):
        """The files of photo_folder in eight tars, each with DALI's index."""
        for shard in range(8):
            records = range(shard, self._count(6400, 1280), 8)
            samples = (
                ((f"{n}.cls", b"%d" % (n % CLASSES)), (f"{n}.jpg", self._photo(n))) for n in records
            )
            _write_tar(path / f"{shard}.tar", itertools.chain.from_iterable(samples))
            with tarfile.open(path / f"{shard}.tar") as tar:
                files = [f"{x.name[-3:]} {x.offset_data} {x.size} {x.name}" for x in tar]
            lines = [
                f"v1.2 {len(records)}",
                *map(" ".join, zip(files[::2], files[1::2], strict=True)),
            ]
            (path / f"{shard}.idx").write_text("\n".join(lines) + "\n")

    @_kept
    def small_shard(self, path):
        """One tar of labels alone, of which a trial makes many shards by linking to it."""
        with tarfile.open(path / "shard.tar", "w") as tar:
            for record in range(self._count(10_000, 100)):
                info, label = tarfile.TarInfo(f"{record:09}.cls"), b"%d" % record
                info.size = len(label)
                tar.addfile(info, io.BytesIO(label))

    @_kept
    def photo_lmdb(self, path):
        count = self._count(25_600, 5120)
        _write_lmdb(path, count, lambda n: {"data": self._photo(n), "encoded": True})

    @_kept
    def raw_256(self, path):
        self._write_raw(path, self._count(20_480, 1024))

    @_kept
    def jpeg_256(self, path):
        count = self._count(20_480, 1024)
        _write_lmdb(
            path, count, lambda n: {"data": _jpeg(self._square(n), quality=95), "encoded": True}
        )

    @_kept
    def first_disk(self, path):
        self._write_raw(path, self._count(2048, 128))

    @_kept
    def second_disk(self, path):
        self._write_raw(path, self._count(2048, 128), first=2048)

    @_kept
    def digits(self, path):
        self._write_small(path, self._count(1_500_000, 20_000), 28)

    @_kept
    def small_jpegs(self, path):
        def fields(record):
            return {"data": _jpeg(self._square(record)[::4, ::4], quality=90), "encoded": True}

        _write_lmdb(path, self._count(65_536, 4096), fields)

    @_kept
    def values(self, path):
        random = np.random.default_rng(0)
        count = self._count(16_384, 2048)
        _write_lmdb(path, count, lambda _: {"data": random.bytes(random.integers(20_000, 60_000))})

    @_kept
    def large_records(self, path):
        records = np.arange(32, dtype=np.uint8)[:, None]
        np.save(path / "records.npy", np.broadcast_to(records, (32, 8_000_000)))

    @_kept
    def million(self, path):
        self._write_small(path, self._count(1_000_000, 10_000), 8)

    @_kept
    def ten_million(self, path):
        self._write_small(path, self._count(10_000_000, 100_000), 8)

    @_kept
    def nets(self, path):
        """Data layers on raw_256: plain.prototxt, and mean.prototxt with a mean image."""
        mean = np.mean(self._squares, axis=0).transpose(2, 0, 1)[::-1].ravel().tolist()
        blob = _Blob(num=1, channels=3, height=256, width=256, data=mean)
        (path / "mean.binaryproto").write_bytes(blob.SerializeToString())
        mean_file = f'mean_file: "{self.folder / "nets" / "mean.binaryproto"}"'
        for name, setting in (("plain", ""), ("mean", mean_file)):
            text = _NET.format(source=self.raw_256(), mean=setting)
            (path / f"{name}.prototxt").write_text(text)
