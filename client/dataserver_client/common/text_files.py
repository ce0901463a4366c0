"""Turns the bytes of a file that a person or a spreadsheet wrote into text.

Lists, tables, annotations, configs, prototxts and keys are all read here, and chardet alone decides
their encoding.
"""

import codecs
import io
import os
from dataclasses import dataclass
from functools import partial
from typing import IO

from dataserver_client.errors import DatasetError

# Windows saves these in western Europe, the Americas, China, Japan and Korea. With more candidates,
# such as Big5 or Windows-1250, chardet mistakes short Windows-1252 files for them.
_CANDIDATES = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1252", "gb18030", "cp932", "cp949"),
)
_BLOCK_BYTES = 1 << 16


@dataclass(frozen=True)
class TextEncoding:
    """How one file's bytes become text."""

    name: str  # as Python's codecs spell it
    given: bool  # whether the user named it

    @classmethod
    def of(cls, file: IO[bytes], given: str | None = None) -> "TextEncoding":
        """Return the encoding of a file that can seek, and leave the file at its start."""
        import chardet

        name = given or chardet.detect(_sample(file), include_encodings=_CANDIDATES)["encoding"]
        return cls(codecs.lookup(name or "utf-8").name, given is not None)

    def warnings(self, path: object) -> list[str]:
        """Say which encoding was taken, unless it is Unicode's or the user's own choice."""
        if self.given or self.name.startswith("utf"):
            return []
        return [
            f"{path} is not UTF-8, and is read in the encoding {self.name}. If its text looks "
            "wrong, set `encoding` or save it as UTF-8"
        ]

    def file_name(self, name: str) -> str:
        """Return a name from this file as `open` takes it, whatever the locale.

        A C program such as Caffe opens a path by its bytes, and so does this. But a user who gives
        the encoding means the letters, which a disk holds as UTF-8.
        """
        letters = self.given or self.name.startswith("utf")
        return os.fsdecode(name.encode("utf-8" if letters else self.name, "replace"))

    def error(self, path: object, line: int) -> DatasetError:
        return DatasetError(
            f"line {line} of {path} is not text in the encoding {self.name}; set `encoding` to "
            "the one that the file was saved in, or save it as UTF-8"
        )


@dataclass(frozen=True)
class DecodedText:
    text: str  # with "\n" for every line ending, and with no byte order mark
    encoding: TextEncoding
    warnings: list[str]  # for the caller to log, and to add to a dataset's facts


def read_text(
    path: str | os.PathLike[str], encoding: str | None = None, size: int = -1
) -> DecodedText:
    """Read a whole file, or its first `size` bytes."""
    with open(path, "rb") as file:
        content = file.read(size)
    return decode_text(content, os.fspath(path), encoding, whole=len(content) != size)


def decode_text(
    content: bytes, title: str, encoding: str | None = None, whole: bool = True
) -> DecodedText:
    """Decode a file's bytes. `title` is what messages call the file.

    If `encoding` is given and does not fit, this raises DatasetError. Otherwise any bytes are
    accepted, and those that are no text become U+FFFD with a warning, so a caller can try any file.
    """
    found = TextEncoding.of(io.BytesIO(content), encoding)
    decoder = codecs.getincrementaldecoder(found.name)("strict" if found.given else "replace")
    try:
        text = decoder.decode(content, whole)
    except UnicodeError as error:
        raise found.error(title, content.count(b"\n", 0, getattr(error, "start", 0)) + 1) from None
    text = text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")
    warnings = found.warnings(title)
    marks = text.count("\ufffd")
    # Text from the web often holds this character already, and is no worse for it.
    if marks and not warnings and marks > content.decode(found.name, "ignore").count("\ufffd"):
        warnings.append(str(found.error(title, text.count("\n", 0, text.find("\ufffd")) + 1)))
    return DecodedText(text, found, warnings)


def _sample(file: IO[bytes]) -> bytes:
    """Return the bytes that tell most: a long file may have its first accent on its last line.

    Plain ASCII tells nothing, and chardet takes an empty sample for UTF-8 at no cost.
    """
    blocks = iter(partial(file.read, _BLOCK_BYTES), b"")
    sample = next((block for block in blocks if not block.isascii() or b"\0" in block), b"")
    sample += file.read(2 * _BLOCK_BYTES)
    file.seek(0)
    return sample
