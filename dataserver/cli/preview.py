"""Makes the image for `inspect --preview`, without overwriting any of the user's data."""

import dataclasses
import os
import secrets
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from dataserver.cli.contact_sheet import Cell, Leaf, cell_of, draw_sheet
from dataserver.cli.dataset_args import in_order
from dataserver.datasets.base import Dataset
from dataserver.sources.base import Source, evenly_spaced
from dataserver.sources.files import FilesSource
from dataserver_client.common.schema import COORDINATE_ROLES, Field
from dataserver_client.errors import BadRecordError, DataServerError, UsageError, unknown_name
from dataserver_client.planning import plan_batches
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms import Normalize

_SUFFIXES = (".png", ".jpg", ".jpeg", ".webp")
_SHOWN_RECORDS = 24
_BLOCK = 65_536
_CAPTION_FIELDS = ("text", "caption")


def write_sheet(spec: DatasetSpec, dataset: Dataset, out: Path) -> str:
    """Draw a contact sheet of some records, and return a description of it."""
    records = evenly_spaced(dataset.length, _SHOWN_RECORDS)
    steps = [
        dataclasses.replace(step, dtype="float32") if isinstance(step, Normalize) else step
        for step in spec.transforms  # NumPy has no bfloat16
    ]
    fields = {field.name: field for field in dataset.schema}
    classes = dataset.facts.get("classes", ())
    cells = []
    # Each batch has one record, since the records' sizes may differ.
    spec = dataclasses.replace(spec, transforms=tuple(steps))
    drawn = [field.name for field in dataset.schema if not field.on_request or _is_drawn(field)]
    asked = drawn if any(fields[name].on_request for name in drawn) else None
    with in_order(spec, 1, records=records, layout="NHWC", fields=asked) as loader:
        batches = iter(loader)
        for record, key in zip(records.tolist(), dataset.keys(records), strict=True):
            title = key if key == str(record) else f"{record}: {key}"
            try:
                values = _values(next(batches), (), fields)
                leaves = [_leaf(*each, fields, spec) for each in values]
                cells.append(cell_of(title, leaves, classes))
            except BadRecordError:
                cells.append(Cell(title, [], ["bad record: see --check"]))
    shown = f"{len(records)} of {dataset.length:,} records"
    if steps:
        shown += f" after {', '.join(type(step).__name__ for step in steps)}"
    draw_sheet(shown, cells).save(out)
    return shown


def _is_drawn(field: Field) -> bool:
    """Tell whether a field is worth asking for, although a loader does not get it by default."""
    return field.role in COORDINATE_ROLES or field.kind == "mask" or field.name in _CAPTION_FIELDS


def _leaf(
    names: tuple[str, ...], value: Any, fields: Mapping[str, Field], spec: DatasetSpec
) -> Leaf:
    leaf = Leaf(names, value, fields.get(names[0]) if names else None, None)
    if leaf.field is not None:
        role = leaf.field.role
    else:  # A Python dataset has only its `kinds`, or the keys that torchvision's targets have.
        kinds: dict[str, str] = {**{x: x for x in COORDINATE_ROLES}, **(spec.kinds or {})}
        role = kinds.get(".".join(names[: len(names) - len(leaf.view)])) or kinds.get(leaf.key)
    return leaf._replace(role=role)


def _values(
    batch: Any, within: tuple[str, ...], stored: Container[str]
) -> Iterator[tuple[tuple[str, ...], Any]]:
    """Yield the one record's values, each with the names that lead to it."""
    if isinstance(batch, np.ndarray):
        yield within, batch[0] if batch.ndim else batch
    elif isinstance(batch, Mapping) or hasattr(batch, "_asdict"):
        for name, member in (batch if isinstance(batch, Mapping) else batch._asdict()).items():
            yield from _values(member, (*within, str(name)), stored)
    elif not isinstance(batch, list | tuple):
        yield within, batch
    elif len(batch) == 1 and _is_row(batch[0], bool(within) and within[0] in stored):
        yield within, batch[0]
    else:
        for number, member in enumerate(batch):
            yield from _values(member, (*within, str(number)), stored)


def _is_row(member: Any, is_stored: bool) -> bool:
    """Tell a list's only row from a list's only view or member, which is a batch of one row."""
    if not isinstance(member, np.ndarray):
        return not (is_stored and isinstance(member, list))
    return member.shape[:1] != (1,) or (is_stored and member.ndim < 4)


def write_plan(
    spec: DatasetSpec, dataset: Dataset, out: Path, by: str | None, planning: Mapping[str, Any]
) -> str:
    """Draw a clustering plan, and return a description of it. `planning` goes to `plan_batches`."""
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
            "clustered batches need positions: name their field with --by. The array fields are: "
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
                f"{out} is inside the dataset, which is never written to; name another file"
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
    listed = (source for source in sources if isinstance(source, FilesSource))
    return any(_lists_folder(source, target.parent) for source in listed) or (
        target.exists()
        and any(
            key.replace(b"\\", b"/").rpartition(b"/")[2] == name
            for source in sources
            if isinstance(source, FilesSource)
            for start in range(0, len(source), _BLOCK)
            for key in source.keys(np.arange(start, min(start + _BLOCK, len(source))))
        )
    )


def _lists_folder(source: FilesSource, folder: Path) -> bool:
    """Whether the dataset lists this folder's files, so that a new image would become a record."""
    watched = source.index.strings("watched", np.arange(source.index.count("watched_times")))
    named = (os.fsdecode(path).rstrip("/") for path in watched)
    return any(os.path.realpath(x) == str(folder) for x in named if x.endswith(f"/{folder.name}"))


def _is_image(path: Path) -> bool:
    if not path.is_file():
        return False
    try:
        Image.open(path, formats=("PNG", "JPEG", "WEBP")).close()
    except (OSError, Image.DecompressionBombError):
        return False
    return True
