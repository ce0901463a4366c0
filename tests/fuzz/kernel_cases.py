"""Damaged JPEGs through the header parser and the kernels, against the CPU route."""

import numpy as np

from dataserver import native
from dataserver.codecs.images import open_image
from dataserver_client import transforms as T
from dataserver_client.device import kernels
from dataserver_client.device.emulated import emulate
from dataserver_client.errors import BadRecordError
from dataserver_client.protocol.packets import FORMS, HEADER, PACKETS, SourceKind
from fuzz.samples import SAMPLINGS, make_jpeg, mutate
from support.routes import on_cpu, packets_of

_MOST_PIXELS = 1 << 20  # A damaged header may claim far more, which would only be slow.


def run_alone(rng, packet, form):
    """Each buffer is exactly as large as the packet says, so that a sanitizer sees an overrun."""
    packet, (*_, channels, height, width) = packet.copy(), form.tolist()
    workspace = rng.integers(
        0, 256, packet[: HEADER.itemsize].view(HEADER)["workspace_bytes"], "u1"
    )
    table, status = np.array([0, 0, 0, width, height]), np.full(1, -1, np.int32)
    pixels = np.empty((height, width, channels), np.uint8)
    first, *others = (x.ctypes.data for x in (packet, table, workspace, pixels, status))
    for kernel in kernels.DECODE:
        emulate(kernel, 1, (first, others[0], table.nbytes, *others[1:]))
    return None if status[0] else pixels


def random_steps(rng):
    size, interpolation = (
        rng.integers(1, 60, 2).tolist(),
        rng.choice(["nearest", "bilinear", "bicubic"]),
    )
    mode = rng.choice(["constant", "edge", "reflect", "symmetric"])
    choices = [
        [],
        [T.RandomResizedCrop(size, interpolation=interpolation), T.RandomHorizontalFlip()],
        [T.RandomResizedCrop(size, (0.01, 0.1), interpolation=interpolation)],
        [T.Resize(max(size), interpolation), T.RandomCrop(size), T.RandomVerticalFlip()],
        [T.RandomCrop(size, 20, True, 7, mode)],
    ]
    return choices[rng.integers(len(choices))]


def damaged(rng, sound):
    header_size = sound.index(b"\xff\xda") + 14
    match rng.integers(6):
        case 0:
            return mutate(rng, sound[:header_size]) + sound[header_size:]
        case 1:  # Any bits at all, after a sound header.
            noise = rng.bytes(int(rng.integers(1, 3 * len(sound)))).replace(b"\xff", b"\xff\0")
            return sound[:header_size] + noise + b"\xff\xd9"
        case 2:
            at = sound.index(b"\xff\xdb") + 5
            return sound[:at] + rng.bytes(64) + sound[at + 64 :]
        case _:
            return mutate(rng, sound[:-2], header_size) + sound[-2:]


def check_file(rng, file, is_sound, tally):
    settings = {"transforms": random_steps(rng), "seed": int(rng.integers(1 << 30))}
    try:
        width, height = open_image(np.frombuffer(file, np.uint8)).size
        if width * height > _MOST_PIXELS:
            return
        (expected,) = on_cpu([file], **settings)["image"]
    except BadRecordError as error:
        expected = str(error)
    try:
        columns = packets_of([file], **settings)
    except BadRecordError as error:
        assert str(error) == expected
        tally["files refused alike"] += 1
        return
    (packet,), (form,) = columns[f"{PACKETS}0"], columns[f"{FORMS}image"]
    pixels = run_alone(rng, packet, form)
    if pixels is None:
        assert not is_sound, "the kernels doubt a sound file"
        tally["files doubted by the kernels"] += 1
        return
    assert np.array_equal(pixels, expected), (
        expected if isinstance(expected, str) else "wrong pixels"
    )
    is_jpeg = packet[: HEADER.itemsize].view(HEADER)["kind"] == SourceKind.JPEG
    tally[f"files decoded alike by {'the kernels' if is_jpeg else 'the worker'}"] += 1


def files_on_kernels(rng, tally):
    sizes = rng.integers(1, rng.choice([20, 70, 200]), 2).tolist()
    sound = make_jpeg(rng, *sizes, rng.choice(SAMPLINGS))
    check_file(rng, sound, True, tally)
    for _ in range(10):
        check_file(rng, damaged(rng, sound), False, tally)


def headers_packed(rng, tally):
    """The parser alone is quick, so it gets many more files."""
    sound = make_jpeg(rng, 24, 17, rng.choice(SAMPLINGS))
    for _ in range(300):
        file = np.frombuffer(mutate(rng, sound), np.uint8).copy()
        if (size := native.jpeg_packed_size(file, 24, 17)) > 0:
            assert native.jpeg_pack(file, np.empty(size, np.uint8), 3, 2, 21, 15) > 0
        tally["damaged files offered for packing"] += 1
