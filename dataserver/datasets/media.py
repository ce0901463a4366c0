"""Tells audio and video files, and turns the fields that hold them into decoded ones.

A format only offers a file's bytes, as `media_field(name, role)`. The catalog wraps it here.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Protocol, Self, TypeAlias

from dataserver.datasets.audio import audio_decoder
from dataserver.datasets.base import Dataset, Decoder
from dataserver.datasets.combine.parts import WrappedDataset, WrappedDecoder
from dataserver.datasets.context import fingerprint_of
from dataserver.datasets.video import VideoFileDecoder, open_video
from dataserver.ops.audio import SAMPLE_RATE
from dataserver.sources.base import RecordBytes
from dataserver_client.common.schema import Columns, Field, Indices
from dataserver_client.errors import UsageError
from dataserver_client.spec import DatasetSpec

MediaRole: TypeAlias = Literal["audio", "video"]

HEAD_BYTES = 192  # The first bytes of a file that `media_role` needs.
SUFFIXES: dict[MediaRole, tuple[str, ...]] = {
    "audio": (
        *(".wav", ".wave", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".m4a", ".aac", ".wma"),
        *(".aif", ".aiff", ".aifc", ".au", ".snd", ".caf", ".w64", ".rf64", ".sph", ".mka"),
    ),
    "video": (
        *(".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".mpg", ".mpeg", ".ts", ".mts"),
        *(".m2ts", ".flv", ".wmv", ".ogv", ".3gp"),
    ),
}
# The first match counts. MP4 and WebM may hold sound alone, which only a name or `kinds` tells.
_SIGNATURES: tuple[tuple[MediaRole | None, bytes], ...] = (
    (None, rb"....ftyp(?:avi[fs]|m[is]f1|he[iv][cxms]|crx )"),  # These are pictures.
    ("video", rb"OggS.{24}\x80theora|RIFF....AVI "),
    (
        "audio",
        rb"(?:RIF[FX]|RF64)....WAVE|riff\x2e\x91\xcf\x11|fLaC[\0\x80]|OggS\0|ID3[\x02-\x04]\0",
    ),
    ("audio", rb"FORM....AIF[FC]|\.snd\0|caff\0\x01|NIST_1A\n|....ftypM4[AB] "),
    ("audio", rb"\xff[\xfb\xfa\xf3\xf2\xe3\xe2][\x10-\xeb]|\xff[\xf1\xf9][\x40-\x72]"),  # MP3, AAC
    ("video", rb"\0\0..(?:ftyp|moov)|\x1a\x45\xdf\xa3|FLV\x01|\0\0\x01[\xba\xb3]"),
    ("video", rb"G[\0@][\0\x11].{185}G[\0@-_]"),  # MPEG-TS has a packet every 188 bytes.
)
_PATTERNS = [(role, re.compile(pattern, re.DOTALL)) for role, pattern in _SIGNATURES]
# NeMo's manifests, SpeechBrain's and many tables of events have such a column.
_START_IN_FILE = re.compile(
    r"(?:time_)?(?:offset|onset|start|begin)(?:_?(?:time|frame|s|sec\w*))?", re.I
)


def media_role(name: str = "", head: bytes = b"") -> MediaRole | None:
    """Whether a file is audio or video, by its suffix or else by its first HEAD_BYTES."""
    lowered = name.lower()
    for role, suffixes in SUFFIXES.items():
        if lowered.endswith(suffixes):
            return role
    return next((role for role, pattern in _PATTERNS if pattern.match(head)), None)


def common_media_role(contents: Sequence[bytes]) -> MediaRole | None:
    """The role of most of these files, which are a sample of one field. Empty ones do not count."""
    roles = [media_role(head=bytes(content[:HEAD_BYTES])) for content in contents if len(content)]
    return next((role for role in SUFFIXES if 2 * roles.count(role) > len(roles)), None)


def media_field(name: str, role: MediaRole) -> Field:
    """A field whose rows are whole files: `bytes`, or uint8 views of the read buffer."""
    return Field(name, "text", "bytes", role=role)


class MediaDecoder(Protocol):
    """Decodes all the stored fields of one role. It is pickled to the workers."""

    @property
    def fields(self) -> dict[str, tuple[Field, ...]]:
        """For each stored field, the fields that take its place."""

    @property
    def settings(self) -> object:
        """Plain data that changes what the records are, for the fingerprint."""

    def __call__(self, columns: Columns) -> Columns:
        """The columns of `fields`, for those of the stored fields that are in `columns`."""


# It is given the dataset, its stored fields of that role, and the settings.
MediaOpener: TypeAlias = Callable[[Dataset, Sequence[Field], DatasetSpec], MediaDecoder]

_OPENERS: dict[MediaRole, MediaOpener] = {
    "audio": audio_decoder,
    "video": open_video,
}


def clip_settings(spec: DatasetSpec) -> list[str]:
    """The settings for video that are given. Without `frames`, `stride` is for tokens."""
    names = ("frames", "start", "short_videos", *["stride"] * bool(spec.frames))
    return [name for name in names if getattr(spec, name) is not None]


def without_clip_settings(spec: DatasetSpec) -> DatasetSpec:
    unset: dict[str, Any] = dict.fromkeys(clip_settings(spec))
    return replace(spec, **unset) if unset else spec


def with_clip_settings_for_all(mix: DatasetSpec) -> DatasetSpec:
    """A source with settings for clips makes them itself, and then the others must do so too."""
    if any(map(clip_settings, mix.sources or ())):
        return replace(mix, short_videos=mix.short_videos or "error")
    return mix


def with_media(dataset: Dataset, spec: DatasetSpec, is_part: bool = False) -> Dataset:
    """Decode the dataset's audio and video.

    A part of a zip or mix leaves that to the whole, which knows the fields' final names and all
    the records. Only video that the part has its own settings for is decoded in the part.
    """
    given = clip_settings(spec)
    if given and (spec.python is not None or spec.decoder is not None):
        raise UsageError(
            f"the setting `{given[0]}` does not apply to a dataset's own Python, which chooses its "
            "clips itself; leave it out"
        )
    if given and not any(field.role == "video" for field in dataset.schema):
        raise UsageError(
            f"the setting `{given[0]}` applies only to video, and no field of this dataset is "
            'video. Leave it out, or name the field, as in kinds={"clip": "video"}'
        )
    if dataset.leading and "audio" in (spec.kinds or {}).values():
        raise UsageError(
            "`kinds` cannot make audio of what a dataset's own Python returns. Name the audio "
            "files' folder, table or shards instead, and put the Python in T.Python"
        )
    for role, opener in _OPENERS.items():
        stored = [x for x in dataset.schema if x.role == role and x.kind in ("text", "array")]
        if stored and (not is_part or (role == "video" and given)):
            dataset = MediaDataset(dataset, opener(dataset, stored, spec))
        elif role == "video" and stored and (spec.exif_orientation or spec.max_pixels):
            dataset = MediaDataset(dataset, VideoFileDecoder.of(stored, spec))
        elif role == "video" and given and spec.zip is not None:
            raise UsageError(
                f"the zip's `{given[0]}` would have no effect, since each of its videos has clip "
                "settings of its own. Give them all to the zip, or all to the parts"
            )
    return dataset


class MediaDataset(WrappedDataset):
    """Replaces stored audio or video by its decoded fields."""

    def __init__(self, dataset: Dataset, media: MediaDecoder) -> None:
        super().__init__(dataset)
        self._media = media
        self._origins = {x.name: stored for stored, made in media.fields.items() for x in made}
        self.schema = tuple(
            made
            for field in dataset.schema
            for made in media.fields.get(field.name, () if field.name in self._origins else [field])
        )
        self.fingerprint = fingerprint_of(dataset.fingerprint, "media", media.settings)
        own = [field.name for field in dataset.schema if field.name not in media.fields]
        self._replaced = [name for name in own if name in self._origins]
        notes = [
            f"the dataset's own field {name!r} is replaced by the one that describes "
            f"{self._origins[name]!r}. To keep it, give it another name with `select`"
            for name in self._replaced
            if name != SAMPLE_RATE
        ]
        files = [x.name for x in dataset.schema if x.name in media.fields and x.kind == "text"]
        notes += [
            f"the field {name!r} may place each record within its file, but {files[0]!r} is taken "
            "from the whole file. If the files hold more than their records, cut them first"
            for name in filter(_START_IN_FILE.fullmatch, own if files else ())
        ][:1]
        if notes:
            self.facts = {**self.facts, "warnings": [*self.facts.get("warnings", ()), *notes]}

    def decoder(self) -> Decoder:
        return _MediaFieldsDecoder(self._part.decoder, self._media)

    def only(self, fields: Sequence[str]) -> Self:
        stored = {self._origins.get(name, name) for name in fields}
        if stored & self._media.fields.keys():  # An array's sample rate is in such a field.
            stored.update(self._replaced)
        narrowed = super().only(sorted(stored))
        narrowed.schema = tuple(field for field in self.schema if field.name in fields)
        return narrowed


@dataclass(frozen=True)
class _MediaFieldsDecoder(WrappedDecoder):
    media: MediaDecoder

    def __call__(self, records: Indices, reads: Sequence[RecordBytes]) -> Columns:
        columns = self.part.decoder(records, reads)
        return columns | self.media(columns)
