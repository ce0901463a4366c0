"""Every message. Each is one msgpack map: "type", and the fields below."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, TypeAlias, get_args

from dataserver_client.common.schema import Color, Field, Indices
from dataserver_client.errors import DataServerError, ProtocolError, error_named
from dataserver_client.protocol.serialization import RECURRING, pack, parser, unpack

VERSION = 1
TOKEN_BYTES = 16
MAX_SLOTS = 1024
MAX_ROWS = 1 << 20
MAX_REQUEST_BYTES = 64 << 20
_MAX_REQUEST_ITEMS = 1 << 20  # as Python's objects, they take far more room than on the wire


@dataclass(frozen=True)
class Recipe:
    """With the data, the records and their positions, this decides every byte of a batch."""

    fields: tuple[str, ...] | None = None  # None: the dataset's own
    transforms: tuple[dict[str, Any], ...] | None = None  # None: the dataset's own
    color: Color | None = None
    layout: Literal["NCHW", "NHWC"] = "NCHW"
    seed: int = 0
    on_device: bool = False  # the client runs a closing Normalize itself
    sources: tuple[str, ...] = ()  # the torchvision steps that each transform stands for
    like_pillow: bool = False  # decode and resize exactly as the installed Pillow does


@dataclass(frozen=True)
class Member:
    """A loader's place in its job. A standalone daemon uses it only to compare the ranks' data."""

    rank: int = 0
    world_size: int = 1
    local_size: int = 1  # how many ranks are known to run on this host
    name: str = ""  # equal for the loaders of different ranks that belong together
    workers: int | None = None
    pixel_cache: int | None = None
    memory: int | None = None
    job: str = ""  # equal for all ranks of one launch, on any host
    process: int = 0
    loader: str = ""  # equal for all connections of one loader


@dataclass(frozen=True)
class Open:
    dataset: str
    recipe: Recipe = Recipe()
    version: int = VERSION
    token: bytes | None = None  # also sent on the slot socket, to ask for shared memory
    member: Member = Member()


@dataclass  # not frozen, like Made: each batch has one, and freezing makes that slow
class Want:
    """Asks for one batch. Naming a slot hands it back and cancels any Want that still has it."""

    id: int
    records: Indices
    positions: Indices
    slot: int
    renew: bool = False  # the slot's memory must never be written again
    epoch: int = 0
    soon: Indices | None = None
    # Since the last Want, for `status`: the trainer's "wait", and the stages that it times.
    spent_s: dict[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Ping:
    pass


@dataclass(frozen=True)
class Close:
    pass


@dataclass(frozen=True)
class Status:
    """The daemon's owner is told more than others are."""

    token: bytes | None = None  # also sent on the slot socket, which tells the daemon who asks
    proof: bytes | None = None  # empty to ask for a Challenge, and then the answer to it


@dataclass(frozen=True)
class Stop:
    token: bytes | None = None
    proof: bytes | None = None


@dataclass(frozen=True)
class Join:
    """Makes this connection a member of a queue. It, Claim and Take are answered with a Turn."""

    queue: str
    terms: str  # a digest of all that the members must agree on
    daemon: str = ""  # the one that this loader joined before, if any
    token: bytes | None = None


@dataclass(frozen=True)
class Claim:
    """Asks which unit of a lane to prefetch."""

    lane: int
    limit: int | None = None  # how many units the lane has
    dry: bool = False  # it has nothing else to do, so another's claim will do
    afresh: bool = False  # only give up all earlier claims


@dataclass(frozen=True)
class Take:
    """Asks to hand a claimed unit to the trainer, as one of an epoch's steps."""

    lane: int
    unit: int
    epoch: int
    steps: int


@dataclass(frozen=True)
class Turn:
    number: int | None = None  # the unit claimed, or the step taken; None if there is none
    over: bool = False  # the epoch has had all its steps
    daemon: str = ""


@dataclass(frozen=True)
class Opened:
    length: int
    schema: tuple[Field, ...]  # of the fields that a batch will have, in order
    fingerprint: str  # of the data
    settings: str = ""  # a digest of what the daemon's config adds to the recipe
    part_lengths: tuple[int, ...] = ()
    record_bytes: int = 0  # stored, on average
    defaults: dict[str, Any] = field(default_factory=dict)
    constants: dict[str, Any] = field(default_factory=dict)
    closing: dict[str, Any] | None = None  # the Normalize that is left to the client
    collated: bool = False  # a whole batch is one row
    notes: tuple[str, ...] = ()
    draws: bool = True  # a record may come out differently at another position


@dataclass(frozen=True)
class Block:
    """Where a column lies in a slot. Its rows are C-contiguous, one after another."""

    name: str
    dtype: str
    row_shape: tuple[int, ...]
    offset: int


@dataclass(frozen=True)
class Loose:
    """Columns of some rows that fit no block: text, or arrays of another shape."""

    start: int
    columns: bytes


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
    memory: int = 0  # the number under which the slot's descriptor was sent
    loose: tuple[Loose, ...] = ()
    bad: tuple[BadRow, ...] = ()
    busy_s: dict[str, float] = field(default_factory=dict)  # for each stage
    held_s: float = 0.0  # from the Want's arrival until now
    lanes: dict[str, float] = field(default_factory=dict)  # its share of each stage's threads
    prefetch: int = 0  # how many Wants in flight would keep its share of the workers busy


@dataclass(frozen=True)
class Failed:
    kind: str
    message: str
    id: int | None = None  # None: the Open, or another request, failed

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
    """The owner answers with this nonce's HMAC under the secret in the daemon's private note."""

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
