"""One rank of the job that test_frameworks.py starts: `frameworks_job.py before|after [CASE ...]`.

The first argument says when install() is called, relative to the libraries' imports. It runs in a
process of its own since install() cannot be undone.
"""

import copy
import itertools
import json
import os
import random
import sys
import warnings
from pathlib import Path

import numpy as np
import pytest
from torch.utils import data

import torch
from dataserver_client.torch import DataLoader, install

if sys.argv[1] == "before":
    install()
    assert not {"timm", "accelerate", "transformers"} & sys.modules.keys()

from accelerate import Accelerator, DataLoaderConfiguration, skip_first_batches
from accelerate.utils import set_seed
from timm.data import FastCollateMixup, ImageDataset, create_loader
from torchvision import datasets, transforms
from transformers import BertConfig, BertForSequenceClassification, Trainer, TrainingArguments

from dataserver_client import DataChangedError

install()
install()

RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
EPOCHS, RECORDS, BATCH, SHAPE = 3, 22, 3, (3, 16, 16)
CASES = []
loaded = []  # the records that this process has read
_folders = (Path(f"checkpoint-{number}") for number in itertools.count())


def case(function):
    CASES.append(function)
    return function


class Noisy(data.Dataset):
    """It draws from all three global generators."""

    def __init__(self, length=RECORDS):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        loaded.append(index)
        return torch.tensor([index, random.random(), np.random.rand(), torch.rand(())])


def gathered(value):
    values = [value] * RANKS
    if RANKS > 1:
        torch.distributed.all_gather_object(values, value)
    return values


def records(batches):
    return [int(row[0]) for batch in batches for row in batch]


def weights(model):
    return torch.cat([each.detach().flatten() for each in model.parameters()]).tolist()


def shuffled(**arguments):
    return lambda: data.DataLoader(Noisy(), BATCH, shuffle=True, **arguments)


def accelerated(make_loader, seed, **settings):
    set_seed(seed + RANK)
    accelerator = Accelerator(cpu=True, dataloader_config=DataLoaderConfiguration(**settings))
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())
    return accelerator, *accelerator.prepare(model, optimizer, make_loader())


def train(make_loader, checkpoints, resumed=None, names_epochs=False, **settings):
    """The loop of Accelerate's examples. A resumed run is seeded otherwise, and must not care."""
    accelerator, model, optimizer, loader = accelerated(make_loader, resumed or 0, **settings)
    assert isinstance(loader.base_dataloader, DataLoader)
    if resumed:
        accelerator.load_state(checkpoints / str(resumed))
    (first, skipped), seen = divmod(resumed or 0, len(loader)), []
    for epoch in range(first, EPOCHS):
        active = loader
        if resumed and epoch == first and not settings.get("use_stateful_dataloader"):
            active = skip_first_batches(loader, skipped)
            assert len(active) == len(loader) - skipped
        if names_epochs:
            active.set_epoch(epoch)
        for batch in active:
            accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()
            seen.append(batch.tolist())
            if not resumed:
                accelerator.save_state(checkpoints / str(len(seen)))
    accelerator.wait_for_everyone()
    return seen, weights(model)


def assert_resumes(make_loader, **settings):
    """From the middle of an epoch, from before its last batch and from its end."""
    checkpoints = next(_folders)
    seen, final = train(make_loader, checkpoints, **settings)
    steps = len(seen) // EPOCHS
    for step in (2, 2 * steps - 1, steps):
        loaded.clear()
        assert train(make_loader, checkpoints, step, **settings) == (seen[step:], final), step
        if not make_loader().num_workers and not settings.get("dispatch_batches"):
            assert loaded == records(seen[step:])
    assert len({row[1] for batch in seen for row in batch}) == len(records(seen))
    return [records(itertools.chain(*gathered(seen[x * steps :][:steps]))) for x in range(EPOCHS)]


@case
def accelerate_resumes_from_its_checkpoints():
    for settings in (
        {},
        {"use_stateful_dataloader": True},
        {"use_seedable_sampler": True, "data_seed": 1 if RANKS > 1 else None},
        {"names_epochs": True},
    ):
        epochs = assert_resumes(shuffled(), **settings)
        assert all(set(epoch) == set(range(RECORDS)) for epoch in epochs), settings
        assert len({tuple(epoch) for epoch in epochs}) == EPOCHS, settings
    assert_resumes(shuffled(num_workers=1, persistent_workers=True))
    for mode in ("dispatch_batches", "split_batches"):
        assert_resumes(lambda: data.DataLoader(Noisy(24), 4, True), **{mode: True})


@case
def accelerate_resumes_any_sampler():
    def own_generator():
        return data.DataLoader(Noisy(), BATCH, True, generator=torch.Generator().manual_seed(3))

    def weighted():
        return DataLoader(Noisy(), BATCH, sampler=data.WeightedRandomSampler(range(22), 22))

    def in_order():
        return data.DataLoader(Noisy(), BATCH)

    assert_resumes(weighted)
    assert_resumes(in_order)
    epochs = assert_resumes(own_generator)
    if RANKS == 1:
        torchs = own_generator()
        assert epochs == [records(torchs) for _ in range(EPOCHS)]


@case
def accelerate_resumes_from_a_seed_and_an_epoch():
    def drop_in():
        return DataLoader(Noisy(), BATCH, shuffle=True)

    for make_loader in (shuffled(), drop_in):
        loader = accelerated(make_loader, 0)[-1]
        epochs = [[batch.tolist() for batch in loader] for _ in range(EPOCHS)]
        for skipped in (2, len(loader)):
            accelerator, *_, loader = accelerated(make_loader, 0)
            torch.rand(5)  # as if the script had restored its generators
            loader.set_epoch(1)
            rest = accelerator.skip_first_batches(loader, skipped)
            assert [batch.tolist() for batch in rest] == epochs[1][skipped:]
            assert [batch.tolist() for batch in loader] == epochs[2]

    set_seed(0)
    whole = [batch.tolist() for batch in drop_in()]
    set_seed(0)
    loaded.clear()
    assert [batch.tolist() for batch in skip_first_batches(drop_in(), 2)] == whole[2:]
    assert loaded == records(whole[2:])


@case
def prepared_loaders_keep_the_drop_ins_promises():
    accelerator = accelerated(shuffled(), 0)[0]
    one, other = accelerator.prepare(*(data.DataLoader(Noisy(), BATCH) for _ in range(2)))
    assert not torch.equal(next(iter(one)), next(iter(other)))
    loader = accelerator.prepare(shuffled()())
    metrics = records(map(accelerator.gather_for_metrics, loader))
    assert sorted(metrics) == list(range(RECORDS)) and loader.stats()["batches"] == len(loader)
    following = records(copy.deepcopy(loader))
    assert records(loader) == following
    assert len({tuple(records([next(iter(loader))])) for _ in range(4)}) == 4
    passes = []
    for _ in range(2):
        set_seed(7)
        passes.append(torch.cat(list(one)))
    assert torch.equal(*passes)

    steps = transforms.Compose([transforms.RandomResizedCrop(8), transforms.ToTensor()])
    folder = datasets.ImageFolder("pictures", steps)
    loader = accelerated(lambda: DataLoader(folder, 2, True, on_error="replace"), 0)[-1]
    batches = iter(loader)
    next(batches)
    state = json.loads(json.dumps(loader.state_dict()))
    rest = list(batches)
    loader.load_state_dict(state)
    torch.testing.assert_close(list(loader), rest, rtol=0, atol=0)
    assert loader.stats()["dataset"]["route"] == "built-in" and loader.on_error == "replace"
    assert accelerator.prepare(DataLoader(folder, accelerate=False)).accelerate is False


@case
def a_checkpoint_skips_nothing_by_itself_and_says_if_it_does_not_fit():
    accelerator, *_, loader = accelerated(shuffled(), 0)
    inside, after, seen = next(_folders), next(_folders), []
    for batch in loader:
        seen.append(batch.tolist())
        if len(seen) == 2:
            accelerator.save_state(inside)
            break
    accelerator.save_state(after)
    following = next(iter(loader)).tolist()
    accelerator.wait_for_everyone()
    for folder, first in ((inside, seen[0]), (after, following)):
        accelerator, *_, loader = accelerated(shuffled(), 1)
        accelerator.load_state(folder)
        assert next(iter(loader)).tolist() == first

    def other_data():
        return data.DataLoader(Noisy(9), BATCH)

    with pytest.warns(UserWarning, match="does not resume exactly.*has changed"):
        accelerated(other_data, 0)[0].load_state(inside)
    with pytest.raises(DataChangedError):
        accelerated(other_data, 0, use_stateful_dataloader=True)[0].load_state(inside)
    sampler = data.SubsetRandomSampler(range(RECORDS))
    if RANKS == 1:
        loader = accelerated(lambda: data.DataLoader(Noisy(), sampler=sampler), 0)[-1]
        with pytest.warns(UserWarning, match="SubsetRandomSampler draws from a global"):
            list(skip_first_batches(loader, 1))


class Sentences(Noisy):
    def __getitem__(self, index):
        loaded.append(range(self.length)[index])  # the Trainer reads on until an IndexError
        words = [index, random.randrange(32), np.random.randint(32), int(torch.randint(32, ()))]
        return {"input_ids": words, "labels": index % 2}


class RecordingTrainer(Trainer):
    def training_step(self, model, inputs, *arguments):
        self.seen.append(inputs["input_ids"].tolist())
        return super().training_step(model, inputs, *arguments)


def fine_tune(folder, checkpoint=None, **settings):
    sizes = {"hidden_size": 4, "intermediate_size": 4, "num_attention_heads": 1}
    model = BertForSequenceClassification(BertConfig(vocab_size=32, num_hidden_layers=1, **sizes))
    arguments = TrainingArguments(
        str(folder),
        per_device_train_batch_size=BATCH,
        num_train_epochs=2,
        save_strategy="no" if checkpoint else "steps",
        save_steps=1,
        eval_strategy="steps",
        eval_steps=1,
        learning_rate=0.01,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        ddp_backend="gloo" if RANKS > 1 else None,
        **settings,
    )
    evaluation = [{"input_ids": [1, 2], "labels": 0}] * 2
    trainer = RecordingTrainer(model, arguments, train_dataset=Sentences(), eval_dataset=evaluation)
    trainer.seen = []
    trainer.train(checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    assert isinstance(trainer.callback_handler.train_dataloader.base_dataloader, DataLoader)
    trainer.accelerator.wait_for_everyone()
    return trainer.seen, weights(model)


@case
def the_trainer_resumes():
    by_length = {"train_sampling_strategy": "group_by_length"}
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    for batches_a_step, settings in ((1, {}), (2, by_length | workers)):
        folder, settings = (
            next(_folders),
            {"gradient_accumulation_steps": batches_a_step} | settings,
        )
        seen, final = fine_tune(folder, **settings)
        steps = len(seen) // 2 // batches_a_step
        for step in (steps, steps + 1):
            loaded.clear()
            rest = seen[step * batches_a_step :]
            assert fine_tune(folder, step, **settings) == (rest, final), (step, settings)
            assert batches_a_step > 1 or loaded == records(rest)


def train_with_timm(make_dataset, checkpoint=None, **settings):
    """Each step's batch, and the checkpoint after it, and the final weights."""
    set_seed(RANK + 5 * bool(checkpoint))
    model = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Conv2d(3, 1, 1))
    settings = {"num_workers": 0, "distributed": RANKS > 1, "re_prob": 0.7} | settings
    loader = create_loader(
        make_dataset(), SHAPE, 2, True, re_mode="pixel", device=torch.device("cpu"), **settings
    )
    assert isinstance(getattr(loader, "loader", loader), DataLoader)
    first, seen, checkpoints = 0, [], []
    if checkpoint:
        state, parameters, generator = checkpoint
        torch.set_rng_state(generator)
        torch.nn.utils.vector_to_parameters(torch.tensor(parameters), model.parameters())
        loader.load_state_dict(json.loads(state))
        first = json.loads(state)["epoch"]
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for epoch in range(first, 2):
        if not settings.get("use_multi_epochs_loader"):
            loader.sampler.set_epoch(epoch)
        if "collate_fn" in settings:
            loader.mixup_enabled = not epoch
        for images, labels in loader:
            model(images).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
            seen.append((images.tolist(), labels.tolist()))
            state = json.dumps(loader.state_dict())
            checkpoints.append((state, weights(model), torch.get_rng_state()))
    stats, is_folder = loader.stats(), isinstance(loader.dataset, datasets.ImageFolder)
    assert stats["batches"] == len(seen)  # so no other batch was loaded
    assert stats["dataset"]["route"] == ("built-in" if is_folder else "python"), stats
    if is_folder or settings["num_workers"]:
        assert {step["route"] for step in stats["transforms"]} == {"built-in"}, stats
    loader.close()
    return seen, checkpoints, weights(model)


@case
def timm_resumes():
    def timms():
        return ImageDataset("pictures")

    def torchvisions():
        return datasets.ImageFolder("pictures")

    for make_dataset, settings in (
        (timms, {"auto_augment": "rand-m9", "num_aug_repeats": 2 * (RANKS > 1)}),
        (timms, {"collate_fn": FastCollateMixup(num_classes=16), "num_workers": 1}),
        (timms, {"use_multi_epochs_loader": True, "use_prefetcher": False}),
        (torchvisions, {"use_multi_epochs_loader": True, "color_jitter": None}),
    ):
        seen, checkpoints, final = train_with_timm(make_dataset, **settings)
        steps = len(seen) // 2
        for step in (1, steps - 1, steps):
            rest, _, resumed = train_with_timm(make_dataset, checkpoints[step - 1], **settings)
            assert (rest, resumed) == (seen[step:], final), (step, settings)
        labels = [[x for _, batch in part for x in batch] for part in (seen[:steps], seen[steps:])]
        assert labels[0] != labels[1]
        if "collate_fn" in settings:
            assert min(map(max, labels[1])) > 0.9 > min(map(max, labels[0]))
        elif not settings.get("num_aug_repeats"):
            assert sorted(itertools.chain(*gathered(labels[0]))) == list(range(16))


@case
def timm_evaluates_as_without_install():
    for dataset in (ImageDataset("pictures"), datasets.ImageFolder("pictures")):
        settings = {"device": torch.device("cpu"), "distributed": RANKS > 1, "num_workers": 0}
        ours = create_loader(dataset, SHAPE, 3, **settings)
        theirs = create_loader.__wrapped__(dataset, SHAPE, 3, **settings)
        assert not isinstance(theirs.loader, DataLoader)
        torch.testing.assert_close(list(ours), list(theirs), rtol=0, atol=0)


Accelerator(cpu=True)  # starts the process group
warnings.filterwarnings("error", ".*(does not resume|has not repeated|global generator|rank \\d's)")
for each in CASES:
    if each.__name__ in sys.argv[2:] or not sys.argv[2:]:
        each()
        print("PASSED", each.__name__, flush=True)
if RANKS > 1:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
