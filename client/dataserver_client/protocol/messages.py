"""Defines all messages. Each is one msgpack map, which has "type" and the message's fields."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias, get_args

from dataserver_client.common.padding import RowPadding
from dataserver_client.common.schema import Color, Field, Indices
from dataserver_client.errors import DataServerError, ProtocolError, error_named
from dataserver_client.protocol.serialization import RECURRING, pack, parser, unpack

VERSION = 1
TOKEN_BYTES = 16
MAX_SLOTS = 1024
MAX_ROWS = 1 << 20
MAX_REQUEST_BYTES = 64 << 20
RAGGED = -1  # Every axis of a ragged block's rows has this length.
BYTES = "bytes"  # This is the dtype of a ragged block whose rows are byte strings.
_MAX_REQUEST_ITEMS = 1 << 20  # An item takes far more room in Python than on the wire.


@dataclass(frozen=True)
class Measure:
    """Asks for the one field "size" in place of a dataset's own, without decoding any pixels."""

    what: Literal["aspect", "length"]
    by: str | None = None  # This names the field to measure. With None, the daemon chooses.


@dataclass(frozen=True)
class Recipe:
    """With the data, the records and their positions, this decides every byte of a batch."""

    fields: tuple[str, ...] | None = None  # None means the dataset's own.
    transforms: tuple[dict[str, Any], ...] | None = None  # None means the dataset's own.
    color: Color | None = None
    layout: Literal["NCHW", "NHWC"] = "NCHW"
    seed: int = 0
    on_device: bool = False  # The client runs a closing Normalize itself.
    sources: tuple[str, ...] = ()  # Each transform stands for these torchvision steps.
    like_pillow: bool = False  # Decode and resize exactly as the installed Pillow does.
    ragged: bool = False  # The client can read ragged blocks, and loose rows in the slot's heap.
    measure: Measure | None = None
    padding: RowPadding | None = None
    finishes: bool = False  # The client can pad and mix the images that it normalises or decodes.
    decode: Literal["cpu", "gpu", "auto"] = "cpu"  # It changes no byte of the trainer's batch.
    packets: int = 0  # The client's kernels read this version of packets.
    decode_memory: int = 0  # A row's workspace, and a batch's packets, may each take a quarter.


@dataclass(frozen=True)
class Member:
    """A loader's place in its job. A standalone daemon uses it only to compare the ranks' data."""

    rank: int = 0
    world_size: int = 1
    local_size: int = 1  # This many ranks are known to run on this host.
    name: str = ""  # The ranks' loaders that belong together have the same name.
    workers: int | None = None
    pixel_cache: int | None = None
    memory: int | None = None
    job: str = ""  # It is equal for all ranks of one launch, on any host.
    process: int = 0
    loader: str = ""  # It is equal for all connections of one loader.


@dataclass(frozen=True)
class Open:
    dataset: str
    recipe: Recipe = Recipe()
    version: int = VERSION
    token: bytes | None = None  # Sending it on the slot socket too asks for shared memory.
    member: Member = Member()


@dataclass  # Want and Made are not frozen, since that would slow down every batch.
class Want:
    """Asks for one batch. Naming a slot hands it back and cancels any Want that still has it."""

    id: int
    records: Indices
    positions: Indices
    slot: int
    renew: bool = False  # The slot's present memory must never be written again.
    epoch: int = 0
    soon: Indices | None = None
    # For `status`: the seconds that the trainer spent waiting, and in each stage that it times,
    # since the last Want.
    spent_s: dict[str, float] = field(default_factory=dict)
    on_host: Indices | None = None  # The workers must decode these records themselves.


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class Status:
    """Asks for the daemon's status. Its owner is told more than other users."""

    token: bytes | None = None  # It is also sent on the slot socket, which identifies the user.
    proof: bytes | None = None  # An empty proof asks for a Challenge. The next proof answers it.


@dataclass(frozen=True)
class Stop:
    token: bytes | None = None
    proof: bytes | None = None


@dataclass(frozen=True)
class Join:
    """Adds this connection to a queue. Join, Claim and Take are each answered with a Turn."""

    queue: str
    terms: str  # This is a digest of all that the members must agree on.
    daemon: str = ""  # The loader has joined this daemon before.
    token: bytes | None = None


@dataclass(frozen=True)
class Claim:
    """Asks which unit of a lane to prefetch."""

    lane: int
    limit: int | None = None  # The lane has this many units.
    dry: bool = False  # The client has no work left, and may take a unit that another has claimed.
    afresh: bool = False  # The client only gives up all its earlier claims.


@dataclass(frozen=True)
class Take:
    """Asks to hand a claimed unit to the trainer, as one of an epoch's steps."""

    lane: int
    unit: int
    epoch: int
    steps: int


@dataclass(frozen=True)
class Turn:
    number: int | None = None  # This is the unit claimed or the step taken, if there is one.
    over: bool = False  # The epoch has had all its steps.
    daemon: str = ""


@dataclass(frozen=True)
class Opened:
    length: int
    schema: tuple[Field, ...]  # A batch will have these fields, in this order.
    fingerprint: str
    settings: str = ""  # This is a digest of what the daemon's config adds to the recipe.
    part_lengths: tuple[int, ...] = ()
    record_bytes: int = 0  # This is the mean size of a stored record.
    defaults: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    closing: dict[str, Any] | None = None  # The client has to run this Normalize.
    collated: bool = False  # A whole batch is one row.
    notes: tuple[str, ...] = ()
    draws: bool = True  # A record may come out differently at another position.
    packets: bool = False  # Images come as packets, for the client's device to decode.
    cpu_reason: str = ""  # This says why the CPU decodes, though the recipe asked for the GPU.
    probes: bytes = b""  # These packets, and their images from the CPU, test a device.
    # It repeats the recipe's padding, if the daemon supports padding.
    padding: RowPadding | None = None
    classes: tuple[str, ...] = ()  # These name the labels 0, 1 and so on.
    spans: tuple[int, ...] = ()  # These are the lengths of the shards or units, if there are any.
    whole_spans: tuple[bool, ...] = ()  # Each says whether its span must be unpacked whole.


@dataclass(frozen=True)
class Block:
    """Where a column lies in a slot. Its rows are C-contiguous, one after another.

    A ragged block is instead a table of int64, with each row's offset in the slot and its shape.
    """

    name: str
    dtype: str
    row_shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Loose:
    """Columns of some rows that fit no block: text, or arrays of another shape."""

    start: int
    columns: bytes
    # If `size` is not 0, the columns are these bytes of the slot.
    offset: int = 0
    size: int = 0


@dataclass(frozen=True)
class BadRow:
    row: int
    key: str
    reason: str


@dataclass
class Made:
    """A finished batch. Without shared memory, the slot's bytes follow as a second frame."""

    id: int
    blocks: Annotated[tuple[Block, ...], RECURRING] = ()
    memory: int = 0  # The slot's descriptor was sent under this number.
    loose: tuple[Loose, ...] = ()
    bad: tuple[BadRow, ...] = ()
    busy_s: dict[str, float] = field(default_factory=dict)  # Each stage took this long.
    held_s: float = 0.0  # The Want arrived this long ago.
    # This is the loader's share of each stage's threads.
    lanes: dict[str, float] = field(default_factory=dict)
    heap: bool = False  # Some rows lie in the slot's heap.
    prefetch: int = 0  # This many Wants in flight would keep the client's workers busy.
    notes: tuple[str, ...] = ()  # These are warnings about files that this loader has not had yet.


@dataclass(frozen=True)
class Failed:
    kind: str
    message: str
    id: int | None = None  # None means that the Open, or another request, failed.

    @classmethod
    def of(cls, error: DataServerError, want: int | None = None) -> "Failed":
        return cls(type(error).__name__, str(error), want)

    def error(self) -> DataServerError:
        return error_named(self.kind, self.message)


@dataclass(frozen=True)
class Alive:
    """Answers a Ping, with what the client is waiting for."""

    doing: str = ""
    done: int = 0
    total: int | None = None


@dataclass(frozen=True)
class Forgotten:
    """The daemon does not know this connection. The client opens again and resends its Wants."""


@dataclass(frozen=True)
class Challenge:
    """The owner answers with this nonce's HMAC under the secret in the daemon's connection file."""

    nonce: bytes


@dataclass(frozen=True)
class Report:
    status: dict[str, Any]


Request: TypeAlias = Open | Want | Ping | Close | Status | Stop | Join | Claim | Take
Reply: TypeAlias = Opened | Made | Failed | Alive | Forgotten | Report | Turn | Challenge

_REQUESTS = {kind.__name__: kind for kind in get_args(Request)}
_REPLIES = {kind.__name__: kind for kind in get_args(Reply)}


def encode(message: Request | Reply) -> bytes:
    return pack({"type": type(message).__name__, **vars(message)})


def decode_request(data: Any) -> Request:
    request: Request = _decode(data, _REQUESTS, _MAX_REQUEST_ITEMS)
    return request


def decode_reply(data: Any) -> Reply:
    reply: Reply = _decode(data, _REPLIES)
    return reply


def _decode(data: Any, kinds: dict[str, type], most_items: int | None = None) -> Any:
    plain = unpack(data, most_items)
    name = plain.get("type") if type(plain) is dict else None
    if type(name) is not str or name not in kinds:
        raise ProtocolError(f"unknown message type {name!r:.40}")
    return parser(kinds[name])(plain)
