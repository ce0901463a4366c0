"""A Caffe net's data layer as a dataset."""

import logging
import os
import re
from dataclasses import replace
from pathlib import Path

from dataserver.datasets.base import Dataset
from dataserver.datasets.context import Format, OpenContext
from dataserver.datasets.prototxt.images import ImageLayerDataset
from dataserver.datasets.prototxt.layer import read_layer
from dataserver.datasets.prototxt.net import Net
from dataserver.datasets.prototxt.paths import find_base, locate
from dataserver.datasets.prototxt.tables import open_hdf5_layer
from dataserver.datasets.prototxt.text import read_head
from dataserver_client.common.text_files import read_text
from dataserver_client.errors import DatasetError, UsageError
from dataserver_client.spec import DatasetSpec

__all__ = ["FORMATS", "datasets_of", "is_prototxt", "needs_choice", "open_untransformed"]

log = logging.getLogger("dataserver")

_COMMENT = re.compile(r"^[ \t]*#.*", re.MULTILINE)
_SETTING = re.compile(r"\s*[A-Za-z_]\w*\s*[:{<]")
_NET = re.compile(r"""\blayers?\s*(?::\s*)?(?:\[\s*)?[{<]|^[ \t]*(?:train_)?net\s*:\s*["']""", re.M)


def is_prototxt(path: str | os.PathLike[str]) -> bool:
    """Whether this is a file with a Caffe net or solver, valid or not."""
    path = Path(os.path.expanduser(path))
    try:
        if not path.is_file():
            return False
        head = _COMMENT.sub("", read_head(path).text)
    except OSError:
        return False
    if "\0" in head:
        return False
    return path.suffix.lower() == ".prototxt" or bool(_SETTING.match(head) and _NET.search(head))


def datasets_of(path: str | os.PathLike[str]) -> dict[str, DatasetSpec]:
    """A net's datasets: "train", "test", and for layers that need stages "test-STAGE" and so on.

    Only the net is read. Raises DatasetError unless it has at least one.
    """
    path = Path(os.path.expanduser(path)).absolute()
    try:
        net = Net(path)
    except OSError as error:
        raise DatasetError(f"cannot read {path}: {error.strerror or error}") from error
    specs = {
        "-".join([phase, *stages]): DatasetSpec(path, phase=phase, stage=stages or None)
        for phase, stages in net.states()
    }
    if not specs:
        raise DatasetError(f"no phase or stage keeps a data layer of {path}; check their rules")
    return specs


def needs_choice(path: str | os.PathLike[str]) -> bool:
    """Whether a net has several data layers, so that a phase or stage must say which."""
    return Net(Path(os.path.expanduser(path)).absolute()).layer_count > 1


def open_untransformed(context: OpenContext) -> Dataset:
    """Open a layer without its transformer, to take its mean. No mean_file need exist yet."""
    layer = read_layer(context.path, context.spec)
    if layer.type == "HDF5Data":
        raise UsageError(f"in {context.path}, {layer.title} has no mean; name a dataset of images")
    return ImageLayerDataset(
        layer, find_base(replace(layer, mean_file=None), context.spec.root), context
    )


def _open(context: OpenContext) -> Dataset:
    if not context.path.is_file():
        raise DatasetError(f"{context.path} is not a prototxt file; leave out `format`")
    layer = read_layer(context.path, context.spec)
    base, notes = find_base(layer, context.spec.root), list(layer.notes)
    warnings = read_text(context.path, context.spec.encoding).warnings
    dataset: Dataset
    if layer.type == "HDF5Data":
        dataset = open_hdf5_layer(layer, base, context)
    else:
        dataset = images = ImageLayerDataset(layer, base, context)
        images.transform()
        notes += images.notes
    dataset.defaults = {
        "batch_size": layer.batch_size,
        "last": "wrap",
        "shuffle": layer.shuffle,
        **({"sharding": layer.sharding} if layer.sharding else {}),
    }
    dataset.facts = {
        "layer": layer.title,
        "phase": layer.phase,
        "source": os.fspath(locate(base, layer.source)),
        "root": os.fspath(base),
        **({"notes": notes} if notes else {}),
        **({"warnings": warnings} if warnings else {}),
    }
    for warning in warnings:
        log.warning("%s", warning)
    for note in notes:
        log.warning("%s, %s: %s", layer.path, layer.title, note)
    return dataset


FORMATS = {"prototxt": Format(lambda context: is_prototxt(context.path), _open)}
