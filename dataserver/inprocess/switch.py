"""Accelerates every Compose, and the libraries' folder datasets, while the drop-in loads a batch.

Meanwhile, the libraries' own entry points are redirected here, in the loading thread only. So no
dataset or Compose is copied or changed, a Compose is reached wherever it is kept, and a batch is
the same in a worker as in the trainer.
"""

import functools
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

from dataserver.inprocess.compose import Accelerator, this_thread
from dataserver.inprocess.files import open_image
from dataserver.inprocess.lazy_image import LazyImage, mode_of
from dataserver_client.usercode import patches
from dataserver_client.usercode.pickles import label_of
from dataserver_client.usercode.slow_routes import StepsSeen

_MOST_PIPELINES = 16
_SMALL_PIXELS = 128 * 128  # Smaller images seldom come from files, or gain from a partial decode.


class Switch:
    """Turns acceleration on inside `with`. It lasts for one pass, or for a worker's life."""

    def __init__(self) -> None:
        self.accelerator = Accelerator()
        self._seen = StepsSeen()
        self._pipelines: list[Any] = []
        self._decoders: set[str] = set()
        # These Composes gain nothing, so examining them would only slow them down. `_pipelines`
        # keeps them alive, so their ids stay valid.
        self._gaining_nothing: set[int] = set()

    def __enter__(self) -> None:
        this_thread.switches = (*this_thread.switches, self)
        _detours.acquire()

    def __exit__(self, *exception: object) -> None:
        this_thread.switches = this_thread.switches[:-1]
        _detours.release()

    def take_news(self) -> StepsSeen | None:
        """Return the transforms and decoders that were seen since the last call, if any."""
        seen, self._seen = self._seen, StepsSeen()
        return seen if seen.routes or seen.decoders else None

    def compose(self, original: Callable[..., Any], compose: Any, inputs: tuple[Any, ...]) -> Any:
        if id(compose) in self._gaining_nothing and type(inputs[0]) is not LazyImage:
            return original(compose, *inputs)
        taken = self.accelerator.takes(compose, inputs)
        if len(self._pipelines) < _MOST_PIPELINES and not any(
            x is compose for x in self._pipelines
        ):
            self._note(compose, inputs, taken)
        return self.accelerator.call(compose, inputs) if taken else original(compose, *inputs)

    def _note(self, compose: Any, inputs: tuple[Any, ...], taken: bool) -> None:
        self._pipelines.append(compose)
        if taken:
            routes = self.accelerator.routes(compose)
            if all(x["route"] == "python" or x["name"] == "PILToTensor" for x in routes):
                self._gaining_nothing.add(id(compose))
            if mode_of(inputs[0]) != "RGB":
                return
            self._seen.routes.append(routes)
            self._seen.decoders.add(_decoder_of(inputs[0]))
        elif reason := self.accelerator.why_not(compose, inputs):
            self._seen.routes.append(
                [{"name": label_of(compose), "route": "python", "reason": reason}]
            )

    def may_decode(self, decoder: str) -> bool:
        """Whether `open_image` may stand in for Pillow. If so, `decoder` is noted as seen."""
        if self._is_pillow_unpatched and decoder not in self._decoders:
            self._decoders.add(decoder)
            self._seen.decoders.add(decoder)
        return self._is_pillow_unpatched

    @functools.cached_property
    def _is_pillow_unpatched(self) -> bool:
        try:
            patches.require_unpatched_pillow()
        except patches.NeedsPython:
            return False
        return True


def _decoder_of(image: Any) -> str:
    if type(image) is LazyImage:
        return "native"
    is_from_file = image.format or image.info  # A converted image keeps only `info`.
    return "pillow" if is_from_file and image.width * image.height > _SMALL_PIXELS else "other"


def _compose_detour(original: Callable[..., Any]) -> Callable[..., Any]:
    def call(compose: Any, *inputs: Any, **keywords: Any) -> Any:
        if keywords or not inputs or not this_thread.switches:
            return original(compose, *inputs, **keywords)
        return this_thread.switches[-1].compose(original, compose, inputs)

    return call


def _loader_detour(original: Callable[..., Any]) -> Callable[..., Any]:
    def load(path: Any) -> Any:
        is_on = this_thread.switches and this_thread.switches[-1].may_decode("folder")
        return open_image(path) if is_on and isinstance(path, str | os.PathLike) else original(path)

    return load


class _OpenedRecord:
    """Stands in for timm's ImageDataset, with one record whose image is already open.

    With `load_bytes`, timm gives its transform whatever the file's `read` returns. All other
    attributes are shared with the dataset, since timm counts errors in one of them.
    """

    __slots__ = ("__dict__", "load_bytes", "reader")

    def __init__(self, dataset: Any, image: Any, rest: list[Any]) -> None:
        self.__dict__ = vars(dataset)
        self.load_bytes, self.reader = True, [(types.SimpleNamespace(read=lambda: image), *rest)]


def _timm_detour(original: Callable[..., Any]) -> Callable[..., Any]:
    def get(dataset: Any, index: Any) -> Any:
        is_plain = (
            type(dataset).__module__ == original.__module__
            and not dataset.load_bytes
            and dataset.input_img_mode == "RGB"
        )
        if not (
            is_plain and this_thread.switches and this_thread.switches[-1].may_decode("native")
        ):
            return original(dataset, index)
        try:
            file, *rest = dataset.reader[index]
            image = open_image(file)
        except Exception:  # timm's own code decides whether a bad file is skipped.
            return original(dataset, index)
        return original(_OpenedRecord(dataset, image, rest), 0)

    return get


_PLACES = (
    ("torchvision.transforms.transforms", "Compose", "__call__", _compose_detour),
    ("torchvision.transforms.v2._container", "Compose", "forward", _compose_detour),
    ("torchvision.datasets.folder", "", "pil_loader", _loader_detour),
    ("timm.data.dataset", "ImageDataset", "__getitem__", _timm_detour),
)


@functools.cache
def _detour(make: Callable[[Any], Any], original: Callable[..., Any]) -> Any:
    """Return the wrapper for a function, or None if the script has replaced that function."""
    if not patches.is_original(original):
        return None
    detour = functools.wraps(original)(make(original))
    patches.OUR_DETOURS.add(detour)
    return detour


class _Detours:
    """Keeps the wrappers in place while any thread has a Switch on."""

    def __init__(self) -> None:
        self._lock, self._users = threading.Lock(), 0
        self._placed: list[tuple[Any, str, Any]] = []

    def acquire(self) -> None:
        with self._lock:
            self._users += 1
            for module, kind, name, make in _PLACES if self._users == 1 else ():
                owner = sys.modules.get(module)
                owner = getattr(owner, kind, None) if kind else owner
                original = getattr(owner, name, None)
                if original and (detour := _detour(make, original)):
                    setattr(owner, name, detour)
                    self._placed.append((owner, name, detour))

    def release(self) -> None:
        with self._lock:
            self._users -= 1
            self._remove_if_unused()

    def after_fork(self) -> None:
        self._lock, self._users = threading.Lock(), len(this_thread.switches)
        self._remove_if_unused()

    def _remove_if_unused(self) -> None:
        while self._placed and not self._users:
            owner, name, detour = self._placed.pop()
            if getattr(owner, name) is detour:
                setattr(owner, name, detour.__wrapped__)


_detours = _Detours()
os.register_at_fork(after_in_child=_detours.after_fork)
