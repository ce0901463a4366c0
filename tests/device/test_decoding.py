"""decode="gpu" through Loader and a real daemon, on the emulated device and any real one."""

import json
import threading

import numpy as np
import pytest
from PIL import Image

from dataserver import native
from dataserver.codecs.blob import mean_blob
from dataserver_client import DatasetSpec, Loader
from dataserver_client import transforms as T
from dataserver_client.device import kernels, self_check
from dataserver_client.errors import BadRecordError, DeviceError, UsageError
from support.daemon import Daemon
from support.data import datum, image_file, picture, write_entries, write_folder, write_values
from support.jpegs import with_quantizers
from support.layouts import scene_text
from support.routes import assert_same, assert_same_batches, needs_compiler

pytestmark = [
    pytest.mark.slow,
    needs_compiler,
    pytest.mark.skipif(native.MODE == "python", reason="needs the extension"),
]

ON_GPU = {"device": "emulated", "decode": "gpu"}
CROP = [T.RandomResizedCrop(20), T.RandomHorizontalFlip()]
TRAIN = [*CROP, T.Normalize((0.4, 0.5, 0.6), (0.2, 0.3, 0.4), dtype="float16")]
PICTURES = [picture(n, 48 + 3 * n, 60 - n) for n in range(12)]
FILES = [image_file(pixels, quality=90) for pixels in PICTURES]


def write_files(folder, files):
    folder.mkdir(exist_ok=True)
    for number, file in enumerate(files):
        (folder / f"{number:02d}.jpg").write_bytes(file)
    return folder


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    path = write_folder(tmp_path_factory.mktemp("decoding") / "photos", 22, classes=3)
    with Loader(path, workers=1) as keeps_the_daemon:
        len(keeps_the_daemon)
        yield path


@pytest.fixture(scope="module")
def flawed(photos):
    files, noise = list(FILES), np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
    files[1] = FILES[1][:-400]  # Only the kernels notice this one, and it is a bad record.
    files[2] = b"not a picture"
    files[4] = FILES[4][:-300] + b"\xff\xd9"  # Pillow accepts this one, with a grey end.
    files[5] = image_file(PICTURES[5], progressive=True)
    files[7] = with_quantizers(image_file(noise, quality=100), 255)
    files[8] = image_file(PICTURES[8], "png")
    files[9], files[10] = FILES[9][:-500], FILES[10][:700]
    return write_files(photos.parent / "flawed", files)


@pytest.mark.parametrize(
    "settings",
    [
        {"transforms": TRAIN, "fields": ("key", "image", "record")},
        {"transforms": CROP, "layout": "NHWC", "color": "bgr", "last": "pad"},
        {
            "transforms": [T.Views([*CROP, T.Normalize(0.5)], CROP, [T.CenterCrop(9)])],
            "color": "gray",
            "layout": "NHWC",
        },
        {"transforms": [T.Resize(17), T.Normalize()], "ragged": "list"},
        {"ragged": ["image"]},
    ],
)
def test_batches_equal_the_cpu_routes(photos, settings):
    decode = assert_same_batches(photos, 8, epochs=2, shuffle=True, seed=3, **settings)
    assert decode["route"] == "gpu" and decode["device"] == "emulated"
    assert decode["gpu_records"] >= 44 and decode["cpu_records"] == 0


def test_the_emulated_device_also_closes_the_cpu_route(photos):
    decode = assert_same_batches(photos, 8, gpu_only={"decode": "cpu"}, transforms=TRAIN)
    assert decode == {"route": "cpu", "reason": 'decode is "cpu"'}


def test_a_standalone_daemon_serves_packets_over_shared_memory_and_tcp(photos, flawed):
    with Daemon(f"photos={photos}", f"flawed={flawed}", "--workers=1", tcp=True) as daemon:
        for server in (daemon.endpoint, daemon.tcp):
            settings = {"server": server, "transforms": TRAIN, "shuffle": True}
            assert assert_same_batches("photos", 5, epochs=2, **settings)["gpu_records"] == 44
            assert assert_same_batches("flawed", 5, on_error="replace", **settings)["cpu_records"]
        with daemon.loader("photos", 4, transforms=TRAIN) as cpu:
            expected = list(cpu)
        with daemon.loader("photos", 4, transforms=TRAIN, prefetch=1, **ON_GPU) as loader:
            batches = iter(loader)
            first = next(batches)
            daemon.kill()
            daemon.start()
            assert_same([first, *batches], expected)


def _net(folder, layer):
    (folder / "net.prototxt").write_text(f'layer {{ name: "d" top: "data" top: "label" {layer} }}')
    return folder / "net.prototxt"


def _datums(folder):
    return write_values(folder / "db", [datum(x.transpose(2, 0, 1), 1, "jpeg") for x in PICTURES])


def _listed(folder):
    write_files(folder, FILES)
    (folder / "list.txt").write_text("".join(f"{n:02d}.jpg {n}\n" for n in range(12)))
    return folder / "list.txt"


def _mean_file(folder):
    write_values(
        folder / "db", [datum(picture(n, 40, 30).transpose(2, 0, 1), n, "jpeg") for n in range(12)]
    )
    (folder / "mean.binaryproto").write_bytes(mean_blob(picture(0, 40, 30).transpose(2, 0, 1) / 3))
    return _net(folder, f'{_DATA} transform_param {{ {_CAFFE} mean_file: "mean.binaryproto" }}')


_DATA = 'type: "Data" data_param { source: "db" batch_size: 4 backend: LMDB }'
_IMAGE_DATA = 'type: "ImageData" image_data_param { source: "list.txt" batch_size: 4 }'
_CAFFE = "crop_size: 25 mirror: true scale: 0.017"
SOURCES = {
    "list": _listed,
    "datums": _datums,
    "lsun": lambda folder: write_entries(
        folder / "db", [(b"%040x" % n, x) for n, x in enumerate(FILES)]
    ),
    "ocr": lambda folder: write_entries(
        folder / "db", scene_text(FILES, list("abcdefghijkl")).items()
    ),
    "mix": lambda folder: DatasetSpec(sources=[_listed(folder), _datums(folder)], mix="concat"),
    "data layer": lambda folder: (
        _datums(folder)
        and _net(folder, f"{_DATA} transform_param {{ {_CAFFE} mean_value: [104, 117, 123] }}")
    ),
    "mean file": _mean_file,
    "image layer": lambda folder: (
        _listed(folder) and _net(folder, f"{_IMAGE_DATA} transform_param {{ {_CAFFE} }}")
    ),
}


@pytest.mark.parametrize("source", SOURCES)
def test_every_source_of_jpegs(photos, tmp_path, source):
    decode = assert_same_batches(SOURCES[source](tmp_path), 4, transforms=CROP)
    assert decode["gpu_records"] >= 12 and decode["cpu_records"] == 0


def test_masks_and_several_images_share_the_batch(photos, tmp_path):
    for name in ("left", "right", "masks"):
        (tmp_path / name).mkdir()
    for n, pixels in enumerate(PICTURES):
        (tmp_path / f"left/{n}.jpg").write_bytes(FILES[n])
        (tmp_path / f"right/{n}.jpg").write_bytes(image_file(pixels[::-1], progressive=n == 3))
        Image.fromarray(pixels[..., 0] % 5).save(tmp_path / f"masks/{n}.png")
    parts = {"left": tmp_path / "left", "right": tmp_path / "right"}
    parts["mask"] = DatasetSpec(tmp_path / "masks", kinds={"image": "mask"})
    for fields in (None, ("mask", "right")):
        decode = assert_same_batches(DatasetSpec(zip=parts), 5, transforms=TRAIN, fields=fields)
        assert decode["cpu_reasons"] == {"progressive JPEG": 1} and decode["gpu_records"] == 11


@pytest.mark.parametrize("on_error", ["skip", "replace"])
@pytest.mark.parametrize("batch_size", [2, 12])
def test_bad_records_are_the_same_under_each_policy(flawed, on_error, batch_size):
    decode = assert_same_batches(flawed, batch_size, 2, transforms=TRAIN, on_error=on_error)
    if on_error == "skip":
        assert decode["gpu_records"] == 8 and decode["cpu_reasons"] == {
            "damaged scan": 2,
            "coefficients out of range": 2,
            "progressive JPEG": 2,
            "not a JPEG, or converted by its dataset": 2,
        }


def test_a_batch_of_only_bad_records_keeps_its_form(flawed):
    settings = {"transforms": TRAIN, "on_error": "skip", "records": [0, 3, 9, 10]}
    with Loader(flawed, 2, **settings, **ON_GPU) as loader:
        assert [x.image.shape for x in loader] == [(2, 3, 20, 20), (0, 3, 20, 20)]


def _outcomes(loader):
    batches, outcomes = iter(loader), []
    with loader:
        for _ in range(len(loader)):
            try:
                outcomes.append(next(batches))
            except BadRecordError as error:
                outcomes.append(str(error))
    return outcomes


def test_errors_come_in_their_turn_with_the_same_words(flawed, photos):
    expected = _outcomes(Loader(flawed, 3, transforms=TRAIN))
    assert [type(x) is str for x in expected] == [True, False, False, True]
    assert_same(_outcomes(Loader(flawed, 3, transforms=TRAIN, **ON_GPU)), expected)
    with Loader(photos, 4, **ON_GPU) as loader, pytest.raises(UsageError, match="of one size"):
        next(iter(loader))


def test_a_state_resumes_on_the_other_route(photos):
    settings = {"shuffle": True, "seed": 5, "transforms": TRAIN}
    with Loader(photos, 4, **settings) as cpu, Loader(photos, 4, **settings, **ON_GPU) as gpu:
        expected = list(cpu)
        for first, second in ((gpu, cpu), (cpu, gpu)):
            first.set_epoch(0)
            batches = iter(first)
            taken = [next(batches), next(batches)]
            second.load_state_dict(json.loads(json.dumps(first.state_dict())))
            assert_same([*taken, *second], expected)


def test_a_shared_queue_loses_no_record_to_a_doubt(flawed):
    with Loader(
        flawed, 2, transforms=CROP, on_error="skip", queue="q", fields=("image", "record"), **ON_GPU
    ) as loader:
        assert sorted(x for batch in loader for x in batch.record) == [0, 3, 4, 5, 6, 7, 8, 11]


def _brighter(image):
    return image.point(lambda level: level + 1)


@pytest.mark.parametrize("steps", [[*CROP, _brighter], [T.Views(CROP, [_brighter, *CROP])]])
def test_a_step_on_the_host_is_named_and_auto_takes_the_cpu(photos, steps):
    with pytest.raises(UsageError, match=r'_brighter runs Python.*decode="auto"'):
        len(Loader(photos, 4, transforms=steps, **ON_GPU))
    decode = assert_same_batches(photos, 8, gpu_only={"decode": "auto"}, transforms=steps)
    assert decode["route"] == "cpu" and "_brighter runs Python" in decode["reason"]


def test_auto_takes_the_gpu_only_where_there_are_files_to_decode(photos):
    auto = {"decode": "auto"}
    assert assert_same_batches(photos, 8, gpu_only=auto, transforms=CROP)["route"] == "gpu"
    arrays = {"data": {"image": np.stack([picture(n, 30, 30) for n in range(6)])}, "batch_size": 4}
    arrays |= {"kinds": {"image": "image"}, "transforms": TRAIN}
    assert "stored as pixels" in assert_same_batches(gpu_only=auto, **arrays)["reason"]
    assert assert_same_batches(**arrays)["cpu_records"] == 6
    decode = assert_same_batches(photos, 8, gpu_only={"device": None, **auto}, transforms=CROP)
    assert decode == {"route": "cpu", "reason": "the loader has no device"}


def test_a_dataset_that_the_kernels_mostly_leave_is_named_once(flawed, caplog, monkeypatch):
    monkeypatch.setattr("dataserver_client.stats._MANY_RECORDS", 2)
    for records, warnings in (([0, 3, 5], 0), ([0, 5, 5, 8], 1)):
        with Loader(flawed, 4, transforms=CROP, records=records, **ON_GPU) as loader:
            assert len([*loader, *loader]) == 2
        assert caplog.text.count('The commonest reason is "progressive JPEG"') == warnings


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"decode": "gpu"}, 'has no device. Pass device="cuda"'),
        ({"decode": "nvjpeg"}, "choices are: cpu, gpu, auto"),
        ({**ON_GPU, "decode_memory": 10}, "at least 1 MiB"),
        ({**ON_GPU, "output": "cupy"}, 'needs device="cuda"'),
    ],
)
def test_wrong_arguments(settings, message):
    with pytest.raises(UsageError, match=message):
        Loader("anywhere", **settings)


def test_a_daemon_without_the_extension_gives_the_same_bytes_and_says_so(photos, caplog):
    with Daemon(f"photos={photos}", "--workers=1", env={"DATASERVER_NATIVE": "0"}) as daemon:
        decode = assert_same_batches("photos", 8, server=daemon.endpoint, transforms=TRAIN)
    assert decode["cpu_reasons"] == {"the daemon lacks its C extension": 22}
    assert "C extension is not built" in caplog.text


@pytest.fixture
def on_gpu(gpu, monkeypatch):
    """The Loader's arguments for `gpu`, with all its streams late."""
    gpu.copy_lag_s = gpu.caller_lag_s = gpu.kernel_lag_s = 0.003
    monkeypatch.setattr("dataserver_client.device.open_device", lambda name, output: gpu)
    output = "cupy" if gpu.name.startswith("sim") else gpu.output
    return {"device": "cuda", "decode": "gpu", "output": output}


def test_late_streams_change_no_byte(flawed, on_gpu, read):
    settings = {"shuffle": True, "transforms": TRAIN, "on_error": "replace"}
    with Loader(flawed, 2, **settings) as cpu, Loader(flawed, 2, **settings, **on_gpu) as loader:
        for epoch in (0, 5, 2):  # Each jump drops batches whose kernels may still be running.
            for each in (cpu, loader):
                each.set_epoch(epoch)
            batches = list(loader)
            assert_same([read(x.image) for x in batches], [x.image for x in cpu])
        assert loader.stats()["stages"]["kernels"]["busy_s"] > 0


@pytest.fixture
def simulating(simulated, monkeypatch):
    monkeypatch.setattr("dataserver_client.device.open_device", lambda name, output: simulated)
    return {"device": "cuda", "decode": "gpu", "shuffle": True}


def test_kernels_run_ahead_on_their_own_stream_and_allocate_only_at_first(
    photos, simulated, simulating
):
    with Loader(photos, 11, transforms=TRAIN, **simulating) as loader:
        assert len([*loader, *loader, *loader]) == 6
        allocations = simulated.allocations
        assert sum(len(list(loader)) for _ in range(4)) == 8
        assert simulated.allocations == allocations
    threads, streams = map(set, zip(*simulated.launches, strict=True))
    assert threading.current_thread().name not in threads and 0 not in streams
    assert not simulated.kernels


def test_decode_memory_bounds_the_devices_memory(photos, tmp_path, simulated, simulating):
    pictures = [picture(n, *((400, 300) if n == 5 else (70, 60))) for n in range(24)]
    folder, steps = write_files(tmp_path, map(image_file, pictures)), [T.Resize((8, 8))]
    with Loader(folder, 24, transforms=steps, shuffle=True) as cpu:
        (expected,) = cpu
    with Loader(folder, 24, transforms=steps, decode_memory="1MiB", **simulating) as loader:
        (batch,) = loader
        assert_same(batch.image.get(), expected.image)
        assert loader.stats()["decode"]["cpu_reasons"] == {"over decode_memory": 1}
        assert simulated.held_bytes() <= (1 << 20) + 3 * expected.image.nbytes


def test_decode_memory_holds_when_the_files_fill_their_share(
    photos, tmp_path, simulated, simulating
):
    noise = np.random.default_rng(0).integers(0, 256, (80, 80, 3), np.uint8)
    folder = write_files(tmp_path, [image_file(noise, quality=100, subsampling="4:4:4")] * 48)
    settings = {"transforms": [T.Resize((4, 4))], "decode_memory": "1MiB", **simulating}
    with Loader(folder, 12, **settings) as loader:
        assert len(list(loader)) == 4 and loader.stats()["decode"]["gpu_records"]
        assert simulated.held_bytes() <= 1 << 20


def test_a_device_that_fails_the_probes_is_refused_by_name(
    photos, simulated, simulating, monkeypatch
):
    monkeypatch.setattr(kernels, "DECODE", kernels.DECODE[::2])
    monkeypatch.setattr(self_check, "_checked", set())
    with (
        Loader(photos, 4, transforms=CROP, **simulating) as loader,
        pytest.raises(DeviceError, match=f"{simulated.description()} does not decode the built-in"),
    ):
        next(iter(loader))
