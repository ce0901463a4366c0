"""Says where a dataset is and how to read it."""

import os
from dataclasses import dataclass, fields, replace
from typing import Any, Literal

from dataserver_client.errors import UsageError, unknown_name


@dataclass(frozen=True, init=False)
class DatasetSpec:
    """A dataset's settings: the same keys as a `[datasets.NAME]` table of a config file."""

    path: str | None = None
    format: str | None = None  # told from the content unless named
    root: str | None = None  # where a list file's relative paths start
    stored_color: Literal["rgb", "bgr"] = "bgr"  # of raw three-channel Datums
    exif_orientation: bool = False
    readers: int = 1
    transforms: tuple[Any, ...] = ()  # for loaders that name none

    # A Caffe prototxt.
    phase: Literal["train", "test"] | None = None
    stage: str | tuple[str, ...] | None = None

    # Python that the workers run: the object itself, or in a config file "module:name".
    python: Any = None  # a map-style dataset, or a function that builds one
    collate_fn: Any = None
    decoder: Any = None  # turns a database's (key, value) into a sample

    def __init__(self, path: str | os.PathLike[str] | None = None, **settings: Any) -> None:
        known = [field.name for field in fields(self)]
        for name, value in {"path": path, **settings}.items():
            if name not in known:
                raise UsageError(unknown_name("dataset setting", name, known))
            if isinstance(value, os.PathLike):
                value = os.fspath(value)
            object.__setattr__(self, name, tuple(value) if isinstance(value, list) else value)

    def anchored(self, folder: str) -> "DatasetSpec":
        """With its relative paths starting at `folder`."""
        paths = {name: getattr(self, name) for name in ("path", "root")}
        return replace(
            self,
            **{
                name: os.path.join(folder, os.path.expanduser(path))
                for name, path in paths.items()
                if isinstance(path, str)
            },  # type: ignore[arg-type]
        )
