"""Finds the files of a zip archive from its directory alone."""

import stat
import struct
import zipfile
import zlib

import numpy as np

from dataserver.datasets.base import Dataset
from dataserver.datasets.context import OpenContext
from dataserver.datasets.folder.contents import SERVED_KINDS, kind_of
from dataserver.datasets.shards.detection import ShardFinder
from dataserver.datasets.shards.folder_archive import folders_without, open_folder_archive
from dataserver.datasets.shards.values import inflated
from dataserver.sources.base import Read
from dataserver.sources.index import Strings
from dataserver.sources.scanner import Scanner, Shard, ShardIndex
from dataserver_client.common.schema import Bytes, Indices
from dataserver_client.errors import BadRecordError, DatasetError

_MAGIC = b"PK\x03\x04"
_HEADER = struct.Struct("<4s4xH16xHH")  # magic, method, and the lengths of the name and extras
_LONGEST_HEADER = _HEADER.size + 2 * 0xFFFF
_CHECK = struct.Struct("<II")  # a member's CRC and stored size
_ENCRYPTED, _UTF8 = 1, 1 << 11


def _is_zip(head: bytes) -> bool:
    """Whether this is a zip archive, but not NumPy's .npz, which is a zip too."""
    if not head.startswith(_MAGIC) or len(head) < _HEADER.size:
        return False
    return not head[_HEADER.size :][: _HEADER.unpack_from(head)[2]].endswith(b".npy")


FINDER = ShardFinder(_is_zip, (".zip",))


def open_archive(context: OpenContext) -> Dataset:
    source = FINDER.open(context, _ZipScanner(), may_hold_splits=True)

    def reads(records: Indices) -> list[Read]:
        return [source.read_of(records, "member"), source.read_of(records, "check")]

    return open_folder_archive("zip-archive", source, context, reads, _extracted)


class _ZipScanner(Scanner):
    """A member's range includes its header, because only the header tells its own length."""

    identity = "zip", 2
    records = "files"

    def scan(self, shard: Shard) -> ShardIndex:
        try:
            with shard.open() as file, zipfile.ZipFile(file) as archive:
                members, end = archive.infolist(), archive.start_dir
        except (zipfile.BadZipFile, NotImplementedError, ValueError, struct.error) as error:
            raise DatasetError(
                f"{shard.name} is cut short or damaged ({error}); fetch it again"
            ) from None
        files = [x for x in members if not x.is_dir() and not stat.S_ISLNK(x.external_attr >> 16)]
        served = [x for x in members if not x.is_dir() and kind_of(x.filename) in SERVED_KINDS]
        links = sum(stat.S_ISLNK(member.external_attr >> 16) for member in served)
        for member in served:
            method = member.compress_type
            if member.flag_bits & _ENCRYPTED or method not in (0, zipfile.ZIP_DEFLATED):
                how = (
                    "encrypted"
                    if member.flag_bits & _ENCRYPTED
                    else f"compressed by method {method}"
                )
                raise DatasetError(
                    f"{member.filename} in {shard.name} is {how}; unpack the archive, or make it "
                    "again with `zip -0`"
                )
            if member.compress_size >> 32:
                raise DatasetError(f"{member.filename} in {shard.name} is over 4 GiB; unpack it")
        if not all(0 <= member.header_offset < end for member in files):
            raise DatasetError(f"{shard.name} has a damaged directory; fetch it again")
        files = [member for member in files if not member.compress_size >> 32]
        offsets, sizes, crcs = (
            np.array([getattr(member, name) for member in files], np.int64)
            for name in ("header_offset", "compress_size", "CRC")
        )
        starts = np.unique([*(min(max(x.header_offset, 0), end) for x in members), end])
        room = starts[starts.searchsorted(offsets, "right")] - offsets
        names = [_name(member) for member in files]
        empty = folders_without([_name(member) for member in members], names)
        return ShardIndex(
            len(files),
            {"member": (offsets, np.minimum(room, sizes + _LONGEST_HEADER))},
            Strings.of(names),
            {"check": sizes << 32 | crcs},
            facts={"empty": empty, "links": links},
        )


def _name(member: zipfile.ZipInfo) -> bytes:
    """Many archivers write UTF-8 without saying so."""
    if not member.flag_bits & _UTF8 and not member.filename.isascii():
        stored = member.filename.encode("cp437", "replace")
        if stored.decode("utf-8", "replace").encode() == stored:
            return stored
    return member.filename.encode()


def _extracted(member: Bytes, check: Bytes) -> Bytes:
    crc, size = _CHECK.unpack(check.data)
    if len(member) < _HEADER.size or member[:4].tobytes() != _MAGIC:
        raise BadRecordError("its header in the archive is damaged")
    _, method, name, extras = _HEADER.unpack_from(member.data)
    content = member[_HEADER.size + name + extras :][:size]
    if method == zipfile.ZIP_DEFLATED:
        content = inflated(content, -zlib.MAX_WBITS)
    if zlib.crc32(content.data) != crc:
        raise BadRecordError("its checksum in the archive is wrong")
    return content
