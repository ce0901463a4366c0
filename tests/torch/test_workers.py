"""The drop-in outlives torch's workers, and never waits for ever."""

import itertools
import multiprocessing
import os
import signal
import time

import numpy as np
import pytest
from torch.utils import data

import torch
from dataserver_client import BadRecordError, DatasetError
from dataserver_client.torch import DataLoader
from support.drop_in import Made, Pinnable, flat, noisy, plain, seeded
from support.scripts import run_script


def kill_a_worker(before=()):
    worker = next(each for each in multiprocessing.active_children() if each not in before)
    worker.kill()
    worker.join(30)


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("in_order", [True, False])
def test_a_killed_worker_loses_nothing(persistent, in_order):
    def make(**arguments):
        return DataLoader(noisy(60), 3, True, generator=seeded(0), **arguments)

    reference, before = make(), multiprocessing.active_children()
    loader = make(num_workers=2, persistent_workers=persistent, in_order=in_order)
    for _ in range(2):
        found = []
        for step, batch in enumerate(loader):
            found.append(plain(batch))
            if step in (2, 19):  # torch's own loader would raise right here, in the step
                kill_a_worker(before)
        expected = list(map(plain, reference))
        assert (
            found == expected if in_order else sorted(map(str, found)) == sorted(map(str, expected))
        )


def test_a_worker_killed_with_half_a_batch_sent():
    dataset = Made(6, lambda at: np.full(1 << 20, at))
    before = multiprocessing.active_children()
    batches = iter(DataLoader(dataset, collate_fn=np.stack, num_workers=1))
    found = [next(batches)]
    assert batches._results._workers._iterator._worker_result_queue._reader.poll(30)
    kill_a_worker(before)
    assert [batch[0, -1] for batch in [*found, *batches]] == list(range(6))


def test_a_batch_that_kills_every_worker_is_named_in_its_turn():
    dataset = Made(10, lambda at: os._exit(3) if at == 5 else at)
    batches = iter(DataLoader(dataset, 2, num_workers=2))
    assert flat(itertools.islice(batches, 2)) == [0, 1, 2, 3]
    with pytest.raises(BadRecordError, match=r"\[4, 5\].*exited with status 3"):
        next(batches)
    assert flat(batches) == [6, 7, 8, 9]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"worker_init_fn": lambda _: os.kill(os.getpid(), signal.SIGKILL)}, "started 8 times"),
        ({"worker_init_fn": lambda _: 1 / 0}, "worker_init_fn raised ZeroDivisionError"),
        ({"collate_fn": lambda _: lambda: None}, "sending a batch to the trainer raised"),
    ],
)
def test_other_failures_are_not_blamed_on_a_record(arguments, message):
    with pytest.raises(DatasetError, match=message):
        list(DataLoader(Made(4), num_workers=1, **arguments))


def test_a_timeout_is_torchs_and_the_pass_can_go_on(tmp_path):
    def wait(index):
        deadline = time.monotonic() + 60
        while not (tmp_path / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return index

    batches = iter(DataLoader(Made(3, wait), num_workers=1, timeout=2))
    with pytest.raises(RuntimeError, match="timed out after 2"):
        next(batches)
    (tmp_path / "go").touch()
    assert flat(batches) == [0, 1, 2]


def test_worker_seeds_differ_by_epoch_rank_and_worker():
    def start(_):
        info = data.get_worker_info()
        info.dataset.seeds = info.seed, torch.initial_seed(), np.random.randint(1 << 30)

    seen = set()
    for rank in range(2):
        dataset = Made(4, lambda _: data.get_worker_info().dataset.seeds)
        sampler = data.DistributedSampler(dataset, 2, rank)
        loader = DataLoader(dataset, None, sampler=sampler, num_workers=2, worker_init_fn=start)
        seen |= {tuple(seeds) for _ in range(2) for seeds in loader}
    assert all(seed == initial for seed, initial, _ in seen)
    assert [len(set(column)) for column in zip(*seen, strict=True)] == [8, 8, 8]


def test_two_passes_can_share_a_loader_with_persistent_workers():
    loader = DataLoader(Made(8), 2, num_workers=1, persistent_workers=True)
    pairs = list(zip(loader, loader, strict=True))
    assert [flat(side) for side in zip(*pairs, strict=True)] == [list(range(8))] * 2


def test_workers_end_with_their_pass_or_loader():
    before = set(multiprocessing.active_children())
    loader = DataLoader(Made(99), num_workers=2)
    next(iter(loader))
    assert set(multiprocessing.active_children()) <= before
    loader = DataLoader(Made(9), num_workers=2, persistent_workers=True)
    list(loader)
    assert len(set(multiprocessing.active_children()) - before) == 2
    del loader
    assert set(multiprocessing.active_children()) <= before


@pytest.mark.parametrize("workers", [0, 1])
def test_batches_are_pinned_where_torch_can(workers, monkeypatch):
    answers = {"is_available": True, "current_accelerator": None, "current_device_index": 0}
    for name, answer in {**answers, "set_device_index": None}.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer, **__: answer)
    loader = DataLoader(Made(4), 2, collate_fn=Pinnable, pin_memory=True, num_workers=workers)
    assert list(loader) == [("pinned", 0, 1), ("pinned", 2, 3)]


@pytest.mark.parametrize("method", ["forkserver", "spawn"])
def test_a_script_with_a_lambda_and_no_guard_works_under_any_default(tmp_path, method):
    script = """
    import multiprocessing, sys
    from dataserver_client.torch import DataLoader

    multiprocessing.set_start_method(sys.argv[1])
    print(*DataLoader(range(4), 2, num_workers=1, collate_fn=lambda rows: sum(rows)))
    """
    assert run_script(tmp_path, script, method) == "1 5\n"
