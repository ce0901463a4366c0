"""Makes the picture for `inspect --preview`, without overwriting any of the user's data."""

import dataclasses
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dataserver.cli.contact_sheet import Cell, cell_of, draw_sheet
from dataserver.cli.dataset_args import in_order
from dataserver.datasets.base import Dataset
from dataserver.sources.base import Source, evenly_spaced
from dataserver.sources.files import FilesSource
from dataserver_client.errors import BadRecordError, DataServerError, UsageError, unknown_name
from dataserver_client.planning import plan_batches
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms import Normalize

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_SHOWN_RECORDS = 24
_BLOCK = 65_536


def write_sheet(spec: DatasetSpec, dataset: Dataset, out: Path) -> str:
    """Returns what the picture shows."""
    records = evenly_spaced(dataset.length, _SHOWN_RECORDS)
    steps = [
        dataclasses.replace(step, dtype="float32") if isinstance(step, Normalize) else step
        for step in spec.transforms  # NumPy has no bfloat16
    ]
    fields = {field.name: field for field in dataset.schema}
    classes = dataset.facts.get("classes", ())
    cells = []
    # One record a batch, since their sizes may differ.
    spec = dataclasses.replace(spec, transforms=tuple(steps))
    with in_order(spec, 1, records=records, layout="NHWC") as loader:
        batches = iter(loader)
        for record, key in zip(records.tolist(), dataset.keys(records), strict=True):
            title = key if key == str(record) else f"{record}: {key}"
            try:
                cells.append(cell_of(title, _leaves(next(batches), ()), fields, classes))
            except BadRecordError:
                cells.append(Cell(title, [], ["bad record: see --check"]))
    shown = f"{len(records)} of {dataset.length:,} records"
    if steps:
        shown += f" after {', '.join(type(step).__name__ for step in steps)}"
    draw_sheet(shown, cells).save(out)
    return shown


def _leaves(batch: Any, within: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    """The one record's values, each with the names that lead to it."""
    if isinstance(batch, np.ndarray):
        yield within, batch[0] if batch.ndim else batch
    elif isinstance(batch, Mapping) or hasattr(batch, "_asdict"):
        for name, member in (batch if isinstance(batch, Mapping) else batch._asdict()).items():
            yield from _leaves(member, (*within, str(name)))
    elif not isinstance(batch, list | tuple):
        yield within, batch
    elif len(batch) == 1 and not (isinstance(batch[0], np.ndarray) and batch[0].shape[:1] == (1,)):
        yield within, batch[0]
    else:
        for number, member in enumerate(batch):
            yield from _leaves(member, (*within, str(number)))


def write_plan(
    spec: DatasetSpec, dataset: Dataset, out: Path, by: str | None, planning: Mapping[str, Any]
) -> str:
    """Returns what the picture shows. `planning` has arguments of `plan_batches`."""
    from dataserver.cli.plan_picture import draw_plan

    by = _position_field(dataset, by)
    with in_order(spec, _BLOCK, fields=[by], transforms=[]) as loader:
        positions = np.concatenate([np.array(batch[0]) for batch in loader])
    plans = plan_batches(positions, **planning)
    draw_plan(positions, plans, out)
    if out.suffix.lower() != ".png":
        with Image.open(out) as drawn:
            picture = drawn.convert("RGB")
        picture.save(out)
    return f"{len(plans)} stripes of {len(plans[0].ranges)} batches, by {by}"


def _position_field(dataset: Dataset, by: str | None) -> str:
    arrays = {field.name: field.shape for field in dataset.schema if field.kind == "array"}
    if by is not None:
        if by not in arrays:
            raise UsageError(f"--by: {unknown_name('array field', by, arrays)}")
        return by
    likely = [name for name, shape in arrays.items() if shape in ((2,), (3,))]
    if "position" not in arrays and len(likely) != 1:
        raise UsageError(
            "a plan needs positions: name their field with --by. The array fields are: "
            + (", ".join(arrays) or "none")
        )
    return "position" if "position" in arrays else likely[0]


@contextmanager
def picture_file(out: Path, spec: DatasetSpec, sources: Sequence[Source]) -> Iterator[Path]:
    """Yield a temporary file to draw in, and rename it to `out` once it is complete."""
    if out.suffix.lower() not in _SUFFIXES:
        raise UsageError(f"--preview writes {', '.join(_SUFFIXES)} files, not {out}")
    target = Path(os.path.realpath(out.expanduser()))
    draft = target.with_name(f".{secrets.token_hex(4)}{out.suffix}")
    try:
        if _belongs_to_dataset(target, spec, sources):
            raise UsageError(
                f"{out} is inside the dataset, which is never written to; name another"
            )
        if target.exists() and not _is_image(target):
            raise UsageError(f"{out} exists and is not an image; name another file")
        draft.touch(exist_ok=False)
        try:
            yield draft
            draft.replace(target)
        finally:
            draft.unlink(missing_ok=True)
    except OSError as error:
        raise DataServerError(
            f"cannot write {out}: {error.strerror or error}; name another place"
        ) from None


def _belongs_to_dataset(target: Path, spec: DatasetSpec, sources: Sequence[Source]) -> bool:
    places = [Path(source.path) for source in sources] + ([Path(spec.path)] if spec.path else [])
    places += [place.parent for place in places if place.name == "data.mdb"]
    for folder in list(filter(Path.is_dir, places)):
        with os.scandir(folder) as entries:
            places += [Path(entry) for entry in entries if entry.is_symlink()]
    if any(target.is_relative_to(os.path.realpath(place)) for place in places):
        return True
    # A list's images may lie anywhere, so refuse any file that has the name of a listed image.
    name = os.fsencode(target.name)
    return target.exists() and any(
        key.replace(b"\\", b"/").rpartition(b"/")[2] == name
        for source in sources
        if isinstance(source, FilesSource)
        for start in range(0, len(source), _BLOCK)
        for key in source.keys(np.arange(start, min(start + _BLOCK, len(source))))
    )


def _is_image(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=("PNG", "JPEG", "WEBP")).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True
