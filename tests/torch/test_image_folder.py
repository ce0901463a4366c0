"""An ImageFolder gives torch's batches by either route."""

import os

import numpy as np
import pytest
from PIL import Image
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

import torch
from dataserver_client import DataChangedError, Loader
from dataserver_client import transforms as T
from dataserver_client.torch import DataLoader
from support.data import write_folder

pytestmark = pytest.mark.usefixtures("running_daemon")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
FIXED = v1.Compose([v1.Resize(40), v1.CenterCrop(32), v1.ToTensor(), v1.Normalize(MEAN, STD)])


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path, 11, 3)


def route(dataset, **arguments):
    ours = DataLoader(dataset, 4, **arguments)
    found, expected = list(ours), list(data.DataLoader(dataset, 4, **arguments))
    assert list(map(type, found)) == list(map(type, expected))
    torch.testing.assert_close(found, expected, atol=0, rtol=0)
    return ours.stats()["dataset"]["route"]


def seed_worker(_):
    np.random.seed(torch.initial_seed() % 2**32)


def test_the_daemon_reads_what_is_surely_the_same(root, monkeypatch):
    dataset = ImageFolder(root, FIXED)
    assert route(dataset, num_workers=1) == "built-in"
    assert route(dataset, sampler=[7, 7, 1, 0, 3]) == "built-in"
    assert route(data.Subset(data.random_split(dataset, [8, 3])[0], [5, -1, 2])) == "built-in"
    dataset.samples = [(path, 9 - label) for path, label in dataset.samples[::-2]]
    dataset.samples.append((dataset.samples[0][0], 2))
    assert route(dataset) == "built-in"
    monkeypatch.chdir(root)
    assert route(ImageFolder(".", FIXED, is_valid_file=lambda x: "4.jpg" not in x)) == "built-in"


def test_files_that_torchvision_does_not_list_change_nothing(root, caplog):
    first = next(root.glob("*/*.jpg"))
    first.with_suffix(".txt").write_text("a caption")
    for name in ("0.HEIC", "0.svg", "0.mp4"):
        first.with_name(name).write_bytes(b"\0\0\0\x18ftypheic")
    assert route(ImageFolder(root, FIXED)) == "built-in"
    assert not caplog.text


def test_anything_else_runs_as_python(root):
    class WithIndex(ImageFolder):
        def __getitem__(self, index):
            return *super().__getitem__(index), index

    class Unchanged(ImageFolder):
        pass

    floats = ImageFolder(root, FIXED)
    floats.samples[3] = (floats.samples[3][0], 1.0)
    for dataset in (
        floats,
        Unchanged(root, FIXED),
        WithIndex(root, FIXED),
        ImageFolder(root, FIXED, target_transform=float),
        ImageFolder(root, FIXED, loader=lambda path: Image.open(path).rotate(180)),
        ImageFolder(root, lambda image: (FIXED(image), FIXED(image))),
        ImageFolder(root, lambda image: np.array(image.resize((8, 6)))),
    ):
        assert route(dataset) == "python"
    assert route(ImageFolder(root, FIXED), collate_fn=lambda pairs: pairs[0]) == "python"
    assert route(ImageFolder(root, FIXED), num_workers=1, worker_init_fn=seed_worker) == "python"
    Image.new("RGB", (50, 50), "red").save(root / "class_000" / ".hidden.jpg")
    assert route(ImageFolder(root, FIXED)) == "python"


def test_a_truncated_image_loads_if_the_script_allows_it(root, monkeypatch):
    dataset = ImageFolder(root, FIXED)
    os.truncate(path := dataset.samples[2][0], os.path.getsize(path) - 100)
    monkeypatch.setattr("PIL.ImageFile.LOAD_TRUNCATED_IMAGES", True)
    assert route(dataset) == "python"


def test_steps_are_reported_and_may_be_swapped(root):
    dataset = ImageFolder(root, v1.Compose([v1.Resize((20, 20)), v1.ToTensor()]))
    assert route(dataset) == "built-in"
    loader = DataLoader(dataset, 11)
    assert next(iter(loader))[0].shape == (11, 3, 20, 20)
    assert [step["name"] for step in loader.stats()["transforms"]] == ["Resize", "ToTensor"]
    dataset.transform.transforms[0].size = (9, 9)
    assert next(iter(loader))[0].shape == (11, 3, 9, 9)
    dataset.transform.transforms.insert(1, v1.Grayscale())
    assert next(iter(loader))[0].shape == (11, 1, 9, 9)
    dataset.transform.transforms.insert(1, v1.Lambda(lambda image: image.resize((4, 5))))
    assert next(iter(loader))[0].shape == (11, 1, 5, 4)
    assert "Lambda" in loader.stats()["dataset"]["reason"]


def test_draws_do_not_depend_on_workers_or_a_resume(root):
    steps = v1.Compose([v1.RandomResizedCrop(16), v1.RandomHorizontalFlip(), v1.ToTensor()])

    def make(workers):
        dataset, generator = ImageFolder(root, steps), torch.Generator().manual_seed(workers // 2)
        return DataLoader(dataset, 3, True, num_workers=workers, generator=generator)

    loader = make(0)
    whole = [*loader, *loader]
    assert not torch.equal(whole[0][0], whole[4][0])
    first = next(iter(loader := make(1)))
    (resumed := make(2)).load_state_dict(loader.state_dict())
    torch.testing.assert_close([first, *resumed, *resumed], whole, atol=0, rtol=0)
    assert resumed.stats()["dataset"]["route"] == "built-in"
    Image.new("RGB", (50, 50)).save(ImageFolder(root).samples[0][0])
    with pytest.raises(DataChangedError):
        make(1).load_state_dict(loader.state_dict())


def test_a_pass_goes_on_after_close_and_beside_another(root):
    loader = DataLoader(ImageFolder(root, FIXED), 2, num_workers=1)
    whole, batches = list(loader), iter(loader)
    found = [next(batches)]
    loader.close()
    found += [batch for batch, _ in zip(batches, loader, strict=False)]
    torch.testing.assert_close(found, whole, atol=0, rtol=0)


@pytest.mark.timeout(600)
def test_a_pretrained_network_predicts_the_same(real_data):
    timm = pytest.importorskip("timm")
    try:
        network = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()
    except Exception as error:
        pytest.skip(f"timm/resnet18.a1_in1k cannot be had: {error}")
    ours = [T.Resize(235, "bicubic"), T.CenterCrop(224), T.Normalize(MEAN, STD)]
    resize = v1.Resize(235, v1.InterpolationMode.BICUBIC)
    theirs = v1.Compose([resize, v1.CenterCrop(224), v1.ToTensor(), v1.Normalize(MEAN, STD)])
    photos, found, expected = real_data / "photos", [], []
    loader = Loader(photos, 20, transforms=ours, fields=("image", "key"), output="torch")
    with loader, torch.inference_mode():
        for images, keys in loader:
            reference = torch.stack([theirs(Image.open(photos / x).convert("RGB")) for x in keys])
            found.append(network(images).argmax(1))
            same = torch.equal(images, reference)
            expected.append(found[-1] if same else network(reference).argmax(1))
    found, expected = torch.cat(found), torch.cat(expected)
    agreeing = (found == expected).float().mean()
    right = (found == 2 * torch.arange(len(found))).float().mean()  # the k-th has class 2k
    print(f"of {len(found)} photographs, {agreeing:.1%} agree and {right:.1%} are right")
    assert agreeing >= 0.99 and right > 0.6
