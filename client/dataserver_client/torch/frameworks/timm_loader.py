"""Makes timm's `create_loader` return the drop-in, bare or inside timm's prefetcher."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from typing import Any

import timm.data.loader as timm_loader
from torch.utils import data

import torch
from dataserver_client.common.hashing import PYTHON, key_of
from dataserver_client.torch.frameworks.lookahead import LookaheadLoader
from dataserver_client.torch.frameworks.wrapping import sampling_of, settings_of, wrap
from dataserver_client.torch.samplers import SetEpochMixin, sampler_of
from dataserver_client.torch.seeds import call_seeded


def patch() -> None:
    wrap({(timm_loader, "create_loader"): _create_loader})


def _create_loader(original: Any, *given: Any, **named: Any) -> Any:
    call = inspect.signature(original).bind(*given, **named)
    call.apply_defaults()
    asked = dict(call.arguments)
    if isinstance(asked["dataset"], data.IterableDataset):
        return original(*given, **named)
    is_multi_epochs = asked["use_multi_epochs_loader"]
    if not asked.get("input_size_choices"):  # timm refuses the two together
        call.arguments["use_multi_epochs_loader"] = False
    made = original(*call.args, **call.kwargs)
    theirs = made.loader if asked["use_prefetcher"] else made

    keywords = settings_of(theirs) | sampling_of(theirs)
    if isinstance(keywords.get("sampler"), data.RandomSampler | data.SequentialSampler):
        keywords["shuffle"] = isinstance(keywords.pop("sampler"), data.RandomSampler)
    # These two would keep the daemon from serving an ImageFolder, and change nothing here.
    if asked["worker_seeding"] in ("all", "part"):
        keywords["worker_init_fn"] = None
    is_fast = asked["use_prefetcher"] and theirs.collate_fn is timm_loader.fast_collate
    if is_fast and _gives_plain_pairs(theirs.dataset):
        keywords["collate_fn"] = None
    if is_multi_epochs:
        keywords["persistent_workers"] = theirs.num_workers > 0
    ours = (_MultiEpochsLoader if is_multi_epochs else LookaheadLoader)(theirs.dataset, **keywords)
    return ResumablePrefetchLoader(made, ours) if asked["use_prefetcher"] else ours


def _gives_plain_pairs(dataset: Any) -> bool:
    """Whether each sample is one uint8 image and a class, which any collate_fn just stacks."""
    folder = getattr(sys.modules.get("torchvision.datasets"), "ImageFolder", None)
    return (
        type(dataset) is folder
        and dataset.target_transform is None
        and not isinstance(dataset.transform, tuple)
    )


class _MultiEpochsLoader(LookaheadLoader):
    """As timm's MultiEpochsDataLoader does, it moves its sampler on to the next epoch by itself."""

    def __iter__(self) -> Iterator[Any]:
        return self._then_next_epoch(super().__iter__())

    def _then_next_epoch(self, batches: Iterator[Any]) -> Iterator[Any]:
        sampler = sampler_of(self)
        epoch = None if isinstance(sampler, SetEpochMixin) else getattr(sampler, "epoch", None)
        yield from batches
        if epoch is not None and sampler.epoch == epoch:
            sampler.set_epoch(epoch + 1)


class ResumablePrefetchLoader(timm_loader.PrefetchLoader):  # type: ignore[misc]
    """timm's prefetcher around the drop-in, with the drop-in's state and statistics."""

    def __init__(self, prefetcher: Any, loader: LookaheadLoader) -> None:
        self.__dict__.update(vars(prefetcher), loader=loader)
        if prefetcher.random_erasing is not None:
            self.random_erasing = _SeededErasing(prefetcher.random_erasing, loader)

    def __iter__(self) -> Iterator[Any]:
        batches: Iterator[Any] = self.loader.delivered(super().__iter__())
        return batches

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "mixup_enabled" and value != self.mixup_enabled:
            self.close()  # persistent workers would go on mixing, unlike those of a resumed run
        super().__setattr__(name, value)

    def state_dict(self) -> Any:
        return self.loader.state_dict()

    def load_state_dict(self, saved: Mapping[str, Any]) -> None:
        self.loader.load_state_dict(saved)

    def stats(self) -> Any:
        return self.loader.stats()

    def close(self) -> None:
        self.loader.close()


class _SeededErasing:
    """The prefetcher erases a batch ahead of the trainer, so it cannot share its generators."""

    def __init__(self, erasing: Any, loader: LookaheadLoader) -> None:
        vars(self).update(_erasing=erasing, _progress=loader._progress)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_erasing"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._erasing, name, value)

    def __call__(self, images: Any) -> Any:
        current = self._progress.latest
        seed = key_of(current.seed, PYTHON, current.first_position(current._reached))
        if images.device.type == "cpu":
            return call_seeded(lambda: self._erasing(images), seed, restore=True)
        backend = getattr(torch, images.device.type)
        with torch.random.fork_rng([images.device], device_type=images.device.type):
            with backend.device(images.device):
                backend.manual_seed(seed)
            return call_seeded(lambda: self._erasing(images), seed, restore=True)
