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
GIVEN_TARGETS = "it is given more than an image and its label"
FOLLOWS_PYTHON = "follows a Python transform whose result's type is not known"
_MOST_NAMED = 4
_MOST_PARTS = 16
# Users cannot edit these libraries' datasets, so they get no advice to do so.
_LIBRARIES = ("torchvision.", "timm.")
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
        causes = _causes(slow)
        names = _listed(step["name"] for step in slow)
        reasons = "; ".join(causes[:_MOST_NAMED])
        sentences.append(f"{names} will run as Python, which is slow: {reasons}.")
        if GIVEN_TARGETS in causes:
            sentences.append(
                "The drop-in cannot move boxes or masks natively, but a Loader with the same "
                "transforms can."
            )
        if causes != [GIVEN_TARGETS]:
            sentences.append(
                "For native speed, use transforms that dataserver_client.transforms has too, and "
                "put them before the conversion to a tensor."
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
        for member in () if kind.__module__.startswith(_LIBRARIES) else vars(kind).values():
            if type(member) is types.FunctionType:
                names = set(member.__code__.co_names)
                if "open_image" not in names and any(each <= names for each in _DECODING):
                    return True
    held = list(getattr(dataset, "__dict__", {}).values()) if depth else []
    held += [x for each in held if type(each) in (list, tuple) for x in each[:_MOST_PARTS]]
    parts = (x for x in held if any(kind.__name__ == "Dataset" for kind in type(x).__mro__))
    return any(decodes_files(part, depth - 1) for part in parts)


def is_library_dataset(dataset: Any) -> bool:
    """Whether torchvision or timm wrote the dataset, or the one that a Subset selects from."""
    while type(dataset).__module__.startswith("torch.") and hasattr(dataset, "dataset"):
        dataset = dataset.dataset
    return type(dataset).__module__.startswith(_LIBRARIES)


def _causes(slow: list[Mapping[str, Any]]) -> list[str]:
    """The reasons that the user can act on. Transforms with no counterpart share one reason."""
    unknown, others = {}, {}
    for step in slow:
        name, reason = step["name"], step.get("reason")
        if reason in (None, f"{name} has no built-in counterpart"):
            unknown[name] = True
        else:
            others[str(reason)] = True
    verb = "has" if len(unknown) == 1 else "have"
    causes = [f"{_listed(unknown)} {verb} no built-in counterpart"] if unknown else []
    causes += [reason for reason in others if not reason.endswith(FOLLOWS_PYTHON)]
    return causes or list(others)


def _listed(names: Iterable[str]) -> str:
    unique = list(dict.fromkeys(names))
    if len(unique) > _MOST_NAMED:
        unique[_MOST_NAMED:] = [f"{len(unique) - _MOST_NAMED} more"]
    return " and ".join(filter(None, (", ".join(unique[:-1]), unique[-1])))
