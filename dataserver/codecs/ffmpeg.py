"""Opens a record's bytes with PyAV, for both audio and video."""

from typing import Any

from dataserver.codecs.buffer_file import BufferFile


def open_container(data: memoryview, **options: Any) -> Any:
    import av

    # Before version 19, PyAV refused a file whose tags are not UTF-8 unless it was told otherwise.
    if int(av.__version__.partition(".")[0]) < 19:
        options["metadata_errors"] = "ignore"
    return av.open(BufferFile(data), "r", **options)
