"""The fuzzer's cases, which run.py starts in a sanitized process.

A case is a function of (seed, number). Besides memory faults, it looks for wrong results.
"""

import contextlib
import functools
import importlib.util
import itertools
import os
import sys
import time
from collections import Counter

import numpy as np
import simplejpeg

from dataserver import native
from dataserver.native import extension
from dataserver.native.polyphase import polyphase
from dataserver_client.common.augmenting import unpacked
from dataserver_client.device.emulated import EmulatedDevice
from fuzz import kernel_cases
from fuzz.samples import SAMPLINGS, check_splice, make_jpeg, mutate, random_box, strided
from support.augmenting import random_program

EXTREMES = [-(2**63), -(2**40), -1, 0, 2**24 + 1, 2**40, 2**63 - 1]
EXTREME_REALS = [np.nan, np.inf, -1e308, 1e308, -32767.9, 65535.0, 1e-320, 0, -1, 4e6, 999]
STAMP_BYTES = 8
tally = Counter()


def exact(data):
    """A buffer with nothing after it; `bytes` has a hidden NUL."""
    return np.frombuffer(data, np.uint8).copy()


def side(rng):
    return int(rng.integers(1, rng.choice([4, 40, 40, 150, 400])))


def maybe_extreme(rng, values):
    return tuple(int(rng.choice(EXTREMES)) if rng.random() < 0.02 else int(v) for v in values)


def scramble(rng, data, start):
    """Like `mutate`, but of the same length, so that marks and file still seem to fit."""
    return mutate(rng, data, start).ljust(len(data), b"\xff")[: len(data)]


def damaged_jpegs(rng):
    sound = make_jpeg(rng, side(rng), side(rng), rng.choice(SAMPLINGS))
    header_size = sound.index(b"\xff\xda") + 14
    for _ in range(60):
        cut_at = rng.choice([header_size, len(sound)])
        data = exact(mutate(rng, sound[:cut_at]) + sound[cut_at:])
        tally["damaged files"] += 1
        if marks := native.jpeg_marks(data):
            whole = simplejpeg.decode_jpeg(data)  # raises at any warning
            box = random_box(rng, whole.shape[1], whole.shape[0])
            if spliced := native.jpeg_splice(data, exact(marks), *box):
                check_splice(spliced, whole, box)
                tally["of them spliced and compared"] += 1


def wrong_marks(rng):
    width, height = side(rng) + 16, side(rng) + 16
    sound = make_jpeg(rng, width, height, rng.choice(SAMPLINGS))
    marks = native.jpeg_marks(sound)
    for _ in range(60):
        data, wrong = sound, marks
        for _ in range(rng.choice([1, 3, 20])):
            if rng.random() < 0.7:
                wrong = scramble(rng, wrong, STAMP_BYTES)
            else:
                data = scramble(rng, data, 0)
        box = maybe_extreme(rng, random_box(rng, width, height))
        native.jpeg_splice(exact(data), exact(wrong), *box)
        tally["splices with wrong marks"] += 1


def compare(target, call):
    """The extension and the fallback must leave the same memory, or both refuse."""
    compiled, before, results = extension.compiled, target.base.copy(), []
    for extension.compiled in (None, compiled):
        target.base[...] = before
        results.append(None)
        with contextlib.suppress(ValueError):
            call()
            results[-1] = target.base.tobytes()
    assert results[0] == results[1]
    tally["array calls compared"] += 1


def shapes(rng, count):
    channels = int(rng.choice([1, 3, 3, 3, 4, 5]))
    empty = rng.random(2) < 0.02
    return [(*count, side(rng), 0 if none else side(rng), channels) for none in empty]


def resizes(rng):
    source_shape, shape = shapes(rng, ())
    source, target = strided(rng, source_shape, "u1", repeats=True), strided(rng, shape, "u1")
    spare = rng.integers(0, rng.choice([1, 50]), 2)
    size = maybe_extreme(rng, spare + shape[1::-1])
    origin = maybe_extreme(rng, rng.integers(0, spare + 1))
    interpolation = rng.choice(["bilinear", "bicubic", "nearest"])
    compare(target, lambda: native.resize(source, target, size, origin, interpolation))


def batch_resizes(rng):
    count = int(rng.integers(3))
    source_shape, shape = shapes(rng, (count,))
    source, target = strided(rng, source_shape, "u1", repeats=True), strided(rng, shape, "u1")
    plan = np.zeros((count, 8), np.int64)
    for row in plan:
        box, spare = random_box(rng, source_shape[2] or 1, source_shape[1]), rng.integers(0, 9, 2)
        row[:] = [*box, *(spare + shape[2:0:-1]), *rng.integers(0, spare + 1)]
    flips, kernel = rng.random((count, 2)) < 0.5, rng.choice(["bilinear", "bicubic", "nearest"])
    compare(target, lambda: native.resize_batch(source, target, plan, flips, kernel))
    if count:
        column = rng.integers(8)
        plan[0, column] = rng.choice([rng.choice(EXTREMES), plan[0, column] + 1])
        compare(target, lambda: native.resize_batch(source, target, plan, flips, kernel))


def cuts(rng):
    count, dtype = int(rng.integers(3)), rng.choice(["u1", "u1", "u1", "u2", "u4", "u8"])
    source_shape, shape = shapes(rng, (count,))
    source, target = strided(rng, source_shape, dtype, repeats=True), strided(rng, shape, dtype)
    corners = np.reshape(maybe_extreme(rng, rng.normal(0, side(rng), 2 * count)), (count, 2))
    flips, fill = rng.random((count, 2)) < 0.5, rng.integers(0, 256, shape[3])
    mode = rng.choice(["constant", "edge", "reflect", "symmetric"])
    compare(target, lambda: native.cut(source, target, corners, flips, mode, fill))


def levels(rng):
    shape = shapes(rng, (int(rng.integers(3)),))[0]
    source, dtype = strided(rng, shape, "u1", repeats=True), rng.choice(["u2", "u4"])
    table, found = strided(rng, (1, shape[3], 256), dtype)[0], strided(rng, shape, dtype)
    compare(found, lambda: native.lookup(source, table, found))
    values = strided(rng, shape, "f4", repeats=True) if rng.random() < 0.3 else source
    mean, scaled = strided(rng, shape, "f4", repeats=True), strided(rng, shape, "f4")
    compare(scaled, lambda: native.subtract_scale(values, mean, 0.017, scaled))


def audio_filters(rng):
    up, down, count = (int(rng.integers(1, most)) for most in (9, 9, 40))
    taps, phase = int(rng.choice([32, 32, 96, 33])), int(rng.integers(-1, up + 1))
    length = max((phase + (count - 1) * down) // up + taps - (rng.random() < 0.2), 0)
    source, weights = (rng.standard_normal(shape, np.float32) for shape in (length, (up, taps)))
    target = np.zeros(count, np.float32)[:]
    compare(target, lambda: polyphase(source, weights, down, phase, target))


def programs(rng):
    shape = side(rng), side(rng), int(rng.choice([1, 3, 3, 3, 4]))
    program, result = random_program(rng, shape, int(rng.integers(4)))
    source, target = strided(rng, (1, *shape), "u1", repeats=True), strided(rng, (1, *result), "u1")
    program = unpacked(program)[:, None]
    compare(target, lambda: native.run_instructions(source, target, program))
    for _ in range(10 * len(program)):
        wrong, step = program.copy(), rng.integers(len(program))
        wrong["ints"][step, 0, rng.integers(8)] = rng.choice([-(2**31), -1, 0, 2, 511, 2**31 - 1])
        if rng.random() < 0.7:
            wrong["ints"] = program["ints"]
            wrong["reals"][step, 0, rng.integers(6)] = rng.choice(EXTREME_REALS)
        with contextlib.suppress(ValueError):
            native.run_instructions(source, target, wrong)
        tally["programs with extreme arguments"] += 1


def gathers(rng):
    with open(os.memfd_create("data"), "wb", buffering=0) as file:
        file.write(rng.bytes(200_000))
        sizes = rng.integers(0, rng.choice([2, 100]), rng.choice([0, 5, 1200]))
        offsets = np.cumsum(sizes + rng.integers(0, 50, len(sizes)))
        offsets[::7] = rng.integers(0, 199_000, len(offsets[::7]))
        into = np.zeros(sizes.sum(), np.uint8)[rng.choice([0, 0, 0, 1]) :]
        starts = np.cumsum(sizes) - sizes
        compare(into, lambda: native.gather(file.fileno(), offsets, sizes, into, starts))


CASES = [damaged_jpegs, wrong_marks, resizes, resizes, batch_resizes, cuts, cuts, levels, gathers]
CASES += [programs] * 3 + [audio_filters]
CASES += [functools.partial(kernel_cases.files_on_kernels, tally=tally)] * 2
CASES += [functools.partial(kernel_cases.headers_packed, tally=tally)]


def main(library, progress, seconds, seed, first):
    spec = importlib.util.spec_from_file_location("_native", library)
    extension.compiled = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(extension.compiled)
    del os.environ["LD_PRELOAD"]  # It would slow the compiler down.
    EmulatedDevice("numpy")  # This compiles the kernels, before the clock starts.
    deadline = time.monotonic() + float(seconds)
    with open(progress, "wb") as file:
        for number in itertools.count(int(first)):
            os.pwrite(file.fileno(), b"%20d" % number, 0)
            rng = np.random.default_rng([int(seed), number])
            extension.compiled.use_avx2(rng.random() < 0.6)
            CASES[number % len(CASES)](rng)
            if time.monotonic() > deadline:
                break
    print("No findings:", ", ".join(f"{count:,} {name}" for name, count in tally.items()))


if __name__ == "__main__":
    main(*sys.argv[1:])
