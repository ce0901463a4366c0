"""Workers use their batches' shared memory again, but never while anyone can still see it."""

import collections
import functools
import itertools
import multiprocessing
import os
import signal
import time

import pytest
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import torch
from dataserver_client import Loader
from dataserver_client.torch import DataLoader, batch_buffers
from support.drop_in import Made, numbered_folder

COMPOSE = v1.Compose([v1.ToTensor()])
Pair = collections.namedtuple("Pair", "image index")


def image(index, side=224):
    return COMPOSE(Image.new("RGB", (side, side), (index, 0, 255 - index)))


def numbers(batch):
    return (batch[:, 0].amax((1, 2)) * 255).round().int().tolist()


def loader_of(make=image, **arguments):
    return DataLoader(Made(40, make), 2, num_workers=1, timeout=60, **arguments)


def test_few_buffers_serve_a_pass_and_the_batches_are_torchs():
    loader, addresses = loader_of(persistent_workers=True), set()
    expected = list(data.DataLoader(loader.dataset, 2))
    for length in (5, 20, 20):  # The first pass is left early.
        for batch, wanted in zip(itertools.islice(loader, length + 1), expected, strict=False):
            assert torch.equal(batch, wanted) and batch.untyped_storage().nbytes() == batch.nbytes
            addresses |= set() if batch.is_shared() else {batch.data_ptr()}
            batch.zero_()
    assert 1 <= len(addresses) <= 5


@pytest.mark.parametrize("hold", [lambda x: x, lambda x: x[:], lambda x: x.numpy()])
def test_a_batch_that_is_held_in_any_way_stays_as_it_was(hold):
    loader = loader_of()
    held = [hold(batch) if step % 2 else None for step, batch in enumerate(loader)][1::2]
    del loader
    assert [numbers(torch.as_tensor(x)) for x in held] == [[n, n + 1] for n in range(2, 40, 4)]


@pytest.mark.parametrize("route", ["workers", "daemon", "Loader"])
def test_an_array_outlives_the_move_that_a_queue_makes_of_its_tensor(route, tmp_path):
    folder = ImageFolder(numbered_folder(tmp_path, 120), v1.Compose([v1.Resize((9, 9)), COMPOSE]))
    loader = {
        "workers": lambda: loader_of(lambda at: [image(at)]),
        "daemon": lambda: DataLoader(folder, 2, num_workers=1, prefetch_factor=1, timeout=60),
        "Loader": lambda: Loader(
            tmp_path, 2, transforms=folder.transform, output="torch", workers=1
        ),
    }[route]()
    arrays, copies = [], []
    for images, *_ in loader:
        arrays.append(images.numpy())
        copies.append(images.clone())
        images.share_memory_()
    assert all((x == y.numpy()).all() for x, y in zip(arrays, copies, strict=True))


def test_a_view_that_is_sent_with_its_tensor_stays_a_view():
    def with_red(samples):
        return (batch := data.default_collate(samples)), batch[:, 0]

    for batch, red in loader_of(collate_fn=with_red):
        batch.fill_(7)
        assert (red == 7).all()


def test_a_forked_child_keeps_what_its_parent_drops():
    context, batches = multiprocessing.get_context("fork"), iter(loader_of())
    batch, done = next(itertools.islice(batches, 3, None)), context.Event()
    assert not batch.is_shared()

    def check(batch):
        os._exit(0 if done.wait(60) and (batch.numpy()[0, 0] * 255).round().max() == 6 else 1)

    child = context.Process(target=check, args=(batch,))
    child.start()
    del batch
    assert [numbers(batch)[0] for batch in batches] == list(range(8, 40, 2))
    done.set()
    child.join(60)
    assert child.exitcode == 0


def test_a_child_cannot_hand_back_what_its_parent_holds(monkeypatch):
    class ReceivedDuringFork(dict):
        def __bool__(self):
            return False

    monkeypatch.setattr(batch_buffers, "_held", ReceivedDuringFork())
    batches = iter(loader_of())
    held = [next(itertools.islice(batches, 3, None))]
    child = multiprocessing.get_context("fork").Process(target=held.clear)
    child.start()
    child.join(60)
    assert sum(1 for _ in batches) == 16 and numbers(held[0]) == [6, 7]


def test_other_containers_sizes_and_collate_functions():
    def remembering(samples, earlier=[]):  # noqa: B006
        earlier.append(data.default_collate(samples))
        return {
            "now": earlier[-1],
            "again": earlier[-1],
            "first": earlier[0],
            "row": earlier[-1][1],
        }

    cached = functools.cache(image)
    for make, collate in [
        (lambda at: Pair(image(at), at), None),
        (lambda at: {"a": [image(at), image(at + 1, 230)], "b": image(at, 220 + at // 6)}, None),
        (lambda at: data.default_collate([image(at), image(at + 1)]), None),
        (lambda at: (image(at), image(at + 1))[::-1], None),
        (lambda at: (image(at),) * 2, None),
        (lambda at: image(at)[:, :, 9:], None),
        (lambda at: image(at).transpose(0, 1).reshape(3, 224, 224) if at % 3 else image(at), None),
        (lambda at: [image(at), image(0)][at % 3 // 2], None),
        (lambda at: cached(at % 7), None),
        (image, remembering),
        (image, list),
    ]:
        found = list(loader_of(make, collate_fn=collate))
        expected = list(data.DataLoader(Made(40, make), 2, collate_fn=collate))
        torch.testing.assert_close(found, expected, atol=0, rtol=0)
        assert type(found[-1]) is type(expected[-1])


def test_a_sample_that_the_dataset_keeps_is_not_the_trainers():
    cached = functools.cache(image)
    loader = loader_of(lambda at: cached(at % 8))
    found = [(numbers(batch), batch.zero_())[0] for batch in loader]
    assert found == [[n % 8, n % 8 + 1] for n in range(0, 40, 2)]


class SentLate:
    """It holds up the thread that pickles a worker's batch, while the worker makes the next."""

    def __reduce__(self):
        time.sleep(0.05)
        return int, ()


def test_a_kept_sample_that_changes_later_does_not_change_its_batch(monkeypatch):
    monkeypatch.setitem(data._utils.collate.default_collate_fn_map, SentLate, lambda x, **_: x[0])
    cached = functools.cache(image)

    def make(at):
        return Pair(SentLate(), image(at) if at < 4 else cached(at % 2).add_(1 / 255))

    found = [numbers(x) for _, x in itertools.islice(loader_of(make), 5)]
    assert found == [[0, 1], [2, 3], [1, 2], [2, 3], [3, 4]]


def test_the_pass_goes_on_after_errors_and_a_dead_worker(tmp_path):
    def make(index):
        if index == 21 and not (tmp_path / "died").exists():
            (tmp_path / "died").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return image(index), None if index in range(6, 18) else index

    batches, found = iter(loader_of(make)), []
    for _ in range(20):
        try:
            found.append(numbers(next(batches)[0])[0])
        except TypeError:
            found.append(None)
    assert found == [None if n in range(6, 18) else n for n in range(0, 40, 2)]
