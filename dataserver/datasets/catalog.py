"""Tells what kind of dataset a path holds, and opens it."""

import os
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path

from dataserver.codecs.images import ImageSettings, using_image_settings
from dataserver.datasets import (
    annotations,
    arrays,
    caffe,
    combine,
    folder,
    image_list,
    kv,
    prototxt,
    python,
    shards,
    tables,
    tokens,
)
from dataserver.datasets.base import Dataset
from dataserver.datasets.classes import with_classes
from dataserver.datasets.combine.image_limits import ImageLimitDataset
from dataserver.datasets.combine.stored_depth import with_stored_depth
from dataserver.datasets.context import Format, OpenContext
from dataserver.datasets.kv.diagnosis import describe, explain
from dataserver.datasets.media import (
    HEAD_BYTES,
    media_role,
    with_clip_settings_for_all,
    with_media,
    without_clip_settings,
)
from dataserver.sources.patterns import expand_braces, is_glob
from dataserver.sources.registry import Opener
from dataserver_client.common.paths import scheme_of, split_paths, title_of
from dataserver_client.errors import DataChangedError, DatasetError, UsageError, unknown_name
from dataserver_client.spec import DatasetSpec

# The first format that recognises a path opens it, so the more specific formats come first.
FORMATS = {
    **python.FORMATS,
    **combine.FORMATS,
    **kv.FORMATS,
    "caffe": Format(caffe.recognises, caffe.CaffeDataset),
    **prototxt.FORMATS,
    **tokens.FORMATS,
    **arrays.FORMATS,
    **shards.FORMATS,
    **annotations.FORMATS,
    **tables.FORMATS,
    **tokens.BARE_FORMATS,
    **folder.FORMATS,
    **image_list.FORMATS,
}
_ALWAYS_ALLOWED = ("format", "transforms", "classes", "disk_cache", "storage_env")
_HINTS = {
    "size": ". It chooses among a StyleGAN2 database's sizes; to resize, use the Resize transform",
    "select": ". To choose among a dataset's fields, use `fields`",
    "axis": ". It is for arrays",
}


def open_dataset(spec: DatasetSpec, opener: Opener) -> Dataset:
    """Open the dataset, indexing it if need be. Its sources close with `opener`, even on failure.

    Raises UsageError for a wrong setting, and DatasetError for data that cannot be served.
    """
    return with_media(_open_stored(spec, opener), spec)


def _open_part(spec: DatasetSpec, opener: Opener) -> Dataset:
    return with_media(_open_stored(spec, opener), spec, is_part=True)


def _open_stored(spec: DatasetSpec, opener: Opener) -> Dataset:
    """Open the dataset with its audio and video as they are stored."""
    # A mix passes the settings for clips on to its sources.
    spec = without_clip_settings(spec) if spec.sources is None else with_clip_settings_for_all(spec)
    settings = ImageSettings(spec.max_pixels, spec.exif_orientation == "ignore")
    # A user's Python opens its own images, so its formats refuse these settings.
    if any(settings) and spec.python is None and spec.decoder is None:
        plain = replace(spec, max_pixels=None, exif_orientation=spec.exif_orientation is True)
        with using_image_settings(settings):
            return ImageLimitDataset(_open_stored(plain, opener), settings)
    # A mix passes `depth` on to its sources, whose dtypes it then compares.
    if spec.depth and spec.sources is None and spec.python is None and spec.decoder is None:
        return with_stored_depth(_open_stored(replace(spec, depth=None), opener))
    for name, candidate in FORMATS.items():
        if candidate.setting and getattr(spec, candidate.setting) is not None:
            return _open(OpenContext(Path(), spec, opener, _open_part), name)
    path = _checked_path(spec)
    # Megatron names its two files by what their names share.
    if not os.path.lexists(path) and all(os.path.isfile(f"{path}.{x}") for x in ("bin", "idx")):
        spec, path = replace(spec, path=f"{path}.idx"), Path(f"{path}.idx")
    try:
        if not _is_pattern_or_url(spec) and not path.is_dir() and not path.is_file():
            raise DatasetError(_absent(path))
        try:
            dataset = _open(OpenContext(path, spec, opener, _open_part))
        except DataChangedError:  # a stale or damaged index has just been removed
            dataset = _open(OpenContext(path, spec, opener, _open_part))
    except OSError as error:
        culprit = title_of(spec.path or "") if scheme_of(spec.path or "") else path
        if isinstance(error.filename, str | bytes):
            culprit = os.fsdecode(error.filename)
        advice = "; give this user read access" if isinstance(error, PermissionError) else ""
        raise DatasetError(f"cannot read {culprit}: {error.strerror or error}{advice}") from error
    for source in opener.sources:
        source.readers = max(source.readers, spec.readers)
    return dataset


def _checked_path(spec: DatasetSpec) -> Path:
    if not isinstance(spec.path, str) or not spec.path or "\0" in spec.path:
        raise UsageError(f"a dataset needs a path, not {spec.path!r}")
    named = [name for name, candidate in FORMATS.items() if not candidate.setting]
    if spec.format is not None and spec.format not in named:
        raise UsageError(unknown_name("format", spec.format, named))
    return Path(os.path.expanduser(spec.path)).absolute()


def _open(context: OpenContext, format: str | None = None) -> Dataset:
    if format is None and _is_pattern_or_url(context.spec):
        format = _format_of_files(context)
    format = format or context.spec.format or _recognise(context)
    _allow_only(format, context.spec)
    return with_classes(FORMATS[format].open(context), context.spec.classes)


def _allow_only(format: str, spec: DatasetSpec) -> None:
    """Refuse the settings that this format does not list, which it would otherwise ignore."""
    allowed, refusal = FORMATS[format].settings, FORMATS[format].refusal
    for name in spec._given():
        if allowed is not None and name not in (*allowed, *_ALWAYS_ALLOWED):
            usual = f"the format {format!r}; leave it out{_HINTS.get(name, '')}"
            raise UsageError(f"the setting `{name}` does not apply to {refusal or usual}")


def _is_pattern_or_url(spec: DatasetSpec) -> bool:
    path = os.path.expanduser(spec.path or "")
    if os.path.lexists(path):
        return False
    return bool(scheme_of(path) or is_glob(path) or split_paths(path)[1:]) or (
        expand_braces(path) != [path]
    )


def _format_of_files(context: OpenContext) -> str:
    files, asked = context.files, context.spec.format
    able = [name for name, x in FORMATS.items() if x.any_path or (x.remote and files.store.remote)]
    if asked is not None and asked not in able:
        raise UsageError(
            f"the format {asked!r} needs one local file or folder, not {files.title}. Give "
            "several as `sources`"
        )
    for name in [asked] if asked else able:
        if asked or ((recognises := FORMATS[name].recognises) and recognises(context)):
            return name
    if not files.objects:
        raise DatasetError(f"{files.title} does not exist or holds no files; check the path")
    first = files.objects[0]
    raise DatasetError(
        f"{files.title} names no shards of a known format ({', '.join(able)}): {first.name} holds "
        f"{describe(files.head(first)[:32])}. For images, name their folder or a list file. Give "
        "several datasets of other formats as `sources`"
    )


def _recognise(context: OpenContext) -> str:
    # Some spreadsheets are zip files, whose embedded pictures must not pass for a dataset.
    if context.path.suffix.lower() in (".xlsx", ".xls", ".ods") and context.path.is_file():
        raise DatasetError(f"{context.path} is a spreadsheet; save it as CSV, and name that file")
    for name, candidate in FORMATS.items():
        if candidate.recognises and candidate.recognises(context):
            return name
    if context.database is not None:
        raise DatasetError(explain(context.database))
    with context.path.open("rb") as file:
        head = file.read(HEAD_BYTES)
    if not head:
        raise DatasetError(f"{context.path} holds no bytes; check the program that wrote it")
    if role := media_role(head=head):
        raise DatasetError(
            f"{context.path} is one {role} file, and a dataset needs a file for each record. Name "
            f"its folder, or a pattern such as {context.path.parent}/*{context.path.suffix}. To "
            "get many records from one long recording, cut it into files"
        )
    seen, advice = describe(head[:32]), "Name one of those instead"
    if context.path.suffix.lower() in (".txt", ".csv", ".tsv", ".lst", ".jsonl"):
        seen += ", and its first lines name no image files"
        advice = "If they name files without a suffix, set `root` to the folder that holds those"
    if head.removeprefix(b"\xef\xbb\xbf").lstrip().startswith(b"[") and b"{" in head:
        advice = "If it is a JSON array of records, save it as JSON Lines, with one object a line"
    elif context.path.name.lower().endswith((".csv.gz", ".tsv.gz", ".jsonl.gz", ".txt.gz")):
        advice = "If it is a table of paths, unpack it first"
    raise DatasetError(
        f"{context.path} is not an LMDB, a LevelDB, a folder of images or a list of image files, "
        f"nor a shard, a COCO, YOLO, HDF5, NumPy or prototxt file: it holds {seen}. {advice}"
    )


def _absent(path: Path) -> str:
    if path.exists():
        return f"{path} is neither a file nor a folder; save its content to a file"
    if path.is_symlink():
        return f"{path} is a link to {path.readlink()}, which does not exist; check the link"
    beside = os.listdir(path.parent) if os.access(path.parent, os.R_OK | os.X_OK) else []
    nearest = get_close_matches(path.name, beside[:10_000], n=1, cutoff=0.8)
    return f"{path} does not exist; " + (
        f"did you mean {path.parent / nearest[0]}?" if nearest else "check the path"
    )
