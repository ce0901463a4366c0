"""Describes a dataset, both as plain data and as lines of text."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from typing import Any

import numpy as np

from dataserver.codecs import notes as decoding_notes
from dataserver.codecs.base import Box
from dataserver.datasets.base import Dataset
from dataserver.ops.rows import images_of, sizes_of
from dataserver.sources.base import evenly_spaced, fetch
from dataserver_client.common.checks import byte_text
from dataserver_client.common.paths import title_of
from dataserver_client.common.schema import PER_BOX, SPATIAL_KINDS, Field
from dataserver_client.errors import BadRecordError
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms import to_dict

_SAMPLED_RECORDS = 64
_FIRST_KEYS = 5
_LISTED_ITEMS = 10


def description_of(spec: DatasetSpec, dataset: Dataset) -> dict[str, Any]:
    facts = dict(dataset.facts)
    notes = [*facts.pop("notes", ()), *facts.pop("warnings", ())]
    decoding_notes.pending.clear()
    sizes = _sampled_sizes(dataset)
    notes += sorted(decoding_notes.pending)
    return {
        "path": spec.path and title_of(spec.path),
        "format": dataset.format,
        "records": dataset.length,
        "bytes": facts.pop("bytes", None),
        "fields": [{**asdict(field), "sampled": sizes.get(field.name)} for field in dataset.schema],
        "classes": list(facts.pop("classes", ())),
        "constants": {name: _constant(value) for name, value in dataset.constants.items()},
        "transforms": [to_dict(step, code=False) for step in spec.transforms],
        "defaults": dict(dataset.defaults),
        "facts": facts,
        "first_keys": dataset.keys(np.arange(min(_FIRST_KEYS, dataset.length))),
        "fingerprint": dataset.fingerprint,
        "notes": notes,
    }


def _sampled_sizes(dataset: Dataset) -> dict[str, dict[str, Any]]:
    """Return the range of sampled sizes for each image field that has no shape in the schema."""
    sizes: dict[str, list[Any]] = {
        field.name: []
        for field in dataset.schema
        if field.kind in SPATIAL_KINDS and field.shape is None and not field.on_request
    }
    if not sizes:
        return {}
    reduced = dataset.only(list(sizes))
    decoder = reduced.decoder()
    for records in evenly_spaced(dataset.length, _SAMPLED_RECORDS)[:, None]:
        with contextlib.suppress(BadRecordError):  # --check lists bad records.
            reads = [fetch(read.source, read.entries) for read in reduced.reads(records)]
            columns = decoder(records, reads)
            for name, found in sizes.items():
                found += sizes_of(columns[name]).tolist()
            if not records[0]:  # Decoding one image gives any warnings, such as of dropped bits.
                for name in sizes.keys() - {x.name for x in dataset.schema if x.role == "video"}:
                    images_of(columns[name])[0].pixels(Box(0, 0, 1, 1))
    return {
        name: {
            "records": len(found),
            "width": [min(widths), max(widths)],
            "height": [min(heights), max(heights)],
        }
        for name, found in sizes.items()
        if found
        for widths, heights in [zip(*found, strict=True)]
    }


def _constant(value: Any) -> dict[str, Any]:
    array = np.asarray(value)
    return {"dtype": array.dtype.name, "shape": array.shape, "value": brief(array)}


def brief(array: Any) -> str | None:
    """An array's values as text, if they are few."""
    if array.size > 6:
        return None
    return ", ".join(map(_number_or_text, array.ravel().tolist()))


def _number_or_text(value: object) -> str:
    if isinstance(value, bytes):
        return value.decode("utf-8", "backslashreplace")
    return f"{value:.6g}" if isinstance(value, float | complex) else str(value)


def lines_of(description: Mapping[str, Any]) -> Iterator[str]:
    rows = [(title, text) for title, texts in _sections(description) for text in texts]
    width = max(len(title) for title, _ in rows)
    for number, (title, text) in enumerate(rows):
        repeated = number and rows[number - 1][0] == title
        yield f"{'' if repeated else title:<{width}}  {text}"


def _sections(found: Mapping[str, Any]) -> Iterator[tuple[str, Sequence[str]]]:
    yield "path", [found["path"]] if found["path"] else []
    yield "format", [found["format"]]
    size = f" in {byte_text(found['bytes'])}" if found["bytes"] else ""
    yield "records", [f"{found['records']:,}{size}"]
    yield "fields", [_field(x) for x in found["fields"]] or ["whatever its Python code returns"]
    if found["classes"]:
        yield "classes", [f"{len(found['classes']):,}: {_plain(found['classes'])}"]
    for name, constant in found["constants"].items():
        form = f"{constant['dtype']} {constant['shape']}"
        yield "constants", [f"{name}: {constant['value'] or form}"]
    for step in found["transforms"]:
        arguments = ", ".join(f"{name}={x!r}" for name, x in step.items() if name != "name")
        yield "transforms", [f"{step['name']}({arguments})"]
    yield "defaults", [_plain(found["defaults"])] if found["defaults"] else []
    for name, fact in found["facts"].items():
        yield name, [_plain(fact)]
    yield "first keys", found["first_keys"]
    yield "fingerprint", [found["fingerprint"]]
    yield "notes", found["notes"]


def _field(row: Mapping[str, Any]) -> str:
    field = Field(row["name"], row["kind"], row["dtype"], row["shape"], row["color"])
    words = [field.dtype] if field.kind == "array" else [field.kind, field.dtype]
    if row["role"] == PER_BOX:
        words.append("one for each box")
    elif row["role"]:
        words = [row["role"], field.dtype]
    words += [field.color.upper() if field.color != "gray" else "grey"] if field.color else []
    if audio := row["audio"]:
        rates, channels = (" or ".join(map(str, audio[x])) for x in ("sample_rates", "channels"))
        words += [f"{rates} Hz" if rates else "no sample rate", f"{channels} channel(s)"]
    if sampled := row["sampled"]:
        width, height = (
            " to ".join(map(str, dict.fromkeys(sampled[side]))) for side in ("width", "height")
        )
        words.append(f"width {width}, height {height} (in {sampled['records']} sampled)")
    elif field.shape and field.kind != "array":
        words.append("height {}, width {}, channels {}".format(*field.shape))
    elif field.shape or (field.shape is None and field.kind != "text" and row["role"] != PER_BOX):
        words.append(f"shape {field.shape or 'varies'}")
    asked = " (only if `fields` names it)" if row["on_request"] else ""
    return f"{field.name}: {', '.join(words)}{asked}"


def _plain(value: object) -> str:
    if isinstance(value, Mapping):
        value = [f"{name}: {_plain(member)}" for name, member in value.items()]
    if not isinstance(value, list | tuple):
        return str(value)
    rest = len(value) - _LISTED_ITEMS
    return ", ".join(map(_plain, value[:_LISTED_ITEMS])) + (f" and {rest:,} more" * (rest > 0))
