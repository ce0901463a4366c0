"""A data layer's settings, checked as Caffe checks them."""

from dataclasses import dataclass
from pathlib import Path

from dataserver.codecs.opencv import Channels
from dataserver.datasets.prototxt.net import InputLayer, Net, Phase, phase_of
from dataserver.datasets.prototxt.text import TextMessage
from dataserver.ops.caffe import Transformer
from dataserver_client.spec import DatasetSpec

_MOVED = ("scale", "mean_file", "crop_size", "mirror")  # to transform_param, after V1
_TRANSFORM = (*_MOVED, "mean_value", "force_color", "force_gray")
_COMMON = ("source", "batch_size")
_PARAMETERS = {
    "Data": ("data_param", ("backend", "prefetch", "rand_skip", "force_encoded_color", *_MOVED)),
    "ImageData": (
        "image_data_param",
        ("root_folder", "new_height", "new_width", "is_color", "shuffle", "rand_skip", *_MOVED),
    ),
    "HDF5Data": ("hdf5_data_param", ("shuffle",)),
}
_LAYER = (
    *("name", "type", "top", "include", "exclude", "phase", "transform_param"),
    *("loss_weight", "param", "blobs_lr", "weight_decay"),
    *(name for name, _ in _PARAMETERS.values()),
)
_MAX_SIDE = 16_384


@dataclass(frozen=True)
class DataLayer:
    path: Path  # of the prototxt
    title: str
    type: str
    phase: Phase
    tops: tuple[str, ...]
    source: str
    batch_size: int
    shuffle: bool
    root_folder: str
    new_size: tuple[int, int] | None  # width, height
    channels: Channels
    mean_file: str | None
    transformer: Transformer  # still without the mean file's content
    notes: tuple[str, ...]  # settings that have no effect, and other surprises

    @property
    def sharding(self) -> str | None:
        """Override the usual sharding. Caffe never shards ImageData, but a loader may ask to."""
        return "never" if self.phase == "test" else "if asked" if self.type == "ImageData" else None


def read_layer(path: Path, spec: DatasetSpec) -> DataLayer:
    chosen, state, others = Net(path, spec.encoding).choose(spec.phase, spec.stage)
    block = chosen.block
    block.allow("data layer", _LAYER)
    name, known = _PARAMETERS[chosen.type]
    own, transform = block.block(name), block.block("transform_param")
    own.allow(name, (*_COMMON, *known))
    transform.allow("transform_param", _TRANSFORM)
    own.choice("backend", ("LEVELDB", "LMDB"))
    if chosen.type == "HDF5Data" and "transform_param" in block:
        raise transform.error("an HDF5Data layer takes no transform_param; remove it")
    if not own.text("source"):
        raise own.error(f'the layer names no source; add {name} {{ source: "..." }}')
    if "batch_size" not in own and chosen.type != "ImageData":
        raise own.error(f"the layer has no batch_size; add one to {name}")
    if chosen.v1:
        moved = {setting: own.entries[setting] for setting in _MOVED if setting in own}
        transform = TextMessage(path, transform.line, transform.entries | moved)
    if "mean_file" in transform and "mean_value" in transform:
        raise transform.error("mean_file and mean_value exclude each other; keep one", "mean_value")
    phase, tops = phase_of(block) or state.phase, _tops(chosen)
    crop_size = transform.integer("crop_size")
    return DataLayer(
        path=path,
        title=str(chosen),
        type=chosen.type,
        phase=phase,
        tops=tops,
        source=own.text("source"),
        batch_size=own.integer("batch_size", 1, least=1),
        shuffle=own.flag("shuffle"),
        root_folder=own.text("root_folder"),
        new_size=_new_size(own),
        channels=_channels(chosen, own, transform),
        mean_file=transform.text("mean_file") if "mean_file" in transform else None,
        transformer=Transformer(
            top=tops[0],
            crop_size=crop_size,
            random_crop=phase == "train" and crop_size > 0,
            mirror=transform.flag("mirror"),
            scale=transform.real("scale", 1.0),
            mean_values=tuple(transform.reals("mean_value")),
        ),
        notes=(*_ignored(chosen, own, transform), *(f"{each} is not served" for each in others)),
    )


def _tops(layer: InputLayer) -> tuple[str, ...]:
    tops = tuple(layer.block.texts("top"))
    if not tops or not all(tops) or len(set(tops)) < len(tops):
        raise layer.block.error("the layer needs tops, each with a name of its own", "top")
    if len(tops) > 2 and layer.type != "HDF5Data":
        raise layer.block.error(f"{layer.type} has two tops at most: data and label", "top")
    return tops


def _new_size(own: TextMessage) -> tuple[int, int] | None:
    size = own.integer("new_width"), own.integer("new_height")
    if any(size) and not 0 < min(size) <= max(size) <= _MAX_SIDE:
        raise own.error(f"give both new_height and new_width, from 1 to {_MAX_SIDE:,}, or neither")
    return size if any(size) else None


def _channels(layer: InputLayer, own: TextMessage, transform: TextMessage) -> Channels:
    if layer.type == "ImageData":
        return "color" if own.flag("is_color", True) else "gray"
    color, gray = transform.flag("force_color"), transform.flag("force_gray")
    if color and gray:
        raise transform.error("force_color and force_gray exclude each other; keep one")
    return "color" if color else "gray" if gray else "native"


def _ignored(layer: InputLayer, own: TextMessage, transform: TextMessage) -> list[str]:
    notes = [
        f"{name} outside transform_param is ignored, as in Caffe"
        for name in _MOVED
        if name in own and not layer.v1
    ]
    if own.flag("force_encoded_color"):
        notes.append("force_encoded_color is ignored, as in Caffe; force_color does that")
    if own.integer("rand_skip"):
        how = "as in Caffe" if layer.type == "Data" else "though Caffe would start at a random line"
        notes.append(f"rand_skip is ignored, {how}")
    if layer.type == "ImageData" and (
        transform.flag("force_color") or transform.flag("force_gray")
    ):
        notes.append("force_color and force_gray are ignored, as in Caffe; is_color does that")
    return notes
