import json

import pytest

from dataserver_client import DatasetError, UsageError
from support.arrays import noise
from support.daemon import Daemon
from support.data import write_datums, write_folder
from support.routes import needs_compiler

pytestmark = pytest.mark.slow

BRIEFLY = "--seconds", 0.1, "--batch-size", 8


def test_images_of_one_size_are_left_alone(cli, tmp_path):
    database = write_datums(tmp_path / "db", noise((5, 3, 8, 8), "uint8"), range(5))
    report = json.loads(cli("bench", database, *BRIEFLY, "--json").stdout)
    assert report["recipe"] == {"batch_size": 8, "shuffle": True, "transforms": "none added"}
    assert report["records"] == 8 * report["batches"] >= 16
    assert report["passes"] == report["records"] / 5
    assert not any(report["cache_hits"].values())


def test_unequal_images_are_cropped_and_bad_ones_counted(cli, tmp_path):
    folder = write_folder(tmp_path, 7, classes=0)
    (folder / "bad.jpg").write_bytes(b"junk")
    output = cli("bench", folder, *BRIEFLY).stdout
    assert "RandomResizedCrop(224), RandomHorizontalFlip, since the images differ" in output
    assert "Bad records were skipped" in output
    assert "pixel cache spared" not in output
    assert "is the bottleneck" in output.splitlines()[-1]


@needs_compiler
def test_an_emulated_rate_is_called_so(cli, tmp_path):
    on_device = "--crop", 8, "--device", "emulated", "--decode", "gpu"
    output = cli("bench", write_folder(tmp_path, 8), *BRIEFLY, *on_device).stdout
    assert "and 0 on the CPU; its speed is not a GPU's" in output and "kernels" in output


def test_no_sound_record(cli, tmp_path):
    (tmp_path / "bad.jpg").write_bytes(b"junk")
    with pytest.raises(DatasetError, match=r"bad\.jpg.*No other record could be served"):
        cli("bench", tmp_path, *BRIEFLY)


def test_a_daemons_dataset_and_its_warm_cache(cli, tmp_path):
    with Daemon(f"photos={write_folder(tmp_path, 8, size=(40, 30))}") as daemon:
        served = "bench", "photos", "--server", daemon.endpoint, *BRIEFLY
        for _ in range(3):
            with daemon.loader("photos", 8) as loader:
                list(loader)
        assert "warm; the pixel cache spared decoding" in cli(*served).stdout
        with pytest.raises(UsageError, match="which decides its settings"):
            cli(*served, "--workers", 1)


def test_neither_a_path_nor_a_local_name(cli):
    with pytest.raises(DatasetError, match="not a file or folder, and no local daemon"):
        cli("bench", "photoss")
