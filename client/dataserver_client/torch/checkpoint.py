"""The saved form of a DataLoader's position. Every later release must read what this one writes.

Version 2 has the keys of version 1, which is also `Loader`'s, and adds some. The version also says
which order a position counts in, since version 1 replaced the samplers' own orders with ours.
"""

import base64
import json
import warnings
import zlib
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from dataserver_client import checkpoint
from dataserver_client.common.checks import check_int
from dataserver_client.common.schema import Indices
from dataserver_client.errors import UsageError
from dataserver_client.torch import generators
from dataserver_client.torch.progress import ranks_of
from dataserver_client.torch.sampler_pass import Position
from dataserver_client.torch.samplers import (
    SetEpochMixin,
    length_of,
    sampler_of,
    standard_sampler,
)
from dataserver_client.usercode.map_style import summarize
from dataserver_client.usercode.pickles import label_of

VERSION = 2
NO_POSITION = {"version": 1, "route": "torch"}


def fingerprint_of(dataset: Any, version: int = VERSION) -> str:
    try:
        return summarize(dataset, loads_arrays=version == 1).fingerprint
    except Exception:
        # The dataset is keyed, empty or unsized, or its attributes cannot be sampled.
        return f"{label_of(dataset)} of {length_of(dataset)}"


def order_of(loader: Any, records: Indices | None = None) -> dict[str, Any]:
    """The settings that decide which record stands at a position, as version 1 named them."""
    standard = standard_sampler(loader)
    if standard is None:
        batch_size = getattr(loader.batch_sampler, "batch_size", None)
        batch_size = None if batch_size is None else json.loads(json.dumps(batch_size, default=str))
        return {"sampler": type(sampler_of(loader)).__name__, "batch_size": batch_size}
    chosen = standard.indices if records is None else records[standard.indices]
    return {
        "shuffle": standard.shuffle,
        "records": checkpoint.digest(chosen),
        "num_samples": standard.count,
    }


def identity_of(loader: Any) -> dict[str, Any]:
    """The part of a state that stays the same throughout a pass."""
    standard, order = standard_sampler(loader), order_of(loader)
    if standard and standard.shuffle:
        order["own_sampler"] = not isinstance(sampler_of(loader), SetEpochMixin)
        order["sampler_seed"] = standard.seed
    return {"fingerprint": fingerprint_of(loader.dataset), "order": order}


def save(loader: Any, position: Position, used: list[str] | None) -> dict[str, Any]:
    """`used` names the generators that the sampler draws from, if that is known yet."""
    saved: dict[str, Any] = {
        "version": VERSION,
        "epoch": position.epoch,
        "offset": position.offset,
        "carry": 0,
        "seed": position.seed,
        "seed_tag": position.seed_tag,
    }
    optional = {
        "repeat": position.repeat or None,
        "sampler_epoch": position.sampler_epoch,
        "rewinds": position.rewinds or None,
        "version_1_order": position.version_1_order or None,
    }
    saved |= {name: value for name, value in optional.items() if value is not None}
    unordered = loader.num_workers and not getattr(loader, "in_order", True)
    if position.is_mid_pass and (unordered or position.early):
        saved["early"] = list(position.early)
        saved["batch_size"] = getattr(loader.batch_sampler, "batch_size", None)
    now = generators.get_states(_drawn_from(loader, used))
    if now:
        content = json.dumps([position.generators, now, position.ahead]).encode()
        saved["generators"] = base64.b64encode(zlib.compress(content)).decode()
    if now and ranks_of(loader).world_size > 1:
        saved["torch_seed"] = str(torch.initial_seed())
    if now or "early" in saved or standard_sampler(loader) is None:
        saved["drawn"] = [*ranks_of(loader), position.checksum]
    return saved


def read(saved: Any) -> Position:
    state, seed = checkpoint.read(saved, VERSION)
    sampler_epoch = saved.get("sampler_epoch")
    return Position(
        seed,
        state.epoch,
        state.offset,
        check_int("the state's repeat", saved.get("repeat", 0)),
        None if sampler_epoch is None else check_int("the state's sampler_epoch", sampler_epoch),
        check_int("the state's rewinds", saved.get("rewinds", 0)),
        saved["version"] < VERSION or bool(saved.get("version_1_order")),
        check_int("the state's seed_tag", saved.get("seed_tag", 0)),
    )


def verify(
    loader: Any,
    saved: Mapping[str, Any],
    identity: Mapping[str, Any],
    list_folder: Callable[[], tuple[str, Indices] | None],
) -> None:
    """Raise unless the state's position means the same records in this loader."""
    name, fingerprint, order = label_of(loader.dataset), identity["fingerprint"], identity["order"]
    if saved["version"] < VERSION:
        standard, order = standard_sampler(loader), order_of(loader)
        fingerprint = fingerprint_of(loader.dataset, saved["version"])
        if standard and standard.seed not in (None, saved["seed"]):
            raise UsageError(
                f"the state was saved with seed={saved['seed']}, but this loader's sampler has "
                f"{standard.seed}. Give the sampler the same seed"
            )
        # If the daemon served an ImageFolder, version 1 identified it by the folder's records.
        if saved["fingerprint"] != fingerprint and (folder := list_folder()):
            fingerprint, order = folder[0], order_of(loader, folder[1])
    elif fingerprint == saved.get("first_fingerprint"):
        fingerprint = saved["fingerprint"]
    if "files" in saved and "files" in identity:
        checkpoint.verify({**saved, "fingerprint": saved["files"]}, name, identity["files"], order)
    checkpoint.verify(saved, name, fingerprint, order)


def restore(loader: Any, saved: Mapping[str, Any], position: Position) -> Position:
    """Add what the state holds of a pass under way, and restore the sampler's generators."""
    ranks, name = ranks_of(loader), type(sampler_of(loader)).__name__
    try:
        rank, world_size, checksum = saved.get("drawn") or (*ranks, None)
        early = tuple(check_int("the state's early", number) for number in saved.get("early", ()))
        began, now, ahead = _unpacked(saved.get("generators"))
    except (TypeError, ValueError, zlib.error):
        raise UsageError("this state is damaged. Pass what state_dict() returned") from None
    counts_batches = standard_sampler(loader) is None or early
    if position.offset + len(early) and counts_batches and world_size != ranks.world_size:
        raise UsageError(
            f"the state was saved mid-epoch on {world_size} ranks, and {name} cannot resume from "
            f"there on {ranks.world_size}. Use the same number of ranks, or torch's "
            "DistributedSampler with in_order=True, or begin an epoch without the state"
        )
    if early and saved.get("batch_size") != getattr(loader.batch_sampler, "batch_size", None):
        raise UsageError(
            f"the state was saved mid-epoch with in_order=False and batch_size="
            f"{saved.get('batch_size')}. Use that batch size, or begin an epoch without the state"
        )
    if rank != ranks.rank:
        checksum = None
        if now and saved.get("torch_seed") != str(torch.initial_seed()):
            _warn_of_rank(rank, f"{name} draws from generators that may be seeded for each rank")
            now = {}  # restoring them would make all ranks draw alike from now on
        elif "early" in saved:
            _warn_of_rank(rank, "with in_order=False each rank has taken different batches")
    generators.set_states(generators.generators_of(loader), now)
    return replace(position, checksum=checksum, early=early, ahead=ahead, generators=began)


def _unpacked(text: str | None) -> Any:
    return json.loads(zlib.decompress(base64.b64decode(text))) if text else ({}, {}, 0)


def _drawn_from(loader: Any, used: list[str] | None) -> dict[str, Any]:
    candidates, standard = generators.generators_of(loader), standard_sampler(loader)
    if used is not None:
        return {name: candidates[name] for name in used if name in candidates}
    if isinstance(sampler_of(loader), SetEpochMixin) or (
        standard and (standard.seed is not None or not standard.shuffle)
    ):
        return {}
    return candidates  # the sampler has not run yet, so it may draw from any


def _warn_of_rank(rank: int, reason: str) -> None:
    warnings.warn(
        f"this state is rank {rank}'s, and {reason}, so the rest of this epoch may repeat and miss "
        "records here. Save and load a state on each rank",
        stacklevel=4,
    )
