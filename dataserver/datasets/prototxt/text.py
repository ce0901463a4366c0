"""Reads protobuf's text format without a schema.

Every fork of Caffe has its own schema. The protobuf library can skip the fields that a schema
lacks, but then it would skip a misspelt `mirror` too.
"""

import os
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from dataserver_client.common.text_files import DecodedText, read_text
from dataserver_client.errors import DatasetError, unknown_name

_TOKEN = re.compile(
    r"""(?P<gap>[\s\ufeff\x1a]+|\#.*)|(?P<text>"(?:[^"\\\n]|\\.)*"|'(?:[^'\\\n]|\\.)*')"""
    r"|(?P<word>[\w.+-]+)|(?P<mark>.)"
)
_ESCAPE = re.compile(rb"\\(?:([0-3]?[0-7]{1,2})|x([0-9a-fA-F]{1,2})|(.))")
_ESCAPED = dict(zip(b"abfnrtv\\'\"?", b"\a\b\f\n\r\t\v\\'\"?", strict=True))
_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_INTEGER = re.compile(r"-?(?:0[xX][0-9a-fA-F]{1,16}|0[0-7]{0,22}|[1-9][0-9]{0,19})")
_REAL = re.compile(r"(-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?)[fF]?", re.ASCII)
_FLAGS = {"true": 1, "True": 1, "t": 1, "1": 1, "false": 0, "False": 0, "f": 0, "0": 0}
_CLOSERS = {"{": "}", "<": ">"}
_MAX_DEPTH = 100
_HEAD_BYTES = 1 << 18
_MAX_BYTES = 64 << 20
_LARGEST_FLOAT = 3.4e38


class Token(NamedTuple):
    kind: str  # "text", "word", "mark" or "end"
    value: str
    line: int


@dataclass
class TextMessage:
    """A message. Its readers raise DatasetError, with the line, for a value of the wrong kind."""

    path: Path
    line: int
    entries: dict[str, list["Token | TextMessage"]] = field(default_factory=dict)

    def __contains__(self, name: str) -> bool:
        return name in self.entries

    def error(self, problem: str, name: str | None = None) -> DatasetError:
        line = self.entries[name][-1].line if name in self.entries else self.line
        return _error(self.path, line, problem)

    def allow(self, what: str, names: Collection[str]) -> None:
        for name in self.entries:
            if name not in names:
                raise self.error(unknown_name(f"{what} setting", name, names), name)

    def blocks(self, name: str) -> list["TextMessage"]:
        found = self.entries.get(name, [])
        blocks = [entry for entry in found if isinstance(entry, TextMessage)]
        if len(blocks) < len(found):
            raise self.error(f"{name} must be a block: write {name} {{ ... }}", name)
        return blocks

    def block(self, name: str) -> "TextMessage":
        """Return the one block of this name, or an empty block if there is none."""
        self._once(name)
        return next(iter(self.blocks(name)), TextMessage(self.path, self.line))

    def texts(self, name: str) -> list[str]:
        return self._values(name, "text", "text in quotes")

    def text(self, name: str) -> str:
        self._once(name)
        return "".join(self.texts(name))

    def word(self, name: str, wanted: str) -> str | None:
        self._once(name)
        return next(iter(self._values(name, "word", wanted)), None)

    def choice(self, name: str, choices: tuple[str, ...]) -> str | None:
        """An enumeration whose values count from 0."""
        word = self.word(name, " or ".join(choices))
        word = {str(at): choice for at, choice in enumerate(choices)}.get(word or "", word)
        if word is not None and word not in choices:
            raise self.error(f"{name} must be {' or '.join(choices)}, not {word}", name)
        return word

    def flag(self, name: str, default: bool = False) -> bool:
        word = self.word(name, "true or false")
        if word is not None and word not in _FLAGS:
            raise self.error(f"{name} must be true or false, not {word}", name)
        return default if word is None else bool(_FLAGS[word])

    def integer(self, name: str, default: int = 0, least: int = 0) -> int:
        word = self.word(name, "a whole number")
        if word is None:
            return default
        if _INTEGER.fullmatch(word):
            number = int(word, 8 if re.match(r"-?0\d", word) else 0)
            if least <= number < 1 << 32:
                return number
        raise self.error(f"{name} must be a whole number of at least {least}, not {word}", name)

    def reals(self, name: str) -> list[float]:
        numbers = []
        for word in self._values(name, "word", "a number"):
            match = _REAL.fullmatch(word)
            if match is None or abs(float(match[1])) > _LARGEST_FLOAT:
                raise self.error(f"{name} must be a finite number, not {word}", name)
            numbers.append(float(match[1]))
        return numbers

    def real(self, name: str, default: float) -> float:
        self._once(name)
        return next(iter(self.reals(name)), default)

    def _once(self, name: str) -> None:
        if len(self.entries.get(name, ())) > 1:
            raise self.error(f"{name} is given more than once; keep one", name)

    def _values(self, name: str, kind: str, wanted: str) -> list[str]:
        found = self.entries.get(name, [])
        values = [each.value for each in found if isinstance(each, Token) and each.kind == kind]
        if len(values) < len(found):
            unquoted = ", without quotes" if kind == "word" else ""
            raise self.error(f"{name} must be {wanted}{unquoted}", name)
        return values


def read_head(path: Path) -> DecodedText:
    return read_text(path, size=_HEAD_BYTES)


def parse(path: Path, encoding: str | None = None) -> TextMessage:
    if path.stat().st_size > _MAX_BYTES:
        raise DatasetError(f"{path} is too large for a prototxt; copy its data layers to a new one")
    return _Parser(path, read_text(path, encoding)).block(1, None, 0)


def _error(path: Path, line: int, problem: str) -> DatasetError:
    return DatasetError(f"line {line} of {path}: {problem}")


def _tokens(text: str) -> Iterator[Token]:
    line = 1
    for match in _TOKEN.finditer(text):
        if match.lastgroup == "gap":
            line += match[0].count("\n")
        else:
            yield Token(match.lastgroup or "", match[0], line)
    while True:
        yield Token("end", "", line)


def _unescape(match: re.Match[bytes]) -> bytes:
    if match[3] is None:
        return bytes([int(match[1], 8) if match[1] else int(match[2], 16)])
    return bytes([_ESCAPED[match[3][0]]]) if match[3][0] in _ESCAPED else match[0]


class _Parser:
    def __init__(self, path: Path, decoded: DecodedText) -> None:
        self._path, self._tokens, self._encoding = path, _tokens(decoded.text), decoded.encoding
        self._next = next(self._tokens)

    def block(self, line: int, closer: str | None, depth: int) -> TextMessage:
        block = TextMessage(self._path, line)
        if depth > _MAX_DEPTH:
            raise block.error("blocks are nested too deeply; check the braces")
        while not (self._skip(closer) if closer else self._next.kind == "end"):
            if self._next.kind == "end":
                raise block.error(f"this block is never closed; add the missing {closer}")
            if not _NAME.fullmatch(self._next.value):
                raise self._expected("the name of a setting")
            name = self._take().value
            if not self._skip(":") and self._next.value not in _CLOSERS:
                raise self._expected(f": or {{ after {name}")
            block.entries.setdefault(name, []).extend(self._values(name, depth))
            self._skip(",", ";")
        return block

    def _values(self, name: str, depth: int) -> list[Token | TextMessage]:
        if not self._skip("["):
            return [self._value(name, depth)]
        values: list[Token | TextMessage] = []
        while not self._skip("]"):
            if values and not self._skip(","):
                raise self._expected(", or ]")
            values.append(self._value(name, depth))
        return values

    def _value(self, name: str, depth: int) -> Token | TextMessage:
        first = self._next
        if first.value in _CLOSERS:
            return self.block(first.line, _CLOSERS[self._take().value], depth + 1)
        if first.kind == "word":
            return self._take()
        if first.kind != "text":
            raise self._expected(f'a value for {name} (text goes on one line, between plain ")')
        content = b""
        while self._next.kind == "text":
            written = os.fsencode(self._encoding.file_name(self._take().value[1:-1]))
            content += _ESCAPE.sub(_unescape, written)
        return Token("text", os.fsdecode(content), first.line)

    def _take(self) -> Token:
        token, self._next = self._next, next(self._tokens)
        return token

    def _skip(self, *marks: str) -> bool:
        return self._next.value in marks and bool(self._take())

    def _expected(self, what: str) -> DatasetError:
        found = repr(self._next.value[:40]) if self._next.value else "the end of the file"
        return _error(self._path, self._next.line, f"expected {what}, but found {found}")
