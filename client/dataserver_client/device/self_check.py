"""Checks, before the first batch, that a device decodes test images as the daemon's CPU does."""

import contextlib
import hashlib
import math
from typing import Any, NamedTuple

import numpy as np

from dataserver_client.common.schema import Array, Columns
from dataserver_client.device.base import Device
from dataserver_client.device.decode_plan import DecodePlan
from dataserver_client.device.decoder import DecodeBuffer, DeviceDecoder
from dataserver_client.device.transfer import address_of, await_event, pinned_block
from dataserver_client.device.upload import Upload
from dataserver_client.errors import DeviceError
from dataserver_client.prefetch.assembly import PacketRows
from dataserver_client.protocol.packets import FORMS, PACKETS
from dataserver_client.protocol.serialization import unpack
from dataserver_client.usercode.nesting import BFLOAT16

_MOST_WORKSPACE = 1 << 30
_checked: set[tuple[str, bytes]] = set()


class DecodedRows(NamedTuple):
    images: dict[str, list[Array]]  # on the host, with bfloat16 as its bits
    statuses: Array
    reasons: Array


def check_device(device: Device, probes: bytes) -> None:
    """Raises DeviceError unless the device gives the pixels that the daemon's CPU gave."""
    key = device.description(), hashlib.sha256(probes).digest()
    if key in _checked:
        return
    columns = unpack(probes)
    expected = columns.pop("expected")
    made = decode_now(device, columns, len(expected), channels_first=False)
    (images,) = made.images.values()
    if made.statuses.any() or np.stack(images).tobytes() != expected.tobytes():
        raise DeviceError(
            f"{device.description()} does not decode the built-in test images to the pixels that "
            'the daemon\'s CPU gives. Pass decode="cpu", and report this with the output of '
            "`dataserver check-gpu`"
        )
    _checked.add(key)


def decode_now(device: Device, columns: Columns, rows: int, channels_first: bool) -> DecodedRows:
    """Decode lists of packets, with their forms, and wait. Call it inside `device.selected()`."""
    given: dict[str, Any] = columns
    joined = {k: PacketRows.joined(x) if k.startswith(PACKETS) else x for k, x in given.items()}
    upload = Upload(None)
    plan = DecodePlan(joined, rows, upload, channels_first)
    with contextlib.ExitStack() as stack:
        stack.callback(device.free_stream, stream := device.new_stream())
        buffer = stack.enter_context(contextlib.closing(DecodeBuffer(device, stream)))
        decoder = DeviceDecoder(device, _MOST_WORKSPACE, stack)
        decoder.start(plan, upload, buffer, lambda: False)
        statuses = decoder.finish(plan, buffer, None)[0].copy()
        made = pinned_block(device, upload.reserved)
        device.copy_out(address_of(made), buffer.address, made.size, stream)
        device.record(buffer.decoded, stream)
        await_event(device, buffer.decoded)
    images: dict[str, list[Array]] = {}
    for name, output in plan.outputs.items():
        images[name.removeprefix(FORMS)] = own = []
        for row, start in enumerate((output.segment.offset + output.starts).tolist()):
            shape, dtype = output.form(row)
            items = np.frombuffer(
                made, "u2" if dtype == BFLOAT16 else dtype, math.prod(shape), start
            )
            own.append(items.reshape(shape).copy())
    return DecodedRows(images, statuses, plan.reasons)
