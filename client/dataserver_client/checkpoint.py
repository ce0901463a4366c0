"""The saved form of a loader's position. Every later release must read what this one writes."""

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from dataserver_client.common.checks import check_int
from dataserver_client.common.schema import Indices
from dataserver_client.errors import DataChangedError, UsageError
from dataserver_client.sampling.base import SamplerState

VERSION = 1

_MOST = {"epoch": 1 << 32, "offset": 1 << 60, "carry": 1 << 60}


def digest(records: Indices | range) -> str:
    """Return a digest that depends only on the records and their order, not on their type."""
    if not isinstance(records, range) and len(records):
        step = int(records[1] - records[0]) if len(records) > 1 else 1
        if not step or (np.diff(records) != step).any():
            return hashlib.sha256(records.astype("<i8").tobytes()).hexdigest()[:16]
        records = range(int(records[0]), int(records[-1]) + step, step)
    step = int(records[1] - records[0]) if len(records) > 1 else 1
    return f"{len(records)} from {records[0]} by {step}"


def save(
    state: SamplerState, seed: int, fingerprint: str, order: Mapping[str, Any]
) -> dict[str, Any]:
    """`order` holds whatever else decides which record stands at a position."""
    return {
        "version": VERSION,
        **state._asdict(),
        "seed": seed,
        "fingerprint": fingerprint,
        "order": dict(order),
    }


def read(saved: object, latest: int = VERSION) -> tuple[SamplerState, int]:
    """Check a saved state, and return its position and its seed."""
    names = {"version", "seed", "fingerprint", "order", *SamplerState._fields}
    if isinstance(saved, Mapping) and check_int("version", saved.get("version", 0)) > latest:
        raise UsageError(
            f"this state has version {saved['version']}, which a later release of dataserver "
            "wrote. Upgrade to load it"
        )
    if not isinstance(saved, Mapping) or not names <= saved.keys():
        raise UsageError("this is not a loader's state. Pass what state_dict() returned")
    state = SamplerState(
        *(check_int(f"the state's {name}", saved[name], 0, _MOST[name]) for name in _MOST)
    )
    return state, check_int("the state's seed", saved["seed"], -(1 << 63), (1 << 64) - 1)


def verify(saved: Mapping[str, Any], name: str, fingerprint: str, order: Mapping[str, Any]) -> None:
    if saved["fingerprint"] != fingerprint:
        raise DataChangedError(
            f"the data of {name} has changed since this state was saved, or is other data, so the "
            f"state cannot be replayed. Restore the data, or go on with set_epoch({saved['epoch']})"
        )
    earlier = saved["order"] if isinstance(saved["order"], Mapping) else {}
    for setting in {**order, **earlier}:
        before, value = earlier.get(setting), order.get(setting)
        if before != value:
            raise UsageError(
                f"the state was saved with {setting}={before!r}, but this loader has {value!r}, so "
                "its position would mean other records. Use the same setting, or go on with "
                f"set_epoch({saved['epoch']})"
            )
