"""Finds the data layer that a net or solver uses in a given phase and stages."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, TypeAlias

from dataserver.datasets.prototxt.text import TextMessage, parse
from dataserver_client.errors import DatasetError, UsageError, unknown_name

Phase: TypeAlias = Literal["train", "test"]
Stage: TypeAlias = str | tuple[str, ...] | None

PHASES: tuple[Phase, ...] = ("train", "test")
SERVED = ("Data", "ImageData", "HDF5Data")
_V1_TYPES = {
    **dict.fromkeys(("DATA", "5"), "Data"),
    **dict.fromkeys(("IMAGE_DATA", "12"), "ImageData"),
    **dict.fromkeys(("HDF5_DATA", "9"), "HDF5Data"),
}
_ANY_LEVEL = -(1 << 31)


class NetState(NamedTuple):
    phase: Phase
    stages: tuple[str, ...] = ()

    def __str__(self) -> str:
        stages = self.stages[0] if len(self.stages) == 1 else list(self.stages)
        return f"phase={self.phase!r}" + (f", stage={stages!r}" if stages else "")


def phase_of(block: TextMessage) -> Phase | None:
    word = block.choice("phase", ("TRAIN", "TEST"))
    return None if word is None else "train" if word == "TRAIN" else "test"


@dataclass(frozen=True)
class InputLayer:
    """A layer that has no bottom, and so brings data into the net."""

    block: TextMessage
    type: str
    v1: bool

    def __str__(self) -> str:
        return f"the {self.type} layer {self.block.text('name')!r} on line {self.block.line}"

    def is_active(self, state: NetState, level: int) -> bool:
        includes, excludes = self.block.blocks("include"), self.block.blocks("exclude")
        if includes and excludes:
            raise self.block.error("a layer has include or exclude rules, not both; keep one kind")
        matches = [_matches(rule, state, level) for rule in includes or excludes]
        return any(matches) if includes else not any(matches)


def _matches(rule: TextMessage, state: NetState, level: int) -> bool:
    rule.allow("rule", ("phase", "stage", "not_stage", "min_level", "max_level"))
    least, most = (rule.integer(name, level, _ANY_LEVEL) for name in ("min_level", "max_level"))
    return (
        phase_of(rule) in (None, state.phase)
        and least <= level <= most
        and set(rule.texts("stage")) <= set(state.stages)
        and not set(rule.texts("not_stage")) & set(state.stages)
    )


class Net:
    """A net or solver file. Raises DatasetError unless it has a layer that can be served."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        self.path, self._file = path, parse(path, encoding)
        self._nets = {phase: self._nets_for(phase) for phase in PHASES}
        nets = {id(net): net for nets in self._nets.values() for net in nets}.values()
        inputs = [layer for net in nets for layer in _inputs(net)]
        self._served = [layer for layer in inputs if layer.type in SERVED]
        self.layer_count = len(self._served)
        self._stages = sorted(set(_stages_in(self._file)))
        if self._served:
            return
        for name in ("net", "train_net", "test_net"):
            for named in self._file.texts(name):
                raise DatasetError(f"{path} is a solver whose net is in {named!r}; name that file")
        raise self._none_served(inputs)

    def states(self) -> list[NetState]:
        """The states that the file provides for, in which it has a layer that can be served."""
        rules = [rule for layer in self._served for rule in layer.block.blocks("include")]
        states = [
            NetState(phase, stages)
            for phase in PHASES
            for stages in dict.fromkeys(
                [(), *(tuple(r.texts("stage")) for r in rules if phase_of(r) in (None, phase))]
            )
        ]
        return [s for s in states if any(layer.type in SERVED for layer in self._active(s))]

    def choose(
        self, phase: Phase | None, stage: Stage
    ) -> tuple[InputLayer, NetState, list[InputLayer]]:
        """Return the layer that these settings pick, their state, and that state's other inputs."""
        state = self._state(phase, stage)
        active = self._active(state)
        served = [layer for layer in active if layer.type in SERVED]
        if len(served) > 1:
            raise DatasetError(
                f"with {state}, {self.path} uses {' and '.join(map(str, served))}, but a dataset "
                "is one layer; give each a stage of its own, and load each"
            )
        if not served:
            raise (
                self._none_served(active)
                if active
                else self._choice_error(f"no data layer for {state}")
            )
        return served[0], state, [layer for layer in active if layer is not served[0]]

    def _state(self, phase: Phase | None, stage: Stage) -> NetState:
        stages = () if stage is None else stage if isinstance(stage, tuple) else (stage,)
        for name in stages:
            if name not in self._stages:
                raise UsageError(f"{self.path}: {unknown_name('stage', name, self._stages)}")
        if phase is not None:
            return NetState(phase, stages)
        if len(self._served) > 1:
            raise self._choice_error(f"{len(self._served)} data layers")
        offered = [NetState(known, stages) for known in PHASES] if stages else self.states()
        for state in sorted(offered, key=lambda state: state.phase != "test"):
            if any(layer.type in SERVED for layer in self._active(state)):
                return state
        return NetState("test", stages)

    def _nets_for(self, phase: Phase) -> list[TextMessage]:
        nets = self._file.blocks(f"{phase}_net_param") + self._file.blocks("net_param")
        return nets or [self._file]

    def _active(self, state: NetState) -> list[InputLayer]:
        # Of a solver's several test states, the stages that were asked for pick one.
        given = self._file.blocks(f"{state.phase}_state")
        if len(given) > 1:
            given = [each for each in given if set(each.texts("stage")) == set(state.stages)][:1]
        active = []
        for net in self._nets[state.phase]:
            stages, level = state.stages, 0
            for each in (net.block("state"), *given):
                stages += tuple(each.texts("stage"))
                level = each.integer("level", level, _ANY_LEVEL)
            merged = NetState(state.phase, stages)
            active += [layer for layer in _inputs(net) if layer.is_active(merged, level)]
        return active

    def _choice_error(self, has: str) -> UsageError:
        choices = "; or ".join(map(str, self.states()))
        way_out = f"Choose with {choices}" if choices else "Check its include and exclude rules"
        return UsageError(f"{self.path} has {has}. {way_out}")

    def _none_served(self, inputs: list[InputLayer]) -> DatasetError:
        if not self._file.entries:
            return DatasetError(f"{self.path} is empty, or holds only comments; name a net")
        if not inputs:
            return DatasetError(
                f"{self.path} has no data layer, as is usual for a deployed net; name the net "
                "that is used for training"
            )
        return DatasetError(
            f"{self.path} gets its data from {inputs[0]}, but only Data, ImageData and HDF5Data "
            "layers are served; name the data itself instead"
        )


def _inputs(net: TextMessage) -> Iterator[InputLayer]:
    v1 = "layers" in net
    if v1 and "layer" in net:
        raise net.error("`layer` and `layers` are mixed, which Caffe refuses; use one", "layers")
    for block in net.blocks("layers" if v1 else "layer"):
        if v1 and "layer" in block:
            raise block.error(
                "this is Caffe's V0 syntax, with `layer` inside `layers`; convert the file with "
                "Caffe's upgrade_net_proto_text"
            )
        if "bottom" in block:
            continue
        kind = block.word("type", "a name such as DATA") if v1 else block.text("type")
        if not kind:
            raise block.error("this layer has no type; add one")
        yield InputLayer(block, _V1_TYPES.get(kind, kind) if v1 else kind, v1)


def _stages_in(block: TextMessage) -> Iterator[str]:
    for name, entries in block.entries.items():
        for entry in entries:
            if isinstance(entry, TextMessage):
                yield from _stages_in(entry)
            elif name in ("stage", "not_stage"):
                yield entry.value
