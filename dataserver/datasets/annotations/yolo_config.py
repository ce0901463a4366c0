"""What a YOLO dataset's `data.yaml` or list of names says: its classes, keypoints and splits."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from dataserver.datasets.annotations.layout import IMAGE_FOLDERS, YOLO_FILES, some_entries
from dataserver.datasets.splits import split_in
from dataserver_client.common.text_files import read_text
from dataserver_client.errors import DatasetError

MOST_CLASSES = 1 << 20
_LARGEST_YAML = 4 << 20
_CLASS_KEY = re.compile(r"""(?:^|[{,])\s*["']?(?:names|nc)["']?\s*:""", re.MULTILINE)
_SPLIT_KEY = re.compile(
    r"""(?:^|[{,])\s*["']?(?:train|val|valid|test)["']?\s*:""", re.MULTILINE | re.IGNORECASE
)
_NOTHING = ("", "null", "Null", "NULL", "~", "None")


class YoloConfig(NamedTuple):
    names: list[str]  # They are numbers if only `nc` is given, and there are none if nothing is.
    has_names: bool = False
    keypoint_shape: tuple[int, int] | None = None
    folder: str = ""  # This is its `path`.
    splits: dict[str, list[str]] | None = None
    warnings: Sequence[str] = ()


def is_config(path: Path, encoding: str | None = None, is_named: bool = False) -> bool:
    """A file that the user has named needs only classes or splits. Any other needs both."""
    if path.suffix.lower() not in (".yaml", ".yml") or not path.is_file():
        return False
    text = read_text(path, encoding, _LARGEST_YAML).text
    return (any if is_named else all)(key.search(text) for key in (_CLASS_KEY, _SPLIT_KEY))


def configs_in(folder: Path) -> list[Path]:
    """Return a folder's data.yaml, or else every other file of that kind in it."""
    found = []
    for name in some_entries(folder):
        with suppress(OSError):
            found += (
                [folder / name] if name.lower().endswith("ml") and is_config(folder / name) else []
            )
    return [path for path in found if path.stem == "data"] or found


def read_config(path: Path, encoding: str | None) -> YoloConfig:
    import yaml

    decoded = read_text(path, encoding)
    try:
        # This loader leaves all values as text, so a class called "no" does not become False.
        given = yaml.load(decoded.text.expandtabs(2), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise DatasetError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(given, dict):
        raise DatasetError(f"{path} is not a YOLO dataset's data.yaml; name that, or its folder")
    _check_size(given, path)
    given = {key: value for key, value in given.items() if value not in _NOTHING and value}
    splits = {
        key.lower(): [str(entry) for entry in (value if isinstance(value, list) else [value])]
        for key, value in given.items()
        if split_in(key) or key == "minival"
    }
    try:
        names = _names(given, path.parent, encoding)
        shape = _keypoint_shape(given["kpt_shape"]) if "kpt_shape" in given else None
    except (ValueError, TypeError) as error:
        raise DatasetError(f"{path} is not valid: {error}; correct it") from None
    folder = str(given.get("path", ""))
    return YoloConfig(names, "names" in given, shape, folder, splits, decoded.warnings)


def _check_size(document: object, path: Path) -> None:
    """YAML's aliases repeat a value at no cost, so a short file can stand for gigabytes."""
    room, pending = _LARGEST_YAML, [document]
    while pending:
        value = pending.pop()
        room -= len(value) if isinstance(value, str | list | dict) else 0
        if room < 0:
            raise DatasetError(
                f"{path} holds more than {_LARGEST_YAML >> 20} MiB once its aliases are filled in, "
                "so it is not a YOLO dataset's data.yaml; correct it"
            )
        if isinstance(value, list | dict):
            pending += [*value, *value.values()] if isinstance(value, dict) else value


def _names(given: dict[str, Any], folder: Path, encoding: str | None) -> list[str]:
    names, count = given.get("names"), int(given.get("nc", 0))
    if isinstance(names, str):
        if not (folder / names).is_file():
            raise ValueError("`names` must be a list, or a number and a name on each line")
        names = _listed_names(folder / names, encoding).names
    if isinstance(names, list):
        names = dict(enumerate(names))
    by_number = {int(number): str(name) for number, name in (names or {}).items()}
    if not all(0 <= number < MOST_CLASSES for number in (*by_number, count)):
        raise ValueError(f"class numbers must be from 0 to {MOST_CLASSES:,}")
    length = max(by_number, default=count - 1) + 1
    if count and count != length:
        raise ValueError(f"`nc` is {count}, but `names` has {length} classes")
    return [by_number.get(number) or str(number) for number in range(length)]


def _keypoint_shape(given: Any) -> tuple[int, int]:
    shape = tuple(map(int, given)) if isinstance(given, list) else ()
    if len(shape) != 2 or shape[0] < 1 or shape[1] not in (2, 3):
        raise ValueError("`kpt_shape` must be the number of keypoints and 2 or 3, such as [17, 3]")
    return shape[0], shape[1]


def _listed_names(path: Path, encoding: str | None) -> YoloConfig:
    decoded = read_text(path, encoding)
    names = [line.strip() or str(n) for n, line in enumerate(decoded.text.rstrip().split("\n"))]
    return YoloConfig(names if decoded.text.strip() else [], True, warnings=decoded.warnings)


def config_near(folder: Path, encoding: str | None) -> YoloConfig:
    """Return the classes and keypoints that a folder has, or the dataset that it is a part of."""
    labels = [Path(x) for x in YOLO_FILES.folders_for(os.fspath(folder))]
    for place in dict.fromkeys([*enclosing_folders(folder), *labels]):
        configs = [read_config(path, encoding) for path in configs_in(place)]
        lists = [x for x in some_entries(place) if x.endswith(".names")]
        lists = lists or ["classes.txt"] * (place / "classes.txt").is_file()
        configs = configs or [_listed_names(place / name, encoding) for name in lists]
        if any(config[:3] != configs[0][:3] for config in configs):
            raise DatasetError(
                f"the files in {place} name different classes; give the path of the right "
                "data.yaml, or move the other lists of names away"
            )
        if configs:
            return configs[0]._replace(splits=None)
    return YoloConfig([])


def enclosing_folders(folder: Path) -> Iterator[Path]:
    """Yield the folder, and those above it for as long as they are named like a dataset's parts."""
    yield folder
    for inner in (folder, folder.parent):
        if not (split_in(inner.name) or inner.name.lower() in (*IMAGE_FOLDERS, "obj")):
            return
        yield inner.parent
