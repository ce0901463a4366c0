"""Archives of a folder, with the order, the labels and the fields that the folder would have."""

import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise

import numpy as np

from dataserver.codecs import heif
from dataserver.datasets.base import Dataset
from dataserver.datasets.classes import numbers_of_folders
from dataserver.datasets.context import OpenContext, fingerprint_of
from dataserver.datasets.folder.contents import IGNORED_FOLDERS, FolderContents, printable
from dataserver.datasets.folder.fields import with_further_fields
from dataserver.datasets.folder.records import Extractor, FolderFiles, FolderRecords
from dataserver.datasets.folder.survey import METADATA_NAMES, Survey, survey_of, tables_above
from dataserver.datasets.image_files import ClassLabels
from dataserver.datasets.splits import archives_of_split, choose_split, split_in
from dataserver.sources.base import Read
from dataserver.sources.file_set import FileSet, shared_parts
from dataserver.sources.index import Chunk, Metadata, build_index, load_index
from dataserver.sources.ranges import RangeSource
from dataserver_client.common.schema import Indices
from dataserver_client.errors import BadRecordError, DatasetError
from dataserver_client.spec import DatasetSpec

_VERSION = 3
_NAMES_AT_ONCE = 1 << 16


def member_name(stored: bytes) -> str:
    """Return a member's path in the archived folder, or "" if a folder's index would skip it.

    Names with ".." are left out of the dataset, though no name is ever used as a real path.
    """
    parts = [x for x in os.fsdecode(stored).replace("\\", "/").split("/") if x not in ("", ".")]
    hidden = any(part.startswith(".") or part in IGNORED_FOLDERS for part in parts)
    return "" if hidden else "/".join(parts)


def folders_without(names: Sequence[bytes], files: Sequence[bytes]) -> list[list[str]]:
    """Return the folders in `names` that hold none of `files`, since they may be empty classes.

    In `names`, the entry of a folder ends in a slash.
    """
    filled = {name.replace(b"\\", b"/").rpartition(b"/")[0] for name in files}
    folders = {name.replace(b"\\", b"/").rpartition(b"/")[0] for name in names} - filled
    return [name.split("/") for name in map(member_name, sorted(folders)) if name]


def open_folder_archive(
    format: str,
    source: RangeSource,
    context: OpenContext,
    reads: Callable[[Indices], list[Read]],
    extract: Extractor,
) -> Dataset:
    """The source has a record for each member, whose key is its name in the archive."""
    spec, title = context.spec, str(source.path)

    def names(members: Indices) -> list[str]:
        return [printable(member_name(name)) for name in source.record_keys(members)]

    name = "folder archive", spec.classes, spec.split, heif.reads_heif(), *source.index_name
    members = FolderFiles(source.count, names, reads, extract, name, source.index_stamp)
    if (index := load_index(name, stamp := (_VERSION, source.index_stamp))) is None:
        chunk, facts = _arranged(source, members, context.files, spec)
        index = build_index(name, stamp, lambda: [chunk], lambda _: facts)
    survey: Survey = index.metadata["survey"]

    def members_of(records: Indices) -> Indices:
        return index.take("order", records).astype(np.int64)

    files = replace(
        members,
        count=index.count("order"),
        names=lambda records: [x[len(survey["prefix"]) :] for x in names(members_of(records))],
        reads=lambda records: reads(members_of(records)),
    )
    ends, numbers = np.array(index.whole("ends")), None
    if spec.classes:
        numbers = numbers_of_folders(title, survey["classes"], ends, spec.classes)
    role = survey["role"]
    records = FolderRecords(format, files, role, ClassLabels(ends, numbers), spec.exif_orientation)
    labels = ends.tolist(), None if numbers is None else numbers.tolist()
    settings = {role: role, "label": "label"}, spec.exif_orientation, labels
    records.fingerprint = fingerprint_of(source.fingerprint, "pictures", *settings)
    if split := index.metadata["split"]:
        records.fingerprint = fingerprint_of(records.fingerprint, split)
    # The files were sorted by name, so they stay grouped by shard only if the names are too.
    whole = any(whole for _, whole in source.spans())
    records.spans = tuple((length, whole) for length in index.metadata["runs"])
    classes = list(spec.classes or survey["classes"])
    records.facts = {"bytes": source.stored_bytes, "shards": len(source.shards), "classes": classes}
    return with_further_fields(records, survey, lambda: members, context, title)


def _arranged(
    source: RangeSource, members: FolderFiles, files: FileSet, spec: DatasetSpec
) -> tuple[Chunk, Metadata]:
    names, outside = [], []
    for first in range(0, source.count, _NAMES_AT_ONCE):
        for stored in source.record_keys(
            np.arange(first, min(first + _NAMES_AT_ONCE, source.count))
        ):
            names.append(member_name(stored))
            if not names[-1] and b".." in stored.replace(b"\\", b"/").split(b"/"):
                outside.append(os.fsdecode(stored))
    contents, split = FolderContents(names), ""
    if spec.split and len(source.shards) == 1:
        if splits := _split_folders(contents, spec.split):
            split = choose_split(splits, spec.split, str(source.path))
            inner = [name if name.startswith(split) else "" for name in names]
            has_own = any(name.rpartition("/")[2] in METADATA_NAMES for name in inner)
            for name in [x for x in tables_above(split) if not has_own and x in names][:1]:
                inner[names.index(name)] = name
            contents = FolderContents(inner)
        else:
            archives_of_split(files, source.shards, spec.split)  # This raises for any other split.
    if not contents.records:
        reasons = contents.left_out(None)
        reasons += [f"names such as {printable(x)} lead outside the archive" for x in outside[:1]]
        reason = f" that can be served, since {reasons[0]}" if reasons else "; check the archive"
        raise DatasetError(f"{source.path} holds no images, audio or video{reason}")
    prefix = _wrapper(contents, spec.classes or ())
    empty = ("/".join([*x, ""]) for own in source.facts for x in own.get("empty", ()))
    below = (x[len(prefix) :] for x in (*contents.names, *empty) if x.startswith(prefix))
    contents.arrange({name.partition("/")[0] for name in below if "/" in name}, prefix)
    twice = [names[a] for a, b in pairwise(contents.records) if names[a] == names[b]]
    warnings = contents.layout_warnings(
        {
            "names that lead outside the archive are left out": outside,
            "files that share a name are all served": twice,
        }
    )
    if links := sum(own.get("links", 0) for own in source.facts):
        warnings.append(f"links are left out: {links:,} of them")

    def head(member: int, size: int) -> bytes:
        with suppress(BadRecordError):
            return members.contents([member])[0][:size]
        return b""

    order = np.array(contents.records, np.min_scalar_type(source.count))
    runs = np.diff(
        np.flatnonzero(np.diff(source.shards_of(order.astype(np.int64)), prepend=-1, append=-1))
    ).tolist()
    facts = {
        "survey": survey_of(contents, head, None, False, warnings, prefix),
        "split": split,
        "runs": runs if len(runs) <= len(source.shards) else [],
    }
    return {"order": order, "ends": np.array(contents.ends, np.int64)}, facts


def _folders_of_records(contents: FolderContents) -> list[list[str]]:
    folders = {contents.names[place].rpartition("/")[0] for place in contents.records}
    return [folder.split("/") if folder else [] for folder in sorted(folders)]


def _split_folders(contents: FolderContents, split: str) -> dict[str, str]:
    """Return the splits' folders, which are at the top or inside a folder that wraps them."""
    folders = _folders_of_records(contents)
    for depth in range(len(shared_parts(folders)) + 1):
        paths = {x[depth]: "/".join([*x[: depth + 1], ""]) for x in folders if x[depth:]}
        if splits := {x: path for x, path in paths.items() if x == split or split_in(x)}:
            return splits
    return {}


def _wrapper(contents: FolderContents, classes: Sequence[str]) -> str:
    """Return the prefix that all records share. It is not a class, unless `classes` says so."""
    folders = _folders_of_records(contents)
    shared = shared_parts(folders)
    if len(folders) == 1 and shared and printable(shared[-1]) in classes:
        shared.pop()
    return "/".join([*shared, ""])
