"""Records in archives and shards, on any store."""

from dataserver.datasets.base import Dataset
from dataserver.datasets.context import Format, OpenContext
from dataserver.datasets.shards.dataset import SHARD_SETTINGS
from dataserver.datasets.shards.detection import by_content
from dataserver.datasets.shards.tar import TAR_SUFFIXES, TarScanner
from dataserver.datasets.shards.tar_members import is_tar
from dataserver.datasets.shards.webdataset import WebDataset
from dataserver.sources.ranges import open_ranges


def _holds_tars(context: OpenContext) -> bool:
    return context.holds_shards(by_content(context.files, is_tar), TAR_SUFFIXES)


def _open_tars(context: OpenContext) -> Dataset:
    files = context.files
    shards = files.shards(by_content(files, is_tar), TAR_SUFFIXES)
    return WebDataset(open_ranges(files, shards, TarScanner(None), context.opener), context.spec)


FORMATS = {"webdataset": Format(_holds_tars, _open_tars, settings=SHARD_SETTINGS, any_path=True)}
