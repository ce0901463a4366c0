"""The kernels, as host code, against the CPU route. No daemon takes part."""

import io
import itertools
import re

import numpy as np
import pytest
from PIL import Image

from dataserver import native
from dataserver.ops.gpu_route import PacketLimits
from dataserver_client import transforms as T
from dataserver_client.common.instructions import INSTRUCTION, Opcode
from dataserver_client.device import emulated, kernels
from dataserver_client.errors import BadRecordError, DeviceError
from dataserver_client.protocol.packets import HEADER, CpuReason
from support.data import image_file, picture
from support.jpegs import resampled, with_quantizers
from support.routes import assert_same, assert_same_pixels, needs_compiler, on_cpu, on_kernels

pytestmark = [
    needs_compiler,
    pytest.mark.skipif(native.MODE == "python", reason="needs the extension"),
]

PHOTOS = [image_file(picture(n, 61 + 17 * n, 90 - 9 * n), quality=92) for n in range(4)]
NORMALIZE = ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
NOISE = np.random.default_rng(0).integers(0, 256, (120, 150, 3), np.uint8)


def files_of(sampling, **options):
    sizes = [(5, 1), (8, 8), (17, 33), (47, 16), (130, 75)]
    pictures = [picture(n, *size) for n, size in enumerate(sizes)]
    if sampling == "gray":
        return [image_file(x[..., 0], **options) for x in pictures]
    if sampling in ("4:4:0", "4:1:1"):
        return [resampled(x, sampling, **options) for x in pictures]
    return [image_file(x, subsampling=sampling, **options) for x in pictures]


@pytest.mark.parametrize("sampling", ["gray", "4:4:4", "4:2:2", "4:2:0", "4:4:0", "4:1:1"])
def test_every_sampling_decodes_whole_and_cropped(sampling):
    files = files_of(sampling, quality=90) + files_of(sampling, quality=20, restart_marker_blocks=2)
    assert_same_pixels(files)
    for seed in range(3):
        assert_same_pixels(
            files, [T.RandomResizedCrop(9, (0.02, 1), interpolation="nearest")], seed=seed
        )


def test_long_scans_are_decoded_in_pieces_or_by_restart_intervals():
    options = [
        {"quality": 100, "subsampling": "4:4:4"},
        {"quality": 95, "optimize": True},
        {"quality": 3},
        {"quality": 90, "restart_marker_rows": 1},
        {"quality": 90, "restart_marker_blocks": 1, "subsampling": "4:4:4"},
        {"quality": 90, "restart_marker_blocks": 60000},
        {"qtables": [[300] * 64, [1] * 64]},
    ]
    files = [image_file(picture(1, 330, 250), **each) for each in options]
    files += [image_file(NOISE, quality=97), PHOTOS[0] + b"\xff\xd8 more after the end"]
    assert_same_pixels(files)
    assert_same_pixels(files, [T.RandomCrop(40)])


@pytest.mark.parametrize("color", [None, "bgr", "gray"])
def test_every_orientation_and_colour(color):
    def turned(orientation):
        (exif := Image.Exif())[0x112] = orientation
        return image_file(picture(orientation, 70, 45), exif=exif)

    files = [*map(turned, range(1, 9)), image_file(picture(0, 40, 50)[..., 0])]
    assert_same_pixels(files, [T.RandomCrop((21, 30))], color=color, exif=True)


@pytest.mark.parametrize("interpolation", ["nearest", "bilinear", "bicubic"])
@pytest.mark.parametrize(
    "first", [(), (T.Normalize(*NORMALIZE),), (T.Normalize(0.5, 0.3, dtype="float16"),)]
)
def test_resizes_of_bytes_and_of_floats(interpolation, first):
    recipes = [
        [T.RandomResizedCrop((23, 40), interpolation=interpolation), T.RandomHorizontalFlip()],
        [T.Resize(131, interpolation), T.RandomVerticalFlip(), T.RandomCrop(35)],
        [
            T.Resize((3, 2), interpolation),
            T.RandomHorizontalFlip(),
            T.Resize((9, 2), interpolation),
        ],
    ]
    for recipe in recipes:
        assert_same_pixels([*PHOTOS, NOISE], [*first, *recipe])


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric"])
def test_padding(mode):
    crop = T.RandomCrop(150, (70, 3, 9, 100), True, (1, 200, 30), mode)
    assert_same_pixels(PHOTOS, [crop, T.RandomHorizontalFlip()])
    assert_same_pixels(
        PHOTOS, [T.Normalize(), T.RandomCrop(8), T.RandomCrop(30, 20, True, -0.1, mode)]
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_normalize_after_bytes_and_after_floats(dtype):
    assert_same_pixels(PHOTOS, [T.CenterCrop(30), T.Normalize(*NORMALIZE, dtype=dtype)])
    # These reach the smallest and the largest numbers that 16 bits hold.
    last = T.Normalize((0.0, 0.5, 0.3), (40000.0, 7e-6, 0.7), dtype=dtype)
    with np.errstate(over="ignore"):
        assert_same_pixels(
            [NOISE], [T.Normalize(), last, *[T.RandomVerticalFlip()] * (dtype != "bfloat16")]
        )


def test_views_share_their_source_and_may_nest():
    crop, flip = T.RandomResizedCrop(20), T.RandomHorizontalFlip()
    half = T.Normalize(*NORMALIZE, dtype="float16")
    assert_same_pixels(PHOTOS, [T.Views([crop, half], [T.RandomCrop(11), flip], [crop])])
    inner = T.Views([], [flip, T.Normalize()], [T.Resize(7)])
    assert_same_pixels(PHOTOS, [T.Resize(50), T.Views([crop, inner], [], [half, inner])])


def test_arrays_of_one_to_four_channels():
    for channels in (1, 2, 4):
        pixels = np.dstack([NOISE, NOISE])[..., :channels]
        assert_same_pixels([pixels, pixels[:50]], [T.RandomResizedCrop(20), T.Normalize(0.5)])


def _cmyk():
    Image.fromarray(NOISE).convert("CMYK").save(file := io.BytesIO(), "jpeg")
    return file.getvalue()


def test_other_files_share_the_batch_as_pixels_or_as_finished_images():
    large = image_file(picture(0, 500, 400), quality=20)
    files = {
        image_file(NOISE, "png"): CpuReason.NOT_JPEG,
        PHOTOS[0]: CpuReason.NONE,
        image_file(NOISE, progressive=True): CpuReason.PROGRESSIVE,
        _cmyk(): CpuReason.UNUSUAL,
        image_file(NOISE, keep_rgb=True): CpuReason.UNUSUAL,
        image_file(NOISE[:, :4]): CpuReason.UNUSUAL,
        image_file(NOISE, quality=100, subsampling="4:4:4"): CpuReason.LARGE,
        large: CpuReason.MEMORY,
    }
    steps = [T.Views([T.Resize((9, 12))], [T.RandomResizedCrop(5), T.Normalize(dtype="bfloat16")])]
    made = on_kernels(list(files), steps, limits=PacketLimits(1 << 20, 1 << 20, 40_000))
    assert made.reasons.tolist() == list(files.values()) and not made.statuses.any()
    assert_same(made.images, on_cpu(list(files), steps))


def test_the_largest_files_go_to_the_cpu_when_a_batch_is_over_its_limit():
    files = [PHOTOS[0], image_file(NOISE, quality=95), PHOTOS[1]]
    made = on_kernels(files, [T.Resize(9)], limits=PacketLimits(1 << 20, 16_000, 1 << 20))
    assert made.reasons.tolist() == [0, CpuReason.MEMORY, 0]
    assert_same(made.images, on_cpu(files, [T.Resize(9)]))


def test_a_line_too_long_for_one_thread_is_resized_on_the_cpu():
    steps = [T.Resize(600, "nearest"), T.CenterCrop(4)]
    files = [image_file(picture(0, 900, 6)), PHOTOS[0]]
    made = on_kernels(files, steps)
    assert made.reasons.tolist() == [CpuReason.MEMORY, 0]
    assert_same(made.images, on_cpu(files, steps))


def test_the_kernels_doubt_what_they_cannot_vouch_for():
    whole, marked = PHOTOS[3], image_file(NOISE, restart_marker_rows=1)
    files = {
        whole[:-2]: CpuReason.DAMAGED,
        whole[: whole.index(b"\xff\xda") + 14] + b"\xff\xd9" * 20: CpuReason.DAMAGED,
        whole[:-300] + whole[-2:]: CpuReason.DAMAGED,
        whole[:-2] + b"\0\0\xff\xd9": CpuReason.DAMAGED,
        whole[:-900] + b"\xff\0" * 4 + whole[-892:]: CpuReason.DAMAGED,
        marked.replace(b"\xff\xd1", b"\xff\xd2"): CpuReason.DAMAGED,
        marked.replace(b"\xff\xd1", b"\0\xff\xd1"): CpuReason.DAMAGED,
        with_quantizers(image_file(NOISE, quality=100), 255): CpuReason.OVERFLOW,
        image_file(np.zeros((1600, 2000, 3), np.uint8) + 99): CpuReason.OUT_OF_STEP,
        image_file(np.zeros((375, 500, 3), np.uint8) + 99): CpuReason.NONE,
    }
    assert on_kernels(list(files), [T.CenterCrop(16)]).statuses.tolist() == list(files.values())


def test_a_record_with_two_faults_gets_the_cpus_message():
    steps = [T.RandomCrop(20), T.Resize(30000)]
    for file in (PHOTOS[0], PHOTOS[0][:-200]):
        with pytest.raises(BadRecordError) as expected:
            on_cpu([file], steps)
        with pytest.raises(BadRecordError, match=re.escape(str(expected.value))):
            on_kernels([file], steps)


def test_python_and_the_kernels_agree_on_layouts_and_opcodes():
    checks = [
        f"sizeof(Instruction) == {INSTRUCTION.itemsize}",
        f"sizeof(Packet) == {HEADER.itemsize}",
    ]
    checks += [f"OP_{op.name} == {op.value}" for op in Opcode]
    for struct, dtype in (("Instruction", INSTRUCTION), ("Packet", HEADER)):
        for name, (_, offset) in dtype.fields.items():
            member = {"size": "width", "box": "left"}.get(name, name)
            checks.append(f"__builtin_offsetof({struct}, {member}) == {offset}")
    headers = kernels.read("instruction.h") + kernels.read("packet.h")
    emulated.compile_for_host(headers + "".join(f"static_assert({x});\n" for x in checks))
    with pytest.raises(DeviceError, match=r"static.assert"):
        emulated.compile_for_host(headers + "static_assert(sizeof(Packet) == 1);")


_RACING = """
struct Cells { int values[64]; };
KERNEL(64, 1) shift(int *out, unsigned long long barrier) {
    BLOCK_SHARED(Cells, cells);
    cells.values[threadIdx.x] = threadIdx.x;
    if (barrier == 1 || (barrier == 2 && threadIdx.x)) __syncthreads();
    out[64 * blockIdx.x + threadIdx.x] = cells.values[threadIdx.x ? threadIdx.x - 1 : 0];
}
EMULATE(shift)
"""


def test_the_emulator_shows_a_missing_or_divergent_barrier():
    library = emulated.compile_for_host(kernels.read("emulator.h") + _RACING)
    out, kernel = np.zeros((30, 64), np.int32), kernels.Kernel("", "shift", 64)
    for barrier in (1, 0):
        emulated.emulate(kernel, len(out), (out.ctypes.data, barrier), library)
        is_right = (out == [0, *range(63)]).all(axis=1)
        # A race that the threads' natural order would hide shows in some blocks.
        assert is_right.all() if barrier else 0 < is_right.sum() < len(out)
    with pytest.raises(DeviceError, match="different barriers"):
        emulated.emulate(kernel, 1, (out.ctypes.data, 2), library)


def test_the_closing_look_up_indexes_as_numpy_does():
    device, random = emulated.EmulatedDevice("numpy"), np.random.default_rng(0)
    for itemsize, shape in itertools.product((2, 4), [(2, 3, 350), (70, 3, 1), (1, 1, 5)]):
        source = random.integers(0, 256, shape, np.uint8)
        table = random.integers(1, 256**itemsize, (shape[1], 256), f"u{itemsize}")
        target = np.zeros(source.size + 100, table.dtype)
        device.look_up(*(x.ctypes.data for x in (target, source, table)), shape, itemsize, 0)
        expected = table[np.arange(shape[1])[:, None], source]
        assert target.tolist() == expected.ravel().tolist() + [0] * 100


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(DeviceError, match=r"needs a C\+\+17 compiler, but no-such-compiler failed"):
        emulated.compile_for_host("")
