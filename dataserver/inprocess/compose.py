"""Runs a Compose on one image. Known steps run natively, and other steps run as they are.

Every step draws the same numbers that it would have drawn, from the same generator. Nothing is
planned ahead, so an edit of the Compose or of a step takes effect in the next call.
"""

import functools
import operator
import threading
import types
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from dataserver.inprocess.lazy_image import LazyImage, as_lazy, mode_of
from dataserver.inprocess.moving import move
from dataserver.inprocess.recoloring import recolorer
from dataserver.inprocess.tensors import Allocate, PendingTensor
from dataserver_client.errors import UsageError
from dataserver_client.usercode import known_steps, patches
from dataserver_client.usercode.known_steps import FLIPS, NoBuiltIn, Role
from dataserver_client.usercode.level_tables import varies_by_pixel
from dataserver_client.usercode.patches import NeedsPython
from dataserver_client.usercode.pickles import label_of
from dataserver_client.usercode.slow_routes import GIVEN_TARGETS

_MODES = ("RGB", "L")  # For a grey image, only the conversion to a tensor is native.
_LABELS = (int, float, str, bool, type(None))  # v2 steps pass these on unchanged


class _ThreadState(threading.local):
    switches: tuple[Any, ...] = ()  # the active Switches, with the innermost last


this_thread = _ThreadState()


def accelerate(transform: Any) -> Any:
    """Return a callable that does what a torchvision or timm transform does, with native code.

    It takes the same arguments, draws the same random numbers and gives the same kind of result.
    """
    if type(transform) is Accelerated:
        return transform
    if isinstance(transform, type) or not callable(transform):
        raise UsageError(
            f"accelerate takes a transform such as torchvision's Compose([...]), not {transform!r}"
        )
    return Accelerated(transform)


class Accelerated:
    """Wraps a transform, and shares its attributes."""

    __wrapped__: Any
    _accelerator: "Accelerator"

    def __init__(self, transform: Any) -> None:
        vars(self).update(__wrapped__=transform, _accelerator=Accelerator())

    def __call__(self, *inputs: Any, **keywords: Any) -> Any:
        transform = self.__wrapped__
        if this_thread.switches and not keywords:  # The drop-in notes what it runs.
            return this_thread.switches[-1].compose(operator.call, transform, inputs)
        if keywords or not self._accelerator.takes(transform, inputs):
            return transform(*inputs, **keywords)
        return self._accelerator.call(transform, inputs)

    def routes(self) -> list[dict[str, Any]]:
        """List each transform's name, its route ("built-in" or "python"), and the reason."""
        return self._accelerator.routes(self.__wrapped__)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.__wrapped__, name, value)

    def __reduce__(self) -> tuple[Any, ...]:
        return accelerate, (self.__wrapped__,)

    def __repr__(self) -> str:
        return f"accelerate({self.__wrapped__!r})"


class _StepClass(NamedTuple):
    name: str
    role: Role | None  # None if its steps must run as they are
    reason: str = ""
    members: Any = None  # the class's attributes when it was examined
    methods: frozenset[str] = frozenset()


class Accelerator:
    """Runs steps natively. It checks libraries for patches once, and each step at every call."""

    def __init__(self) -> None:
        self._classes: dict[type, _StepClass] = {}
        self.allocate: Allocate | None = None  # for tensors

    def takes(self, step: Any, inputs: Sequence[Any]) -> bool:
        """Whether the inputs are one RGB or grey image, and for a v2 step perhaps its labels."""
        if not inputs or mode_of(inputs[0]) not in _MODES or self._examined(step).role is None:
            return False
        if len(inputs) == 1:
            return True
        return all(type(x) in _LABELS for x in inputs[1:]) and self._passes_labels(step)

    def call(self, step: Any, inputs: Sequence[Any]) -> Any:
        result = self._run(step, inputs[0])
        result = result if result is inputs[0] else self._finished(result)
        return (result, *inputs[1:]) if len(inputs) > 1 else result

    def why_not(self, step: Any, inputs: Sequence[Any]) -> str:
        """Say why `takes` is false, or return "" if the inputs hold no RGB image to speed up."""
        first = inputs[0] if inputs else None
        held = first.values() if type(first) is dict else first if type(first) is tuple else inputs
        if not any(mode_of(x) == "RGB" for x in held):
            return ""
        return self._examined(step).reason or GIVEN_TARGETS

    def _passes_labels(self, step: Any) -> bool:
        role = self._examined(step).role
        if role is None or not known_steps.is_v2(step):
            return False
        return role is not Role.CONTAINS or all(map(self._passes_labels, step.transforms))

    def _run(self, step: Any, value: Any) -> Any:
        """`value` may be a LazyImage or a PendingTensor, and so may the result."""
        step = step.__wrapped__ if type(step) is Accelerated else step
        name, role = self._examined(step)[:2]
        if role is Role.CONTAINS:
            return self._run_members(name, step, value)
        if type(value) is PendingTensor:
            if role is Role.BY_LEVEL:
                return PendingTensor(value.image, (*value.steps, step))
            is_alike = role and _may_precede(name, step, value.steps)
            if role and is_alike and (image := as_lazy(value.image)) is not None:
                result = self._run_natively(name, role, step, image)
                if result is not None:
                    return PendingTensor(result, value.steps)
        elif role is Role.CONVERTS and mode_of(value) in _MODES:
            return PendingTensor(value, (step,))
        elif role and role in (Role.MOVES, Role.RECOLORS) and (image := as_lazy(value)) is not None:
            result = self._run_natively(name, role, step, image)
            if result is not None:
                return value if result is image else result
        return step(self._finished(value))

    def _finished(self, value: Any) -> Any:
        """Return the value that torchvision would have here, for code that we do not know."""
        if type(value) is PendingTensor:
            return value.tensor(self.allocate)
        if type(value) is LazyImage:
            value.load()
        return value

    def _run_natively(self, name: str, role: Role, step: Any, image: LazyImage) -> Any:
        """Return None, before drawing any number, if the step must run as it is."""
        if role is Role.MOVES:
            return move(name, step, image)
        recolor = recolorer(name, step) if role is Role.RECOLORS else None
        return None if recolor is None else recolor(step, image)

    def _run_members(self, name: str, step: Any, value: Any) -> Any:
        if name in ("Compose", "Sequential"):
            for member in known_steps.members_of(step):
                value = self._run(member, value)
            return value
        # The container's own code chooses among the members, so the draws are its own.
        stand_in = types.SimpleNamespace(**vars(step))
        if name == "timm.AutoAugment":
            stand_in.policy = list(map(self._runners, step.policy))
        elif name == "timm.RandAugment":
            stand_in.ops = self._runners(step.ops)
        else:
            stand_in.transforms = self._runners(step.transforms)
        kind: Any = type(step)
        return (kind.forward if hasattr(kind, "forward") else kind.__call__)(stand_in, value)

    def _runners(self, members: Iterable[Any]) -> list[Callable[[Any], Any]]:
        return [functools.partial(self._run, member) for member in members]

    def _examined(self, step: Any) -> _StepClass:
        kind = type(step)
        known = self._classes.get(kind)
        if known is None or (known.role and vars(kind) != known.members):
            known = self._classes[kind] = self._examine_class(step)
        if known.role and (not known.methods.isdisjoint(vars(step)) or patches.has_hooks(step)):
            return _StepClass(known.name, None, f"{label_of(step)} has been patched or hooked")
        return known

    def _examine_class(self, step: Any) -> _StepClass:
        kind, name, role = type(step), known_steps.name_of(step), known_steps.role_of(step)
        if role is None:
            return _StepClass(name, None, f"{label_of(step)} has no built-in counterpart")
        try:
            patches.require_unpatched_class(kind)
        except NeedsPython as reason:
            return _StepClass(name, None, str(reason))
        if self._patched:
            return _StepClass(name, None, self._patched)
        methods = frozenset(x for x in dir(kind) if callable(getattr(kind, x, None)))
        return _StepClass(name, role, "", dict(vars(kind)), methods)

    @functools.cached_property
    def _patched(self) -> str:
        try:
            patches.require_unpatched_steps()
        except NeedsPython as reason:
            return str(reason)
        return ""

    def routes(self, step: Any) -> list[dict[str, Any]]:
        """List how each step runs on an RGB image, as far as is known without running it."""
        found: list[dict[str, Any]] = []
        converting: list[Any] = []
        for member in self._leaves(step):
            name, role, reason = self._examined(member)[:3]
            route = {"name": label_of(member), "route": "built-in"}
            if role in (Role.CONVERTS, Role.BY_LEVEL):
                converting.append(member)
            elif role is None:
                converting = []
            elif role is not Role.ERASES:
                if converting and name not in FLIPS:
                    if not _works_as_on_pil(member, converting):
                        reason = f"{label_of(member)} follows the conversion to a tensor"
                    elif known_steps.differs_on_bytes(member):
                        route["note"] = known_steps.TO_IMAGE_NOTE
                reason = reason or _why_not_native(name, role, member)
            found.append(
                {"name": route["name"], "route": "python", "reason": reason} if reason else route
            )
        return found

    def _leaves(self, step: Any) -> Iterator[Any]:
        step = known_steps.unwrapped(step)
        name, role = self._examined(step)[:2]
        if role is Role.CONTAINS and not name.startswith("timm."):
            for member in known_steps.members_of(step):
                yield from self._leaves(member)
        else:
            yield step


def _why_not_native(name: str, role: Role, step: Any) -> str:
    if role is Role.CONTAINS or (role is Role.RECOLORS and recolorer(name, step)):
        return ""
    try:
        known_steps.built_in(step)
    except NoBuiltIn as reason:
        return str(reason)
    return ""


def _may_precede(name: str, step: Any, earlier: Sequence[Any]) -> bool:
    """Whether a step may run on the image before the earlier steps that make it a tensor."""
    if name in FLIPS:
        return not any(map(varies_by_pixel, earlier))
    return _works_as_on_pil(step, earlier)


def _works_as_on_pil(step: Any, earlier: Sequence[Any]) -> bool:
    """Whether the earlier steps made ToImage's tensor, and this step treats it as a PIL image."""
    first, *others = earlier
    is_bytes = known_steps.name_of(first) == "ToImage" and all(map(known_steps.keeps_bytes, others))
    return is_bytes and known_steps.is_alike_on_bytes(step)
