"""Records in archives and shards, on any store."""

from collections.abc import Callable

from dataserver.datasets.base import Dataset
from dataserver.datasets.context import Format, OpenContext
from dataserver.datasets.shards import mds, recordio, tar_formats, tfrecord, zip_archive
from dataserver.datasets.shards.dataset import SHARD_SETTINGS


def _format(
    recognises: Callable[[OpenContext], bool] | None,
    open: Callable[[OpenContext], Dataset],
    *settings: str,
) -> Format:
    return Format(recognises, open, settings=(*SHARD_SETTINGS, "split", *settings), any_path=True)


# A tar's format is known only after indexing, so the entry "webdataset" recognises both.
FORMATS = {
    "mds": _format(mds.recognises, mds.open_mds),
    "webdataset": _format(tar_formats.FINDER.recognises, tar_formats.open_tars, "encoding"),
    "tar": _format(None, tar_formats.open_tars, "encoding"),
    "tfrecord": _format(tfrecord.FINDER.recognises, tfrecord.open_tfrecords),
    "recordio": _format(recordio.FINDER.recognises, recordio.open_recordio),
    "zip-archive": _format(zip_archive.FINDER.recognises, zip_archive.open_archive, "encoding"),
}
