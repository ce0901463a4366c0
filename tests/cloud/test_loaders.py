"""Loaders and daemons against the mock."""

import gzip
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pyarrow.parquet
import pytest

from dataserver_client import DatasetError, DatasetSpec, Loader, ReadError
from dataserver_client import transforms as T
from support.daemon import Daemon, digests, eventually
from support.object_server import SECRET, ObjectServer
from support.remote import noise, served
from support.shards import write_shards, write_tar

VALUES = np.frombuffer(noise(40 * 600), np.int16).reshape(40, 20, 15)


@pytest.mark.parametrize("scheme", ["s3", "gs", "az", "http"])
def test_every_store_serves_shards_through_faults(scheme, server, bucket):
    write_shards(bucket, [9, 7])
    write_shards(bucket, [9, 7], ".tar.gz", "w:gz")
    draws = random.Random(0)
    server.fault = lambda request: draws.choice([503, "cut", "hang up", *[None] * 9])
    root = f"{server.url}/data" if scheme == "http" else f"{scheme}://data"
    for pattern in ("train-{000..001}.tar", "train-{000,001}.tar.gz"):
        assert served(f"{root}/{pattern}") == served(f"{bucket}/{pattern}")


def test_arrays_are_served_as_from_a_disk(bucket):
    np.save(bucket / "c.npy", VALUES)
    np.save(bucket / "fortran.npy", np.asfortranarray(VALUES))
    (bucket / "c.npy.gz").write_bytes(gzip.compress((bucket / "c.npy").read_bytes()))
    np.savez(bucket / "plain.npz", x=VALUES, y=np.arange(40))
    np.savez_compressed(bucket / "packed.npz", x=VALUES, y=np.arange(40))
    with h5py.File(bucket / "a.h5", "w", userblock_size=512) as file:
        file["plain"], file["text"] = VALUES, [f"row {n}" for n in range(40)]
        file.create_dataset("g/packed", data=VALUES, chunks=(3, 20, 7), compression="gzip")
    for path in bucket.iterdir():
        assert served(f"s3://data/{path.name}") == served(path), path.name
    assert served("s3://data/c.npy", axis=1) == served(bucket / "c.npy", axis=1)
    parts = ["c.npy", "fortran.npy"]
    remote = DatasetSpec(sources=[f"s3://data/{name}" for name in parts], disk_cache="1GB")
    assert served(remote) == served(DatasetSpec(sources=[bucket / name for name in parts]))


@pytest.mark.parametrize("kind", ["link", "virtual", "raw"])
def test_a_remote_hdf5_file_never_leads_to_a_local_one(kind, bucket, tmp_path):
    with h5py.File(tmp_path / "local.h5", "w") as file:
        file["x"] = VALUES
    with h5py.File(bucket / "a.h5", "w") as file:
        if kind == "link":
            file["x"] = h5py.ExternalLink(tmp_path / "local.h5", "x")
        elif kind == "raw":
            file.create_dataset("x", (40, 100), "u1", external=[(tmp_path / "local.h5", 0, 4000)])
        else:
            layout = h5py.VirtualLayout(VALUES.shape, VALUES.dtype)
            layout[:] = h5py.VirtualSource(tmp_path / "local.h5", "x", VALUES.shape)
            file.create_virtual_dataset("x", layout)
    with pytest.raises(DatasetError, match=r"x in s3://data/a\.h5 lies in another file"):
        served("s3://data/a.h5")


def test_an_embedded_daemon_takes_each_loaders_endpoint(server, bucket, tmp_path):
    (tmp_path / "other/data").mkdir(parents=True)
    np.save(bucket / "a.npy", VALUES)
    np.save(tmp_path / "other/data/a.npy", -VALUES)
    os.environ["AWS_SESSION_TOKEN"] = "dummysession"
    with Loader("s3://data/a.npy", 40) as first, ObjectServer(tmp_path / "other") as other:
        len(first)
        os.environ["AWS_ENDPOINT_URL"] = other.url
        del os.environ["AWS_SESSION_TOKEN"]
        with Loader("s3://data/a.npy", 40) as second:
            assert np.array_equal(next(iter(second)).data, -VALUES)
        assert np.array_equal(next(iter(first)).data, VALUES)
        assert not any("x-amz-security-token" in request.headers for request in other.requests)


def test_reading_in_order_runs_ahead_in_few_requests(server, bucket):
    np.save(bucket / "a.npy", rows := np.frombuffer(noise(8_000_000), np.uint8).reshape(4000, -1))
    with Loader("s3://data/a.npy", 4) as loader:
        len(loader)
        server.forget()
        assert np.array_equal(np.concatenate([batch.data.copy() for batch in loader]), rows)
    assert len(server.requests) < 200  # There are 1,000 batches.


def test_ranks_share_one_index_and_one_download(server, bucket, own_cache):
    for shard in range(4):
        members = [(f"{shard}{n:03}.bin", noise(10_000, n)) for n in range(200)]
        write_tar(bucket / f"{shard}.tar", members)
    total = sum(path.stat().st_size for path in bucket.iterdir())

    def epoch(rank):
        return digests(
            daemon.loader("a", 10, shuffle="blocks", rank=rank, world_size=2, prefetch=2)
        )

    with Daemon("a=s3://data/{0..3}.tar") as daemon, ThreadPoolExecutor(2) as threads:
        first = list(threads.map(epoch, range(2)))
        assert sum(server.sent) < 1.1 * total
        daemon.kill()
        server.forget()
        daemon.start()  # Now the index is cached, and no data is.
        assert list(threads.map(epoch, range(2))) == first
        assert 0.8 * total < sum(server.sent) < 1.1 * total
        assert len(server.requests) < 400  # There are 800 records.
        assert daemon.status()["remote"]["bytes_fetched"] > 0.8 * total


def test_a_silent_store_holds_up_nobody_else_and_ends_in_an_error(server, bucket):
    np.save(bucket / "a.npy", VALUES)
    arguments = "remote=s3://data/a.npy", f"local={bucket}/a.npy"
    with Daemon(*arguments, env={"DATASERVER_STORAGE_TIMEOUT": "4"}) as daemon:
        expected = digests(daemon.loader("local", 8))
        with daemon.loader("remote", 8, shuffle=True) as loader, ThreadPoolExecutor(1) as thread:
            len(loader)
            server.forget()
            server.fault = lambda request: "silence"
            waiting = thread.submit(lambda: [None for _ in range(1000) for _ in loader])
            eventually(lambda: server.requests)
            assert digests(daemon.loader("local", 8)) == expected and not waiting.done()
            with pytest.raises(ReadError, match="has failed for"):
                waiting.result(60)
        server.fault = lambda request: None
        assert digests(daemon.loader("remote", 8)) == expected


def test_a_pickled_loader_holds_no_key_and_python_steps_keep_the_trainers_variables(bucket):
    np.save(bucket / "a.npy", VALUES)
    step = T.Python(
        lambda row: {"data": row["data"] * ("AWS_ACCESS_KEY_ID" in os.environ)}, "sample"
    )
    with Loader(DatasetSpec(zip=["s3://data/a.npy"]), 40, transforms=[step]) as loader:
        assert np.array_equal(next(iter(loader)).data, VALUES)
    pickled = pickle.dumps(Loader("s3://data/a.npy", 40))
    assert SECRET.encode() not in pickled
    with pickle.loads(pickled) as loader:
        assert np.array_equal(next(iter(loader)).data, VALUES)


def test_tables_and_tokens_are_served_as_from_a_disk(bucket):
    table = pyarrow.table({"n": range(50), "text": [f"row {n}" for n in range(50)]})
    pyarrow.parquet.write_table(table, bucket / "a.parquet", row_group_size=20)
    VALUES.tofile(bucket / "tokens.bin")
    tokens = {"dtype": "uint16", "window": 65, "stride": 64}
    for name, settings in (("a.parquet", {}), ("tokens.bin", tokens)):
        for shuffle in (True, "blocks", False):
            options = {**settings, "shuffle": shuffle}
            assert served(f"s3://data/{name}", **options) == served(bucket / name, **options)


@pytest.mark.parametrize("size", [0, 20_000_000])
def test_telling_a_files_format_fetches_little_of_it(size, server, bucket):
    (bucket / "x.dat").write_bytes(noise(size))
    with pytest.raises(DatasetError, match="no shards of a known format"):
        served("s3://data/x.dat")
    assert sum(server.sent) < 500_000


def test_a_shard_that_a_web_server_lacks_is_named_as_missing(server, bucket):
    write_shards(bucket, [2, 2])
    with pytest.raises(DatasetError, match=r"train-002\.tar does not exist"):
        served(f"{server.url}/data/train-{{000..002}}.tar")
