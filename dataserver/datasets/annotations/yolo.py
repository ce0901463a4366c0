"""YOLO's labels: a text file for each image, with a line for each object."""

import os
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.annotations.dataset import AnnotatedDataset, distinct_names
from dataserver.datasets.annotations.layout import (
    IMAGE_FOLDERS,
    LONGEST_PATH,
    YOLO_FILES,
    FoundFile,
    find_file,
    images_below,
    images_of_split,
    label_files,
    root_of,
    some_entries,
)
from dataserver.datasets.annotations.records import AnnotationWriter
from dataserver.datasets.annotations.source import indexed_images
from dataserver.datasets.annotations.yolo_config import (
    MOST_CLASSES,
    YoloConfig,
    config_near,
    configs_in,
    is_config,
    read_config,
)
from dataserver.datasets.base import Dataset
from dataserver.datasets.context import OpenContext
from dataserver.datasets.splits import choose_split, split_in
from dataserver.sources.base import Progress
from dataserver_client.common.text_files import read_text
from dataserver_client.errors import DatasetError, UsageError

_MARGIN = 0.5  # An object may pass the image's edge, but a larger number must be in pixels.
_LIST_HEAD = 4096
_SPLIT_LIST = re.compile(r"(?:train|val|valid|validation|test)\.txt", re.IGNORECASE)


def recognises(context: OpenContext) -> bool:
    return is_config(context.path, context.spec.encoding, is_named=True)


def open_yolo(context: OpenContext) -> Dataset:
    path, spec, root = Path(os.path.abspath(context.path)), context.spec, root_of(context)
    folder = path if path.is_dir() else path.parent
    config = _config_of(path, spec.encoding)
    # Ultralytics starts a relative `path` at a folder "datasets" beside the project.
    starts = [folder, folder / "datasets", folder.parent / "datasets", folder.parent]
    bases = [root] if root else [x / config.folder for x in starts if config.folder] + [folder]
    entries, given = [], []
    if config.splits:
        given = choose_split(config.splits, spec.split and spec.split.lower(), os.fspath(path))
        entries = [_place_of(entry, bases, path) for entry in given]
    elif not path.is_dir():
        if path.suffix.lower() != ".txt" or spec.split:
            raise UsageError(f"{path} names no splits; give a data.yaml with `train`, or a folder")
        entries = [path]

    def fill(writer: AnnotationWriter) -> None:
        images = [file for entry in entries for file in _images_in(writer, entry, bases)]
        images = images if entries else images_of_split(writer, folder, spec.split)
        labelled = _read_labels(writer, images, config, context.opener.progress)
        if images and not labelled:
            _explain_no_labels(writer, images[0][0], spec.split or "/".join(path.parts[-2:]))
        writer.text_warnings += config.warnings
        for name, entry in zip(given, entries, strict=False):
            if _is_shortened(name, entry):
                writer.warn("paths that do not exist are found by their ends", f"{name} as {entry}")
        width = config.keypoint_shape[1] if config.keypoint_shape else 3
        writer.finish(path, fields=["boxes", "labels"], point_width=width)

    base = Path(os.path.abspath(root or folder))
    images = indexed_images(context, base, fill, "yolo", config, entries)
    names = distinct_names(config.names, range(len(config.names)))
    is_named = config.has_names or not spec.classes
    return AnnotatedDataset("yolo", context, images, names if is_named else [])


def _config_of(path: Path, encoding: str | None) -> YoloConfig:
    if path.suffix.lower() in (".yaml", ".yml") and path.is_file():
        return read_config(path, encoding)
    if not path.is_dir():
        return config_near(path.parent, encoding)
    if len(configs := configs_in(path)) > 1:
        raise UsageError(f"{path} has {configs[0].name} and {configs[1].name}; name one of them")
    if configs:
        return read_config(configs[0], encoding)
    # Darknet has a list of images for each split.
    lists = [path / name for name in some_entries(path) if _SPLIT_LIST.fullmatch(name)]
    splits = {x.stem: [x.name] for x in lists if _names_images(x, encoding)}
    return config_near(path, encoding)._replace(folder="", splits=splits)


def _names_images(path: Path, encoding: str | None) -> bool:
    text = read_text(path, encoding, _LIST_HEAD).text if path.is_file() else ""
    return has_image_suffix(text.strip().partition("\n")[0].strip())


def _spellings(name: str) -> Iterator[str]:
    """Yield a path, and then its ends, since datasets keep the paths of where they were made.

    Roboflow's "../train/images" means "train/images", so that comes first.
    """
    if len(name) > LONGEST_PATH or "\0" in name:
        return
    parts = os.path.expanduser(name.replace("\\", "/")).rstrip("/").split("/")
    if parts[0] == ".." and parts[1:]:
        yield "/".join(parts[1:])
    yield "/".join(parts)
    for first in range(1, len(parts)):
        if parts[first:] != parts[-1:] or parts[-1].lower() not in IMAGE_FOLDERS:
            yield "/".join(parts[first:])


def _place_of(entry: str, bases: Sequence[Path], config: Path) -> Path:
    for place in (base / name for name in _spellings(entry) for base in bases):
        if os.path.exists(place):
            return Path(os.path.realpath(place) if ".." in place.parts else place)
    raise DatasetError(
        f"{config} names {entry}, but there is no such folder or list in {bases[-1]}. Correct it, "
        "or set `root` to the folder where its paths start"
    )


def _is_shortened(name: str, found: Path) -> bool:
    parts = tuple(x for x in name.replace("\\", "/").split("/") if x not in ("", ".", "..", "~"))
    return bool(parts) and found.parts[-len(parts) :] != parts


def _images_in(writer: AnnotationWriter, entry: Path, bases: Sequence[Path]) -> list[FoundFile]:
    if entry.is_dir():
        return images_below(writer, entry)
    decoded, found = writer.read(entry), []
    folders = list(dict.fromkeys([entry.parent, *bases]))
    for number, line in enumerate(decoded.text.split("\n"), 1):
        if not (name := line.strip().removeprefix("./")):
            continue
        tried = (find_file(x, y, decoded.encoding) for y in _spellings(name) for x in folders)
        if (file := next(filter(None, tried), None)) is None:
            raise DatasetError(
                f"line {number} of {entry} names {name!r}, but there is no such file; correct the "
                "line, or set `root` to the folder where the paths start"
            )
        found.append(file)
    return found


def _explain_no_labels(writer: AnnotationWriter, image: str, split: str) -> None:
    """Only a test set is expected to have no labels. Any other has them in an unknown place."""
    looked = next(YOLO_FILES.folders_for(os.path.dirname(image)))
    if split_in(split) != "test":
        raise DatasetError(
            f"no image has a label file: that of {image} would be {Path(image).stem}.txt in "
            f'{looked}. Put the labels there. To serve the images alone, use format="folder"'
        )
    writer.warn("no image has a label file, so none has a box", f"there is none in {looked}")


def _read_labels(
    writer: AnnotationWriter, images: Sequence[FoundFile], config: YoloConfig, progress: Progress
) -> bool:
    """Add the images with their objects, and return whether any has a label file."""
    labels = label_files(writer, images, YOLO_FILES)
    labelled = {os.path.dirname(x) for (x, _), label in zip(images, labels, strict=True) if label}
    folders = dict.fromkeys(os.path.dirname(path) for path, _ in images)
    for folder in (x for x in folders if labelled and x not in labelled):
        finding = "folders in which no image has a label file are served as background"
        writer.warn(finding, folder.removeprefix(f"{writer.listing.base}/"))
    lengths: Counter[int] = Counter()
    for done, (image, label) in enumerate(zip(images, labels, strict=True)):
        if not done % 1000:
            progress("reading annotations", done, len(images))
        objects, classes, fault = [], [], ""
        for number, line in enumerate(writer.read(label).text.split("\n") if label else (), 1):
            try:
                if values := _numbers_in(line):
                    classes.append(_class_of(values[0], len(config.names)))
                    objects.append(_add_object(writer, values[1:], config.keypoint_shape))
                    lengths[len(values)] += 1
            except (ValueError, OverflowError) as error:
                fault = f"line {number} of {os.path.basename(label or '')} {error}"
                break
        writer.add_image(image, objects, classes, fault=fault)
    # Polygons differ in length, except for turned boxes. Lines of keypoints are all alike.
    if len(lengths) == 1 and min(lengths) > 9 and lengths.total() > 1 and not config.keypoint_shape:
        finding = "its lines are read as polygons, but they are all equally long. If they are "
        writer.warn(finding + "keypoints, give `kpt_shape` in data.yaml", f"{min(lengths)} numbers")
    return any(labels)


def _numbers_in(line: str) -> list[float]:
    words = line.partition("#")[0].replace(";", " ").strip(" \t\x1a").split()
    words = words[0].split(",") if len(words) == 1 else words
    try:
        # A comma that is left inside a number is a decimal comma, as some locales write it.
        return [float(word.rstrip(",").replace(",", ".")) for word in words if word.strip(",")]
    except ValueError:
        raise ValueError(f"is not a line of numbers: {line[:60]!r}; correct it") from None


def _class_of(value: float, count: int) -> int:
    if not (value.is_integer() and 0 <= value < (count or MOST_CLASSES)):
        known = f"the dataset's classes are 0 to {count - 1}" if count else "classes count from 0"
        raise ValueError(f"has the class {value:g}, but {known}; correct the line or the names")
    return int(value)


def _has_pixel_keypoints(numbers: Sequence[float], width: int) -> bool:
    """A point that is not labelled may lie anywhere, and one without a visibility is then at -1."""
    points = (numbers[n : n + width] for n in range(0, len(numbers), width))
    return any(max(point[:2]) > 1 + _MARGIN for point in points if all(point[2:]))


def _add_object(
    writer: AnnotationWriter, values: list[float], keypoint_shape: tuple[int, int] | None
) -> int:
    point_numbers = keypoint_shape[0] * keypoint_shape[1] if keypoint_shape else 0
    is_polygon = not keypoint_shape and len(values) >= 6 and not len(values) % 2
    if not is_polygon and len(values) not in (4, 4 + point_numbers):
        longer = "a polygon an odd number from 7. For keypoints, give `kpt_shape` in data.yaml"
        if keypoint_shape:
            longer = f"one with keypoints {5 + point_numbers}; correct the line or `kpt_shape`"
        raise ValueError(f"has {len(values) + 1} numbers, but a box has 5 and {longer}")
    shape = values if is_polygon else values[:4]
    if not all(-_MARGIN <= value <= 1 + _MARGIN for value in shape):
        raise ValueError(
            "has coordinates far outside 0 to 1; divide pixels by the image's width and height"
            + ". If they are keypoints, give `kpt_shape` in data.yaml" * is_polygon
        )
    if keypoint_shape and _has_pixel_keypoints(values[4:], keypoint_shape[1]):
        raise ValueError(
            "has keypoints far outside 0 to 1; divide pixels by the image's width and height"
        )
    if is_polygon:
        box = min(shape[::2]), min(shape[1::2]), max(shape[::2]), max(shape[1::2])
    else:
        x, y, width, height = *shape[:2], abs(shape[2]) / 2, abs(shape[3]) / 2
        box = x - width, y - height, x + width, y + height
    # Rounding puts a box at the edge just outside it, where SanitizeBoundingBoxes would drop it.
    inside = [min(max(value, 0.0), 1.0) for value in box]
    if is_polygon:
        return writer.add_object(inside, segmentation=[shape])
    return writer.add_object(inside, keypoints=values[4:])
