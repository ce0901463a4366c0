"""DataLoader against torch's own, on Python datasets."""

import collections
import inspect
import json
import os
import pickle
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils import data

import torch
from dataserver_client import BadRecordError, DataChangedError, DatasetError, UsageError
from dataserver_client.torch import DataLoader

pytestmark = pytest.mark.usefixtures("running_daemon")

Pair = collections.namedtuple("Pair", "left right")


class Made(data.Dataset):
    def __init__(self, length, make=int):
        self.length, self.make = length, make

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.make(index)


def noisy(length):
    return Made(length, lambda at: (at, torch.rand(()), random.random(), np.random.rand()))


def plain(value):
    """Comparable, with every type kept."""
    if isinstance(value, torch.Tensor | np.ndarray):
        return type(value), value.dtype, value.shape, value.tolist()
    if isinstance(value, dict):
        return type(value), [(key, plain(member)) for key, member in value.items()]
    if isinstance(value, list | tuple):
        return type(value), [plain(member) for member in value]
    return type(value), value


def indices(batches):
    return [(batch[0] if isinstance(batch, list) else batch).tolist() for batch in batches]


def flat(batches):
    return [index for batch in indices(batches) for index in batch]


def test_signature_and_attributes_are_torchs():
    assert list(inspect.signature(DataLoader).parameters) == list(
        inspect.signature(data.DataLoader).parameters
    )
    arguments = {"num_workers": 2, "pin_memory": True, "persistent_workers": True, "timeout": 60}
    arguments |= {"multiprocessing_context": "spawn", "prefetch_factor": 3, "in_order": False}
    dataset = Made(10)
    ours, theirs = (kind(dataset, 4, **arguments) for kind in (DataLoader, data.DataLoader))
    for name in {name for name in vars(theirs) if name[0] != "_"} - {"sampler", "batch_sampler"}:
        assert getattr(ours, name) == getattr(theirs, name)
    assert isinstance(ours.sampler, data.SequentialSampler) and len(iter(ours)) == 3
    assert flat(ours) == list(range(10))
    ours.close()
    assert flat(ours) == list(range(10))


SAMPLES = {
    "number": int,
    "text": str,
    "tuple": lambda at: (torch.full((2, 3), at), at / 2, f"n{at}", at % 2 == 0),
    "nested": lambda at: {"a": [at, at + 1], "record": Pair(np.int16(at), {"c": np.ones(2) * at})},
    "large": lambda at: torch.full((3, 64, 64), at, dtype=torch.bfloat16),
}


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("sample", SAMPLES)
def test_batches_are_torchs(sample, batch_size):
    dataset = Made(10, SAMPLES[sample])
    ours = DataLoader(dataset, batch_size)
    assert plain(list(ours)) == plain(list(data.DataLoader(dataset, batch_size)))
    assert ours.stats()["dataset"]["route"] == "python"


@pytest.mark.parametrize(
    "collate",
    [
        lambda samples: samples,
        lambda samples: None,
        lambda samples: (torch.nn.utils.rnn.pad_sequence(samples), np.arange(len(samples))),
    ],
)
def test_collate_fn(collate):
    dataset = Made(10, lambda at: torch.arange(at + 1))
    ours, theirs = (kind(dataset, 4, collate_fn=collate) for kind in (DataLoader, data.DataLoader))
    assert plain(list(ours)) == plain(list(theirs))


def test_getitems_gets_the_whole_batch():
    class Together(Made):
        def __getitems__(self, many):
            return torch.tensor(many) * len(many)

    loader = DataLoader(Together(5), 3, collate_fn=lambda batch: batch)
    assert indices(loader) == [[0, 3, 6], [6, 8]]


def test_workers_are_started_once_and_told_apart():
    def start(number):
        dataset = data.get_worker_info().dataset
        dataset.started = [*getattr(dataset, "started", []), number]

    def sample(_):
        info = data.get_worker_info()
        assert info.dataset.started == [info.id] and info.num_workers == 2
        return os.getpid(), info.seed

    seen = {
        tuple(map(int, x))
        for x in DataLoader(Made(200, sample), num_workers=2, worker_init_fn=start)
    }
    assert len(seen) == len({pid for pid, _ in seen}) == len({seed for _, seed in seen})
    assert flat(DataLoader(Made(2, lambda _: data.get_worker_info() is None))) == [True, True]


@pytest.mark.parametrize("length", [2, 23, 24])
@pytest.mark.parametrize("trims", [False, True])
@pytest.mark.parametrize("drop_last", [False, True])
def test_distributed_padding_is_torchs(length, trims, drop_last):
    dataset = Made(length)
    for rank in range(4):
        sampler = data.DistributedSampler(dataset, 4, rank, shuffle=False, drop_last=trims)
        arguments = {"batch_size": 3, "sampler": sampler, "drop_last": drop_last}
        ours = DataLoader(dataset, **arguments)
        assert indices(ours) == indices(data.DataLoader(dataset, **arguments))
        assert ours.stats()["sampler"]["route"] == "built-in"


def test_distributed_order_follows_the_sampler_alone():
    dataset = noisy(40)
    samplers = [data.DistributedSampler(dataset, 2, rank, seed=3) for rank in range(2)]
    loaders = [DataLoader(dataset, 8, sampler=sampler) for sampler in samplers]
    passes = []
    for epoch in (0, 0, 1, 5, 0):
        for rank, sampler in enumerate(samplers):
            torch.manual_seed(rank)
            sampler.set_epoch(epoch)
        next(iter(loaders[0]))
        first, second = map(list, loaders)
        assert sorted(flat(first) + flat(second)) == list(range(40))
        passes.append(second)
    orders = list(map(flat, passes))
    assert orders[0] == orders[1] == orders[4] != orders[2] != orders[3]
    assert plain(passes[0]) != plain(passes[1])  # augmented anew, as with torch


def test_random_samplers():
    dataset = Made(20)

    def drawn(sampler):
        loader = DataLoader(dataset, batch_sampler=data.BatchSampler(sampler, 7, False))
        first, second = flat(loader), flat(loader)
        assert first != second and loader.stats()["sampler"]["route"] == "built-in"
        return first

    torch.manual_seed(0)
    assert sorted(drawn(data.SubsetRandomSampler(range(3, 20, 2)))) == list(range(3, 20, 2))
    assert len(set(drawn(data.RandomSampler(dataset, num_samples=9)))) == 9
    more = drawn(data.RandomSampler(dataset, num_samples=50))
    assert len(more) == 50 and sorted(more[:20]) == sorted(more[20:40]) == list(range(20))
    replaced = drawn(data.RandomSampler(dataset, True, 400))
    assert len(replaced) == 400 and set(replaced) == set(range(20)) != set(replaced[:20])


def test_orders_and_draws_are_pinned():
    def order(sampler):
        return flat(DataLoader(Made(8), 8, sampler=sampler))

    seeded = torch.Generator().manual_seed(1)
    assert [
        order(data.DistributedSampler(range(8), 1, 0, seed=1)),
        order(data.RandomSampler(range(8), True, generator=seeded)),
    ] == [[2, 1, 6, 5, 0, 4, 7, 3], [2, 3, 7, 0, 4, 4, 4, 0]]
    dice = Made(8, lambda _: random.randrange(1000))
    for sampler, draws in ((None, [696, 675, 752, 501]), ([3, 1], [393, 206])):
        loader = DataLoader(dice, 4, sampler=sampler, generator=seeded.manual_seed(1))
        assert next(iter(loader)).tolist() == draws


def test_torchs_seed_decides():
    def run(seed, loader=None):
        loader = DataLoader(noisy(30), 8, True) if loader is None else loader
        torch.manual_seed(seed)
        return plain(list(loader)), plain(list(loader))

    first, kept = run(1), DataLoader(noisy(30), 8, True)
    assert first[0] != first[1] and first != run(2, kept)
    assert first == run(1, kept) == run(1, kept)
    before = torch.get_rng_state()
    twins = [
        DataLoader(noisy(30), 8, True, generator=torch.Generator().manual_seed(4)) for _ in "ab"
    ]
    twins[1].sampler.set_epoch(1)
    assert plain([list(twins[0]), list(twins[0])][1]) == plain(list(twins[1]))
    assert torch.equal(before, torch.get_rng_state())


class Buckets:
    """It has no length, and its order depends on the epoch at the time it is iterated."""

    def __init__(self):
        self.epoch, self.iterated = 0, []

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __iter__(self):
        self.iterated.append(self.epoch)
        order = random.Random(self.epoch).sample(range(30), 30)
        return iter([order[:2], order[2:9], order[9:10], order[10:22], order[22:]])


def test_other_samplers_run_only_in_their_turn():
    loader, reference = DataLoader(Made(30), batch_sampler=(sampler := Buckets())), Buckets()
    for epoch in (1, 2, 2, 7):
        batches = iter(loader)
        sampler.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert indices(batches) == list(reference)
    assert sampler.iterated == [1, 2, 2, 7] and loader.stats()["sampler"]["route"] == "python"
    assert indices(DataLoader(Made(9), 2, sampler=[8, -1, 0])) == [[8, 8], [0]]
    assert list(DataLoader(Made(9), 2, sampler=[])) == list(DataLoader([])) == []
    with pytest.raises(UsageError, match="0 to 8"):
        list(DataLoader(Made(9), 1, sampler=[1, 9]))


ORDERS = {
    "sequential": lambda: {"batch_size": 8},
    "shuffled": lambda: {"batch_size": 8, "shuffle": True},
    "distributed": lambda: {"batch_size": 4, "sampler": data.DistributedSampler(range(30), 2, 1)},
    "weighted": lambda: {"batch_size": 8, "sampler": data.WeightedRandomSampler(range(30), 30)},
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

    torch.manual_seed(0)
    whole = list(run(DataLoader(noisy(30), **ORDERS[order]()), range(3)))
    first = 0 if names_epochs else len(whole) // 3  # a forgotten set_epoch shows from then on
    for step, (_, text) in list(enumerate(whole))[first:-4]:
        torch.manual_seed(step + 1)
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


def test_changes_between_passes_reach_the_workers():
    class Staged(Made):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __getitem__(self, index):
            return self.make(index) + 100 * self.epoch

    dataset = Staged(3)
    loader = DataLoader(data.Subset(dataset, [0, 2]), 3)
    assert flat(loader) == flat(loader) == [0, 2]
    dataset.set_epoch(7)
    assert flat(loader) == [700, 702]
    dataset.make = abs
    loader.dataset.indices.append(1)
    assert flat(loader) == [700, 702, 701] and loader.state_dict()["epoch"] == 4


def test_a_used_loader_can_be_pickled():
    loader = DataLoader(list(range(9)), 4, True)
    list(loader)
    assert flat(pickle.loads(pickle.dumps(loader))) == flat(loader)


def test_an_error_names_its_record_and_the_pass_goes_on():
    for sampler in (None, list(range(6))):
        batches = iter(DataLoader(Made(6, lambda at: at + 0 // (at - 3)), 2, sampler=sampler))
        next(batches)
        with pytest.raises(BadRecordError, match=r"(?s)record 3 .*ZeroDivisionError.*<lambda>"):
            next(batches)
        assert indices(batches) == [[4, 5]]
    with pytest.raises(DatasetError, match="collate_fn raised RuntimeError"):
        list(DataLoader(Made(4, torch.ones), 4))


class Stream(data.IterableDataset):
    def __iter__(self):
        return iter(range(5))


class Unsized:
    def __getitem__(self, index):
        return index


def on_a_device():
    dataset = Made(5)
    dataset.table = torch.ones(5, device="meta")
    return {"dataset": dataset}


def unpicklable():
    dataset = Made(5)
    dataset.rows = (row for row in ())
    return {"dataset": dataset, "batch_size": 2}


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (lambda: {"dataset": Stream(), "batch_size": 2}, "IterableDataset"),
        (unpicklable, "cannot be sent"),
        (lambda: {"dataset": Unsized(), "sampler": [4, 2]}, "no length"),
        (on_a_device, "on a device"),
        (lambda: {"dataset": Made(5, sum), "sampler": iter([(1, 2), (3, 4)])}, "record numbers"),
        (lambda: {"dataset": np.arange(5), "sampler": [[1, 2]], "batch_size": None}, "numbers"),
    ],
)
def test_torch_does_what_the_daemon_cannot(arguments, reason):
    loader = DataLoader(**arguments())
    assert indices(loader) == indices(data.DataLoader(**arguments()))
    assert loader.stats()["dataset"]["route"] == "torch"
    assert reason in loader.stats()["dataset"]["reason"]
    with pytest.warns(UserWarning, match="no position"):
        loader.load_state_dict(loader.state_dict())


def test_threads_that_share_an_iterator_get_each_batch_once():
    batches = iter(DataLoader(Made(40), 2))
    with ThreadPoolExecutor(4) as pool:
        shares = pool.map(lambda _: flat(batches), range(4), timeout=60)
        assert sorted(index for share in shares for index in share) == list(range(40))
