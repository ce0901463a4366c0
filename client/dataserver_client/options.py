"""Checks a loader's arguments, and turns them into its recipe."""

import dataclasses
import numbers
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, get_args

from dataserver_client.buckets import AspectBuckets, Buckets
from dataserver_client.clustered import Clustered
from dataserver_client.common.checks import byte_count, check_int, choice
from dataserver_client.common.padding import RowPadding
from dataserver_client.common.schema import Color, Field
from dataserver_client.errors import UsageError, unknown_name
from dataserver_client.prefetch.error_policy import OnError
from dataserver_client.prefetch.prefetcher import DEFAULT_DEPTH, MAX_DEPTH
from dataserver_client.protocol import packets
from dataserver_client.protocol.messages import Opened, Recipe
from dataserver_client.ragged import RaggedFields
from dataserver_client.sampling.sharded import Last
from dataserver_client.spec import DatasetSpec
from dataserver_client.transforms import to_dict
from dataserver_client.usercode.from_torchvision import transform_list
from dataserver_client.usercode.provenance import list_sources

_FALLBACKS = {"batch_size": 1, "shuffle": False, "last": "even"}
_LEAST_MEMORY = 1 << 20
_DECODE_MEMORY = 2 << 30
_WHOLE_NUMBERS = {
    "batch_size": (1, None),
    "seed": (-(1 << 63), (1 << 64) - 1),
    "rank": (0, None),
    "world_size": (1, None),
    "prefetch": (1, MAX_DEPTH),
    "max_bad_records": (0, None),
    "workers": (1, 1024),
}
_CHOICES = {
    "shuffle": (False, True, "blocks"),
    "color": get_args(Color),
    "layout": ("NCHW", "NHWC"),
    "last": get_args(Last),
    "output": ("numpy", "cupy", "torch", "jax"),
    "on_error": get_args(OnError),
    "resident": (False, True),
    "decode": ("cpu", "gpu", "auto"),
}
_DROP_IN = "dataserver_client.torch.DataLoader, which takes all of torch's arguments"
# These are arguments of torch's DataLoader, and what to use in their place.
_KNOWN_AS = {
    "num_workers": "workers=",
    "drop_last": 'last="drop"',
    "transform": "transforms=",
    "prefetch_factor": "prefetch=",
    "pin_memory": 'device="cuda"',
    "sampler": "shuffle= and records= (ranks need no sampler), or " + _DROP_IN,
    "batch_sampler": _DROP_IN,
    "worker_init_fn": _DROP_IN,
    "generator": "seed=",
    "persistent_workers": "nothing in its place, since workers always persist",
}


@dataclass(kw_only=True)
class Options:
    """A Loader's arguments. Where one is None, the dataset or else the usual default decides."""

    server: Any = None
    batch_size: int | None = None
    batches: Clustered | Buckets | None = None
    resident: bool = False
    shuffle: Any = None
    seed: int | None = None
    records: Any = None
    transforms: Any = None
    fields: Any = None
    ragged: Any = None
    pad_value: Any = None
    color: Color | None = None
    layout: Any = "NCHW"
    rank: int | None = None
    world_size: int | None = None
    last: Last | None = None
    queue: str | None = None
    prefetch: int = DEFAULT_DEPTH
    device: Any = None
    decode: Any = "cpu"
    decode_memory: Any = None
    output: Any = None
    on_error: OnError = "raise"
    max_bad_records: int | None = None
    workers: int | None = None
    memory: Any = None
    pixel_cache: Any = None
    timeout: float | None = None

    @classmethod
    def names(cls) -> list[str]:
        return [field.name for field in dataclasses.fields(cls)]

    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if value is None and name not in ("prefetch", "layout", "on_error", "decode"):
                continue
            if name in _WHOLE_NUMBERS and value is not DEFAULT_DEPTH:
                setattr(self, name, check_int(name, value, *_WHOLE_NUMBERS[name]))
            elif name in _CHOICES:
                choice(name, value, _CHOICES[name])
        if self.memory is not None:
            self._check_memory()
        if self.pixel_cache is not None:
            self.pixel_cache = byte_count("pixel_cache", self.pixel_cache)
        if self.timeout is not None and not (
            isinstance(self.timeout, numbers.Real) and self.timeout > 0
        ):
            raise UsageError(f"timeout must be a number of seconds above 0, not {self.timeout!r}")
        if self.fields is not None:
            self.fields = _field_names(self.fields)
        if self.ragged is not None:
            self.ragged = RaggedFields(self.ragged, self.pad_value)
        elif self.pad_value is not None:
            raise UsageError('pad_value needs ragged="pad"')
        if self.transforms is not None:
            self.transforms = transform_list(self.transforms)
        self._check_device()
        self._check_decode()
        if self.buckets:
            self._check_buckets(self.buckets)
        elif self.batches is not None:
            self._check_batches()
        if self.resident and not self.clustered:
            raise UsageError(
                "resident=True keeps clustered batches, so it needs batches=Clustered()"
            )
        if self.queue is not None:
            self._check_queue()

    @property
    def clustered(self) -> Clustered | None:
        return self.batches if isinstance(self.batches, Clustered) else None

    @property
    def buckets(self) -> Buckets | None:
        return self.batches if isinstance(self.batches, Buckets) else None

    def warn_of_unused(self, stacklevel: int) -> None:
        """Name each argument that was given, but that the others leave without effect."""
        messages = [
            f"{name} has no effect with server=. Set it in the daemon's config"
            for name in ("workers", "pixel_cache")
            if self.server is not None and getattr(self, name) is not None
        ]
        if self.max_bad_records is not None and self.on_error == "raise":
            messages.append('max_bad_records has no effect without on_error="skip" or "replace"')
        for message in messages:
            warnings.warn(message, stacklevel=stacklevel + 1)

    def _check_buckets(self, buckets: Buckets) -> None:
        kind = type(buckets).__name__
        if len({self.batch_size, buckets.batch_size} - {None}) > 1:
            raise UsageError(f"the Loader and {kind} have different batch sizes; give only one")
        self.batch_size = self.batch_size or buckets.batch_size
        if isinstance(buckets, AspectBuckets) and not self.batch_size:
            raise UsageError("AspectBuckets needs a batch_size, its own or the Loader's")
        if self.last not in (None, "even", "drop"):
            raise UsageError(f'{kind} repeats no record, so last must be "even" or "drop"')
        if self.queue is not None:
            raise UsageError(f"{kind} divides its batches between ranks; leave out queue")
        if self.shuffle == "blocks":
            raise UsageError(f'with {kind}, use shuffle=True, not "blocks"')

    def _check_memory(self) -> None:
        if self.server is not None:
            raise UsageError(
                "memory= applies only to an embedded daemon. With server=, set it in the "
                "daemon's config, or with `dataserver serve --memory`"
            )
        given, self.memory = self.memory, byte_count("memory", self.memory)
        if not _LEAST_MEMORY <= self.memory < 1 << 60:
            raise UsageError(f'memory must be a size of at least 1 MiB, like "8GB", not {given!r}')

    def _check_batches(self) -> None:
        if not isinstance(self.batches, Clustered):
            raise UsageError(
                'batches must be like Clustered(by="position", count=5), AspectBuckets(16) or '
                f"LengthBuckets(max_tokens=4096), not {self.batches!r}"
            )
        for name in ("batch_size", "last", "queue"):
            if getattr(self, name) is not None:
                raise UsageError(
                    f"batches= decides which records make each rank's batches; leave out {name}"
                )
        if self.shuffle == "blocks":
            raise UsageError('with batches=, use shuffle=True, not "blocks": the batches are fixed')
        if self.on_error != "raise":
            raise UsageError(
                f'with on_error="{self.on_error}", a batch would no longer match its range of the '
                "plan. Find the bad records with `dataserver inspect --check`, and leave them out "
                "with `records`"
            )

    def _check_queue(self) -> None:
        if not isinstance(self.queue, str) or not self.queue:
            raise UsageError(f"queue must be a name, not {self.queue!r}")
        if isinstance(self.server, list | tuple) and len(self.server) > 1:
            raise UsageError("a queue is kept by one daemon, so name only one server")
        if (self.world_size or 1) > 1:
            raise UsageError("a queue takes the place of ranks; leave out rank and world_size")
        self.rank, self.world_size = 0, 1

    def _check_device(self) -> None:
        self.device = None if self.device is None or str(self.device) == "cpu" else str(self.device)
        if self.device is not None and not re.fullmatch(r"cuda(:\d+)?|emulated", self.device):
            raise UsageError(
                f'device must be None, "cuda", "cuda:N" or "emulated", not {self.device!r}'
            )
        native = "numpy" if self.device in (None, "emulated") else "cupy"
        self.output = self.output or native
        if self.output == "jax" and self.device is not None:
            raise UsageError(
                'output="jax" puts each batch on JAX\'s default device itself, so leave out '
                "device=, and choose with jax.default_device"
            )
        if self.output not in (native, "torch", "jax"):
            needs = 'device="cuda"' if native == "numpy" else "device=None"
            raise UsageError(f'output="{self.output}" needs {needs}')

    def _check_decode(self) -> None:
        given = _DECODE_MEMORY if self.decode_memory is None else self.decode_memory
        self.decode_memory = byte_count("decode_memory", given)
        if not _LEAST_MEMORY <= self.decode_memory < 1 << 60:
            raise UsageError(f'decode_memory must be at least 1 MiB, like "2GB", not {given!r}')
        if self.decode == "gpu" and (obstacle := self._decode_obstacle()):
            way_out = 'device="cuda", or "emulated" to try it without a GPU'
            way_out = 'decode="cpu" or "auto"' if self.device else way_out
            raise UsageError(f'decode="gpu" cannot be used, because {obstacle}. Pass {way_out}')

    def _decode_obstacle(self) -> str:
        if self.device is None:
            return "the loader has no device"
        return "clustered batches are kept from one epoch to the next" if self.clustered else ""

    def decoding(self, recipe: Recipe) -> Recipe:
        """Return the recipe with the settings that decoding on a device needs."""
        if self.decode == "cpu" or self._decode_obstacle():
            return recipe
        return dataclasses.replace(
            recipe,
            ragged=True,
            decode=self.decode,
            packets=packets.VERSION,
            decode_memory=self.decode_memory,
        )

    def cpu_reason(self, opened: Opened) -> str:
        """Say why the workers decode, if they do. Raise UsageError if `decode` forbids that."""
        if opened.packets or self.decode == "cpu":
            return "" if opened.packets else 'decode is "cpu"'
        if reason := self._decode_obstacle() or opened.cpu_reason:
            return reason
        reason = "the daemon's release does not support decoding on a GPU"
        if self.decode == "gpu":
            raise UsageError(f'{reason}. Upgrade it, or pass decode="cpu" or "auto"')
        return reason

    def check_padding(self, opened: Opened) -> None:
        """Raise unless the client can tell which rows are repeats."""
        problem = 'the field "padding" marks the rows that last="pad" repeats'
        if self.batches:
            raise UsageError(f"{problem}, but batches= repeats none. Leave it out of `fields`")
        if self.resolved("last", opened) != "pad":
            raise UsageError(f'{problem}. Pass last="pad", or leave it out of `fields`')
        if opened.defaults.get("mix") == "ready":
            raise UsageError(
                f'{problem}, but with mix="ready" an epoch has no fixed records. Use mix="concat", '
                "or leave it out of `fields`"
            )

    def resolved(self, name: str, opened: Opened) -> Any:
        given = getattr(self, name)
        return opened.defaults.get(name, _FALLBACKS[name]) if given is None else given

    def recipe(self, seed: int, marks_padding: bool = False) -> Recipe:
        transforms = None if self.transforms is None else tuple(map(to_dict, self.transforms))
        on_device = self.device is not None and not self.resident
        fields = self.fields
        if added := self._added_fields(marks_padding):
            least = self.clustered.by if self.clustered else "record"
            fields = tuple(name for name in fields if name not in added) or (least,)
        sources = list_sources(self.transforms or ())
        recipe = Recipe(
            fields,
            transforms,
            self.color,
            self.layout,
            seed,
            on_device,
            sources,
            ragged=True,
            padding=self.row_padding,
            finishes=on_device,
        )
        return self.decoding(recipe)

    @property
    def row_padding(self) -> RowPadding | None:
        return self.ragged.padding if self.ragged else None

    @property
    def wants_range(self) -> bool:
        """Whether to add the field "range", of which the daemon knows nothing."""
        return self.clustered is not None and "range" in (self.fields or ())

    def _added_fields(self, marks_padding: bool) -> dict[str, Field]:
        """The fields that the client makes, and so does not ask of the daemon."""
        added = {"range": Field("range", "text", "range")} if self.wants_range else {}
        return added | ({"padding": Field("padding", "array", "bool", ())} if marks_padding else {})

    def as_delivered(self, opened: Opened, marks_padding: bool = False) -> Opened:
        if not (added := self._added_fields(marks_padding)):
            return opened
        known = {field.name: field for field in opened.schema} | added
        return dataclasses.replace(opened, schema=tuple(known[name] for name in self.fields))


def split_settings(settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """The Loader's other keywords must be settings of its dataset."""
    known = [field.name for field in dataclasses.fields(DatasetSpec)]
    for name in settings:
        if name in _KNOWN_AS:
            raise UsageError(f"Loader has no argument {name!r}; use {_KNOWN_AS[name]}")
        if name not in known:
            raise UsageError(unknown_name("Loader argument", name, [*Options.names(), *known]))
    return settings


def _field_names(fields: Any) -> tuple[str, ...]:
    names = tuple(fields) if isinstance(fields, list | tuple) else (fields,)
    if not names or not all(isinstance(name, str) for name in names):
        raise UsageError(f'fields must be names, such as ("image", "label"), not {fields!r}')
    if len(set(names)) < len(names):
        raise UsageError(f"fields has the same name twice: {names}")
    return names
