"""Finds a dataset's bad records, by having the workers decode them all."""

from typing import Any

from dataserver.cli.dataset_args import in_order
from dataserver.datasets.base import Dataset
from dataserver.sources.base import Progress
from dataserver_client.common.schema import PER_BOX
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms import Python

_BATCH_SIZE = 256


def find_bad_records(
    spec: DatasetSpec, dataset: Dataset, workers: int | None, progress: Progress
) -> list[dict[str, Any]]:
    """Return each bad record's number, key and reason, in order."""
    # A transform of the whole sample forces every field to be decoded. This one returns no data.
    # Of the fields that must be asked for, only masks and keypoints can be damaged.
    roles, length = (PER_BOX, "keypoints", "class_mask"), dataset.length
    asked = [field.name for field in dataset.schema if field.on_request and field.role in roles]
    discard = Python(lambda sample: dict.fromkeys(["decoded", *asked], True), input="sample")
    found: list[dict[str, Any]] = []
    start = 0
    while start < length:
        with in_order(
            spec,
            _BATCH_SIZE,
            records=slice(start, None),
            transforms=[discard],
            fields=["record", *asked],
            on_error="skip",
            max_bad_records=length,
            workers=workers,
        ) as loader:
            for step, _ in enumerate(loader, 1):
                progress("checking", min(start + step * _BATCH_SIZE, length), length)
                stats = loader.stats()
                overflowed = stats["skipped"] > len(stats["bad_records"])
                if overflowed:
                    break
        found += stats["bad_records"]
        # A loader lists only so many bad records, so a new loader continues after the last of them.
        start = found[-1]["record"] + 1 if overflowed else length
    return found
