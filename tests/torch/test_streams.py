"""A DataLoader over an IterableDataset resumes with the batches of an unbroken run."""

import itertools
import json
import random
import time

import numpy as np
import pytest
from torch.utils import data

import torch
from dataserver_client import DataChangedError, UsageError
from dataserver_client.torch import DataLoader

pytestmark = pytest.mark.filterwarnings("error:.*(skipping|rank).*")

WORKERS = [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}]


def share(count):
    """Workers get unequal shares, so that one ends early."""
    info = data.get_worker_info()
    if info is None:
        return list(range(count))
    return list(range(count // 3) if info.id == 0 else range(count // 3, count))


def noise():
    return random.random() + np.random.rand() + torch.rand(()).item()


class Shuffled(data.IterableDataset):
    def __init__(self, count=21):
        self.count = count

    def __iter__(self):
        order = share(self.count)
        random.shuffle(order)
        return (number + noise() / 4 for number in order)


class Stateful(data.IterableDataset):
    """It counts its epochs, and refuses to read below `floor` again."""

    def __init__(self, floor=0, state_s=0):
        self.offset = self.passes = 0
        self.floor, self.state_s = floor, state_s

    def __iter__(self):
        numbers = share(21)
        while self.offset < len(numbers):
            assert self.offset >= self.floor
            self.offset += 1
            yield numbers[self.offset - 1] + 100 * self.passes + noise() / 4
        self.offset, self.passes = 0, self.passes + 1

    def state_dict(self):
        time.sleep(self.state_s)
        return {"offset": self.offset, "passes": self.passes}

    def load_state_dict(self, state):
        vars(self).update(state)


class StaysAtItsEnd(data.IterableDataset):
    start = reached = 0

    def __iter__(self):
        start, self.start = self.start, 0
        for self.reached, number in enumerate(share(21)[start:], start + 1):
            yield number

    def state_dict(self):
        return {"reached": self.reached}

    def load_state_dict(self, state):
        self.start = state["reached"]


def seed(number):
    random.seed(number), np.random.seed(number), torch.manual_seed(number)


def plain(batch):
    return (batch["n"] if isinstance(batch, dict) else batch).tolist()


def run(loader, epochs, states=None):
    """All batches, with None for the end of a pass. `states` gets a state after each of them."""
    seen = []
    for epoch in epochs:
        if hasattr(loader.dataset, "set_epoch") and epoch is not None:
            loader.dataset.set_epoch(epoch)
        for batch in itertools.chain(map(plain, loader), [None]):
            seen.append(batch)
            if states is not None:
                states.append(json.loads(json.dumps(loader.state_dict())))
    return seen


def assert_resumes(make, epochs=(0, 1), every=3):
    seed(1)
    states = []
    whole = run(make(), epochs, states)
    end = whole.index(None)
    for stop in sorted({*range(0, len(whole) - 1, every), end - 1, end, end + 1}):
        seed(2)
        loader = make()
        loader.load_state_dict(states[stop])
        assert run(loader, epochs[whole[: stop + 1].count(None) :]) == whole[stop + 1 :], stop
    return whole


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("kind", [Shuffled, Stateful, StaysAtItsEnd])
def test_a_stream_gives_torchs_batches_and_resumes_anywhere(kind, workers):
    whole = assert_resumes(lambda: DataLoader(kind(), 3, **workers), every=4 if workers else 1)
    seed(1)
    assert whole == run(data.DataLoader(kind(), 3, **workers), (0, 1))


@pytest.mark.parametrize("settings", [{"batch_size": 4, "drop_last": True}, {"batch_size": None}])
def test_batches_are_formed_as_torch_forms_them(settings):
    settings = {**settings, "collate_fn": torch.tensor}
    whole = assert_resumes(lambda: DataLoader(Stateful(), **settings))
    seed(1)
    assert whole == run(data.DataLoader(Stateful(), **settings), (0, 1))


def state_after(loader, count):
    batches = iter(loader)
    for _ in range(count):
        next(batches)
    return loader.state_dict(), [plain(batch) for batch in batches]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_datasets_own_state_spares_the_skipping_also_in_a_second_resume(workers):
    state, rest = state_after(DataLoader(Stateful(), 2, num_workers=workers), 4)
    loader = DataLoader(Stateful(floor=4), 2, num_workers=workers)
    loader.load_state_dict(state)
    again, later = state_after(loader, 1)
    assert later == rest[1:]
    loader = DataLoader(Stateful(floor=4), 2, num_workers=workers)
    loader.load_state_dict(again)
    assert plain(next(iter(loader))) == rest[1]  # a look at one batch keeps the position
    loader.load_state_dict(again)
    assert [plain(batch) for batch in loader] == rest[1:]


def test_a_slow_state_is_taken_less_often_and_the_rest_is_skipped(monkeypatch):
    monkeypatch.setattr("dataserver_client.torch.stream_reader._STATES_S", 0)
    state, rest = state_after(DataLoader(Stateful(state_s=0.2), 2, num_workers=2), 7)
    assert any(0 < x["restart"] < x["batches"] for x in state["stream"]["readers"])
    loader = DataLoader(Stateful(floor=2), 2, num_workers=2)
    loader.load_state_dict(state)
    assert [plain(batch) for batch in loader] == rest


@pytest.mark.parametrize("workers", WORKERS)
@pytest.mark.parametrize("shuffles", [False, True])
@pytest.mark.parametrize("epochs", [(0, 1), (None, None)])
def test_hugging_face_streams_resume(workers, shuffles, epochs):
    datasets = pytest.importorskip("datasets")

    def make():
        stream = datasets.Dataset.from_dict({"n": range(22)}).to_iterable_dataset(num_shards=4)
        stream = stream.shuffle(seed=3, buffer_size=6) if shuffles else stream
        return DataLoader(stream.with_format("torch"), 3, **workers)

    whole = assert_resumes(make, epochs, every=11)
    assert sorted(n for batch in whole[: whole.index(None)] for n in batch) == list(range(22))
    state, _ = state_after(make(), 4)
    assert all((x["restart"] == 0) == shuffles for x in state["stream"]["readers"])


def test_another_epoch_begins_at_its_start():
    class Named(data.IterableDataset):
        epoch = 0

        def set_epoch(self, epoch):
            self.epoch = epoch

        def __iter__(self):
            return iter(range(10 * self.epoch, 10 * self.epoch + 4))

    loader = DataLoader(Named(), 2)
    loader.dataset.set_epoch(3)
    state, _ = state_after(loader, 1)
    for epoch, expected in [(None, [[32, 33], None]), (4, [[40, 41], [42, 43], None])]:
        loader = DataLoader(Named(), 2)
        loader.load_state_dict(state)
        assert run(loader, [epoch]) == expected


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_that_cannot_be_replayed_says_so(workers):
    class Unseeded(data.IterableDataset):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(1000)[:20])

    state, _ = state_after(DataLoader(Unseeded(), 5, num_workers=workers), 2)
    loader = DataLoader(Unseeded(), 5, num_workers=workers)
    loader.load_state_dict(state)
    with pytest.warns(UserWarning, match="may repeat and miss"):
        assert len(list(loader)) == 2
    state, _ = state_after(DataLoader(Shuffled(60), 2, num_workers=workers), 8)
    loader = DataLoader(Shuffled(9), 2, num_workers=workers)
    loader.load_state_dict(state)
    with pytest.raises(DataChangedError, match="ends before"):
        list(loader)


def test_a_state_that_does_not_fit_is_refused():
    state, _ = state_after(DataLoader(Shuffled(), 2), 2)
    for loader, error, words in [
        (DataLoader(Shuffled(), 2, num_workers=1), UsageError, "num_workers=0"),
        (DataLoader(Shuffled(), 3), UsageError, "batch_size=2"),
        (DataLoader(Stateful(), 2), DataChangedError, "over a Shuffled"),
        (DataLoader(range(9), 2), UsageError, "not a loader's state"),
    ]:
        with pytest.raises(error, match=words):
            loader.load_state_dict(state)
    loader = DataLoader(Shuffled(), 2)
    with pytest.raises(UsageError, match="IterableDataset"):
        loader.load_state_dict(DataLoader(range(9), 2).state_dict())
    with pytest.raises(UsageError, match="damaged"):
        loader.load_state_dict({**state, "stream": {**state["stream"], "seeding": "x"}})


def test_another_ranks_state_gives_only_its_count():
    state, rest = state_after(DataLoader(StaysAtItsEnd(), 2), 3)
    state["stream"]["rank"], state["stream"]["readers"][0]["states"][0]["reached"] = 1, 15
    loader = DataLoader(StaysAtItsEnd(), 2)
    with pytest.warns(UserWarning, match="rank 1's"):
        loader.load_state_dict(state)
    assert [plain(batch) for batch in loader] == rest


def test_a_batch_that_raised_is_skipped_too():
    def collate(samples):
        if 2 in samples:
            raise ValueError("no twos")
        return torch.tensor(samples)

    class Counting(data.IterableDataset):
        def __iter__(self):
            return iter(range(8))

    loader = DataLoader(Counting(), 2, collate_fn=collate)
    batches = iter(loader)
    next(batches)
    with pytest.raises(ValueError, match="no twos"):
        next(batches)
    assert plain(next(batches)) == [4, 5]
    resumed = DataLoader(Counting(), 2, collate_fn=collate)
    resumed.load_state_dict(loader.state_dict())
    assert [plain(batch) for batch in resumed] == [[6, 7]]


def test_a_worker_init_fn_finds_the_users_dataset():
    def shorten(_):
        data.get_worker_info().dataset.count = 6

    assert len(list(DataLoader(Shuffled(), 1, num_workers=2, worker_init_fn=shorten))) == 6


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("kind", [Shuffled, Stateful])
def test_lightning_loses_no_batch_though_it_reads_ahead(tmp_path, kind, workers):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

        def training_step(self, batch, _):
            self.seen.append(plain(batch))
            return self.weight.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    def fit(step=None):
        seed(step or 0)
        saving = {"filename": "{step}", "every_n_train_steps": 1, "save_top_k": -1}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path / str(step), **saving)
        quiet = dict.fromkeys(("logger", "enable_progress_bar", "enable_model_summary"), False)
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=2, callbacks=[saver], **quiet)
        path = step and tmp_path / f"None/step={step}.ckpt"
        trainer.fit(model := Model(), DataLoader(kind(), 4, num_workers=workers), ckpt_path=path)
        return model.seen

    whole = fit()
    for step in (1, 5, 6, 8):  # A pass has six batches.
        assert fit(step) == whole[step:], step
