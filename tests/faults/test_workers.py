"""A worker's end costs time, and never a byte."""

import os
import signal

import pytest

from dataserver_client import BadRecordError, DataServerError, Loader
from dataserver_client import transforms as T
from support.daemon import digests, eventually, is_running
from support.faults import PHOTOS, FaultyDaemon, disturbed


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_killed_or_stopped_workers_are_replaced(faulty, unbroken, number):
    victims = []

    def strike():
        victims.extend(faulty.workers())
        for pid in victims:
            os.kill(pid, number)

    assert disturbed(faulty.loader("photos", **PHOTOS), {3: strike}) == unbroken.photos
    assert victims
    eventually(lambda: not is_running(victims[0]))
    assert len(faulty.workers()) <= 2
    for pid in filter(is_running, victims):
        os.kill(pid, signal.SIGCONT)


def test_a_crash_in_a_codec_is_redone(faulty, unbroken):
    with faulty.fault("crash-17-once") as switch:
        assert digests(faulty.loader("photos", **PHOTOS), 2) == unbroken.photos
        assert not switch.exists()
    assert "Segmentation fault" in faulty.log


def test_a_record_that_keeps_crashing_workers_is_named_and_spared_them(faulty):
    options = {**PHOTOS, "shuffle": False, "records": range(16, 24)}
    with faulty.loader("photos", **options) as loader:
        (whole,) = loader
    with faulty.fault("crash-17"), faulty.loader("photos", on_error="skip", **options) as loader:
        (batch,) = loader
        assert batch.image.tobytes() == whole.image[[0, *range(2, 8)]].tobytes()
        assert [bad["record"] for bad in loader.stats()["bad_records"]] == [17]
        with pytest.raises(BadRecordError, match=r"record 17 \(key 'class_000/000034.*signal 11"):
            digests(faulty.loader("photos", **options))


def test_stuck_workers_are_ended(stock, unbroken, tmp_path):
    with FaultyDaemon(tmp_path, *stock.served, "--workers=1", config="task_timeout=1.5") as daemon:
        with daemon.fault("hang-17-once"):
            assert digests(daemon.loader("photos", **PHOTOS), 2) == unbroken.photos
        assert daemon.status()["workers"]["replaced"] >= 1
        with daemon.fault("hang-17"), pytest.raises(BadRecordError, match=r"record 17 .*stuck"):
            digests(daemon.loader("photos", records=[17], prefetch=1))


def test_a_daemon_that_cannot_start_workers_says_so_and_recovers(stock, unbroken, tmp_path):
    (tmp_path / "no-workers").touch()
    with FaultyDaemon(tmp_path, *stock.served) as daemon:
        with pytest.raises(DataServerError, match=r"cannot start a worker.*status 3"):
            digests(daemon.loader("photos", **PHOTOS))
        (tmp_path / "no-workers").unlink()

        def attempt():
            try:
                return digests(daemon.loader("photos", **PHOTOS), 2)
            except DataServerError:
                return None

        assert eventually(attempt) == unbroken.photos


@pytest.mark.parametrize(
    ("fault", "words"),
    [("no-maps", "out of memory.*to map.*ulimit -v"), ("no-descriptors", "descriptors.*ulimit -n")],
)
def test_a_worker_s_own_failure_is_blamed_on_no_record(stock, unbroken, tmp_path, fault, words):
    (tmp_path / fault).touch()
    with FaultyDaemon(tmp_path, *stock.served, "--workers=1") as daemon:
        with pytest.raises(DataServerError, match=f"before they reached its records.*{words}"):
            digests(daemon.loader("photos", on_error="skip", **PHOTOS))
        (tmp_path / fault).unlink()
        assert digests(daemon.loader("photos", **PHOTOS), 2) == unbroken.photos


def test_a_python_step_that_ends_its_worker_is_redone(stock, tmp_path):
    switch = str(tmp_path / "once")

    def step(image):
        try:
            os.unlink(switch)
        except FileNotFoundError:
            return image[::-1]
        os._exit(7)

    options = {**PHOTOS, "transforms": [T.RandomResizedCrop(48), T.Python(step, input="numpy")]}
    expected = digests(Loader(stock.photos, workers=1, **options), 2)
    loader = Loader(stock.photos, workers=1, **options)
    assert disturbed(loader, {2: (tmp_path / "once").touch}) == expected
    assert not os.path.exists(switch)
