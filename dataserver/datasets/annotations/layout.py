"""Finds images, and the annotation file of each, where the formats' tools put them."""

import os
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, TypeAlias

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.annotations.records import AnnotationWriter
from dataserver.datasets.context import OpenContext
from dataserver.datasets.lists.names import UNICODE, FileFinder
from dataserver.datasets.splits import choose_split, split_in
from dataserver_client.common.text_files import TextEncoding
from dataserver_client.errors import DatasetError

FoundFile: TypeAlias = tuple[str, os.stat_result]

IMAGE_FOLDERS = ("images", "jpegimages", "imgs", "img")  # They are compared in lower case.
_OTHER_FILES = ("classes", "labels", "readme", "train", "val", "valid", "test")
_MOST_ENTRIES = 20_000
_MOST_VISITS = 64
LONGEST_PATH = 4096  # Linux opens none that is longer.


class LabelFiles(NamedTuple):
    """How a format names the file that annotates one image."""

    suffix: str
    folders: tuple[str, ...]  # One of these takes the place of the images' folder.

    def folders_for(self, images: str) -> Iterator[str]:
        """Yield the folders that may annotate a folder of images, the likeliest first."""
        parts = images.split("/")
        for place in [n for n, part in enumerate(parts) if part.lower() in IMAGE_FOLDERS][-1:]:
            yield from ("/".join([*parts[:place], x, *parts[place + 1 :]]) for x in self.folders)
        yield images
        yield from (f"{images}/{name}" for name in self.folders)


YOLO_FILES = LabelFiles(".txt", ("labels", "Labels"))
VOC_FILES = LabelFiles(".xml", ("Annotations", "annotations", "annotations/xmls", "xmls", "labels"))


def root_of(context: OpenContext) -> Path | None:
    if context.spec.root is None:
        return None
    root = Path(os.path.expanduser(context.spec.root)).absolute()
    if not root.is_dir():
        raise DatasetError(f"the root {root} is not a folder; check the `root` setting")
    return root


def some_entries(folder: Path | str) -> list[str]:
    """Return a folder's names, sorted. A huge folder gives only some, and a missing one none."""
    with suppress(OSError, ValueError), os.scandir(folder) as entries:
        return sorted(x.name for x in islice(entries, _MOST_ENTRIES) if _is_visible(x.name))
    return []


def _is_visible(name: str) -> bool:
    return not name.startswith(".") and name not in ("__MACOSX", "@eaDir")


def find_file(folder: Path | str, name: str, encoding: TextEncoding = UNICODE) -> FoundFile | None:
    """Find a listed file as a list would, and give it its whole path."""
    found = FileFinder(Path(folder), encoding).find(name)
    return found and (os.path.join(folder, found[0]), found[1])


def images_below(writer: AnnotationWriter, top: Path | str) -> list[FoundFile]:
    """Return the images in a folder and in its sub-folders, sorted by path."""
    found: list[FoundFile] = []
    pending: list[tuple[str, frozenset[str]]] = [(os.fspath(top), frozenset())]
    visits: Counter[str] = Counter()
    while pending:
        folder, above = pending.pop()
        if (real := os.path.realpath(folder)) in above:
            continue
        visits[real] += 1
        if visits[real] > _MOST_VISITS:  # Each level of such links multiplies the paths.
            raise DatasetError(
                f"the links in {top} lead to {real} more than {_MOST_VISITS} times; name the "
                "folder of the images itself"
            )
        writer.listing.watch(folder)
        with os.scandir(folder) as entries:
            for entry in (entry for entry in entries if _is_visible(entry.name)):
                if entry.is_dir():
                    pending.append((entry.path, above | {real}))
                elif has_image_suffix(entry.name) and entry.is_file():
                    found.append((entry.path, entry.stat()))
                elif has_image_suffix(entry.name):
                    writer.listing.watch(entry.path)
                    writer.warn("broken links are left out", entry.name)
    return sorted(found, key=lambda file: file[0])


def images_of_split(writer: AnnotationWriter, folder: Path, split: str | None) -> list[FoundFile]:
    """Return one split's images, from a folder that has no file to say where its splits are."""
    files = images_below(writer, folder)
    places = [os.path.dirname(path)[len(os.fspath(folder)) :].lower() for path, _ in files]
    # Beside a folder of images, other pictures are masks, or plots that a trainer made.
    wanted = {place: not set(place.split("/")).isdisjoint(IMAGE_FOLDERS) for place in set(places)}
    names = {
        place: split_in(place) for place in wanted if wanted[place] or not any(wanted.values())
    }
    own = "other" if any(names.values()) else split_in("/".join(folder.parts[-2:])) or "train"
    splits = defaultdict(list)
    for file, place in zip(files, places, strict=True):
        if place in names:
            splits[names[place] or own].append(file)
    return choose_split(splits, split, os.fspath(folder)) if splits else []


def stem_of(name: str) -> str:
    return unicodedata.normalize("NFC", os.path.splitext(os.path.basename(name))[0])


def files_by_stem(writer: AnnotationWriter, folder: str, suffix: str) -> dict[str, str]:
    writer.listing.watch(folder)
    names = sorted(filter(_is_visible, os.listdir(folder))) if os.path.isdir(folder) else []
    return {stem_of(name): f"{folder}/{name}" for name in names if name.lower().endswith(suffix)}


def label_files(
    writer: AnnotationWriter, images: Sequence[FoundFile], kind: LabelFiles
) -> list[str | None]:
    """Return each image's annotation file, or None if it has none."""
    stems = defaultdict(set)
    for path, _ in images:
        stems[os.path.dirname(path)].add(stem_of(path))
    chosen: dict[str, dict[str, str]] = {}
    for folder, own in stems.items():
        listed = (files_by_stem(writer, place, kind.suffix) for place in kind.folders_for(folder))
        chosen[folder] = next((files for files in listed if not own.isdisjoint(files)), {})
        # An image without labels counts as background, which is wrong if its file is misnamed.
        if not own <= chosen[folder].keys():
            others = chosen[folder].keys() - map(
                stem_of, filter(has_image_suffix, os.listdir(folder))
            )
            for stem in sorted(x for x in others if x.lower() not in _OTHER_FILES):
                writer.warn("label files of no image are left out", stem + kind.suffix)
    return [chosen[os.path.dirname(path)].get(stem_of(path)) for path, _ in images]
