"""A DataLoader's saved state gives the batches that the unbroken run gave."""

import itertools
import json
import random
import time

import numpy as np
import pytest
from torch.utils import data

import torch
from dataserver_client import BadRecordError, DataChangedError, UsageError
from dataserver_client.torch import DataLoader
from support.drop_in import Buckets, Drawing, Made, flat, noisy, plain, seed_all, seeded

ORDERS = {
    "sequential": lambda: {"batch_size": 8},
    "shuffled": lambda: {"batch_size": 8, "shuffle": True},
    "distributed": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(range(30), 2, 1)},
    "weighted": lambda: {"batch_size": 8, "sampler": data.WeightedRandomSampler(range(30), 30)},
    "random": lambda: {"batch_size": 8, "sampler": data.RandomSampler(range(30))},
    "own generator": lambda: {
        "batch_size": 8,
        "sampler": data.RandomSampler(range(30), True, 70, generator=seeded(4)),
    },
    "random module": lambda: {
        "batch_size": 8,
        "sampler": Drawing(lambda _: random.sample(range(30), 30)),
    },
    "lazy numpy": lambda: {
        "batch_size": 8,
        "sampler": Drawing(lambda _: (np.random.randint(30) for _ in range(30))),
    },
    "numpy generator": lambda: {
        "batch_size": 8,
        "sampler": Drawing(lambda own: own.generator.permutation(30), np.random.default_rng()),
    },
    "buckets": lambda: {"batch_sampler": Buckets()},
}


@pytest.mark.parametrize("names_epochs", [False, True])
@pytest.mark.parametrize("order", ORDERS)
def test_resume_gives_the_same_bytes_from_every_step(order, names_epochs):
    def run(loader, epochs):
        for epoch in epochs:
            for sampler in (loader.sampler, loader.batch_sampler):
                if names_epochs and hasattr(sampler, "set_epoch"):
                    sampler.set_epoch(epoch)
            for batch in loader:
                yield plain(batch), json.dumps(loader.state_dict())

    seed_all(0)
    whole = list(run(DataLoader(noisy(30), **ORDERS[order]()), range(3)))
    first = 0 if names_epochs else len(whole) // 3  # a forgotten set_epoch shows from then on
    for step, (_, text) in list(enumerate(whole))[first:-4]:
        seed_all(step + 1)
        loader = DataLoader(noisy(30), **ORDERS[order]())
        loader.load_state_dict(saved := json.loads(text))
        assert list(run(loader, range(saved["epoch"], 3))) == whole[step + 1 :]


def test_resume_on_other_ranks_and_other_data():
    def loaders(ranks, batch_size, length=101):
        samplers = (data.DistributedSampler(range(length), ranks, rank) for rank in range(ranks))
        return [DataLoader(Made(length), batch_size, sampler=each) for each in samplers]

    before = loaders(3, 7)
    seen = [index for loader in before for index in next(iter(loader)).tolist()]
    for loader in loaders(4, 3):
        loader.load_state_dict(before[0].state_dict())
        seen += flat(loader)
    assert sorted(seen) == list(range(101))
    with pytest.raises(DataChangedError):
        loaders(1, 3, 100)[0].load_state_dict(before[0].state_dict())


def test_a_sampler_that_cannot_repeat_itself_is_reported():
    class Careless:
        def __iter__(self):
            return iter(random.SystemRandom().sample(range(99), 99))

    loader, resumed = (DataLoader(Made(99), 33, sampler=Careless()) for _ in "ab")
    next(iter(loader))
    resumed.load_state_dict(loader.state_dict())
    with pytest.warns(UserWarning, match="has not repeated"):
        assert len(list(resumed)) == 2
    with pytest.raises(UsageError, match="batch_size=33"):
        DataLoader(Made(99), 11, sampler=Careless()).load_state_dict(loader.state_dict())
    with pytest.raises(UsageError, match="on 4 ranks"):
        resumed.load_state_dict({**loader.state_dict(), "drawn": [0, 4, 0]})


@pytest.mark.parametrize("order", [name for name in ORDERS if name != "numpy generator"])
def test_the_number_of_workers_changes_nothing(order):
    def make(workers):
        return DataLoader(noisy(30), num_workers=workers, **ORDERS[order]())

    seed_all(0)
    loader = make(0)
    whole = plain([*loader, *loader])[1]
    seed_all(0)
    loader = make(2)
    found = list(itertools.islice(loader, 2))
    saved = loader.state_dict()
    seed_all(1)
    loader = make(1)
    loader.load_state_dict(saved)
    assert plain([*found, *loader, *loader])[1] == whole


@pytest.mark.parametrize("order", ["shuffled", "random", "weighted"])
def test_a_trainer_that_draws_too_gets_the_same_numbers(order):
    def run(loader, epochs):
        for _ in range(epochs):
            for batch in loader:
                yield plain(batch), torch.rand(()).item()

    torch.manual_seed(0)
    steps = run(loader := DataLoader(noisy(30), **ORDERS[order]()), 3)
    next(steps), next(steps)
    saved, generator = loader.state_dict(), torch.get_rng_state()
    rest = list(steps)
    loader = DataLoader(noisy(30), **ORDERS[order]())
    torch.set_rng_state(generator)
    loader.load_state_dict(saved)
    assert list(run(loader, 3)) == rest


@pytest.mark.parametrize("order", ["shuffled", "distributed", "weighted"])
def test_earlier_batches_are_not_loaded_again(order):
    loader, loaded = DataLoader(Made(30), **ORDERS[order]()), []
    batches = iter(loader)
    next(batches), next(batches)
    resumed = DataLoader(Made(30, lambda at: loaded.append(at) or at), **ORDERS[order]())
    resumed.load_state_dict(loader.state_dict())
    assert flat(resumed) == flat(batches) == loaded


def test_one_ranks_state_serves_ranks_that_seed_torch_differently():
    def rank(number, seed):
        torch.manual_seed(seed)
        return DataLoader(noisy(41), 4, sampler=data.DistributedSampler(range(41), 2, number))

    batches = iter(first := rank(0, 100))
    next(batches)
    rest = plain(list(rank(1, 101))[1:])
    resumed = rank(1, 102)
    resumed.load_state_dict(first.state_dict())
    assert plain(list(resumed)) == rest


def test_a_state_that_cannot_speak_for_another_rank_says_so(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "0")
    torch.manual_seed(0)
    next(iter(loader := DataLoader(Made(30), **ORDERS["weighted"]())))
    saved = loader.state_dict()
    monkeypatch.setenv("RANK", "1")
    before = torch.manual_seed(1).get_state()
    with pytest.warns(UserWarning, match="on each rank"):
        DataLoader(Made(30), **ORDERS["weighted"]()).load_state_dict(saved)
    assert torch.equal(torch.get_rng_state(), before)


def test_batches_that_came_out_of_order_are_not_repeated(tmp_path):
    def wait_at_first(index):
        deadline = time.monotonic() + 60
        while not index and not (tmp_path / "go").exists() and time.monotonic() < deadline:
            time.sleep(0.01)
        return index

    def make(batch_size=2):
        return DataLoader(Made(20, wait_at_first), batch_size, num_workers=2, in_order=False)

    batches = iter(loader := make())
    seen = flat(itertools.islice(batches, 3))
    saved = json.loads(json.dumps(loader.state_dict()))
    (tmp_path / "go").touch()
    (resumed := make()).load_state_dict(saved)
    assert 0 not in seen and sorted(seen + flat(resumed)) == list(range(20))
    with pytest.raises(UsageError, match="batch_size=2"):
        make(3).load_state_dict(saved)


def test_a_dataset_that_fills_itself_in_is_still_the_same_data():
    class Lazy(Made):
        def __init__(self):
            self.length, self.rows = 8, [None] * 8

        def __getitem__(self, index):
            self.rows[index] = index
            return index

    next(iter(loader := DataLoader(Lazy(), 4)))
    (resumed := DataLoader(Lazy(), 4)).load_state_dict(loader.state_dict())
    assert flat(resumed) == [4, 5, 6, 7]


def test_an_array_on_disk_is_not_loaded_for_its_fingerprint():
    class OnDisk:
        shape, dtype, loads = (8, 1 << 30), "float32", 0

        def __array__(self, *_, **__):
            self.loads += 1

    dataset = Made(8)
    dataset.volume = OnDisk()
    next(iter(loader := DataLoader(dataset, 4)))
    loader.load_state_dict(loader.state_dict())
    assert flat(loader) == [4, 5, 6, 7] and not dataset.volume.loads


def test_a_batch_that_failed_is_still_to_come():
    batches = iter(loader := DataLoader(Made(6, lambda at: at + 0 // (at - 3)), 2))
    with pytest.raises(BadRecordError):
        list(batches)
    (mended := DataLoader(Made(6), 2)).load_state_dict(loader.state_dict())
    assert flat(mended) == [2, 3, 4, 5]


def test_a_look_at_one_batch_keeps_the_epoch_and_a_loaded_position():
    loader = DataLoader(Made(30), **ORDERS["distributed"]())
    next(iter(loader))
    batches = iter(loader)
    next(batches), next(batches)
    saved = loader.state_dict()
    (resumed := DataLoader(Made(30), **ORDERS["distributed"]())).load_state_dict(saved)
    next(iter(resumed))
    assert saved["epoch"] == 0 and flat(resumed) == flat(batches)


@pytest.mark.parametrize("order", ["shuffled", "random", "weighted"])
def test_a_look_at_one_batch_after_loading_loses_nothing(order):
    batches = iter(loader := DataLoader(noisy(30), **ORDERS[order]()))
    next(batches)
    next(iter(loader))  # a look in the middle of a pass does not move the position either
    next(batches)
    (resumed := DataLoader(noisy(30), **ORDERS[order]())).load_state_dict(loader.state_dict())
    next(iter(resumed))
    assert plain(list(resumed)) == plain(list(batches))


@pytest.mark.parametrize("order", ["shuffled", "random", "distributed"])
@pytest.mark.parametrize("each_epoch", [False, True])
def test_a_script_may_seed_after_loading_or_for_each_epoch(order, each_epoch):
    def run(loader, epochs):
        for epoch in epochs:
            if each_epoch or (epoch == epochs[0] and order != "random"):
                torch.manual_seed(100 + epoch * each_epoch)
            getattr(loader.sampler, "set_epoch", int)(epoch)
            yield plain(list(loader)), loader.state_dict()

    batches, states = zip(*run(DataLoader(noisy(30), **ORDERS[order]()), range(3)), strict=True)
    torch.manual_seed(7)
    (loader := DataLoader(noisy(30), **ORDERS[order]())).load_state_dict(states[0])
    assert tuple(found for found, _ in run(loader, range(1, 3))) == batches[1:]


def test_saving_does_not_run_a_sampler_ahead():
    class Reacting(list):
        def __iter__(self):
            return (len(seen) for _ in range(len(self)))

    seen, loader = [], DataLoader(Made(9), sampler=Reacting(range(4)))
    for batch in loader:
        saved = loader.state_dict()
        seen.append(batch.item())
    assert seen == [0, 1, 2, 3] and (saved["epoch"], saved["offset"]) == (1, 0)


def test_a_state_of_another_order_is_refused():
    next(iter(loader := DataLoader(Made(30), **ORDERS["distributed"]())))
    saved, other = loader.state_dict(), data.DistributedSampler(range(30), 2, 1, seed=9)
    with pytest.raises(UsageError, match="sampler_seed=0"):
        DataLoader(Made(30), 4, sampler=other).load_state_dict(saved)
    with pytest.raises(UsageError, match="later release"):
        loader.load_state_dict({**saved, "version": 3})
    with pytest.raises(UsageError, match="damaged"):
        loader.load_state_dict({**saved, "generators": "?!"})
