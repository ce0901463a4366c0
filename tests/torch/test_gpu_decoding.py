"""decode="gpu" with torch: the drop-in, and tensors from Loader."""

import importlib.util
import json
from types import SimpleNamespace

import pytest
from PIL import Image
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

import torch
from dataserver.cli.gpu import rates
from dataserver_client import Loader, UsageError
from dataserver_client import transforms as T
from dataserver_client.torch import DataLoader
from support.data import image_file, picture, write_folder
from support.routes import needs_compiler

pytestmark = [needs_compiler, pytest.mark.usefixtures("running_daemon")]

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
TRAIN = v1.Compose(
    [v1.RandomResizedCrop(24), v1.ToTensor(), v1.Normalize(MEAN, STD), v1.RandomHorizontalFlip()]
)
EVALUATE = v2.Compose(
    [v2.Resize((20, 40), v2.InterpolationMode.BICUBIC), v2.CenterCrop(18), v2.PILToTensor()]
)
HALVED = v2.Compose([v2.Resize((9, 9)), v2.ToImage(), v2.ToDtype(torch.bfloat16, scale=True)])


@pytest.fixture(params=["emulated", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


@pytest.fixture
def folder(tmp_path):
    write_folder(tmp_path, 14)
    (tmp_path / "class_000/tall.jpg").write_bytes(image_file(picture(0, 6, 700)))
    Image.fromarray(picture(1, 50, 40)).save(tmp_path / "class_001/other.png")
    return tmp_path


def loader_of(folder, steps, **keywords):
    generator = torch.Generator().manual_seed(1)
    return DataLoader(ImageFolder(folder, steps), 4, True, generator=generator, **keywords)


def assert_same(found, expected):
    torch.testing.assert_close(list(found), list(expected), atol=0, rtol=0, check_device=False)


@pytest.mark.parametrize(("steps", "workers"), [(TRAIN, 0), (TRAIN, 1), (EVALUATE, 1), (HALVED, 1)])
def test_the_drop_in_gives_the_cpu_routes_tensors(folder, device, steps, workers):
    cpu = loader_of(folder, steps, num_workers=workers)
    gpu = loader_of(folder, steps, num_workers=workers, device=device, decode="gpu")
    batches = [*gpu, *gpu]
    assert_same(batches, [*cpu, *cpu])
    assert all(tensor.is_cuda == (device == "cuda") for batch in batches for tensor in batch)
    stats = gpu.stats()
    assert (stats["decode"]["gpu_records"], stats["decode"]["cpu_records"]) == (30, 2)
    assert stats["dataset"]["batches_in_trainer"] == 0


def test_a_state_resumes_on_the_other_route(folder, device):
    expected = list(loader_of(folder, TRAIN, num_workers=1))
    first = loader_of(folder, TRAIN, num_workers=1, device=device, decode="gpu")
    taken = next(iter(first))
    second = loader_of(folder, TRAIN)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert_same([taken, *second], expected)


@pytest.mark.parametrize("steps", [TRAIN, HALVED])
def test_a_cut_file_is_torchs_error_or_is_skipped(folder, device, steps):
    path = folder / "class_000/000002.jpg"
    path.write_bytes(path.read_bytes()[:-300])
    with pytest.raises(OSError, match="truncated"):
        list(loader_of(folder, steps, device=device, decode="gpu"))
    skipping = {"num_workers": 1, "on_error": "skip"}
    gpu = loader_of(folder, steps, device=device, decode="gpu", **skipping)
    assert_same(gpu, loader_of(folder, steps, **skipping))
    assert gpu.stats()["skipped"] == 1


def test_python_is_named_and_auto_takes_the_cpu(folder, device):
    steps = v1.Compose([TRAIN, v1.Lambda(torch.neg)])
    with pytest.raises(UsageError, match=r'Lambda.*decode="auto"'):
        iter(loader_of(folder, steps, device=device, decode="gpu"))
    auto = loader_of(folder, steps, device=device, decode="auto")
    assert_same(auto, loader_of(folder, steps))
    assert auto.stats()["decode"]["route"] == "cpu" and "Lambda" in auto.stats()["decode"]["reason"]


def test_auto_needs_no_cupy(folder, monkeypatch):
    class Copier:
        device, finish = "cuda:0", staticmethod(list)

    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda x, *a: x != "cupy" and find_spec(x, *a))
    monkeypatch.setattr("dataserver_client.torch.dataloader.DeviceCopier", lambda name: Copier)
    monkeypatch.setattr("dataserver_client.torch.transfer.pins", lambda loader: False)
    monkeypatch.setattr(torch.cuda, "device", lambda device: pytest.fail("no worker needs it"))
    auto = loader_of(folder, TRAIN, device="cuda", decode="auto")
    assert_same(auto, loader_of(folder, TRAIN))
    assert auto.stats()["decode"] == {"route": "cpu", "reason": "CuPy is not installed"}


def test_loader_gives_bfloat16_tensors_in_views(folder, device):
    view = [T.RandomResizedCrop(12), T.Normalize(MEAN, STD, dtype="bfloat16")]
    for steps in (view, [T.Views(view, view[:1])]):
        settings = {"transforms": steps, "output": "torch", "layout": "NHWC"}
        with (
            Loader(folder, 8, **settings) as cpu,
            Loader(folder, 8, device=device, decode="gpu", **settings) as gpu,
        ):
            assert_same(gpu, cpu)


def test_check_gpu_compares_a_fed_model_with_one_that_never_waits(monkeypatch):
    clock = [0.0]

    def late_batches():
        while True:
            clock[0] += 3
            yield torch.ones(2, 3, 1, 1)

    def tick(*arguments):
        clock[0] += 1

    model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3, 2))
    model.register_forward_hook(tick)
    before = model[1].weight.clone()
    monkeypatch.setattr(rates, "time", SimpleNamespace(perf_counter=lambda: clock[0]))
    assert rates.training_share(model, late_batches(), 30) == 0.25
    assert not torch.equal(model[1].weight, before)
