"""Pascal VOC's annotations: an XML file for each image, and a list of names for each split."""

import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import numpy as np

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.annotations.dataset import AnnotatedDataset
from dataserver.datasets.annotations.layout import (
    IMAGE_FOLDERS,
    VOC_FILES,
    FoundFile,
    files_by_stem,
    find_file,
    images_below,
    images_of_split,
    label_files,
    root_of,
    some_entries,
    stem_of,
)
from dataserver.datasets.annotations.mask_colors import COLOR_FILE, listed_colors
from dataserver.datasets.annotations.records import AnnotationWriter, declared_size
from dataserver.datasets.annotations.source import indexed_images
from dataserver.datasets.base import Dataset
from dataserver.datasets.context import OpenContext
from dataserver.datasets.splits import choose_split
from dataserver.sources.base import Progress
from dataserver_client.common.text_files import read_text
from dataserver_client.errors import DatasetError, UsageError

_HEAD_BYTES = 4096
_SAMPLED_LINES = 16
# A class's list has a number after each name, which says whether that class is in the image.
_FLAG = re.compile(r"\s+-?\d$")
_SPLIT_LIST = re.compile(r"[^_]+\.txt")  # Those with an underscore are for one class.
_SPLIT_FOLDER = re.compile("train|val|valid|validation|test", re.IGNORECASE)
_PAIR = re.compile(r"(\S+)\s+(\S+\.xml)", re.IGNORECASE)
_MASKS = "SegmentationClass"
_CORNERS = ("xmin", "ymin", "xmax", "ymax")


class _VocFolders(NamedTuple):
    top: Path
    images: Path


class _VocFile(NamedTuple):
    objects: Sequence[int] = ()
    names: Sequence[str] = ()
    size: tuple[int, int] = (0, 0)
    fault: str = ""


def _folders_of(path: Path, root: Path | None) -> _VocFolders | None:
    """Find the images of a list that lies in ImageSets/Main, or elsewhere near them."""
    if root and root.name.lower() in IMAGE_FOLDERS:
        return _VocFolders(root.parent, root)
    for top in [root] if root else Path(os.path.abspath(path)).parents[:3]:
        names = {name.lower(): name for name in some_entries(top)}
        for name in filter(names.get, ("jpegimages", *IMAGE_FOLDERS)):
            return _VocFolders(top, top / names[name])
    return None


def recognises(context: OpenContext) -> bool:
    """A list whose names are those of files, or that gives labels, stays a list."""
    path = context.path
    if path.suffix.lower() != ".txt" or not path.is_file():
        return False
    lines = read_text(path, context.spec.encoding, _HEAD_BYTES).text.split("\n")[:_SAMPLED_LINES]
    is_official = "imagesets" in (part.lower() for part in Path(os.path.abspath(path)).parts[-3:])
    names = [_FLAG.sub("", x) if is_official else x for x in map(str.strip, lines) if x]
    if not names or (any(map(has_image_suffix, names)) and not is_official):
        return False
    root = root_of(context)
    folders = _folders_of(path, root)
    with suppress(PermissionError):
        return folders is not None and _are_stems(names, root or path.parent, folders, is_official)
    return False


def _are_stems(names: Sequence[str], base: Path, folders: _VocFolders, is_official: bool) -> bool:
    if any(find_file(start, name) for start in (base, ".") for name in names):
        return False
    names = [os.path.splitext(name)[0] if has_image_suffix(name) else name for name in names]
    places = list(VOC_FILES.folders_for(os.fspath(folders.images)))
    if any(find_file(place, f"{name}.xml") for place in places for name in names):
        return True
    is_test_set = is_official and folders.images.name == "JPEGImages"
    return is_test_set and any(find_file(folders.images, f"{name}.jpg") for name in names)


def open_voc(context: OpenContext) -> Dataset:
    path, split, root = Path(os.path.abspath(context.path)), context.spec.split, root_of(context)
    listed = _list_of(path, split)
    folders = _folders_of(listed, root) if listed else _VocFolders(path, path)
    if folders is None:
        raise DatasetError(
            f"there is no folder JPEGImages or images for {listed}; set `root` to the folder that "
            "holds it and Annotations"
        )

    def fill(writer: AnnotationWriter) -> None:
        if listed:
            images = _listed_images(writer, listed, folders.images)
        else:
            images = images_of_split(writer, path, split)
        classes = _read_files(writer, images, folders, listed is not None, context.opener.progress)
        prefix = f"{folders.images.name}/" if listed else ""
        masks = files_by_stem(writer, f"{folders.top}/{_MASKS}", ".png")
        has_masks = all(stem_of(image) in masks for image, _ in images)
        fields = ["boxes", "labels", "difficult", *["mask"] * has_masks]
        colors = []
        if has_masks:
            writer.listing.watch(os.fspath(table := folders.top / COLOR_FILE))
            colors = listed_colors(writer.read(table).text) if table.is_file() else []
        writer.finish(path, fields=fields, classes=classes, prefix=prefix, mask_colors=colors)

    def fill_masks(writer: AnnotationWriter) -> None:
        masks = files_by_stem(writer, f"{folders.top}/{_MASKS}", ".png")
        for image in images.keys(np.arange(len(images))):
            mask = masks[stem_of(os.fsdecode(image))]
            writer.listing.add(f"{_MASKS}/{os.path.basename(mask)}", os.stat(mask))

    images = indexed_images(context, folders.top, fill, "voc", listed, folders.images)
    known, masks = images.index.metadata, None
    if "mask" in known["fields"]:
        masks = indexed_images(context, folders.top, fill_masks, "voc masks", images.fingerprint)
    return AnnotatedDataset("voc", context, images, known["classes"], masks)


def _list_of(path: Path, split: str | None) -> Path | None:
    """Return the split's list, or None for a folder that has no lists."""
    if not path.is_dir():
        if split is not None:
            raise UsageError(f"{path} is one split already; leave out `split`")
        return path
    # VOCdevkit has a folder for each year.
    tops = [path] if (path / "ImageSets").is_dir() else [x.parent for x in path.glob("*/ImageSets")]
    if len(tops) > 1:
        raise UsageError(f"{path} holds several datasets; name one, such as {min(tops)}")
    tasks = (top / "ImageSets" / task for top in tops for task in ("Main", "Segmentation", ""))
    if (folder := next(filter(Path.is_dir, tasks), None)) is None:
        return None
    if split is not None and find_file(folder, f"{split}.txt"):
        return folder / f"{split}.txt"
    lists = {x[:-4]: folder / x for x in some_entries(folder) if _SPLIT_LIST.fullmatch(x)}
    return choose_split(lists, split, os.fspath(path)) if lists else None


def _listed_images(writer: AnnotationWriter, path: Path, folder: Path) -> list[FoundFile]:
    by_name: dict[str, list[FoundFile]] = {}
    for file in images_below(writer, folder):
        place = os.path.dirname(file[0])[len(os.fspath(folder)) + 1 :]
        by_name.setdefault(os.path.join(place, stem_of(file[0])), []).append(file)
    found = {}
    for number, line in enumerate(writer.read(path).text.split("\n"), 1):
        if not (line := line.strip(" \t\x1a").replace("\\", "/")):
            continue
        line = _image_of_pair(line, folder) or line
        names = [line, _FLAG.sub("", line)]
        keys = (os.path.join(os.path.dirname(x), stem_of(f"{x}.jpg")) for x in names)
        keys_too = [*keys, stem_of(line)] if has_image_suffix(line) else keys
        files = next(filter(None, map(by_name.get, keys_too)), [])
        if len(files) != 1:
            count = "several images" if files else "no image"
            raise DatasetError(
                f"line {number} of {path} names {names[-1]!r}, but {folder} has {count} of that "
                "name; correct the line or the folder"
            )
        # A list for the layout task names an image once for each person. Others repeat on purpose.
        found[number if line == names[-1] else files[0][0]] = files[0]
    return list(found.values())


def _image_of_pair(line: str, folder: Path) -> str | None:
    """PaddleDetection's lists name an image and then its XML file, which must be the usual one."""
    if not (pair := _PAIR.fullmatch(line)):
        return None
    image, xml = map(Path, pair.groups())
    is_usual = str(image.parent) == folder.name and str(xml.parent) in VOC_FILES.folders
    return image.name if is_usual and image.stem == xml.stem else None


def _read_files(
    writer: AnnotationWriter,
    images: Sequence[FoundFile],
    folders: _VocFolders,
    is_listed: bool,
    progress: Progress,
) -> list[str]:
    """Add the images with their objects, and return the classes.

    VOC stores no list of classes. So the files of all splits are read, and the splits agree.
    """
    labels = label_files(writer, images, VOC_FILES)
    if images and not any(labels) and not is_listed:
        raise DatasetError(
            f"no image in {folders.top} has an XML file of its name, beside it or in Annotations; "
            'check the path. To serve the images alone, use format="folder"'
        )
    paths = {path: None for path in labels if path} | dict.fromkeys(_all_files(writer, folders))
    files: dict[str | None, _VocFile] = {None: _VocFile()}
    for done, path in enumerate(paths):
        if not done % 1000:
            progress("reading annotations", done, len(paths))
        files[path] = _read_file(writer, path)
    classes = sorted({name for file in files.values() for name in file.names})
    numbers = {name: number for number, name in enumerate(classes)}
    for image, label in zip(images, labels, strict=True):
        if label is None:
            writer.warn("images with no XML file have no boxes", os.path.basename(image[0]))
        objects, names, size, fault = files[label]
        writer.add_image(image, objects, [numbers[name] for name in names], size, fault=fault)
    return classes


def _all_files(writer: AnnotationWriter, folders: _VocFolders) -> list[str]:
    tops = [folders.images]
    if _SPLIT_FOLDER.fullmatch(folders.images.name):  # Roboflow has a folder for each split.
        others = filter(_SPLIT_FOLDER.fullmatch, some_entries(folders.images.parent))
        tops = [x for name in others if (x := folders.images.with_name(name)).is_dir()] or tops
    images = {os.path.dirname(path) for top in tops for path, _ in images_below(writer, top)}
    places = dict.fromkeys(x for folder in sorted(images) for x in VOC_FILES.folders_for(folder))
    return [path for place in places for path in files_by_stem(writer, place, ".xml").values()]


def _read_file(writer: AnnotationWriter, path: str) -> _VocFile:
    try:
        text = writer.read(path).text.strip(" \t\n\x1a")
        if "<!ENTITY" in text:  # A few nested ones can stand for gigabytes.
            raise ValueError("it defines an <!ENTITY>, which VOC's files never do")
        top = ElementTree.fromstring(text)
        if top.tag.rpartition("}")[2].lower() != "annotation":
            raise ValueError(f"it holds <{top.tag}>, not <annotation>")
        objects, names = [], []
        # The parts of an object have boxes too, so only the direct children count.
        for entry in top.iterfind("{*}object"):
            if not (name := (entry.findtext("{*}name") or "").strip()):
                raise ValueError("an object has no <name>")
            x1, y1, x2, y2 = (_number(entry, f"{{*}}bndbox/{{*}}{x}") for x in _CORNERS)
            box = min(x1, x2), min(y1, y2), max(x1, x2), max(y1, y2)
            difficult = (entry.findtext("{*}difficult") or "").strip().lower() in ("1", "true")
            objects.append(writer.add_object(box, difficult=difficult))
            names.append(name)
    except (ElementTree.ParseError, ValueError) as error:
        return _VocFile(fault=f"{os.path.basename(path)} is not valid ({error}); correct it")
    sides = (top.findtext(f"{{*}}size/{{*}}{side}") for side in ("width", "height"))
    return _VocFile(objects, names, declared_size(*sides))


def _number(entry: ElementTree.Element, path: str) -> float:
    if not (text := (entry.findtext(path) or "").strip()):
        raise ValueError(f"an object has no <{path.rpartition('}')[2]}> in a <bndbox>")
    return float(text.replace(",", "."))
