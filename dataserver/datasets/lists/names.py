"""Finds the file that a table's cell names, however the name is spelt."""

import os
import stat
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from dataserver.codecs import signatures
from dataserver.datasets import media
from dataserver_client.common.text_files import TextEncoding

MEDIA_SUFFIXES = (*media.SUFFIXES["audio"], *media.SUFFIXES["video"])
ALL_SUFFIXES = (*signatures.SUFFIXES, *MEDIA_SUFFIXES)
UNICODE = TextEncoding("utf-8", given=False)


class FileFinder:
    """Looks for files whose relative names start at `base`."""

    def __init__(self, base: Path, encoding: TextEncoding = UNICODE) -> None:
        self.base, self.encoding = base, encoding
        self._folder = os.fspath(base)

    def find(self, name: str) -> tuple[str, os.stat_result] | None:
        return first_file(self._folder, self._spellings(name))

    def suffixes_of(self, stem: str, suffixes: Sequence[str] | None = None) -> list[str]:
        """Return the suffixes that make this name a file's. Pictures go before sound and video."""
        groups = [suffixes] if suffixes else map(_cased, (signatures.SUFFIXES, MEDIA_SUFFIXES))
        for group in groups if stem else ():
            found = {x: file[1].st_ino for x in group if (file := self.find(stem + x))}
            if found:  # A disk that ignores case has one file under two suffixes.
                return sorted({inode: x for x, inode in reversed(found.items())}.values())
        return []

    def role_of(self, names: Sequence[str]) -> str | None:
        """Return "image", "audio" or "video" if half of these files are one, or else None."""
        roles = [self._role(name) for name in names if name]
        return next(
            (x for x in ("image", "audio", "video") if 2 * roles.count(x) >= max(len(roles), 1)),
            None,
        )

    def _role(self, name: str) -> str | None:
        if name.lower().endswith(ALL_SUFFIXES):
            return media.media_role(name) or "image"
        if not (found := self.find(name)):
            return None
        with open(self.base / found[0], "rb") as file:
            head = file.read(media.HEAD_BYTES)
        return "image" if signatures.image_format(head) else media.media_role(head=head)

    def _spellings(self, name: str) -> Iterator[str]:
        """Yield the ways that a listed name may be spelt on this disk, the likeliest first."""
        written = self.encoding.file_name(name)
        slashed = written.replace("\\", "/")
        # Caffe joins a root and a name with no slash between.
        spellings = [written, slashed, slashed.lstrip("/")]
        if not name.isascii():
            text = name.replace("\\", "/")
            forms = text, unicodedata.normalize("NFC", text), unicodedata.normalize("NFD", text)
            spellings += map(UNICODE.file_name, forms)
        yield from dict.fromkeys(spellings)


def first_file(folder: str, spellings: Iterable[str]) -> tuple[str, os.stat_result] | None:
    """Return the first spelling that names a regular file, with that file's status."""
    for spelling in spellings:
        try:
            status = os.stat(spelling if spelling.startswith("/") else f"{folder}/{spelling}")
        except PermissionError:
            raise
        except (OSError, ValueError):
            continue
        if stat.S_ISREG(status.st_mode):
            return spelling, status
    return None


def _cased(suffixes: Sequence[str]) -> list[str]:
    return [*suffixes, *map(str.upper, suffixes)]
