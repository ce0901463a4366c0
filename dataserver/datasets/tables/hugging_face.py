"""Finds a split's files in a folder that Hugging Face's `datasets` saved, or in a repository."""

import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from dataserver.datasets.splits import choose_split, files_of_split
from dataserver.sources.file_set import FileSet
from dataserver.sources.patterns import glob_matches
from dataserver.sources.store import StoredObject
from dataserver_client.common.text_files import decode_text
from dataserver_client.errors import DatasetError, UsageError

_MOST_METADATA_BYTES = 64 << 20
_HEADER = re.compile(r"\s*---\r?\n(.*?)\r?\n---", re.DOTALL)


def is_saved(files: FileSet) -> bool:
    """Whether `save_to_disk` wrote this folder."""
    state = files.child("state.json")
    return bool(files.child("dataset_dict.json") or (state and b"_data_files" in files.head(state)))


def saved_files(files: FileSet, split: str | None) -> list[StoredObject]:
    """The files in their stated order. Others, such as `cache-*.arrow`, are no part of it."""
    prefix = ""
    try:
        if files.child("dataset_dict.json"):
            names = _json(files, "dataset_dict.json")["splits"]
            prefix, split = choose_split({x: f"{x}/" for x in names}, split, files.title), None
        state = _json(files, f"{prefix}state.json")
        if split is not None:
            folder = (files.folder or "").rpartition("/")[2]
            choose_split({state.get("_split") or "train": 0, folder: 0}, split, files.title)
        return [_file(files, prefix, entry["filename"]) for entry in state["_data_files"]]
    except (AttributeError, KeyError, TypeError) as error:
        raise DatasetError(
            f"the metadata in {files.title} is not what `save_to_disk` writes ({error!r}); save "
            "the dataset again, or name its .arrow files"
        ) from None


def _file(files: FileSet, prefix: str, name: str) -> StoredObject:
    files.child(name)  # This refuses an absolute name, which the prefix would hide.
    if (stored := files.child(prefix + name)) is None:
        raise DatasetError(f"{files.title} lacks its file {prefix}{name}; fetch it again")
    return stored


def _json(files: FileSet, name: str) -> Any:
    try:
        return json.loads(files.store.content(_file(files, "", name), 0, _MOST_METADATA_BYTES))
    except (ValueError, RecursionError) as error:
        raise DatasetError(
            f"{name} in {files.title} is damaged ({error}); fetch it again"
        ) from None


def repository_files(
    files: FileSet, tables: Sequence[StoredObject], split: str | None
) -> list[StoredObject]:
    """The `configs` in a README's header say which files a split has, or else their names do."""
    try:
        configs = _configs(files)
        splits = _splits(configs, files.title) if configs else None
        patterns = choose_split(splits, split, files.title) if splits else None
        chosen = [x for pattern in patterns or () for x in _matches(files, tables, pattern)]
    except (AttributeError, KeyError, TypeError) as error:
        raise DatasetError(
            f"the `configs` in the README.md of {files.title} make no sense ({error!r}); name the "
            "files with a pattern"
        ) from None
    chosen = files_of_split(files, tables, split) if patterns is None else [*dict.fromkeys(chosen)]
    if files.folder is not None:
        _require_all_numbers(chosen)
    return chosen


def _configs(files: FileSet) -> Any:
    readme = files.child("README.md")
    content = files.store.content(readme, 0, _MOST_METADATA_BYTES) if readme else b""
    header = _HEADER.match(decode_text(content, "README.md", whole=False).text)
    if not header or not re.search("^configs:", header[1], re.MULTILINE):
        return None
    try:
        import yaml
    except ImportError:
        raise DatasetError(
            f"the README.md of {files.title} names its splits, and reading it needs PyYAML. "
            "Install the extra `parquet`, as in `pip install '.[parquet]'` in dataserver's folder"
        ) from None

    try:
        return yaml.safe_load(header[1])["configs"]
    except (yaml.YAMLError, RecursionError) as error:
        raise TypeError(str(error)) from None


def _splits(configs: Sequence[Mapping[str, Any]], where: str) -> dict[str, list[str]] | None:
    usual = [x for x in configs if x.get("default") or x.get("config_name") == "default"]
    if len(configs) > 1 and not usual:
        raise UsageError(
            f"{where} has the configurations {[x['config_name'] for x in configs[:20]]}. Name the "
            "folder of one, or its files with a pattern"
        )
    config = (usual or configs)[0]
    folder = f"{config['data_dir']}/" if config.get("data_dir") else ""
    if (entries := config.get("data_files")) is None:
        if folder:
            raise UsageError(f"{where} keeps its data in {folder}; name that folder")
        return None
    if isinstance(entries, Mapping):
        entries = [{"split": name, "path": path} for name, path in entries.items()]
    splits: dict[str, list[str]] = {}
    for entry in _listed(entries):
        name, paths = (
            ("train", entry) if isinstance(entry, str) else (entry["split"], entry["path"])
        )
        splits.setdefault(str(name), []).extend(folder + path for path in _listed(paths))
    return splits


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _matches(files: FileSet, tables: Sequence[StoredObject], pattern: str) -> list[StoredObject]:
    files.child(pattern)  # This refuses one that leads outside.
    parts, skipped = [x for x in pattern.split("/") if x != "."], len(files.folder or "") + 1
    if found := [x for x in tables if glob_matches(parts, x.name[skipped:].split("/"))]:
        return found
    raise DatasetError(
        f"the README.md of {files.title} names {pattern!r}, which matches no Parquet or Arrow "
        "file. Fetch those files, or name the ones that are there with a pattern"
    )


def _require_all_numbers(shards: Sequence[StoredObject]) -> None:
    """An unfinished download must not pass for the whole split."""
    counts: dict[tuple[str, int], int] = {}
    for stored in shards:
        if match := re.fullmatch(r"(.*)-\d{5}-of-(\d{5})[^/]*", stored.name):
            key = match[1], int(match[2])
            counts[key] = counts.get(key, 0) + 1
    for (stem, stated), count in counts.items():
        if count < stated:
            raise DatasetError(
                f"only {count} of the {stated} files {stem}-* are there. Fetch the others, or "
                "name these with a pattern"
            )
