"""Makes Accelerate prepare the drop-in, skip batches with it, and keep its state in checkpoints."""

import inspect
from typing import Any

from accelerate import checkpointing, data_loader
from torch.utils import data

from dataserver_client.common.checks import check_int
from dataserver_client.torch.dataloader import DataLoader
from dataserver_client.torch.frameworks.checkpoints import drop_in_of, load_loaders, save_loaders
from dataserver_client.torch.frameworks.prepared import PreparedLoader, only_shuffles
from dataserver_client.torch.frameworks.skipping import RemainderLoader
from dataserver_client.torch.frameworks.wrapping import wrap

_SKIPPED = "_dataserver_skipped"


def patch() -> None:
    wrappers: dict[tuple[Any, str], Any] = {
        (data_loader, "prepare_data_loader"): _prepare,
        (data_loader, "skip_first_batches"): _skip_first_batches,
        (checkpointing, "save_accelerator_state"): _save_state,
        (checkpointing, "load_accelerator_state"): _load_state,
    }
    for kind in (data_loader.DataLoaderShard, data_loader.DataLoaderDispatcher):
        wrappers |= {
            (kind, "__iter__"): _iterate,
            (kind, "__len__"): _length,
            (kind, "set_epoch"): _set_epoch,
            (kind, "state_dict"): _state_dict,
            (kind, "_update_state_dict"): _update_state_dict,
        }
    wrap(wrappers)


def _prepare(original: Any, dataloader: Any, *given: Any, **named: Any) -> Any:
    is_xla = data_loader.PartialState().distributed_type == "XLA"  # its own loader reads ahead
    if is_xla or isinstance(dataloader.dataset, data.IterableDataset):
        return original(dataloader, *given, **named)
    call = inspect.signature(original).bind(dataloader, *given, **named)
    is_stateful = call.arguments.get("use_stateful_dataloader", False)
    call.arguments["use_stateful_dataloader"] = False  # the drop-in takes the place of torchdata
    shuffles = only_shuffles(dataloader)  # preparing gives the sampler a generator
    adapter = original(*call.args, **call.kwargs)
    adapter.base_dataloader = PreparedLoader(adapter, dataloader, shuffles, is_stateful)
    return adapter


def _skip_first_batches(original: Any, dataloader: Any, num_batches: int = 0) -> Any:
    if drop_in_of(dataloader) is not None:
        # The copy shares the drop-in, so the epochs after it go on from there.
        skipped = vars(dataloader).get(_SKIPPED, 0) + check_int("num_batches", num_batches)
        remainder = object.__new__(type(dataloader))
        vars(remainder).update(vars(dataloader), **{_SKIPPED: skipped})
        return remainder
    theirs = original(dataloader, num_batches)
    if issubclass(type(dataloader), DataLoader) and not dataloader._is_iterable:
        return RemainderLoader(theirs, dataloader, check_int("num_batches", num_batches))
    return theirs


def _iterate(original: Any, adapter: Any) -> Any:
    loader, steps = drop_in_of(adapter), original(adapter)
    return steps if loader is None else loader.run(adapter, steps, vars(adapter).get(_SKIPPED, 0))


def _length(original: Any, adapter: Any) -> Any:
    return max(original(adapter) - vars(adapter).get(_SKIPPED, 0), 0)


def _set_epoch(original: Any, adapter: Any, epoch: int) -> None:
    if (loader := drop_in_of(adapter)) is not None:
        loader.name_epoch(epoch)
    original(adapter, epoch)


def _state_dict(original: Any, adapter: Any) -> Any:
    loader = drop_in_of(adapter)
    return original(adapter) if loader is None else loader.state_dict()


def _update_state_dict(original: Any, adapter: Any) -> None:
    """Accelerate would take a state before every batch. Ours is right whenever it is taken."""
    if drop_in_of(adapter) is None:
        original(adapter)


def _save_state(original: Any, *given: Any, **named: Any) -> Any:
    asked = inspect.signature(original).bind(*given, **named).arguments
    result = original(*given, **named)
    save_loaders(asked["output_dir"], asked["dataloaders"], asked["process_index"])
    return result


def _load_state(original: Any, *given: Any, **named: Any) -> Any:
    asked = inspect.signature(original).bind(*given, **named).arguments
    result = original(*given, **named)
    load_loaders(asked["input_dir"], asked["dataloaders"], asked["process_index"])
    return result
