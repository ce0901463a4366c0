"""What every dataset offers: numbered records made of named fields."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType
from typing import Any, TypeAlias

from dataserver.sources.base import Read, RecordBytes
from dataserver_client.common.schema import Array, Columns, Field, Indices
from dataserver_client.transforms import Transform

# A decoder runs in a worker, on many rows at once: (records, a RecordBytes a Read) -> all fields.
#
# It is pickled to get there, so it holds no source. An image or mask column is a list of
# `codecs.base.Image`, or one (rows, height, width, channels) array with any strides. Columns may
# be views of the read buffers. For a record that makes no sense it raises BadRecordError with
# the reason alone: the engine retries with fewer rows to find the record, and adds its key.
Decoder: TypeAlias = Callable[[Indices, Sequence[RecordBytes]], Columns]


class Dataset(ABC):
    """An open dataset. The same records always need the same reads and give the same fields.

    `reads` and `keys` run on the event loop, so they do no I/O.
    """

    format: str  # as DatasetSpec.format spells it
    length: int
    schema: tuple[Field, ...]
    fingerprint: str  # the same for a copy of the data; differs if any record would

    # Whether decoding costs far more than copying, so that caching its result pays.
    compressed: bool = False
    # Whether each Read has one entry for each record, in order, so that a batch's can be sliced.
    reads_by_row: bool = False
    # Lengths of the datasets that were joined end to end to make this one, if any were.
    part_lengths: tuple[int, ...] = ()
    # The shards or units that the records lie in, if they do, for `shuffle="blocks"` to follow:
    # each one's length, and whether it must be unpacked whole.
    spans: tuple[tuple[int, bool], ...] = ()
    # Plain data that a Loader uses for the arguments that its caller leaves out.
    defaults: Mapping[str, Any] = MappingProxyType({})
    # Arrays that belong to the dataset as a whole, such as a detector's mask.
    constants: Mapping[str, Any] = MappingProxyType({})
    # What `dataserver inspect` shows besides the schema, such as class names. Plain data.
    facts: Mapping[str, Any] = MappingProxyType({})

    # Steps that run before any loader's transforms, such as the call into a Python dataset.
    leading: tuple[Transform, ...] = ()
    # The steps to use if neither the loader nor the config names any. They never cross a socket.
    transforms: tuple[Transform, ...] = ()
    # Whether `leading` turns a whole batch into one row, so that a batch cannot be split.
    collated: bool = False

    @abstractmethod
    def reads(self, records: Indices) -> list[Read]:
        """What the decoder needs for these records, from no, one or many sources."""

    @abstractmethod
    def keys(self, records: Indices) -> list[str]:
        """What a person would call these records: database keys or relative paths."""

    @abstractmethod
    def decoder(self) -> Decoder: ...

    def only(self, fields: Sequence[str]) -> "Dataset":
        """Return these records with at least these fields, without others if that saves reading."""
        return self

    def prepare(self) -> None:  # noqa: B027
        """Do the indexing that had to wait for `only`. The engine calls this before it serves."""

    def lengths(self, field: str) -> Array | None:
        """Every record's length in this field, as floats, if an index tells it."""
        return None

    def chunks(self, records: Indices) -> Indices | None:
        """For each record, the number of the stored chunk that it shares with others, if any.

        A batch's records of one chunk are decoded together, so the chunk is read once.
        """
        return None
