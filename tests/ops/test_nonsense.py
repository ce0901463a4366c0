"""Whatever a client or a config gives as an argument is either taken or a UsageError."""

import contextlib
import dataclasses

import numpy as np
import pytest

from dataserver.ops.compiler import CompiledOps
from dataserver_client import transforms as T
from dataserver_client.common.schema import Field
from dataserver_client.errors import UsageError
from dataserver_client.transforms.mixing import mixers_in

NONSENSE = [None, "", "x", b"\xff", -1, 2**64 - 1, 1e308, float("nan"), True, [], [[]], [None], {}]
NONSENSE += [{"a": 1}, ["x", "y"], [1, 2, 3, 4, 5], np.arange(4), np.zeros((2, 2)), np.zeros(0)]
SOUND = [3, 0.5, (8, 8), ["RandomHorizontalFlip"], [["RandomHorizontalFlip"]], "math:sqrt"]
SOUND += [[("Invert", 0.5, 3)], [[("Invert", 0.5, 3)]], 16000]


def sound_arguments(kind):
    needed = [x.name for x in dataclasses.fields(kind) if x.default is dataclasses.MISSING]
    needed = needed or [x.name for x in dataclasses.fields(kind) if x.name == "seconds"]
    for value in SOUND:
        with contextlib.suppress(UsageError):
            arguments = {"name": kind.__name__, **dict.fromkeys(needed, value)}
            T.from_dict(arguments)
            return arguments
    raise AssertionError(f"{kind.__name__} takes none of the sound values")


@pytest.mark.parametrize("name", T.__all__)
def test_nonsense_is_a_usage_error(name):
    kind, refused = getattr(T, name), 0
    sound = sound_arguments(kind)
    for field in dataclasses.fields(kind):
        for value in NONSENSE:
            try:
                transform = T.from_dict({**sound, field.name: value})
                if not mixers_in([transform]):
                    CompiledOps([transform], [Field("image", "image", "uint8")]).cache_key()
            except UsageError:
                refused += 1
    assert refused or not dataclasses.fields(kind)
