"""What `datasets` itself writes is served with the values that it reads back."""

import io

import numpy as np
import pytest
from PIL import Image

from dataserver.sources.unit_cache import UNITS
from support.reading import decode, opened
from support.shards import picture

datasets = pytest.importorskip("datasets")


@pytest.fixture(scope="module")
def table():
    features = {
        "image": datasets.Image(),
        "label": datasets.ClassLabel(names=["cat", "dog"]),
        "grid": datasets.Array2D((2, 3), "float32"),
        "frames": datasets.Array2D((None, 2), "int16"),
        "objects": {"bbox": datasets.List(datasets.List(datasets.Value("float32"), length=4))},
    }
    rows = [
        {
            "image": {"bytes": picture(n, "PNG" if n % 3 else "JPEG"), "path": None},
            "label": n % 2,
            "grid": np.full((2, 3), n),
            "frames": np.full((1 + n % 3, 2), n),
            "objects": {"bbox": [[n, 1, 2, 3]] * (n % 3)},
        }
        for n in range(130)
    ]
    return datasets.Dataset.from_list(rows, datasets.Features(features))


@pytest.mark.parametrize("writing", ["save_to_disk", "to_parquet"])
def test_its_own_files(tmp_path, table, writing):
    splits = datasets.DatasetDict({"train": table, "test": table.select(range(5))})
    if writing == "save_to_disk":
        splits.save_to_disk(tmp_path, num_shards={"train": 2, "test": 1})
    for name, split in splits.items() if writing == "to_parquet" else ():
        split.to_parquet(tmp_path / f"data/{name}-00000-of-00001.parquet")
    with opened(tmp_path, split="train") as dataset:
        before = UNITS.unpacked
        images = decode(dataset.only(["image"]))["image"]
        assert UNITS.unpacked == before and dataset.facts["classes"] == ["cat", "dog"]
        found = decode(dataset)
    assert found["grid"].shape == (130, 2, 3)
    for n, row in enumerate(table.cast_column("image", datasets.Image(decode=False))):
        np.testing.assert_array_equal(images[n], Image.open(io.BytesIO(row["image"]["bytes"])))
        assert found["objects_bbox"][n].tolist() == row["objects"]["bbox"]
        for name in ("label", "grid", "frames"):
            assert found[name][n].tolist() == row[name]
    with opened(tmp_path, split="test") as dataset:
        assert dataset.length == 5
