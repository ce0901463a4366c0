"""Tables and token files are served from a store as they are from a disk."""

import json
import random

import numpy as np
import pytest

from support.reading import load
from support.remote import noise, served
from support.tables import write_llmc, write_megatron, write_photos, write_table

TOKENS = np.arange(500, dtype=np.uint16)


@pytest.mark.parametrize("writing", ["parquet", "parquet-plain", "stream", "file-lz4"])
def test_tables_through_faults(server, bucket, writing):
    files = write_photos(bucket / "set", [9, 7], writing)
    write_photos(bucket / "set", [3], writing, split="test")
    draws = random.Random(0)
    server.fault = lambda request: draws.choice([503, "cut", *[None] * 18])
    expected = served(bucket / "set", split="train", shuffle="blocks")
    assert served("s3://data/set", split="train", shuffle="blocks") == expected
    assert served([f"{server.url}/data/set/{x.name}" for x in files], shuffle="blocks") == expected


def test_a_saved_folder(bucket):
    names = [{"filename": x.name} for x in write_photos(bucket / "set", [3, 4], "stream")[::-1]]
    (bucket / "set/state.json").write_text(json.dumps({"_data_files": names}))
    assert load("s3://data/set")["label"].tolist() == [3, 4, 5, 6, 0, 1, 2]


@pytest.mark.parametrize("writing", ["parquet", "stream"])
def test_only_the_columns_asked_for_are_fetched(server, bucket, own_cache, monkeypatch, writing):
    monkeypatch.setattr("dataserver.sources.range_index._HASHED_BYTES", 1 << 16)
    monkeypatch.setattr("dataserver.sources.range_index._HASHED_WINDOWS", 4)
    columns = {"large": [[noise(1 << 20, n)] for n in range(16)], "label": range(16)}
    write_table(bucket / "rows", columns, writing, group=8)
    format = "parquet" if writing == "parquet" else "arrow"
    assert load("s3://data/rows", select="label", format=format)["label"].tolist() == [*range(16)]
    assert sum(server.sent) < 2 << 20


def test_token_files(server, bucket):
    TOKENS.tofile(bucket / "bare.bin")
    write_llmc(bucket / "headed.bin", TOKENS)
    write_megatron(bucket / "text", np.split(TOKENS, 20))
    for name, settings in [
        ("bare.bin", {"dtype": "uint16", "window": 9, "stride": 8}),
        ("headed.bin", {"window": 9}),
        ("text.idx", {"window": 9}),
        ("text.bin", {"ragged": "pad"}),
    ]:
        assert served(f"s3://data/{name}", **settings) == served(bucket / name, **settings)
    server.fault = lambda request: 403 if request.path.endswith(".idx") else None
    assert len(load("s3://data/bare.bin", dtype="uint16", window=10)["tokens"]) == 50
