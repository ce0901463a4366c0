"""Opens tars as WebDataset's samples, or as the folder of classes that they were made from."""

from dataserver.datasets.base import Dataset
from dataserver.datasets.context import OpenContext
from dataserver.datasets.shards.detection import ShardFinder
from dataserver.datasets.shards.pictures import PictureArchive
from dataserver.datasets.shards.tar import LEAD, TAR_SUFFIXES, TarScanner
from dataserver.datasets.shards.tar_members import is_tar
from dataserver.datasets.shards.webdataset import WebDataset, entries_of_any
from dataserver.sources.base import Read
from dataserver.sources.ranges import RangeSource
from dataserver_client.common.schema import Bytes, Indices

FINDER = ShardFinder(is_tar, TAR_SUFFIXES, may_be_compressed=True)


def open_tars(context: OpenContext) -> Dataset:
    spec = context.spec
    source = FINDER.open(context, TarScanner(spec.format))
    if spec.format != "tar" and not _has_class_folders(source, bool(spec.classes)):
        return WebDataset(source, spec)

    def reads(records: Indices) -> list[Read]:
        return [Read(source, entries_of_any(source, records, list(source.parts)))]

    return PictureArchive("tar", source, spec, reads, _without_lead)


def _has_class_folders(source: RangeSource, named: bool) -> bool:
    filled = [x for n, x in enumerate(source.facts) if source.firsts[n] < source.firsts[n + 1]]
    folders = {folder for facts in filled for folder in facts.get("folders", ())}
    return (named or len(folders) > 1) and all(facts.get("loose") for facts in filled)


def _without_lead(part: Bytes) -> Bytes:
    return part[LEAD:]
