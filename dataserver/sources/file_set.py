"""The files that a dataset's path names: a file, a folder, a glob, a brace pattern or a list."""

import os
import re
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

from dataserver.sources.patterns import expand_braces, glob_matches, is_glob
from dataserver.sources.store import Store, StoredObject
from dataserver_client.common.paths import scheme_of, split_paths, title_of
from dataserver_client.errors import DatasetError

HEAD_BYTES = 4096
_TRIED_OF_A_KIND = 3
_MOST_KINDS = 64


class FileSet:
    """Lists lazily, and only once, however many formats look at it."""

    def __init__(self, path: str, store: Store) -> None:
        self.store = store
        self.title = title_of(path)
        self._paths = split_paths(path)
        self._heads: dict[str, bytes] = {}
        self._named: set[str] = set()  # the files that were named one by one

    @cached_property
    def folder(self) -> str | None:
        """The one folder that the path names, if it does, without a final slash."""
        path, *others = self._paths
        if others:
            return None
        if not self.store.remote:
            return path.rstrip("/") if os.path.isdir(path) else None
        if expand_braces(path) != [path] or self._split_glob(path)[1]:
            return None
        return path.rstrip("/") if path.endswith("/") or not self.store.find([path])[0] else None

    @property
    def is_pattern(self) -> bool:
        """Whether the path is a pattern or a list, and not the name of one file or folder."""
        path, *others = self._paths
        return bool(others or self._split_glob(path)[1]) or self._without_braces(path) != [path]

    @property
    def common_folder(self) -> str:
        """The folder in which a pattern starts, or the deepest that holds all paths of a list."""
        folders = []
        for path in self._paths:
            length = self._literal_length(path)
            first, *rest = path[length:].rstrip("/").split("/")
            plain = takewhile(lambda x: not is_glob(x) and "{" not in x, rest[:-1])
            start = path[:length] + first
            folders.append([*start.split("/"), *plain] if rest else start.split("/")[:-1])
        return "/".join(shared_parts(folders))

    @cached_property
    def objects(self) -> list[StoredObject]:
        """Every file, in the order given. Those of a folder or a glob are sorted by name."""
        if self.folder is not None:
            return sorted(self.walk(self.folder))
        names = [name for path in self._paths for name in self._without_braces(path)]
        plain = [name for name in names if not self._split_glob(name)[1]]
        found = dict(zip(plain, self.store.find(plain), strict=True))
        objects = []
        for name in names:
            if stored := found.get(name):
                self._named.add(stored.name)
                objects.append(stored)
            elif matches := sorted(self._matches(name)):
                objects += matches
            else:
                problem = "does not exist" if name in found else "matches no file"
                raise DatasetError(f"{title_of(name)} {problem}; check the path")
        return objects

    def walk(self, folder: str, depth: int | None = None) -> Iterator[StoredObject]:
        """Yield the objects below a folder, except hidden ones."""
        for stored in self.store.walk(folder, depth):
            if not re.search(r"/\.|/__MACOSX/|/$", stored.name[len(folder) :]):
                yield stored

    def child(self, name: str) -> StoredObject | None:
        """The file of this name in the folder, if the path is a folder and has one."""
        return None if self.folder is None else self.inside(self.folder, name)

    def inside(self, folder: str, name: str) -> StoredObject | None:
        """Find a file that a dataset's metadata names, which must not lead out of `folder`."""
        parts = name.replace("\\", "/").split("/")
        if not parts[0] or ".." in parts or "\0" in name or scheme_of(name):
            raise DatasetError(
                f"the metadata in {title_of(folder)} names {name!r}, which leads outside that "
                "folder; only relative names without `..` are followed"
            )
        return self.store.find(["/".join([folder, *(x for x in parts if x not in ("", "."))])])[0]

    def head(self, stored: StoredObject) -> bytes:
        if stored.name not in self._heads:
            try:
                self._heads[stored.name] = self.store.content(stored, 0, HEAD_BYTES)
            except PermissionError:
                if self.folder is None:
                    raise
                self._heads[stored.name] = b""  # It may be no part of the dataset.
        return self._heads[stored.name]

    def holds(self, test: Callable[[StoredObject], bool]) -> bool:
        """Whether some file passes. Only a few of those with like names are tried."""
        return any(test(stored) for tried in self._tried.values() for stored in tried)

    def shards(
        self, test: Callable[[StoredObject], bool], suffixes: tuple[str, ...] = ()
    ) -> list[StoredObject]:
        """The files of one format, without the side files that a folder or glob also holds.

        A file counts if it was named, if it has one of `suffixes`, or if one with a like name
        passes `test`. So a damaged shard fails when it is indexed, and is never left out.
        """
        kinds = {kind for kind, tried in self._tried.items() if any(map(test, tried))}
        return [
            x
            for x in self.objects
            if x.name in self._named or x.name.lower().endswith(suffixes) or _kind(x) in kinds
        ]

    @cached_property
    def _tried(self) -> dict[str, list[StoredObject]]:
        kinds: dict[str, list[StoredObject]] = {}
        for stored in self.objects:
            kinds.setdefault(_kind(stored), []).append(stored)
        largest = sorted(kinds, key=lambda kind: -sum(x.size for x in kinds[kind]))[:_MOST_KINDS]
        return {kind: [x for x in kinds[kind] if x.size][:_TRIED_OF_A_KIND] for kind in largest}

    def _literal_length(self, path: str) -> int:
        """How much of a path is no pattern: a URL's host, or the folders that exist."""
        if self.store.remote:
            return len("/".join(path.split("/")[:3]))
        while path and not os.path.lexists(path):
            path = path.rpartition("/")[0]
        return len(path)

    def _without_braces(self, path: str) -> list[str]:
        length = self._literal_length(path)
        return [path[:length] + rest for rest in expand_braces(path[length:])]

    def _split_glob(self, path: str) -> tuple[str, list[str]]:
        """Return the folder before the first wildcard, and the parts from there on."""
        if not is_glob(path.partition("?")[0] if scheme_of(path) in ("http", "https") else path):
            return path.rstrip("/"), []
        length = self._literal_length(path)
        parts = path[length:].rstrip("/").split("/")
        first = next((n for n, part in enumerate(parts) if is_glob(part)), len(parts))
        return path[:length] + "/".join(parts[:first]), parts[first:]

    def _matches(self, path: str) -> list[StoredObject]:
        """The files that match, or else the files in the folders that do."""
        folder, pattern = self._split_glob(path)

        def matching(pattern: list[str]) -> list[StoredObject]:
            below = self.walk(folder, None if "**" in pattern else len(pattern))
            return [x for x in below if glob_matches(pattern, x.name[len(folder) + 1 :].split("/"))]

        return (matching(pattern) or matching([*pattern, "*"])) if pattern else matching(["**"])


def shared_parts(paths: Sequence[Sequence[str]]) -> list[str]:
    """The folders that all these paths start with. Each is split at its slashes."""
    levels = takewhile(lambda names: len(set(names)) == 1, zip(*paths, strict=False))
    return [names[0] for names in levels]


def _kind(stored: StoredObject) -> str:
    """What like names share: the suffix, without numbers."""
    _, dot, suffix = stored.name.rpartition("/")[2].rpartition(".")
    return re.sub(r"\d+", "0", suffix.lower()) if dot else ""
