"""Keeps the states of prepared loaders in another library's checkpoint, in one file per rank."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from dataserver_client.errors import DataChangedError, UsageError
from dataserver_client.torch.frameworks.prepared import PreparedLoader

_FILE = "dataserver_{}.json"
_VERSION = 1


def drop_in_of(adapter: Any) -> PreparedLoader | None:
    inner = getattr(adapter, "base_dataloader", None)
    return inner if isinstance(inner, PreparedLoader) else None


def save_loaders(folder: Any, adapters: Sequence[Any], rank: int) -> None:
    states = [None if x is None else x.state_dict() for x in map(drop_in_of, adapters)]
    if any(states):
        Path(folder, _FILE.format(rank)).write_text(
            json.dumps({"version": _VERSION, "loaders": states})
        )


def load_loaders(folder: Any, adapters: Sequence[Any], rank: int) -> None:
    """Load the states, and only warn of one that does not fit, unless its loader is stateful.

    A checkpoint may serve another purpose, such as training on other data. A stateful loader was
    asked to resume, so it raises.
    """
    files = [Path(folder, _FILE.format(each)) for each in (rank, 0)]
    file = next(filter(Path.exists, files), None)
    states = _read_states(file) if file else []
    for number, loader in enumerate(map(drop_in_of, adapters)):
        if loader is None:
            continue
        if number >= len(states) or not states[number]:
            _warn(folder, number, "it was saved without install(), or without this loader")
            continue
        try:
            loader.load_checkpoint(states[number])
        except (DataChangedError, UsageError) as error:
            if loader.is_stateful:
                raise
            _warn(folder, number, str(error))


def _read_states(file: Path) -> list[Any]:
    try:
        saved = json.loads(file.read_text())
        if isinstance(saved, list):  # The file had no version at first.
            return saved
        if saved["version"] <= _VERSION:
            return list(saved["loaders"])
    except (ValueError, TypeError, KeyError) as error:
        raise UsageError(f"{file} is damaged ({error}). Resume from another checkpoint") from None
    raise UsageError(f"a later release of dataserver wrote {file}. Upgrade to load it")


def _warn(folder: Any, number: int, reason: str) -> None:
    warnings.warn(
        f"loader {number} does not resume exactly from the checkpoint {folder}, so its order and "
        f"augmentations may differ from those of an uninterrupted run: {reason}",
        stacklevel=5,
    )
