"""A folder of pictures, audio or video: flat, or with one sub-folder for each class."""

import copy
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

import numpy as np

from dataserver.codecs import heif
from dataserver.datasets.annotations.discovery import annotations_advice
from dataserver.datasets.base import Dataset
from dataserver.datasets.classes import numbers_of_folders
from dataserver.datasets.context import (
    USUAL_SETTINGS,
    Format,
    OpenContext,
    fingerprint_of,
    key_text,
)
from dataserver.datasets.folder.contents import (
    FolderContents,
    kind_of,
    listed,
    printable,
)
from dataserver.datasets.folder.fields import MetadataAbove, with_further_fields
from dataserver.datasets.folder.neighbours import neighbour_advice
from dataserver.datasets.folder.records import FolderFiles, FolderRecords, whole_file
from dataserver.datasets.folder.survey import (
    Survey,
    is_annotated,
    is_metadata,
    survey_of,
    tables_above,
)
from dataserver.datasets.folder.walk import FolderWalk, local_head, walk_local, walk_remote
from dataserver.datasets.image_files import (
    CLASS_LABEL,
    ClassLabels,
    FilesDecoder,
    ImageFilesDataset,
)
from dataserver.datasets.splits import choose_split, split_in
from dataserver.sources.base import Read
from dataserver.sources.file_set import FileSet
from dataserver.sources.files import FilesSource, Listing
from dataserver.sources.index import IndexedSource
from dataserver.sources.remote.objects import ObjectListing, ObjectsSource
from dataserver_client.common.paths import title_of
from dataserver_client.common.text_files import decode_text
from dataserver_client.errors import DatasetError, UsageError

_INDEX_VERSION = 2
_HEAD_BYTES = 16 << 10


def recognises(context: OpenContext) -> bool:
    if not context.remote and os.path.exists(context.path):
        return context.path.is_dir() and context.database is None
    files = context.files
    if files.folder is None and not files.is_pattern:
        return False
    return context.pictures > 0 or any(kind_of(x.name) for x in files.objects)


def open_folder(context: OpenContext) -> Dataset:
    folder, spec = _Folder(context), context.spec
    source = folder.source(folder.list_records, "records", heif.reads_heif())
    survey: Survey = source.index.metadata["survey"]
    ends, numbers = np.array(source.index.whole("class_ends")), None
    if spec.classes:
        numbers = numbers_of_folders(folder.title, survey["classes"], ends, spec.classes)
    labels, facts = ClassLabels(ends, numbers), {"classes": list(spec.classes or survey["classes"])}
    records: Dataset
    if survey["role"] == "image":
        decoder = FilesDecoder(("image",), labels, spec.exif_orientation)
        records = ImageFilesDataset("folder", source, decoder, CLASS_LABEL, facts)
    else:
        records = FolderRecords("folder", folder.files_of(source), survey["role"], labels, False)
        records.fingerprint = fingerprint_of(source.fingerprint, survey["role"])
        records.facts = {**facts, "bytes": source.index.metadata["bytes"]}
    if numbers is not None:
        records.fingerprint = fingerprint_of(records.fingerprint, numbers.tolist())

    def list_annotations(listing: Listing, walk: FolderWalk) -> None:
        ending, tables = survey["captions"], set(survey["metadata"])
        for name in sorted(walk.files):
            if (ending and name.lower().endswith(ending)) or printable(name) in tables:
                listing.add(name, walk.files[name])
        if not listing.names:
            raise DatasetError("they have just been removed; open the dataset again")

    def open_annotations() -> FolderFiles:
        wanted = fingerprint_of(survey["captions"], survey["metadata"])
        return folder.files_of(folder.source(list_annotations, "annotations", wanted))

    above = None if survey["metadata"] else folder.metadata_above(survey)
    advice = None
    if not context.remote and survey["role"] == "image":
        advice = annotations_advice(Path(folder.path))
    if not (context.remote or advice or above or survey["classes"] or is_annotated(survey)):
        advice = neighbour_advice(Path(os.path.abspath(folder.path)))
    return with_further_fields(
        records, survey, open_annotations, context, folder.title, advice, above
    )


FORMATS = {
    "folder": Format(
        recognises, open_folder, settings=(*USUAL_SETTINGS, "select", "split"), any_path=True
    )
}


class _Folder:
    """The folder that a path, a pattern or a split stands for."""

    def __init__(self, context: OpenContext) -> None:
        self._context, files = context, context.files
        self._chosen: set[str] | None = None  # the files that a pattern matches
        self._top: str | None = None  # the folder that holds the splits
        if files.folder is not None:
            self.path = files.folder if context.remote else os.fspath(context.path)
            if context.spec.split:
                self._top, self.path = self.path, self._of_split(context.spec.split)
        elif not files.is_pattern:
            raise DatasetError(f"{files.title} is not a folder; leave out `format`")
        elif context.spec.split:
            raise UsageError(f"{files.title} names its files itself; leave out `split`")
        else:
            self.path = files.common_folder
            self._chosen = {x.name[len(self.path) + 1 :] for x in files.objects}
        self.title = title_of(self.path) or "/"
        self._choice = self._chosen and fingerprint_of(sorted(self._chosen))

    def _of_split(self, split: str) -> str:
        """Hugging Face's repositories may keep their splits in a folder `data`."""
        for parent in (self.path, f"{self.path}/data"):
            if self._context.remote:
                below = (x.name for x in self._context.files.objects)
                inner = [x[len(parent) + 1 :] for x in below if x.startswith(f"{parent}/")]
                names = {name.partition("/")[0] for name in inner if "/" in name}
            else:
                names = set(next(os.walk(parent), ("", (), ()))[1])
            if splits := {x: f"{parent}/{x}" for x in names if x == split or split_in(x)}:
                return choose_split(splits, split, title_of(self.path))
        raise UsageError(f"{title_of(self.path)} has no sub-folder {split!r}; leave out `split`")

    def metadata_above(self, survey: Survey) -> MetadataAbove | None:
        """Find the table that describes all the splits, if this folder is one of them."""
        if self._top is None:
            return None
        top, files, inner = copy.copy(self), self._context.files, self.path[len(self._top) + 1 :]
        top.path = self._top
        stored = {x.name: x for x in files.objects} if self._context.remote else None

        def text_of(name: str) -> str:
            path = f"{top.path}/{name}"
            if stored is None:
                head = local_head(path, _HEAD_BYTES)
            else:
                head = files.store.content(stored[path], 0, _HEAD_BYTES)
            return decode_text(head, name, whole=False).text

        exists = os.path.isfile if stored is None else stored.__contains__
        names = (name for name in tables_above(inner) if exists(f"{top.path}/{name}"))
        if not (name := next((x for x in names if is_metadata(x, survey["role"], text_of)), "")):
            return None
        top._chosen, top._choice = {name}, name

        def open_table() -> FolderFiles:
            return top.files_of(top.source(lambda x, walk: x.add(name, walk.files[name]), "above"))

        own: Survey = {**survey, "metadata": [name], "prefix": printable(f"{inner}/")}
        return MetadataAbove(own, open_table)

    def source(
        self, fill: Callable[[Listing, FolderWalk], None], *purpose: object
    ) -> IndexedSource:
        """Return the files that `fill` lists. It runs only if the folder has changed."""
        opener, store = self._context.opener, self._context.files.store
        variant, progress = (_INDEX_VERSION, self._choice, *purpose), opener.progress

        def fill_local(listing: Listing) -> None:
            fill(listing, walk_local(listing, self._chosen, progress))

        def fill_remote(listing: ObjectListing) -> None:
            fill(listing, walk_remote(listing, store, self._chosen, progress))

        if self._context.remote:
            files = FileSet(f"{self.path}/", store)
            key = "folder", self.path, store.identity, *variant
            return opener.open_keyed(
                key, lambda: ObjectsSource(files, fill_remote, progress, variant)
            )
        path = Path(self.path or "/").resolve()
        return opener.open(
            path, lambda: FilesSource(path, path, fill_local, progress, variant), "folder", *variant
        )

    def files_of(self, source: IndexedSource) -> FolderFiles:
        # Unlike the fingerprint, the times and versions change with any file.
        states = source.index.whole("versions" if source.remote else "times")
        return FolderFiles(
            len(source),
            lambda numbers: [key_text(name) for name in source.keys(numbers)],
            lambda numbers: [Read(source, numbers)],
            whole_file,
            (source.path, self._choice, heif.reads_heif()),
            (source.fingerprint, hashlib.sha256(states.data).hexdigest()),
        )

    def list_records(self, listing: Listing, walk: FolderWalk) -> None:
        names = list(walk.files)
        contents = FolderContents(names, walk.sniffed, self._chosen)
        if not contents.records:
            raise DatasetError(self._nothing_found(contents, walk))
        contents.arrange(walk.folders)
        for place in contents.records:
            listing.add(names[place], walk.files[names[place]])
        listing.columns["class_ends"] = np.array(contents.ends, np.int64)

        def head(place: int, size: int) -> bytes:
            if isinstance(listing, ObjectListing):
                return self._context.files.store.content(listing.objects[names[place]], 0, size)
            return local_head(f"{listing.base}/{names[place]}", size)

        broken = [name for name in walk.broken if self._chosen is None or name in self._chosen]
        warnings = contents.layout_warnings({"broken links are left out": broken})
        folder = self.title if self._context.remote else os.fspath(listing.base)
        is_local = not self._context.remote
        listing.metadata["survey"] = survey_of(contents, head, folder, is_local, warnings)

    def _nothing_found(self, contents: FolderContents, walk: FolderWalk) -> str:
        title = self._context.files.title if self._chosen else self.title
        if inner := sorted(contents.databases()):
            return f"{title} is not a dataset; name one of the databases in it: {listed(inner)}"
        if walk.broken:
            return f"{title} holds no images, only broken links: {listed(walk.broken)}"
        if left_out := contents.left_out(self.title):
            return f"{title} holds no images that can be served, since {'. Also, '.join(left_out)}"
        return (
            f"{title} holds no images, audio or video, and is not an LMDB (no data.mdb) or a "
            "LevelDB (no CURRENT); check the path"
        )
