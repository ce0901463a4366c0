"""COCO's JSON files: of boxes, with masks and keypoints if they have them, or of captions."""

import json
import os
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dataserver.datasets.annotations.dataset import AnnotatedDataset, distinct_names
from dataserver.datasets.annotations.layout import (
    LONGEST_PATH,
    FoundFile,
    find_file,
    root_of,
    some_entries,
)
from dataserver.datasets.annotations.masks import extent_of
from dataserver.datasets.annotations.records import AnnotationWriter, declared_size
from dataserver.datasets.annotations.source import indexed_images
from dataserver.datasets.base import Dataset
from dataserver.datasets.context import OpenContext
from dataserver.datasets.splits import choose_split, split_in
from dataserver.sources.base import Progress, evenly_spaced
from dataserver_client.common.text_files import read_text
from dataserver_client.errors import DatasetError, UsageError

_HEAD_BYTES = 1 << 18
_SECTION = re.compile(r'"(?:images|annotations|categories)"\s*:\s*\[\s*[{\]]')
_JSON_LINES = re.compile(r"\}\s*\n\s*\{")
_WHOLE_NUMBER = re.compile(r"-?[1-9]\d{0,17}|0", re.ASCII)
_USUAL_NAMES = ("_annotations.coco.json", "annotations.json", "instances.json", "labels.json")
_FILES_TRIED = 16
_SAMPLED_IMAGES = 16
_SHAPES = ("bbox", "segmentation", "keypoints")


def head_of(path: Path, encoding: str | None = None) -> str | None:
    """Return the start of a file if it looks like COCO's."""
    if path.suffix.lower() != ".json" or not path.is_file():
        return None
    head = read_text(path, encoding, _HEAD_BYTES).text.lstrip()
    return (
        head if head[:1] != "[" and _SECTION.search(head) and not _JSON_LINES.search(head) else None
    )


def coco_files(folder: Path) -> list[Path]:
    """Return the COCO files in a folder, in its `annotations`, or in its splits' folders."""
    names = some_entries(folder)
    inner = [x for x in names if "." not in x and (x.lower() == "annotations" or split_in(x))]
    found = []
    for place in [folder, *(folder / name for name in inner[:_FILES_TRIED])]:
        own = names if place == folder else some_entries(place)
        tried = [name for name in own if name.lower().endswith(".json")][:_FILES_TRIED]
        for name in sorted({*tried, *_USUAL_NAMES}):
            with suppress(OSError):
                found += [place / name] if head_of(place / name) else []
    # COCO's own folder also has captions and keypoints of the same images.
    return [path for path in found if path.name.startswith("instances")] or found


def recognises(context: OpenContext) -> bool:
    return head_of(context.path, context.spec.encoding) is not None


def open_coco(context: OpenContext) -> Dataset:
    path, root = _chosen_file(context), root_of(context)

    def fill(writer: AnnotationWriter) -> None:
        _CocoReader(writer, path, root, context.opener.progress).run()

    images = indexed_images(context, root or path.parent, fill, "coco", path)
    return AnnotatedDataset("coco", context, images, images.index.metadata["classes"])


def _chosen_file(context: OpenContext) -> Path:
    folder, split = context.path, context.spec.split
    if not folder.is_dir():
        if split is not None:
            raise UsageError(f"{folder} is one split already; leave out `split`")
        return folder
    splits = defaultdict(list)
    for path in coco_files(folder):
        splits[split_in(os.fspath(path.relative_to(folder)))].append(path)
    if not splits:
        raise DatasetError(f"{folder} holds no COCO file; name the JSON file itself")
    named = {name or split_in(folder.name) or "other": paths for name, paths in splits.items()}
    first, *others = choose_split(named, split, os.fspath(folder))
    if others:
        raise UsageError(
            f"{folder} has several COCO files; name one, such as {first} or {others[0]}"
        )
    return first


class _CocoObject(NamedTuple):
    """What is left of an annotation once the writer has its shapes."""

    image: int | str
    category: int | str
    number: int  # The writer gave it this one.
    fault: str = ""


def _id_of(value: object) -> int | str:
    """Tools write one id as 7, 7.0 or "7", even within a file."""
    if type(value) is int and abs(value) < 1 << 63:
        return value
    text = str(value).removesuffix(".0") if isinstance(value, float) else str(value)
    return int(text) if _WHOLE_NUMBER.fullmatch(text) else text


def _name_of(category: Mapping[str, Any], id: int | str) -> str:
    name = category.get("name")
    return str(id if name in (None, "") else name)


def _number_in(value: Any) -> float | None:
    """Some converters write every number as text."""
    try:
        number = float(value)
    except (ValueError, TypeError):
        return None
    return number if number == number else None


def _is_set(flag: object) -> bool:
    return bool(flag) and str(flag).lower() not in ("0", "false")


class _CocoReader:
    def __init__(
        self, writer: AnnotationWriter, path: Path, root: Path | None, progress: Progress
    ) -> None:
        self._writer, self._path, self._root, self._progress = writer, path, root, progress
        self._seen = 0

    def run(self) -> None:
        document, writer = self._document(), self._writer
        images = self._by_id(document, "images")
        objects, captions = self._annotations(document, images)
        categories = self._by_id(document, "categories") or {
            each.category: {} for own in objects.values() for each in own if not each.fault
        }
        ids = sorted(categories, key=lambda id: (isinstance(id, str), id))
        classes = {id: number for number, id in enumerate(ids)}
        has_text_ids = any(isinstance(id, str) for id in images)
        prefix, files = self._files([self._file_name(image) for image in images.values()])
        for (id, image), file in zip(images.items(), files, strict=True):
            size = declared_size(image.get("width"), image.get("height"))
            shown = str(id) if has_text_ids else id
            if captions and not objects:
                for caption in captions.get(id, ()):
                    writer.add_image(file, size=size, image_id=shown, text=caption)
                if id not in captions:
                    writer.warn("images with no caption are left out", self._file_name(image))
                continue
            own = objects.get(id, ())
            faults = (_fault_of(each, classes) for each in own)
            fault = next(filter(None, faults), "")
            numbers = [classes.get(each.category, 0) for each in own]
            writer.add_image(file, [x.number for x in own], numbers, size, shown, fault=fault)
        has_ids = all(isinstance(id, int) for id in ids)
        fields = ["boxes", "labels", "area", "iscrowd", *["category_id"] * has_ids]
        names = [_name_of(categories[id], id) for id in ids]
        writer.finish(
            self._path,
            fields=["image_id", *(["text"] if captions and not objects else fields)],
            classes=distinct_names(names, ids),
            category_ids=ids if has_ids else [],
            has_text_ids=has_text_ids,
            prefix=prefix,
        )

    def _document(self) -> dict[str, Any]:
        try:
            # The hook packs each annotation at once. As Python objects they would take gigabytes.
            document = json.loads(self._writer.read(self._path).text, object_hook=self._packed)
        except (ValueError, RecursionError) as error:
            raise DatasetError(f"{self._path} is not valid JSON: {error}; correct it") from None
        if not isinstance(document, dict) or not document.get("images"):
            raise DatasetError(
                f'{self._path} lists no "images", so it is not a COCO dataset; name the file that '
                "has the images, annotations and categories"
            )
        return document

    def _section(self, document: Mapping[str, Any], name: str) -> list[Any]:
        entries = document.get(name) or []
        if not isinstance(entries, list):
            raise DatasetError(f'"{name}" in {self._path} is not a list, as COCO\'s is; correct it')
        return entries

    def _by_id(self, document: Mapping[str, Any], name: str) -> dict[int | str, dict[str, Any]]:
        found: dict[int | str, dict[str, Any]] = {}
        for number, entry in enumerate(self._section(document, name)):
            if not isinstance(entry, dict) or "id" not in entry:
                raise DatasetError(
                    f'entry {number} of "{name}" in {self._path} has no "id", so the file is not '
                    "in COCO's format; correct it"
                )
            first = found.setdefault(_id_of(entry["id"]), entry)
            if any(first.get(key) != entry.get(key) for key in ("file_name", "name")):
                raise DatasetError(
                    f'two of the "{name}" in {self._path} have the id {entry["id"]!r}, so it is '
                    "not clear which an annotation means; give each its own"
                )
        return found

    def _annotations(
        self, document: Mapping[str, Any], images: Mapping[int | str, object]
    ) -> tuple[dict[int | str, list[_CocoObject]], dict[int | str, list[str]]]:
        """Return each image's objects, and each one's captions."""
        objects, captions = defaultdict(list), defaultdict(list)
        entries = self._section(document, "annotations")
        for number, entry in enumerate(entries):
            plain = entry if isinstance(entry, dict) else {}
            image = entry.image if isinstance(entry, _CocoObject) else _id_of(plain.get("image_id"))
            if image not in images:
                finding = 'annotations of images that are not in "images" are left out'
                self._writer.warn(finding, f"image_id {image}")
            elif isinstance(entry, _CocoObject):
                objects[image].append(entry)
            elif isinstance(plain.get("caption"), str):
                captions[image].append(plain["caption"])
            elif isinstance(segments := plain.get("segments_info"), list):  # of a panoptic file
                objects[image] += [self._object(image, segment) for segment in segments]
            else:
                self._writer.warn("annotations with no box are left out", f"entry {number}")
        if entries and not objects and not captions:
            raise DatasetError(
                f'no annotation in {self._path} has both the "image_id" of one of its images and '
                'a "bbox", "segmentation", "keypoints" or "caption"; check the file'
            )
        return objects, captions

    def _packed(self, entry: dict[str, Any]) -> object:
        if "image_id" not in entry or not any(map(entry.get, _SHAPES)):
            return entry
        if not self._seen % 10_000:
            self._progress("reading annotations", self._seen, None)
        self._seen += 1
        return self._object(_id_of(entry["image_id"]), entry)

    def _object(self, image: int | str, entry: Any) -> _CocoObject:
        try:
            box = _box_of(entry)
            if (area := _number_in(entry.get("area"))) is None:
                area = (box[2] - box[0]) * (box[3] - box[1])
            crowd, points = _is_set(entry.get("iscrowd")), entry.get("keypoints") or ()
            if points and isinstance(points[0], list):
                points = [number for point in points for number in point]
            shapes = entry.get("segmentation")
            number = self._writer.add_object(
                box,
                area,
                crowd,
                keypoints=list(map(float, points)),
                segmentation=shapes != [[]] and shapes,
            )
            return _CocoObject(image, _id_of(entry.get("category_id")), number)
        except (ValueError, TypeError, LookupError, OverflowError, AttributeError) as error:
            title = f"the annotation {entry.get('id')}" if isinstance(entry, dict) else "a segment"
            return _CocoObject(image, 0, 0, f"{title} is not valid ({error}); correct it")

    def _file_name(self, image: Mapping[str, Any]) -> str:
        # LVIS has only the address at which COCO has the image, which ends in its folder and name.
        name = image.get("file_name") or "/".join(str(image.get("coco_url") or "").split("/")[-2:])
        if not name or not isinstance(name, str):
            raise DatasetError(
                f'the image {image["id"]!r} in {self._path} has no "file_name"; add it'
            )
        return name

    def _files(self, names: Sequence[str]) -> tuple[str, Iterator[FoundFile]]:
        """Return the images' files, and how their paths start in the index."""
        folder, dropped = self._image_folder(names)

        def files() -> Iterator[FoundFile]:
            for number, name in enumerate(names):
                if not number % 1000:
                    self._progress("checking listed files", number, len(names))
                if (file := find_file(folder, name[dropped:])) is None:
                    raise DatasetError(
                        f"{self._path} names the image {name!r}, but there is no such file in "
                        f"{folder}. Add the file, or set `root` to the folder that has the images"
                    )
                yield file

        return f"{folder}/".removeprefix(f"{self._writer.listing.base}/"), files()

    def _image_folder(self, names: Sequence[str]) -> tuple[Path, int]:
        """Return where the names start, and how much to cut off names from another computer.

        Only folders that all names share are cut off, so two names never become one.
        """
        sample = [names[number] for number in evenly_spaced(len(names), _SAMPLED_IMAGES)]
        folders = self._likely_folders()
        ends = (x.end() for x in re.finditer(r"[/\\]", names[0][:LONGEST_PATH]))
        for dropped in [0, *ends]:
            if not all(name.startswith(names[0][:dropped]) for name in names):
                break
            found = [[find_file(folder, x[dropped:]) for x in sample] for folder in folders]
            inodes = [tuple(file[1].st_ino for file in files if file) for files in found]
            if not (most := max(map(len, inodes))):
                continue
            best = {
                own: x
                for x, own in zip(folders[::-1], inodes[::-1], strict=True)
                if len(own) == most
            }
            if self._root in best.values() or len(best) == 1:
                folder = next(x for x in folders if x in best.values())
                self._check_split(names[0], dropped, folder)
                return folder, dropped
            raise DatasetError(
                f"the images that {self._path} names are in both "
                f"{' and '.join(map(str, list(best.values())[:2]))}; set `root` to the right one"
            )
        return folders[0], 0

    def _check_split(self, name: str, dropped: int, folder: Path) -> None:
        """Splits often number their images alike, so another split's file may have this name."""
        written, found = (
            split_in(path.name) or split_in(path.parent.name if path.name == "images" else "")
            for path in (Path(name[:dropped].replace("\\", "/")), folder)
        )
        if written and found and written != found:
            raise DatasetError(
                f"{self._path} names the image {name!r}, but {folder} is for another split; set "
                "`root` to the folder where the names start"
            )

    def _likely_folders(self) -> list[Path]:
        path = self._path
        tops = (
            [self._root] if self._root else [path.parent, Path(os.path.abspath(path)).parent.parent]
        )
        # instances_train2017.json belongs to train2017 or images/train2017.
        ends = dict.fromkeys((path.stem.rpartition("_")[2], path.stem))
        inner = ["", "images", "data", "JPEGImages", *ends, *(f"images/{end}" for end in ends)]
        return [x for top in tops for name in inner if (x := top / name).is_dir()]


def _box_of(entry: Mapping[str, Any]) -> Sequence[float]:
    if given := entry.get("bbox"):
        if not isinstance(given, list) or len(given) != 4:
            raise ValueError("its bbox is not x, y, width and height")
        x, y, width, height = map(float, given)
        # A box that was dragged up or to the left has a negative size in some tools' files.
        return min(x, x + width), min(y, y + height), max(x, x + width), max(y, y + height)
    if segmentation := entry.get("segmentation"):
        return extent_of(segmentation)
    points = np.array(entry["keypoints"], np.float64).ravel().tolist()
    seen = [points[n : n + 2] for n in range(0, len(points), 3) if points[n + 2]]
    return extent_of([seen or [0, 0]])


def _fault_of(entry: _CocoObject, classes: Mapping[int | str, int]) -> str:
    if entry.fault or entry.category in classes:
        return entry.fault
    return f'an annotation has the category_id {entry.category}, which "categories" lacks; add it'
