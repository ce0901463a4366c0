"""Indexes annotated images, and lets workers read the annotations from that index."""

from collections.abc import Callable
from pathlib import Path

from dataserver.datasets.annotations.records import VERSION, AnnotationWriter
from dataserver.datasets.context import OpenContext
from dataserver.sources.base import Source
from dataserver.sources.files import FilesSource, Listing
from dataserver_client.common.schema import Bytes, Indices


def indexed_images(
    context: OpenContext, base: Path, fill: Callable[[AnnotationWriter], None], *variant: object
) -> FilesSource:
    """Call `fill` unless an index is current. `variant` holds all else that it depends on."""
    spec, progress = context.spec, context.opener.progress
    key = ascii((*variant, VERSION, context.path, base, spec.root, spec.split, spec.encoding))

    def write(listing: Listing) -> None:
        fill(AnnotationWriter(listing, spec.encoding))

    def build() -> FilesSource:
        return FilesSource(context.path, base, write, progress, [key])

    return context.opener.open(context.path, build, key)


class IndexColumnSource(Source):
    """The byte strings that an index holds for each image. A task reads only those of its rows."""

    def __init__(self, images: FilesSource, column: str) -> None:
        self.path, self.fingerprint = images.path, images.fingerprint
        self._images, self._column = images, column

    def __len__(self) -> int:
        return len(self._images)

    def _bounds(self, entries: Indices) -> tuple[Indices, Indices]:
        index, column = self._images.index, f"{self._column}_bounds"
        return index.take(column, entries), index.take(column, entries + 1)

    def sizes(self, entries: Indices) -> Indices:
        starts, stops = self._bounds(entries)
        return stops - starts

    def keys(self, entries: Indices) -> list[bytes]:
        return self._images.keys(entries)

    def read(self, entries: Indices, into: Bytes, starts: Indices) -> None:
        values, memory = self._images.index.slices(self._column, *self._bounds(entries)), into.data
        for start, value in zip(starts.tolist(), values, strict=True):
            memory[start : start + len(value)] = value

    def changed(self) -> bool:
        """The images' source watches the annotation files, and a new one gets a new column."""
        return False

    def close(self) -> None:
        """There is nothing to release."""
