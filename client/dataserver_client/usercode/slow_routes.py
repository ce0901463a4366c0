"""Builds the warning that says what is on a slow route, why, and what to change."""

import dataclasses
import logging
import types
from collections.abc import Iterable, Mapping
from typing import Any

log = logging.getLogger("dataserver")

USE_OPEN_IMAGE = (
    "It decodes whole images. Call dataserver.open_image(path or bytes) in it, so that only the "
    "crop of a JPEG is decoded."
)
_MOST_NAMED = 4
_MOST_PARTS = 16
# The names with which a dataset's code decodes an image file.
_DECODING = (
    {"Image", "open"},
    {"imread"},
    {"imdecode"},
    {"read_image"},
    {"decode_image"},
    {"decode_jpeg"},
)


@dataclasses.dataclass
class StepsSeen:
    """What the drop-in's dataset was seen to do with images."""

    routes: list[list[dict[str, Any]]] = dataclasses.field(default_factory=list)  # by Compose
    # "folder" means ImageFolder's loader. The input of a Compose is "native", "pillow" or "other".
    decoders: set[str] = dataclasses.field(default_factory=set)

    def add(self, other: "StepsSeen") -> None:
        for each in other.routes:
            if each not in self.routes:
                self.routes.append(each)
        self.decoders |= other.decoders

    def steps(self) -> list[dict[str, Any]]:
        return [dict(step) for each in self.routes for step in each]


def announce(sentences: list[str]) -> None:
    if sentences:
        log.warning("dataserver: %s", " ".join(" ".join(sentences).split()))


def about_steps(steps: Iterable[Mapping[str, Any]]) -> list[str]:
    """Sentences on the steps that run as Python, and on those whose pixels differ."""
    steps = list(steps)
    sentences = []
    slow = [step for step in steps if step["route"] == "python"]
    if slow:
        reasons = _listed((step.get("reason", _unknown(step["name"])) for step in slow), "; ")
        sentences.append(
            f"{_listed(step['name'] for step in slow)} will run as Python, which is slow: "
            f"{reasons}. For native speed, use transforms that dataserver_client.transforms has "
            "too, and put them before the conversion to a tensor."
        )
    if noted := [step for step in steps if "note" in step]:
        sentences.append(
            f"{_listed(step['name'] for step in noted)} will give the pixels that torchvision "
            "gives for a PIL image, which differ a little from those for ToImage's tensor. Put "
            "ToImage after them, and the pixels agree."
        )
    return sentences


def about_dataset(dataset: Any) -> list[str]:
    """Sentences on a Python dataset that a Loader is given, if it decodes image files slowly."""
    kind = type(dataset)
    opening = f"this {kind.__name__} is a Python dataset, which opens its files itself."
    if kind.__module__ == "torchvision.datasets.folder":
        return [opening, "Give the Loader its folder's path instead, which is faster."]
    return [opening, USE_OPEN_IMAGE] if decodes_files(dataset) else []


def decodes_files(dataset: Any, depth: int = 4) -> bool:
    """Guess from the names in the dataset's code. The guess only decides a piece of advice."""
    for kind in type(dataset).__mro__:
        for member in vars(kind).values():
            if type(member) is types.FunctionType:
                names = set(member.__code__.co_names)
                if "open_image" not in names and any(each <= names for each in _DECODING):
                    return True
    held = list(getattr(dataset, "__dict__", {}).values()) if depth else []
    held += [x for each in held if type(each) in (list, tuple) for x in each[:_MOST_PARTS]]
    parts = (x for x in held if any(kind.__name__ == "Dataset" for kind in type(x).__mro__))
    return any(decodes_files(part, depth - 1) for part in parts)


def _unknown(name: str) -> str:
    return f"{name} has no built-in counterpart"


def _listed(texts: Iterable[str], separator: str = ", ") -> str:
    unique = list(dict.fromkeys(texts))
    more = f" and {len(unique) - _MOST_NAMED} more" if len(unique) > _MOST_NAMED else ""
    return separator.join(unique[:_MOST_NAMED]) + more
