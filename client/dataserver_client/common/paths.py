"""A dataset's path, which may be a URL, or several paths joined as WebDataset joins them."""

import os
import re

from dataserver_client.common.text import without_secrets

SEPARATOR = "::"
SCHEMES = ("s3", "gs", "az", "http", "https")


def scheme_of(path: str) -> str | None:
    match = re.match(r"(\w{2,})://", path)
    return match[1].lower() if match else None


def split_paths(path: str) -> list[str]:
    """An IPv6 address in brackets stays whole, and so does the name of a file that exists."""
    if SEPARATOR not in path or os.path.lexists(path):
        return [path]
    return re.split(r"::(?![0-9a-fA-F:.]*\])", path)


def anchored(path: str, folder: str) -> str:
    """Make relative paths start at `folder`."""
    if not scheme_of(path) and os.path.lexists(whole := os.path.join(folder, path)):
        return whole
    return SEPARATOR.join(
        each if scheme_of(each) else os.path.join(folder, os.path.expanduser(each))
        for each in split_paths(path)
    )


def title_of(path: str) -> str:
    """What messages call the path. A URL's password and query may be secret."""
    first, *others = split_paths(path)
    if scheme_of(first) in ("http", "https"):
        first = re.sub(r"(?<=://)[^/]*@", "", first.partition("?")[0], count=1)
    elif scheme_of(first):
        first = without_secrets(first)
    return f"{first} and {len(others):,} more" if others else first
