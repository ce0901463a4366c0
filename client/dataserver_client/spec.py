"""Says where a dataset is and how to read it."""

import dataclasses
import math
import numbers
import os
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from functools import partial
from typing import Any, Literal, get_args

import numpy as np

from dataserver_client.common.checks import byte_count, check_int, choice
from dataserver_client.common.paths import SCHEMES, SEPARATOR, anchored, scheme_of, split_paths
from dataserver_client.common.schema import Role
from dataserver_client.common.storage_env import overridden
from dataserver_client.errors import UsageError, unknown_name

_Path = str | os.PathLike[str]
_LOADER_ARGUMENTS = ("batch_size", "shuffle", "seed", "color", "layout", "device", "records")


@dataclass(frozen=True, init=False)
class DatasetSpec:
    """Says where a dataset is and how to read it.

    Each setting is a keyword here, a keyword of `Loader`, a key of a config file's
    `[datasets.NAME]` table, and a `--set` of the commands.
    """

    path: str | None = None
    """A file, folder, pattern or URL, or a list of them."""
    format: str | None = None
    """The format's name. It is detected from the content unless it is given."""
    root: str | None = None
    """The folder at which the relative paths in a list or an annotation file start."""
    stored_color: Literal["rgb", "bgr"] = "bgr"
    """The channel order of raw three-channel Datums."""
    exif_orientation: Any = False
    """`True` turns images upright. `"ignore"` says that masks were drawn on the stored pixels."""
    max_pixels: int | None = None
    """The most pixels that one image file may have. The default is 16,384 squared."""
    readers: int = 1
    """The least number of threads that read at once. Raise it for network storage."""
    transforms: tuple[Any, ...] = ()
    """The transforms of those loaders that name none."""
    kinds: Mapping[str, Literal["image", "mask", "array"] | Role] | None = None
    """What each field holds, such as `{"boxes": "boxes"}`, so that transforms can act on it."""
    size: int | None = None
    """Which resolution of a StyleGAN2 database to serve."""
    classes: tuple[str, ...] | None = None
    """The names of the classes, in the order of their labels."""
    split: str | None = None
    """Which split to serve of a dataset that has several, such as `"train"`."""
    encoding: str | None = None
    """The encoding of text files and keys. It is detected unless it is given."""
    depth: Literal["stored"] | None = None
    """`"stored"` keeps an image file's sample type and bands, in place of 8-bit RGB."""

    disk_cache: int | None = None
    """The bytes of remote data to keep on this host's disk."""
    # These may hold secrets, so they stay out of the repr.
    storage_env: Mapping[str, str] | None = dataclasses.field(default=None, repr=False)
    """Variables such as AWS_PROFILE that override the environment's for this dataset."""

    arrays: Mapping[str, Any] | None = None
    """A dict of arrays in memory, in place of a path."""
    select: tuple[str, ...] | Mapping[str, str] | None = None
    """The stored arrays or columns to serve: a list, or a dict such as `{"label": "grade"}`."""
    axis: int | Literal["new"] | None = None
    """The axis along which the records run. `"new"` makes each file, group or array one record."""
    channels: Literal["first", "last"] | None = None
    """Where the channel axis is in arrays that `kinds` calls images."""

    dtype: str | None = None
    """The integer type of the tokens in a file that has no header."""
    window: int | None = None
    """The number of tokens in a record."""
    stride: int | None = None
    """The step from one token window's start, or from one frame of a clip, to the next."""

    frames: int | None = None
    """The number of frames in a video clip."""
    start: Literal["random", "center"] | int | None = None
    """Where a clip starts: `"random"`, `"center"` or a frame's number."""
    short_videos: Literal["error", "repeat"] | None = None
    """What becomes of a video that is shorter than its clip. By default it is a bad record."""

    zip: "tuple[DatasetSpec, ...] | Mapping[str, DatasetSpec] | None" = None
    """Datasets to serve side by side, in place of a path. Each is a path, a dict or a spec."""
    pair_by: Literal["key", "order"] | None = None
    """Whether the parts of a `zip` are paired by their records' names or by their order."""

    sources: "tuple[DatasetSpec, ...] | None" = None
    """Datasets to serve end to end, in place of a path."""
    mix: Literal["concat", "weighted", "ready"] | None = None
    """How records are drawn from the `sources`."""
    weights: tuple[float, ...] | None = None
    """Each source's share of an epoch."""

    phase: Literal["train", "test"] | None = None
    """Which phase's data layer of a Caffe net to serve."""
    stage: str | tuple[str, ...] | None = None
    """The stage or stages that choose among a Caffe net's data layers."""

    python: Any = None
    """A map-style dataset or a function that builds one. In a config it is `"module:name"`."""
    collate_fn: Any = None
    """A function that makes a batch from the samples of `python` or `decoder`."""
    decoder: Any = None
    """A function that turns a database's key and value into a sample."""

    def __init__(self, path: _Path | Sequence[_Path] | None = None, **settings: Any) -> None:
        known = [field.name for field in fields(self)]
        for name, value in {"path": path, **settings}.items():
            if name not in known:
                if name in _LOADER_ARGUMENTS:
                    raise UsageError(f"{name} is no dataset setting; give it to the Loader")
                hint = "; `select` names the stored arrays to serve" if name == "fields" else ""
                raise UsageError(unknown_name("dataset setting", name, known) + hint)
            if value is not None:
                check = _CHECKS.get(name)
                object.__setattr__(self, name, check(name, value) if check else value)
        self._check_together()

    def _given(self) -> list[str]:
        """The names of the settings that are not at their defaults."""
        values = ((field, getattr(self, field.name)) for field in fields(self))
        return [
            field.name
            for field, value in values
            if value is not None and (field.default is None or value != field.default)
        ]

    def _anchored(self, folder: str) -> "DatasetSpec":
        """Return a copy whose relative paths, and those of its parts, start at `folder`."""
        changes: dict[str, Any] = {}
        for name in ("path", "root", "zip", "sources"):
            value = getattr(self, name)
            if isinstance(value, str):
                changes[name] = anchored(value, folder)
            elif isinstance(value, Mapping):
                changes[name] = {field: part._anchored(folder) for field, part in value.items()}
            elif value is not None:
                changes[name] = [part._anchored(folder) for part in value]
        return replace(self, **changes)

    def _names_url(self) -> bool:
        parts = self.zip.values() if isinstance(self.zip, Mapping) else self.zip or self.sources
        return bool(scheme_of(self.path or "")) or any(x._names_url() for x in parts or ())

    def _within(self, whole: "DatasetSpec") -> "DatasetSpec":
        """Return a copy of this part with the storage settings that it leaves to the whole."""
        cache = whole.disk_cache if self.disk_cache is None else self.disk_cache
        variables = overridden(whole.storage_env or {}, self.storage_env)
        return replace(self, disk_cache=cache, storage_env=variables or None)

    def _check_together(self) -> None:
        given = self._given()
        for one in ("path", "python"):
            origins = [name for name in (one, "arrays", "zip", "sources") if name in given]
            if len(origins) > 1:
                raise UsageError(
                    f"{origins[0]} and {origins[1]} both say where the data is; give only one"
                )
        for name, needed in (("mix", "sources"), ("weights", "sources"), ("pair_by", "zip")):
            if name in given and needed not in given:
                raise UsageError(f"{name} applies only to a dataset with `{needed}`")
        if self.stride and not (self.window or self.frames or self.sources):
            raise UsageError("stride applies only to tokens with a `window` or video with `frames`")
        if self.channels and not (self.kinds or self.sources):
            raise UsageError("channels applies only to arrays that `kinds` makes images or masks")
        if self.weights is None:
            if self.mix == "weighted":
                raise UsageError('mix = "weighted" needs weights, one for each of the sources')
        elif self.mix not in (None, "weighted"):
            raise UsageError(f'weights apply only to mix = "weighted", not to "{self.mix}"')
        elif len(self.weights) != len(self.sources or ()):
            raise UsageError(
                f"there are {len(self.weights)} weights for {len(self.sources or ())} sources"
            )


def _text(name: str, value: object) -> str:
    if not isinstance(value, str) or not value or "\0" in value:
        raise UsageError(f"{name} must be text that is not empty, not {value!r}")
    return value


def _path(name: str, value: object, schemes: Sequence[str] = ()) -> str:
    if isinstance(value, os.PathLike | bytes):
        value = os.fsdecode(value)
    if not isinstance(value, str) or not value or "\0" in value:
        raise UsageError(f"{name} must name a file or folder, not {value!r}")
    if value.startswith("pipe:") and not os.path.lexists(value):
        raise UsageError(
            f"{name} is a `pipe:` command, and those are never run; give a path or URL"
        )
    if scheme_of(value) not in (None, *schemes):
        raise UsageError(
            f"{name} must name a file or folder, not the URL {value}. Copy or mount the data "
            "first. A daemon's endpoint goes in `server`"
        )
    return value


def _paths(name: str, value: object) -> str:
    each = partial(_path, schemes=SCHEMES)
    listed = isinstance(value, list | tuple)
    joined = SEPARATOR.join(_series(name, value, each)) if listed else each(name, value)
    if len({scheme_of(each(name, path)) for path in split_paths(joined)}) > 1:
        raise UsageError(
            f"{name} names files in different kinds of storage; give them as `sources`"
        )
    return joined


def _orientation(name: str, value: object) -> bool | str:
    if isinstance(value, str) and value == "ignore":
        return value
    if not isinstance(value, bool | np.bool_):
        raise UsageError(f'{name} must be true or false, or "ignore", not {value!r}')
    return bool(value)


def _encoding(name: str, value: object) -> str:
    try:
        "a".encode(text := _text(name, value))
    except (LookupError, UnicodeError):
        raise UsageError(f'{name} must be one such as "utf-8" or "gbk", not {value!r}') from None
    return text


def _axis(name: str, value: object) -> str | int:
    if not isinstance(value, str):
        return check_int(name, value)
    if value != "new":
        raise UsageError(f'{name} must be a whole number or "new", not {value!r}')
    return value


def _start(name: str, value: object) -> str | int:
    if isinstance(value, str):
        return choice(name, value, choices=("random", "center"))
    return check_int(name, value, least=0)


def _series(name: str, value: object, each: Callable[[str, Any], Any]) -> tuple[Any, ...]:
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not value:
        raise UsageError(f"{name} must be a list of at least one item, not {value!r}")
    return tuple(each(f"{name}[{number}]", item) for number, item in enumerate(value))


def _table(name: str, value: object, each: Callable[[str, Any], Any]) -> dict[str, Any]:
    if not isinstance(value, Mapping) or not value:
        raise UsageError(f"{name} must be a table (a dict) of at least one field, not {value!r}")
    return {
        _text(f"a name in {name}", key): each(f"{name}.{key}", item) for key, item in value.items()
    }


def _stage(name: str, value: object) -> str | tuple[str, ...]:
    if isinstance(value, list | tuple):
        return _series(name, value, _text) if value else ()
    return _text(name, value)


def _select(name: str, value: object) -> tuple[str, ...] | dict[str, str]:
    if isinstance(value, Mapping):
        return _table(name, value, _text)
    return _series(name, [value] if isinstance(value, str) else value, _text)


def _token_dtype(name: str, value: Any) -> str:
    try:
        dtype = np.dtype(value if isinstance(value, type) else str(value).removeprefix("torch."))
    except (TypeError, ValueError, SyntaxError):
        dtype = np.dtype(object)
    if dtype.kind not in "iu" or dtype.byteorder == ">":
        raise UsageError(
            f'{name} is the integer type of stored tokens, such as "uint16", not {value!r}'
        )
    return dtype.name


def _classes(name: str, value: Any) -> tuple[str, ...]:
    """Names in order, or a table of each name's label, such as torchvision's class_to_idx."""
    if isinstance(value, Mapping):
        labels = [check_int(f"{name}[{key!r}]", label) for key, label in value.items()]
        if sorted(labels) != list(range(len(labels))):
            raise UsageError(f"the labels in {name} must be 0 to {len(labels) - 1}, each once")
        value = sorted(value, key=value.__getitem__)
    names = tuple(map(str, _series(name, value, _text)))
    for repeated, count in Counter(names).most_common(1):
        if count > 1:
            raise UsageError(f"{name} names {repeated!r} twice; each class has one label")
    return names


def _transforms(name: str, value: Any) -> tuple[Any, ...]:
    return tuple(value) if isinstance(value, list | tuple) else (value,)


def _array(name: str, value: Any) -> Any:
    """An array of plain values, or a list of str, of bytes or of unequal arrays."""
    if isinstance(value, np.ndarray) and value.dtype.kind in "OT" and value.ndim == 1:
        value = value.tolist()
    if isinstance(value, list | tuple) and value:
        for text in (str, bytes):
            if all(isinstance(item, text) for item in value):
                return list(value)
        if any(isinstance(item, str | bytes) for item in value):
            raise UsageError(f"{name} mixes text with other values; make them all alike")
    try:
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        if isinstance(error, ValueError) and isinstance(value, list | tuple):
            return _unequal_arrays(name, value)
        raise UsageError(f"{name} cannot be made into a NumPy array: {error}") from None
    if array.dtype.hasobject:
        raise UsageError(f"{name} holds Python objects; give numbers or text, or a Python dataset")
    return array


def _unequal_arrays(name: str, value: Sequence[Any]) -> list[Any]:
    """Give all rows one dtype. An empty row, such as `[]`, takes the axes of the others."""
    rows = [_array(f"{name}[{number}]", row) for number, row in enumerate(value)]
    if not all(isinstance(row, np.ndarray) and row.dtype.kind in "biufc" for row in rows):
        raise UsageError(
            f"{name} has rows of different shapes, and some are not arrays of numbers. Serve them "
            "through a Python dataset"
        )
    if not all(row.ndim for row in rows):
        raise UsageError(f"{name} mixes single numbers with arrays; make them all alike")
    filled = [row for row in rows if row.shape != (0,)]
    first, dtype = filled[0], np.result_type(*{row.dtype for row in filled})
    for number, row in enumerate(rows):
        if row.shape != (0,) and row.ndim != first.ndim:
            raise UsageError(
                f"{name}[{number}] is {row.shape}, but an earlier row is {first.shape}. Rows of "
                "different shapes must have equally many axes"
            )
    shapes = ((0, *first.shape[1:]) if row.shape == (0,) else row.shape for row in rows)
    return [x.astype(dtype, copy=False).reshape(y) for x, y in zip(rows, shapes, strict=True)]


def _part(name: str, value: object) -> DatasetSpec:
    if isinstance(value, DatasetSpec):
        return value
    try:
        if isinstance(value, Mapping):
            return DatasetSpec(**{str(key): item for key, item in value.items()})
        if isinstance(value, str | os.PathLike):
            return DatasetSpec(value)
    except UsageError as error:
        raise UsageError(f"in {name}: {error}") from None
    raise UsageError(f"{name} must be a path or a table of settings, not a {type(value).__name__}")


def _zip(name: str, value: object) -> tuple[DatasetSpec, ...] | dict[str, DatasetSpec]:
    if not isinstance(value, Mapping):
        return _series(name, value, _part)
    parts = {
        field: {"arrays": {field: part}} if isinstance(part, np.ndarray) else part
        for field, part in value.items()
    }
    return _table(name, parts, _part)


def _weight(name: str, value: object) -> float:
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        weight = float(value)
        if 0 <= weight < math.inf:
            return weight
    raise UsageError(f"{name} must be a number of at least 0, not {value!r}")


def _weights(name: str, value: object) -> tuple[float, ...]:
    weights = _series(name, value, _weight)
    if not any(weights):
        raise UsageError("the weights are all 0; at least one source must be drawn from")
    return weights


def _kinds(name: str, value: object) -> dict[str, str]:
    if isinstance(value, Mapping):  # A number is a place in a Python dataset's tuple.
        value = {str(key) if type(key) is int else key: kind for key, kind in value.items()}
    return _table(name, value, _one_of("image", "mask", "array", *get_args(Role)))


def _variables(name: str, value: object) -> dict[str, str]:
    """The error does not quote the value, which may hold secrets."""
    if isinstance(value, Mapping) and all(isinstance(x, str) for x in (*value, *value.values())):
        return dict(value)
    raise UsageError(f'{name} must be a table (a dict) of text, such as {{"AWS_PROFILE": "data"}}')


def _one_of(*choices: str) -> Callable[[str, Any], str]:
    return partial(choice, choices=choices)


_CHECKS: dict[str, Callable[[str, Any], Any]] = {
    "path": _paths,
    "format": _text,
    "split": _text,
    "encoding": _encoding,
    "depth": _one_of("stored"),
    "frames": partial(check_int, least=1, most=1 << 14),
    "start": _start,
    "short_videos": _one_of("error", "repeat"),
    "root": _path,
    "stored_color": _one_of("rgb", "bgr"),
    "exif_orientation": _orientation,
    "max_pixels": partial(check_int, least=1),
    "readers": partial(check_int, least=1),
    "transforms": _transforms,
    "kinds": _kinds,
    "size": partial(check_int, least=1),
    "classes": _classes,
    "disk_cache": byte_count,
    "storage_env": _variables,
    "arrays": partial(_table, each=_array),
    "select": _select,
    "axis": _axis,
    "dtype": _token_dtype,
    "window": partial(check_int, least=1),
    "stride": partial(check_int, least=1),
    "channels": _one_of("first", "last"),
    "zip": _zip,
    "pair_by": _one_of("key", "order"),
    "sources": partial(_series, each=_part),
    "mix": _one_of("concat", "weighted", "ready"),
    "weights": _weights,
    "phase": _one_of("train", "test"),
    "stage": _stage,
}
