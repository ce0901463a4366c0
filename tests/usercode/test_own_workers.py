"""The processes that run a loader's Python, and whose fault their failures are."""

import os
import resource
import signal
import time
from pathlib import Path

import numpy as np
import pytest

from dataserver_client import BadRecordError, DataServerError, LimitError, Loader
from support.daemon import eventually, is_running
from support.faults import children

pytestmark = pytest.mark.slow


class Calling:
    def __init__(self, call, length=8):
        self.call, self.length = call, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.call(index)


@pytest.mark.parametrize("victims", ["workers", "daemon"])
def test_replacements_run_the_code_that_the_loader_was_made_with(project, victims):
    source = "import os\ndef call(index): return {}, os.getppid()"
    with Loader(Calling(project(data=source.format(1)).call, 40), 2, timeout=60) as loader:
        _, (daemon, _) = next(iter(loader))
        project(data=source.format(2222), load=False)
        doomed = children(daemon) if victims == "workers" else [daemon]
        commands = [Path(f"/proc/{pid}/cmdline").read_text() for pid in doomed]
        assert victims == "daemon" or all("dataserver.engine.worker" in x for x in commands)
        for pid in doomed:
            os.kill(pid, signal.SIGKILL)
        assert np.concatenate([values for values, _ in loader]).tolist() == [1] * 40


def test_a_loader_s_workers_are_its_own_and_end_with_it(batches):
    dataset = Calling(lambda index: os.getpid())
    with Loader(dataset, 8, timeout=60) as loader:
        ours, theirs = set(next(iter(loader))), set(batches(dataset, 8)[0])
        assert not ours & theirs
        eventually(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in theirs))
        assert all(map(is_running, ours))


def test_workers_bounds_how_many_run_at_once_over_all_loaders():
    def span(index):
        began = time.monotonic()
        time.sleep(0.01)
        return [began, time.monotonic()]

    loaders = [Loader(Calling(span, 48), 4, workers=2, timeout=60) for _ in range(4)]
    spans = np.concatenate([batch for step in zip(*loaders, strict=True) for batch in step])
    for loader in loaders:
        loader.close()
    begins, ends = spans.T
    assert max(((begins <= at) & (at < ends)).sum() for at in begins) == 2


def test_workers_that_cannot_start_are_an_error(batches, monkeypatch, tmp_path):
    with Loader([0], timeout=60) as keeps_the_daemon:  # An earlier test has killed the module's.
        len(keeps_the_daemon)
        monkeypatch.setenv("PYTHONHOME", str(tmp_path))
        with pytest.raises(DataServerError, match=r"cannot start a worker.*status 1"):
            batches(Calling(int), on_error="skip")


class EndsItsWorker(Calling):
    def __setstate__(self, state):
        os._exit(7)


class EndsEachEpoch(Calling):
    def set_epoch(self, epoch):
        os._exit(7)


@pytest.mark.parametrize("kind", [EndsItsWorker, EndsEachEpoch])
def test_a_crash_outside_the_records_is_not_skipped(batches, kind):
    with pytest.raises(DataServerError, match=r"before they reached its records.*status 7"):
        batches(kind(int), on_error="skip")


def without_descriptors(index):
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    try:
        return os.open(os.devnull, os.O_RDONLY)
    except OSError as error:
        raise ValueError("the record cannot be read") from error


def without_address_space(index):
    resource.setrlimit(resource.RLIMIT_AS, (4 << 30, 4 << 30))
    return np.empty(4 << 30, np.uint8)[0]


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize(
    ("call", "words"), [(without_descriptors, "ulimit -n"), (without_address_space, "ulimit -v")]
)
def test_a_worker_s_shortage_is_not_skipped(batches, call, words, on_error):
    with pytest.raises(LimitError, match=f"a worker ran out of .*{words}"):
        batches(Calling(call), on_error=on_error)


def test_a_record_that_asks_for_more_than_any_machine_has_is_bad(batches):
    with pytest.raises(BadRecordError, match=r"record 2 .*MemoryError"):
        batches(Calling(lambda index: len(bytearray(1 << 60 if index == 2 else 1))))
