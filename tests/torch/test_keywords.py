"""Pinning, and the keywords that the drop-in shares with Loader, on each of its routes."""

import contextlib
import dataclasses
import errno
import os
import shutil
import threading
from types import SimpleNamespace

import pytest
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import torch
from dataserver_client import BadRecordError, DeviceError, UsageError
from dataserver_client.connection.control import ask
from dataserver_client.connection.embedded import job_endpoint
from dataserver_client.connection.server_pool import ServerPool
from dataserver_client.protocol.messages import Status
from dataserver_client.targets import EmbeddedTarget
from dataserver_client.torch import DataLoader
from support.daemon import Daemon
from support.drop_in import Drawing, Made, flat, indices, numbered_folder

pytestmark = pytest.mark.usefixtures("running_daemon")

# Batches of these are large enough to be views of a slot.
STEPS = v1.Compose([v1.Resize((48, 48), v1.InterpolationMode.NEAREST), v1.ToTensor()])


@pytest.fixture
def folder(tmp_path):
    return ImageFolder(numbered_folder(tmp_path / "images", 24), STEPS)


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), atol=0, rtol=0)


@pytest.fixture
def pins(monkeypatch):
    """An accelerator as far as pinning goes. Maps each pinned address to the thread that pinned."""
    threads, kept = {}, []

    def pin_memory(tensor):
        kept.append(tensor.clone())
        threads[kept[-1].data_ptr()] = threading.current_thread()
        return kept[-1]

    answers = {"is_available": True, "current_accelerator": None, "current_device_index": 0}
    for name, answer in {**answers, "set_device_index": None}.items():
        monkeypatch.setattr(torch.accelerator, name, lambda *_, answer=answer, **__: answer)
    monkeypatch.setattr(torch.Tensor, "pin_memory", pin_memory)
    count = torch.get_num_threads()
    yield threads
    torch.set_num_threads(count)


@pytest.mark.parametrize(("workers", "factor"), [(0, None), (1, None), (1, 1)])
def test_pinned_batches_are_copies_that_no_reused_slot_changes(folder, pins, workers, factor):
    loader = DataLoader(folder, 2, num_workers=workers, prefetch_factor=factor, pin_memory=True)
    batches = [*loader, *loader]
    assert loader.stats()["dataset"] == {
        "name": "ImageFolder",
        "route": "built-in",
        "batches_in_trainer": 0,
    }
    assert_same(batches, 2 * list(data.DataLoader(folder, 2)))
    threads = {pins[tensor.data_ptr()] for batch in batches for tensor in batch}
    assert (threading.main_thread() in threads) == (workers == 0)
    loader.close()
    assert "dataserver-copy" not in [thread.name for thread in threading.enumerate()]


def test_with_pinning_a_sampler_stays_on_the_trainers_thread(folder, pins):
    threads = set()

    def draw(_):
        for index in [*range(8), 99, *range(8, 20)]:
            threads.add(threading.current_thread())
            yield index

    batches = iter(DataLoader(folder, sampler=Drawing(draw), num_workers=1, pin_memory=True))
    found = [next(batches) for _ in range(8)]
    with pytest.raises(IndexError):
        next(batches)
    assert_same([*found, *batches], data.DataLoader(folder, sampler=range(20)))
    assert threads == {threading.main_thread()}


def test_without_an_accelerator_it_warns_as_torch_does(folder):
    with pytest.warns(UserWarning, match="no accelerator is found"):
        batches = list(DataLoader(folder, 4, num_workers=1, pin_memory=True))
    assert_same(batches, data.DataLoader(folder, 4))


@pytest.fixture
def cuda(monkeypatch, pins):
    """Two GPUs. A copy holds garbage until a stream waits for the event that follows it."""
    state = SimpleNamespace(stream=None, copies={}, recorded={}, unpinned=0)

    class Stream:
        def __init__(self, device):
            self.work = []

        def record_event(self):
            work, self.work = self.work, []
            return work

        def wait_event(self, work):
            for target, source in work:
                target.copy_(source)

    local, current, plain_to = threading.local(), Stream(None), torch.Tensor.to

    @contextlib.contextmanager
    def stream(chosen):
        local.stream = chosen
        yield
        del local.stream

    def to(tensor, *arguments, **keywords):
        if not (arguments and getattr(arguments[0], "type", None) == "cuda"):
            return plain_to(tensor, *arguments, **keywords)
        state.unpinned += tensor.data_ptr() not in pins or not keywords["non_blocking"]
        target = torch.full_like(tensor, 77)
        local.stream.work.append((target, tensor))
        state.copies[target.data_ptr()] = target, arguments[0].index
        return target

    replaced = {"Stream": Stream, "stream": stream, "device": contextlib.nullcontext}
    replaced |= {"is_available": lambda: True, "device_count": lambda: 2}
    for name, value in {**replaced, "current_stream": lambda device: current}.items():
        monkeypatch.setattr(torch.cuda, name, value)
    monkeypatch.setattr(torch.Tensor, "to", to)
    monkeypatch.setattr(
        torch.Tensor, "record_stream", lambda x, on: state.recorded.update({x.data_ptr(): on})
    )

    def gpu_of(tensor):
        assert state.recorded[tensor.data_ptr()] is current and not state.unpinned
        return state.copies[tensor.data_ptr()][1]

    return gpu_of


class Stream(data.IterableDataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __iter__(self):
        return iter(self.dataset)


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("route", ["built-in", "python", "torch"])
def test_a_device_works_on_every_route(folder, cuda, monkeypatch, route, workers):
    monkeypatch.setenv("LOCAL_RANK", "1")
    others = {"python": Made(24, folder.__getitem__), "torch": Stream(folder)}
    loader = DataLoader(others.get(route, folder), 5, num_workers=workers, device="cuda")
    batches = list(loader)
    assert_same(batches, data.DataLoader(folder, 5))
    assert {cuda(tensor) for batch in batches for tensor in batch} == {1}
    assert loader.stats()["dataset"]["route"] == route


def test_a_device_finds_tensors_in_any_structure_or_says_that_it_found_none(cuda):
    @dataclasses.dataclass(frozen=True)
    class Pair:
        values: object
        name: str

        def pin_memory(self):
            return Pair(self.values.pin_memory(), self.name)

    class Graph:
        def to(self, device):
            return str(device)

    def collate(rows):
        return {"pair": Pair(torch.tensor(rows), "n"), "more": (Graph(), [1])}

    (batch,) = DataLoader(Made(2), 2, collate_fn=collate, device="cuda:1")
    assert (batch["pair"].values.tolist(), cuda(batch["pair"].values)) == ([0, 1], 1)
    assert batch["more"] == ("cuda:1", [1])
    with pytest.warns(UserWarning, match="device= has no effect"):
        assert list(DataLoader(Made(2), 2, collate_fn=list, device="cuda:0")) == [[0, 1]]


def test_a_missing_gpu_is_an_error(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(DeviceError, match="needs a GPU"):
        iter(DataLoader(Made(2), device="cuda"))


def flawed(*bad, error=KeyError):
    def make(index):
        if index in bad:
            raise error
        return index

    return make


class Together(Made):
    def __getitems__(self, keys):
        return list(map(self.make, keys))


@pytest.mark.parametrize(("kind", "workers"), [(Made, 0), (Made, 1), (Together, 0)])
def test_bad_records_are_skipped_or_replaced_in_python(kind, workers):
    dataset = kind(9, flawed(1, 3, 4, 5))
    skipping = DataLoader(dataset, 3, num_workers=workers, on_error="skip")
    assert indices(skipping) == [[0, 2], [6, 7, 8]]
    stats = skipping.stats()
    assert (stats["skipped"], stats["records"], skipping.state_dict()["epoch"]) == (4, 5, 1)
    assert [row["record"] for row in stats["bad_records"]] == [1, 3, 4, 5]
    replacing = DataLoader(dataset, 3, num_workers=workers, on_error="replace")
    found = flat(replacing)
    assert found == flat(replacing) and len(found) == 9 and not {1, 3, 4, 5} & set(found)
    assert [found[at] for at in (0, 2, 6, 7, 8)] == [0, 2, 6, 7, 8]
    assert replacing.stats()["replaced"] == 8


def test_a_replacement_never_leaves_the_samplers_split():
    dataset, split = Made(1000, flawed(10)), [10, 20, 30]
    assert set(flat(DataLoader(dataset, 3, sampler=split, on_error="replace"))) == {20, 30}
    with pytest.raises(KeyError, match=r"record 10 .* Every record that was tried in its place"):
        list(DataLoader(dataset, 1, sampler=split, on_error="replace"))


def test_what_on_error_does_not_hide():
    batches = iter(DataLoader(Made(6, flawed(0, 2)), 2, on_error="skip", max_bad_records=1))
    assert next(batches).tolist() == [1]
    with pytest.raises(BadRecordError, match="more than 1 bad records"):
        next(batches)
    assert indices(batches) == [[4, 5]]
    with pytest.raises(OSError, match="disk"):
        list(DataLoader(Made(2, flawed(1, error=OSError(errno.EIO, "disk"))), on_error="skip"))
    sampler = data.DistributedSampler(dataset := Made(4, flawed(2)), 2, 0, shuffle=False)
    with pytest.raises(BadRecordError, match="fewer steps"):
        list(DataLoader(dataset, sampler=sampler, on_error="skip"))


@pytest.mark.parametrize("pin_memory", [False, True])
@pytest.mark.parametrize("on_error", ["skip", "replace"])
def test_the_daemon_route_treats_bad_files_as_python_does(folder, pins, on_error, pin_memory):
    for at in (0, 7, 8, 23):
        os.truncate(folder.samples[at][0], 60)

    def load(dataset, **arguments):
        generator = torch.Generator().manual_seed(0)
        return DataLoader(dataset, 6, generator=generator, on_error=on_error, **arguments)

    loader = load(folder, num_workers=1, pin_memory=pin_memory)
    batches = list(loader)
    assert_same(batches, load(Made(24, folder.__getitem__)))
    assert all((x.data_ptr() in pins) == pin_memory for batch in batches for x in batch)
    stats = loader.stats()
    assert stats["skipped"] + stats["replaced"] == 4 and not stats["dataset"]["batches_in_trainer"]


def test_a_server_serves_the_dataset_that_has_the_same_files(folder, tmp_path):
    copy, other = (shutil.copytree(folder.root, tmp_path / name) for name in ("copy", "other"))
    Image.new("RGB", (14, 12)).save(other / "class0" / "03.bmp")
    with Daemon(f"a={other}", f"b={copy}") as daemon:
        loader = DataLoader(folder, 4, num_workers=1, server=daemon.endpoint)
        assert_same(loader, data.DataLoader(folder, 4))
        assert [client["dataset"] for client in daemon.status()["clients"]] == ["b"]
        assert not loader.stats()["dataset"]["batches_in_trainer"]
        Image.new("RGB", (14, 12)).save(folder.samples[5][0])
        with pytest.raises(UsageError, match=r"\(a, b\) holds the same 24 .*serve NAME="):
            list(DataLoader(folder, 4, server=daemon.endpoint))


def test_memory_and_pixel_cache_reach_the_daemon(folder, monkeypatch):
    members, connect = [], EmbeddedTarget.connect
    monkeypatch.setattr(EmbeddedTarget, "connect", lambda *x: members.append(x[2]) or connect(*x))
    loader = DataLoader(folder, 4, memory="1TB", pixel_cache="2MB")
    list(loader)
    status = ask(job_endpoint(), Status()).status
    assert status["memory"]["budget"] == 10**12 and members[-1].pixel_cache == 2_000_000
    loader.close()


def test_a_setting_that_cannot_apply_says_so():
    with pytest.raises(UsageError, match="not a plain ImageFolder"):
        iter(DataLoader(Made(2), server="local"))
    for name in ("pixel_cache", "memory"):
        with pytest.warns(UserWarning, match=f"{name} has no effect"):
            iter(DataLoader(Stream([1]), **{name: "1GB"}))
    with pytest.warns(UserWarning, match="pixel_cache has no effect with server"):
        DataLoader(Made(2), server="local", pixel_cache=0)
    with pytest.warns(UserWarning, match="max_bad_records has no effect"):
        DataLoader(Made(2), max_bad_records=3)
    with pytest.raises(UsageError, match="IterableDataset"):
        DataLoader(Stream([1]), on_error="skip")
    with pytest.raises(UsageError, match="applies only to an embedded daemon"):
        DataLoader(Made(2), server="local", memory="1GB")
    with pytest.raises(UsageError, match="did you mean 'skip'"):
        DataLoader(Made(2), on_error="skipp")


@pytest.mark.parametrize(
    ("arguments", "depth"),
    [({}, 7), ({"prefetch_factor": 2}, 2), ({"sampler": list(range(24))}, 4)],
)
def test_only_the_default_depth_of_a_known_sampler_follows_advice(
    folder, monkeypatch, arguments, depth
):
    advice = property(lambda pool: 7, lambda pool, value: None)
    monkeypatch.setattr(ServerPool, "advised_depth", advice, raising=False)
    sent, request = [], ServerPool.request
    batches = iter(DataLoader(folder, 1, num_workers=1, **arguments))
    monkeypatch.setattr(ServerPool, "request", lambda *x: (sent.append(x[1]), request(*x)))
    for _ in range(8):
        next(batches)
    assert len(sent) - 8 in ((depth,) if arguments else (depth - 1, depth))


def test_lightning_keeps_the_keywords_when_it_replaces_the_sampler():
    utilities = pytest.importorskip("lightning.pytorch.utilities.data")
    loader = DataLoader(Made(4, flawed(1)), 2, num_workers=1, on_error="skip")
    rebuilt = utilities._update_dataloader(loader, data.SequentialSampler(range(4)))
    assert indices(rebuilt) == [[0], [2, 3]]
    assert type(rebuilt.prefetch_factor) is type(loader.prefetch_factor)
