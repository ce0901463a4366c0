"""Each mistake gets a message with its cause and the way out, and the daemon goes on."""

import shutil

import lmdb
import numpy as np
import pytest

from dataserver_client import (
    BadRecordError,
    DataChangedError,
    DatasetError,
    LimitError,
    Loader,
    UnavailableError,
    UsageError,
)
from dataserver_client import transforms as T
from support.daemon import Daemon, command, digests
from support.data import write_datums

BAD = [0, 17, 18]


def labels_of(loader):
    with loader:
        return [batch.label.tolist() for batch in loader]


def test_a_bad_record_is_raised_by_name_and_the_pass_can_go_on(daemon):
    with daemon.loader("flawed", 8, records=slice(8, None)) as loader:
        batches = iter(loader)
        assert next(batches).label.tolist() == list(range(8, 16))
        with pytest.raises(
            BadRecordError, match=r"record 17 \(key '00000017'\) of flawed.*on_error"
        ):
            next(batches)
        assert next(batches).label.tolist() == list(range(24, 32))


@pytest.mark.parametrize("batch_size", [1, 7, 40])
def test_skipping_leaves_out_only_the_bad_records(daemon, batch_size):
    with daemon.loader(
        "flawed", batch_size, on_error="skip", fields=("image", "label", "key")
    ) as loader:
        batches = list(loader)
        listed = [bad["record"] for bad in loader.stats()["bad_records"]]
    good = [n for n in range(40) if n not in BAD]
    assert [int(key) for batch in batches for key in batch.key] == good
    assert listed == BAD
    with daemon.loader("flawed", 37, records=good) as loader:
        (whole,) = loader
    np.testing.assert_array_equal([row for batch in batches for row in batch.image], whole.image)


def test_a_first_batch_that_loses_every_record_still_has_arrays(daemon):
    options = {
        "fields": ("image", "label", "key"),
        "transforms": [T.CenterCrop(5), T.Normalize(0, 1)],
    }
    with daemon.loader("flawed", 3, on_error="skip", records=BAD, **options) as loader:
        ((images, labels, keys),) = loader
    assert (len(images), images.ndim, images.dtype) == (0, 4, np.float32)
    assert (labels.shape, labels.dtype, keys) == ((0,), np.int64, [])


def test_replacing_always_takes_the_same_good_record(daemon):
    (labels,) = labels_of(daemon.loader("flawed", 40, on_error="replace"))
    assert [n for n, label in enumerate(labels) if n != label] == BAD
    assert not set(labels) & set(BAD)
    in_eights = labels_of(daemon.loader("flawed", 8, on_error="replace"))
    assert np.ravel(in_eights).tolist() == labels


def test_bad_records_are_tolerated_only_within_the_budget(daemon):
    with pytest.raises(BadRecordError, match="more than 2 bad records"):
        labels_of(daemon.loader("flawed", 8, on_error="skip", max_bad_records=2))


@pytest.mark.parametrize(
    ("name", "options", "error", "message"),
    [
        ("phots", {}, UsageError, "did you mean 'photos'"),
        ("raw", {"fields": ["lable"]}, UsageError, "did you mean 'label'"),
        ("photos", {}, UsageError, "must be of one size.*Resize"),
        ("raw", {"transforms": T.RandomCrop(64)}, BadRecordError, "64x64.*only 48x40.*Resize"),
        ("raw", {"transforms": T.Normalize([1, 2])}, UsageError, "2 means.*3 channels"),
        ("raw", {"records": [103]}, UsageError, "0 to 102"),
    ],
)
def test_a_mistake_is_named(daemon, name, options, error, message):
    with pytest.raises(error, match=message):
        labels_of(daemon.loader(name, 8, **options))
    assert len(labels_of(daemon.loader("raw", 103))) == 1


def test_broken_databases_do_not_stop_the_others(data, tmp_path):
    lmdb.open(str(tmp_path / "empty")).close()
    cut = shutil.copytree(data.raw, tmp_path / "cut") / "data.mdb"
    cut.write_bytes(cut.read_bytes()[:100_000])
    causes = {"missing": "does not exist", "empty": "0 records", "cut": "truncated|cut"}
    with Daemon(f"raw={data.raw}", *(f"{name}={tmp_path / name}" for name in causes)) as daemon:
        for name, cause in causes.items():
            with pytest.raises(DatasetError, match=cause):
                len(daemon.loader(name))
        assert len(labels_of(daemon.loader("raw", 103))) == 1
        shutil.copytree(data.raw, tmp_path / "missing")
        assert digests(daemon.loader("missing", 50)) == digests(daemon.loader("raw", 50))


def test_serving_nothing_but_a_missing_database_fails(tmp_path, daemon):
    done = command("serve", f"train={tmp_path}/nope", "--listen", daemon.folder / "other")
    assert done.returncode == 1
    assert "does not exist" in done.stderr and "Traceback" not in done.stderr
    assert not list(daemon.folder.glob("other*"))


def test_no_daemon(daemon):
    with pytest.raises(UnavailableError, match=r"no daemon answers.*dataserver serve"):
        len(Loader("raw", server=f"ipc://{daemon.folder}/none", timeout=0.3))


@pytest.mark.parametrize("transport", ["endpoint", "tcp"])
def test_a_second_daemon_leaves_the_first_alone(daemon, served, transport):
    endpoint = getattr(daemon, transport)
    done = command("serve", *served, "--listen", endpoint)
    assert done.returncode == 1
    assert "already" in done.stderr and "--listen" in done.stderr
    assert len(labels_of(daemon.loader("raw", 103, server=endpoint))) == 1


def test_a_file_is_never_taken_for_a_stale_socket(daemon, served):
    (file := daemon.folder / "notes").write_text("mine")
    assert command("serve", *served, "--listen", file).returncode == 2
    assert file.read_text() == "mine"


def test_tcp_beyond_loopback_must_be_asked_for(served):
    done = command("serve", *served, "--listen", "tcp://0.0.0.0:0")
    assert done.returncode == 2
    assert "--insecure" in done.stderr


def test_a_batch_beyond_the_budget_is_refused_with_the_numbers(served):
    with Daemon(*served, "--memory=8MB") as daemon:
        with pytest.raises(LimitError, match=r"11\.1 MB.*8 MB"):
            labels_of(daemon.loader("large", 48))
        assert len(labels_of(daemon.loader("large", 8))) == 6


def test_a_replaced_database_is_never_mixed_in(data, tmp_path):
    path = shutil.copytree(data.raw, tmp_path / "db")
    with Loader(path, 8, prefetch=1, color="bgr") as loader:
        batches = iter(loader)
        next(batches)
        shutil.rmtree(path)
        write_datums(path, 255 - data.pixels, range(103))
        with pytest.raises(DataChangedError):
            for images, labels in batches:
                np.testing.assert_array_equal(images, data.pixels[labels])
        with pytest.raises(DataChangedError):
            next(batches)
    with Loader(path, 103, color="bgr") as loader:
        np.testing.assert_array_equal(next(iter(loader)).image, 255 - data.pixels)
