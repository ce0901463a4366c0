"""Brace patterns and globs."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase

from dataserver_client.errors import UsageError

_MOST_NAMES = 1_000_000
_BRACES = re.compile(r"\{(?:(\d{1,18})\.\.(\d{1,18})|([^{}]*,[^{}]*))\}")
_GLOB = re.compile(r"[*?]|\[[^/\]]+\]")


def expand_braces(pattern: str) -> list[str]:
    """Expand `{08..11}`, with its padding, and `{a,b}`. The leftmost brace varies slowest."""
    names: list[str] = []
    pending = [pattern]
    while pending:
        name = pending.pop()
        if not (match := _BRACES.search(name)):
            names.append(name)
            continue
        first, last, listed = match.groups()
        choices: Sequence[int | str]
        width = 0
        if listed is None:
            step = 1 if int(first) <= int(last) else -1
            choices = range(int(first), int(last) + step, step)
            if any(len(end) > 1 and end[0] == "0" for end in (first, last)):
                width = max(len(first), len(last))
        else:
            choices = listed.split(",")
        if len(names) + len(pending) + len(choices) > _MOST_NAMES:
            raise UsageError(f"a brace pattern names more than {_MOST_NAMES:,} files; check it")
        before, after = name[: match.start()], name[match.end() :]
        pending += [f"{before}{str(choice).zfill(width)}{after}" for choice in reversed(choices)]
    # Nested braces are expanded from the inside, which repeats the outer choices.
    return list(dict.fromkeys(names))


def is_glob(part: str) -> bool:
    return bool(_GLOB.search(part))


def glob_matches(pattern: Sequence[str], parts: Sequence[str]) -> bool:
    """Whether a name matches, both split at their slashes. `**` stands for any folders."""
    if not pattern or not parts:
        return not pattern and not parts
    if pattern[0] == "**":
        first = 0 if "**" in pattern[1:] else max(len(parts) - len(pattern) + 1, 0)
        rests = range(first, len(parts) + 1)
        return any(glob_matches(pattern[1:], parts[skipped:]) for skipped in rests)
    return fnmatchcase(parts[0], pattern[0]) and glob_matches(pattern[1:], parts[1:])
