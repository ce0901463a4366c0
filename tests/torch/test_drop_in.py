"""DataLoader against torch's own, on Python datasets."""

import collections
import inspect
import json
import pickle
import random
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from torch.utils import data

import torch
from dataserver_client import BadRecordError, DatasetError
from dataserver_client.torch import DataLoader
from support.drop_in import Buckets, Made, flat, indices, noisy, plain, seed_all, seeded

Pair = collections.namedtuple("Pair", "left right")


def test_what_it_adds_to_torchs_class_is_pinned():
    added = {name for name in {*dir(DataLoader)} - {*dir(data.DataLoader)} if name[0] != "_"}
    assert {name: [*inspect.signature(getattr(DataLoader, name)).parameters] for name in added} == {
        "state_dict": ["self"],
        "load_state_dict": ["self", "saved"],
        "stats": ["self"],
        "close": ["self"],
    }
    assert {"dataset", "sampler", "transforms", "verdict"} <= DataLoader([0]).stats().keys()


def test_signature_and_attributes_are_torchs():
    added = ["device", "server", "on_error", "max_bad_records", "pixel_cache", "memory"]
    added += ["decode", "decode_memory", "accelerate"]
    torchs = inspect.signature(data.DataLoader).parameters
    assert list(inspect.signature(DataLoader).parameters) == [*torchs, *added]
    arguments = {"num_workers": 2, "pin_memory": True, "persistent_workers": True, "timeout": 60}
    arguments |= {"multiprocessing_context": "spawn", "prefetch_factor": 3, "in_order": False}
    dataset = Made(10)
    ours, theirs = (kind(dataset, 4, **arguments) for kind in (DataLoader, data.DataLoader))
    for name in {name for name in vars(theirs) if name[0] != "_"} - {"sampler", "batch_sampler"}:
        assert getattr(ours, name) == getattr(theirs, name)
    assert isinstance(ours.sampler, data.SequentialSampler) and len(iter(ours)) == 3
    assert sorted(flat(ours)) == list(range(10))  # in_order is False
    ours.close()
    assert sorted(flat(ours)) == list(range(10))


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


def test_draws_are_pinned():
    dice = Made(8, lambda _: random.randrange(1000))
    for sampler, draws in ((None, [696, 675, 752, 501]), ([3, 1], [393, 206])):
        loader = DataLoader(dice, 4, sampler=sampler, generator=seeded(1))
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


def test_other_samplers_run_only_in_their_turn():
    loader, reference = DataLoader(Made(30), batch_sampler=(sampler := Buckets())), Buckets()
    for epoch in (1, 2, 2, 7):
        batches = iter(loader)
        sampler.set_epoch(epoch)
        reference.set_epoch(epoch)
        assert indices(batches) == list(reference)
    assert sampler.iterated == [1, 2, 2, 7] and loader.stats()["sampler"]["route"] == "python"
    assert indices(DataLoader(Made(9), 2, sampler=[8, -1, 0])) == [[8, -1], [0]]
    assert list(DataLoader(Made(9), 2, sampler=[])) == list(DataLoader([])) == []
    with pytest.raises(BadRecordError, match="record 9 of list: IndexError"):
        list(DataLoader(list(range(9)), 1, sampler=[1, 9]))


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


def test_an_iterable_dataset_is_left_to_torch():
    loader = DataLoader(Stream(), 2, num_workers=1)
    assert indices(loader) == [[0, 1], [2, 3], [4]]
    assert loader.stats()["dataset"]["route"] == "torch"
    with pytest.warns(UserWarning, match="no position"):
        loader.load_state_dict({"version": 1, "route": "torch"})  # as the first release saved it


@pytest.mark.parametrize("workers", [0, 1])
def test_errors_are_ours_and_the_datasets_own(workers):
    class LocalError(KeyError):
        pass

    def fail(_):
        raise LocalError("no such thing")

    dataset = data.Subset(Made(9, fail), [7])
    with pytest.raises(KeyError, match=r"^record 0 of Subset: LocalError") as caught:
        list(DataLoader(dataset, num_workers=workers))
    assert isinstance(caught.value, BadRecordError)
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)
    with pytest.raises(BadRecordError, match="StopIteration"):  # it must not end the epoch
        list(DataLoader(Made(2, lambda _: next(iter(()))), num_workers=workers))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_samplers_error_comes_in_its_turn(workers):
    def broken():
        yield from (0, 1, 2)
        raise OSError("the list is gone")

    batches = iter(DataLoader(Made(9), sampler=broken(), num_workers=workers))
    assert flat(next(batches) for _ in range(3)) == [0, 1, 2]
    with pytest.raises(OSError, match="gone"):
        next(batches)


@pytest.mark.parametrize("spare_normal", [False, True])
def test_seeding_a_batch_leaves_the_trainers_generators_alone(spare_normal):
    def draws(loader):
        seed_all(3)
        for _ in range(2 + spare_normal):
            np.random.randn(), random.gauss(0, 1)
        return [(np.random.randn(), random.gauss(0, 1), torch.rand(()).item()) for _ in loader]

    dataset = Made(5, lambda _: (np.random.randn(), random.gauss(0, 1), torch.randn(())))
    assert draws(DataLoader(dataset, generator=seeded(0))) == draws(range(5))


def draws_of(loader):
    return torch.cat([batch[1] for batch in loader]).tolist()


@pytest.mark.parametrize(
    "sampler", [lambda: None, lambda: range(6), lambda: data.DistributedSampler(range(6), 1, 0)]
)
def test_no_two_passes_loaders_or_ranks_draw_alike(sampler, monkeypatch):
    torch.manual_seed(0)
    loaders = [DataLoader(noisy(6), 2, sampler=sampler()) for _ in "ab"]
    found = [draw for loader in loaders * 3 for draw in draws_of(loader)]
    found += [next(iter(loaders[0]))[1][0].item() for _ in range(3)]
    monkeypatch.setenv("WORLD_SIZE", "2")
    for rank in (0, 1) if not hasattr(sampler(), "rank") else ():
        monkeypatch.setenv("RANK", str(rank))
        found += draws_of(DataLoader(noisy(6), 2, sampler=sampler(), generator=seeded(1)))
    assert len(set(found)) == len(found)


@pytest.mark.parametrize("own", [False, True])
@pytest.mark.parametrize("passed", [False, True])
def test_restoring_a_generator_restores_the_pass(own, passed):
    generator = seeded(1) if own else torch.default_generator
    sampler = data.RandomSampler(range(20), generator=generator if own else None)
    order = {"sampler": sampler} if passed else {"shuffle": True}
    loader = DataLoader(noisy(20), 4, generator=generator if own else None, **order)
    first, state, second = plain(list(loader)), generator.get_state(), plain(list(loader))
    generator.set_state(state)
    assert first != second == plain(list(loader)) != plain(list(loader))


def test_albumentations_is_seeded_and_left_as_it_was(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as A

    crop, pixels = A.Compose([A.RandomCrop(1, 1)]), np.arange(900.0, dtype="f4").reshape(30, 30)
    dataset = Made(8, lambda _: crop(image=pixels)["image"].item())
    loaders = [DataLoader(dataset, 2, num_workers=n, generator=seeded(0)) for n in (0, 2)]
    passes = [[flat(loader), flat(loader)] for loader in loaders]
    assert passes[0] == passes[1] and passes[0][0] != passes[0][1]
    assert "py_random" not in vars(A.BaseCompose) and crop(image=pixels)["image"].size == 1


def test_albumentations_pipelines_with_one_seed_stay_in_step(monkeypatch):
    monkeypatch.setenv("NO_ALBUMENTATIONS_UPDATE", "1")
    import albumentations as A

    crops = [A.Compose([A.RandomCrop(1, 1)], seed=7) for _ in "ab"]
    pixels = np.arange(900.0, dtype="f4").reshape(30, 30)
    dataset = Made(8, lambda _: [crop(image=pixels)["image"].item() for crop in crops])
    first, second = map(torch.cat, zip(*DataLoader(dataset, 4), strict=True))
    assert torch.equal(first, second) and len(first.unique()) > 4


def test_a_new_seed_counts_even_after_other_draws():
    def trial(seed, loader):
        torch.manual_seed(seed)
        torch.rand(9)  # such as a model's weights
        loader.sampler.set_epoch(0)
        return plain(list(loader))

    kept = DataLoader(noisy(12), 4, True)
    assert trial(1, kept) != trial(2, kept) == trial(2, DataLoader(noisy(12), 4, True))


def test_an_epoch_that_is_named_again_keeps_its_order_and_augments_anew():
    loader, passes = DataLoader(noisy(12), 4, True), []
    for epoch in (0, 0, None, 1):
        batches = iter(loader)  # as in Lightning, which names the epoch afterwards
        if epoch is not None:
            loader.sampler.set_epoch(epoch)
        passes.append(list(batches))
    assert flat(passes[0]) == flat(passes[1]) != flat(passes[2]) == flat(passes[3])
    assert len({tuple(draws_of(batches)) for batches in passes}) == 4


def test_set_epoch_reaches_a_batch_samplers_sampler():
    sampler = data.DistributedSampler(range(9), 1, 0)
    loader = DataLoader(Made(9), batch_sampler=data.BatchSampler(sampler, 4, False))
    loader.sampler.set_epoch(3)
    assert sampler.epoch == 3 and flat(loader) == list(sampler)


def test_loaders_that_were_seeded_alike_stay_in_step():
    passes = []
    for _ in "ab":
        torch.manual_seed(1)
        passes.append(iter(DataLoader(noisy(12), 4, True, num_workers=1)))
    assert plain(list(passes[0])) == plain(list(passes[1]))


def test_seeds_that_cannot_be_obeyed_are_reported():
    loader = DataLoader(noisy(2), num_workers=1, worker_init_fn=lambda _: np.random.seed(0))
    list(loader)
    with pytest.warns(UserWarning, match="the same seed in every pass"):
        list(loader)
    loader = DataLoader(noisy(2), num_workers=1, worker_init_fn=int)
    with warnings.catch_warnings(action="error", category=UserWarning):
        list(loader), list(loader)


def test_with_no_workers_an_error_keeps_its_attributes(tmp_path):
    with pytest.raises(FileNotFoundError) as caught:
        list(DataLoader(Made(1, lambda _: (tmp_path / "absent").read_text())))
    assert (caught.value.errno, caught.value.filename) == (2, str(tmp_path / "absent"))
    assert type(caught.value.__cause__) is FileNotFoundError


def test_stats_count_and_name_the_slow_stage():
    loader = DataLoader(Made(20, lambda at: time.sleep(0.002) or at), 4, num_workers=1)
    list(loader)
    stats = json.loads(json.dumps(loader.stats()))
    assert (stats["batches"], stats["records"], stats["skipped"]) == (5, 20, 0)
    assert stats["stages"]["decode"]["busy_s"] >= 0.04 and "Made" in stats["dataset"]["reason"]


def test_threads_that_share_an_iterator_get_each_batch_once():
    batches = iter(DataLoader(Made(40), 2))
    with ThreadPoolExecutor(4) as pool, pytest.warns(UserWarning, match="background thread"):
        shares = pool.map(lambda _: flat(batches), range(4), timeout=60)
        assert sorted(index for share in shares for index in share) == list(range(40))
