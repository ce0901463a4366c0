"""Lets the loader's transforms decode the images that a user's Python opened with open_image."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dataserver.codecs.base import ArrayImage, Box, Image, StoredJpeg, stored_jpeg
from dataserver.usercode.call import blaming_record
from dataserver.usercode.traits import Traits
from dataserver_client.common.schema import Array
from dataserver_client.usercode.libraries import trainers_pillow


def opened_image(value: Any) -> tuple[Image, Traits] | None:
    """Return None unless the value is a result of open_image that Pillow has not loaded."""
    module = sys.modules.get("dataserver.inprocess.lazy_image")
    if module is None or type(value) is not module.LazyImage:
        return None
    source = value.untouched_source()
    image = _OpenedFile(source) if source and stored_jpeg(source) else ArrayImage(value.array())
    return image, Traits("RGB", _LateInfo(value.info_reader()))


@contextlib.contextmanager
def opening_headers_only() -> Iterator[None]:
    """Within it, open_image does not check a JPEG's scan, which a GPU is about to do."""
    from dataserver.inprocess.files import JpegSource

    JpegSource.checks_scan = False
    try:
        yield
    finally:
        JpegSource.checks_scan = True


class _OpenedFile:
    def __init__(self, source: Image) -> None:
        self.size, self._source = source.size, source

    def pixels(self, box: Box) -> Array:
        with blaming_record(), trainers_pillow():  # Pillow decides about a flawed file.
            return self._source.pixels(box)

    def stored_jpeg(self) -> StoredJpeg | None:
        return stored_jpeg(self._source)


class _LateInfo(Mapping[Any, Any]):
    """A PIL image's `info`. Reading it takes as long as a resize, and few steps need it."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    @functools.cached_property
    def _content(self) -> Mapping[Any, Any]:
        with blaming_record(), trainers_pillow():
            return dict(self._read())

    def __getitem__(self, key: Any) -> Any:
        return self._content[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._content)

    def __len__(self) -> int:
        return len(self._content)
