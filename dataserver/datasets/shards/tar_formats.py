"""Opens tars as WebDataset's samples, or as the folder of classes that they were made from."""

from dataserver.datasets.base import Dataset
from dataserver.datasets.context import OpenContext
from dataserver.datasets.shards.detection import ShardFinder
from dataserver.datasets.shards.folder_archive import open_folder_archive
from dataserver.datasets.shards.tar import LEAD, TAR_SUFFIXES, TarScanner
from dataserver.datasets.shards.tar_members import is_tar
from dataserver.datasets.shards.webdataset import WebDataset, entries_of_any
from dataserver.datasets.splits import archives_of_split
from dataserver.sources.base import Read
from dataserver.sources.ranges import RangeSource
from dataserver_client.common.schema import Bytes, Indices

FINDER = ShardFinder(is_tar, TAR_SUFFIXES, may_be_compressed=True)


def open_tars(context: OpenContext) -> Dataset:
    spec = context.spec
    source = FINDER.open(context, TarScanner(spec.format), may_hold_splits=True)
    if spec.format != "tar":
        if not _is_folder(source, bool(spec.classes)):
            archives_of_split(context.files, source.shards, spec.split)  # This checks `split`.
            return WebDataset(source, spec)
        if any(facts.get("others") for facts in source.facts):
            source = FINDER.open(context, TarScanner("tar"), may_hold_splits=True)

    def reads(records: Indices) -> list[Read]:
        return [Read(source, entries_of_any(source, records, list(source.parts)))]

    return open_folder_archive("tar", source, context, reads, _without_lead)


def _is_folder(source: RangeSource, has_classes: bool) -> bool:
    """Whether all shards were made from a folder that has classes or annotations."""
    filled = [x for n, x in enumerate(source.facts) if source.firsts[n] < source.firsts[n + 1]]
    folders = {folder for facts in filled for folder in facts.get("folders", ())}
    has_more = has_classes or len(folders) > 1 or any(facts.get("others") for facts in filled)
    return has_more and all(facts.get("loose") for facts in filled)


def _without_lead(part: Bytes) -> Bytes:
    return part[LEAD:]
