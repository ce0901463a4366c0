"""Finds the folder where a net's relative paths start: Caffe's working directory."""

import os
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from dataserver.datasets.prototxt.image_list import RULES, lines
from dataserver.datasets.prototxt.layer import DataLayer
from dataserver.datasets.prototxt.text import read_head
from dataserver_client.errors import DatasetError


class _RequiredPath(NamedTuple):
    name: str
    named_by: str
    advice: str = ""


def locate(base: Path, name: str) -> Path:
    """Join `name` to `base`, allowing for the backslashes of a net that was written on Windows."""
    return base / (name if os.path.exists(base / name) else name.replace("\\", "/"))


def find_base(layer: DataLayer, root: str | None) -> Path:
    """The one folder from which the layer's paths, and the first one in its list, all exist."""
    fitting: dict[tuple[Path, ...], Path] = {}
    misses: list[tuple[int, _RequiredPath, Path]] = []
    for base in _candidates(layer.path, root):
        found: list[Path] = []
        for required in _required_paths(layer, base):
            if not os.path.exists(path := locate(base, required.name)):
                misses.append((len(found), required, base))
                break
            found.append(path.resolve())
        else:
            fitting.setdefault(tuple(found), base)
    if len(fitting) == 1:
        return next(iter(fitting.values()))
    if fitting:
        raise DatasetError(
            f"the paths in {layer.path} lead to different files from "
            f"{' and from '.join(map(str, fitting.values()))}; set `root` to the right folder"
        )
    furthest, required, base = max(misses, key=lambda miss: miss[0])
    missing = f"{required.named_by} is {required.name!r}, which"
    if os.path.isabs(required.name):
        raise DatasetError(f"{missing} does not exist; correct it{required.advice}")
    several = sum(miss[0] == furthest for miss in misses) > 1
    places = "the net's folder, any above it or the working directory" if several else base
    raise DatasetError(
        f"{missing} is not in {places}; correct it, or set `root` to the folder that Caffe was "
        f"run from{required.advice}"
    )


def _required_paths(layer: DataLayer, base: Path) -> Iterator[_RequiredPath]:
    """Yield the paths that must exist. The list is read only after its own path is checked."""
    yield _RequiredPath(layer.source, f"the source in {layer.path}")
    if layer.mean_file is not None:
        advice = ". `dataserver mean` makes such a file"
        yield _RequiredPath(layer.mean_file, f"the mean_file in {layer.path}", advice)
    listed = locate(base, layer.source)
    if layer.type == "Data":
        return
    if not listed.is_file():
        raise DatasetError(f"in {layer.path}, {layer.title} needs a list file, not {listed}")
    if layer.type == "ImageData":
        for line in islice(lines(read_head(listed), layer.root_folder), 1):
            yield _RequiredPath(
                line.name, f"the path on line {line.number} of {listed}", f". {RULES}"
            )
    else:
        for name in read_head(listed).text.split()[:1]:
            yield _RequiredPath(name, f"the first file in {listed}")


def _candidates(net: Path, root: str | None) -> list[Path]:
    if root is not None:
        folder = Path(os.path.expanduser(root))
        if not folder.is_dir():
            raise DatasetError(f"the root {folder} is not a folder; check the `root` setting")
        return [folder.resolve()]
    folders = [*Path(os.path.normpath(net)).parents, *net.resolve().parents]
    with suppress(FileNotFoundError):  # the working directory may have been removed
        folders.append(Path.cwd())
    return list(dict.fromkeys(folder.resolve() for folder in folders))
