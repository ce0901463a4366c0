"""Notices the annotations that a folder of images holds or belongs to, at little cost."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path

from dataserver.codecs.signatures import has_image_suffix
from dataserver.datasets.annotations.coco import coco_files, head_of
from dataserver.datasets.annotations.layout import (
    IMAGE_FOLDERS,
    VOC_FILES,
    YOLO_FILES,
    LabelFiles,
    find_file,
    some_entries,
)
from dataserver.datasets.annotations.yolo_config import configs_in, enclosing_folders
from dataserver_client.common.text_files import read_text

_FOLDERS_TRIED = 12
_IMAGES_TRIED = 8  # in each folder
_HEAD_BYTES = 2048
_YOLO_LINE = re.compile(r"\A\s*\d+(?:\.0*)?(?:,?[ \t]+-?\d+(?:[.,]\d+)?(?:e[-+]?\d+)?){4}")
_VOC_START = re.compile("<annotation[ >]")
_FILE_NAME = re.compile(r'"file_name"\s*:\s*"(?:[^"]*[/\\])?([^"/\\]+)"')


def annotations_advice(folder: Path) -> str | None:
    """Return a warning that says how to serve the folder's annotations, if it has any."""
    with suppress(OSError):
        for what, way in _findings(Path(os.path.abspath(folder))):
            return f"its images have {what}, which are not served. To get them, {way}"
    return None


def _findings(folder: Path) -> Iterator[tuple[str, str]]:
    for path in sorted(coco_files(folder), key=lambda x: "train" not in f"{x.parent.name}{x.name}"):
        yield "COCO annotations", f"open {path}"
    for path in _coco_files_above(folder):
        yield "COCO annotations", f'open {path} with root="{folder}"'
    images = list(_some_images(folder))
    if any(_has_file(image, YOLO_FILES, _YOLO_LINE) for image in images):
        configs = (path for place in enclosing_folders(folder) for path in configs_in(place))
        other = next((f", or open {path} with a `split`" for path in configs), "")
        yield "YOLO labels", f'pass format="yolo"{other}'
    if any(_has_file(image, VOC_FILES, _VOC_START) for image in images):
        lists = (place / "ImageSets" / "Main" for place in (folder, folder.parent))
        other = next((f", or open a split's list in {x}" for x in lists if x.is_dir()), "")
        yield "VOC annotations", f'pass format="voc"{other}'


def _coco_files_above(folder: Path) -> Iterator[Path]:
    """A file above the folder counts only if it names the folder, or one of its images."""
    paths = coco_files(folder.parent)
    paths += coco_files(folder.parent.parent) if folder.parent.name.lower() in IMAGE_FOLDERS else []
    yield from (path for path in paths if path.stem.endswith(f"_{folder.name}"))
    for path in paths:
        names = islice(_FILE_NAME.finditer(head_of(path) or ""), _IMAGES_TRIED)
        if any(find_file(folder, name[1]) for name in names):
            yield path


def _some_images(top: Path) -> Iterator[Path]:
    """Folders that are named for images come first, since masks and labels lie beside them."""
    pending = [top]
    for _ in range(_FOLDERS_TRIED):
        if not pending:
            return
        folder = pending.pop()
        names = some_entries(folder)
        images = list(filter(has_image_suffix, names))
        yield from (folder / name for name in images[:: len(images) // _IMAGES_TRIED + 1])
        inner = sorted(
            (x for x in names if "." not in x), key=lambda x: x.lower() not in IMAGE_FOLDERS
        )
        pending += [folder / x for x in inner[:_FOLDERS_TRIED][::-1] if (folder / x).is_dir()]


def _has_file(image: Path, kind: LabelFiles, content: re.Pattern[str]) -> bool:
    for place in kind.folders_for(os.fspath(image.parent)):
        if file := find_file(place, image.stem + kind.suffix):
            return bool(content.search(read_text(file[0], size=_HEAD_BYTES).text))
    return False
