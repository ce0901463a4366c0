"""The drop-in accelerates a dataset that the daemon cannot serve, and says what is slow."""

import functools
import io
import json
import pickle
import re
import shutil
import threading

import pytest
from PIL import Image
from timm.data import ImageDataset, create_transform
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import CocoDetection, ImageFolder, wrap_dataset_for_transforms_v2
from torchvision.datasets import folder as folders
from torchvision.transforms import v2

import torch
from dataserver import accelerate, native, open_image
from dataserver.inprocess.compose import Accelerator
from dataserver.inprocess.lazy_image import LazyImage
from dataserver_client import Loader, UsageError
from dataserver_client import transforms as T
from dataserver_client.torch import DataLoader
from support.data import image_file, picture
from support.drop_in import Made, plain, seeded


def steps(tv=v1, *more):
    ending = [tv.PILToTensor(), tv.ConvertImageDtype(torch.float32)]
    return tv.Compose([tv.RandomResizedCrop(16), tv.RandomHorizontalFlip(), *more, *ending])


GLOBAL = steps()


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("photos")
    for number in range(8):
        (root / str(number % 2)).mkdir(exist_ok=True)
        kind = "png" if number == 3 else "jpeg"
        content = image_file(picture(number, 90 + number, 70), kind)
        (root / str(number % 2) / f"{number}.{kind}").write_bytes(content)
    return root


class Preset:
    def __init__(self, compose):
        self.transforms = compose

    def __call__(self, image):
        return [self.transforms(image), self.transforms(image)]


class HandWritten(data.Dataset):
    def __init__(self, root, transform=None):
        self.paths, self.transform = sorted(root.glob("*/*")), transform

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        return (self.transform or GLOBAL)(Image.open(self.paths[index]).convert("RGB"))


class Lazily(data.Dataset):
    __init__, __len__ = HandWritten.__init__, HandWritten.__len__

    def __getitem__(self, index):
        return self.transform(open_image(self.paths[index]))


def batches(dataset, workers, **arguments):
    loader = DataLoader(dataset, 4, True, num_workers=workers, generator=seeded(0), **arguments)
    return plain(list(loader)), loader.stats()


DATASETS = {
    "preset": lambda root: ImageFolder(root, Preset(steps(v2))),
    "nested": lambda root: data.ConcatDataset(
        [data.Subset(HandWritten(root, steps()), [1, 2])] * 3
    ),
    "global": HandWritten,
    "made anew": lambda root: HandWritten(root, lambda image: steps()(image)),
    "open_image": lambda root: Lazily(root, steps()),
    "accelerate": lambda root: Lazily(root, accelerate(steps())),
    "accelerate inside": lambda root: Lazily(root, v1.Compose([accelerate(steps())])),
}


@pytest.mark.parametrize("name", DATASETS)
def test_every_compose_is_reached_and_the_batches_stay_the_same(root, name):
    dataset = DATASETS[name](root)
    expected, unaccelerated = batches(dataset, 0, accelerate=False)
    assert unaccelerated["transforms"] == []
    for workers in (0, 2):
        found, stats = batches(dataset, workers)
        assert found == expected
        assert [step["route"] for step in stats["transforms"]] == ["built-in"] * 4


def test_a_loaders_dataset_may_accelerate_itself(root):
    def served(dataset):
        with Loader(dataset, 8, workers=1, timeout=60) as loader:
            return plain(list(loader))

    assert served(Lazily(root, accelerate(steps()))) == served(HandWritten(root, steps()))


def test_a_spawned_worker_accelerates_too(root):
    dataset = ImageFolder(root, steps(), target_transform=float)
    found, stats = batches(dataset, 1, multiprocessing_context="spawn")
    assert found == batches(dataset, 0)[0] and len(stats["transforms"]) == 4


@pytest.mark.parametrize("accelerates", [True, False])
def test_an_iterable_dataset_is_accelerated_in_its_workers(root, accelerates, monkeypatch):
    calls, lookup = [], native.lookup
    monkeypatch.setattr(native, "lookup", lambda *x: (calls.append(1), lookup(*x)))

    class Stream(data.IterableDataset):
        def __iter__(self):
            yield HandWritten(root)[0], len(calls)

    ((image, count),) = DataLoader(Stream(), None, num_workers=1, accelerate=accelerates)
    assert (image.shape, count) == ((3, 16, 16), accelerates)


def test_a_compose_with_nothing_to_gain_is_examined_only_once(monkeypatch):
    calls, takes = [], Accelerator.takes
    monkeypatch.setattr(Accelerator, "takes", lambda *given: calls.append(1) or takes(*given))
    compose = v1.Compose([v1.Lambda(lambda image: image.rotate(90)), v1.PILToTensor()])
    dataset = Made(6, lambda index: compose(Image.fromarray(picture(index, 9, 9))))
    assert plain(list(DataLoader(dataset, 3))) == plain(list(data.DataLoader(dataset, 3)))
    assert len(calls) == 1


def test_nothing_of_the_trainers_changes(root):
    def ours():
        return v1.Compose.__call__, v2.Compose.forward, folders.pil_loader

    dataset = ImageFolder(root, Preset(steps()))
    before = ours(), pickle.dumps(dataset)
    for _ in DataLoader(dataset, 4):
        assert (ours(), pickle.dumps(dataset)) == before

    def elsewhere(index):
        made = []
        thread = threading.Thread(target=lambda: made.append(dataset.loader(dataset.imgs[0][0])))
        thread.start()
        thread.join(30)
        return type(made[0]) is Image.Image

    assert list(DataLoader(Made(1, elsewhere), None)) == [True]


@pytest.mark.parametrize("workers", [0, 1])
def test_code_that_reads_or_edits_its_compose_finds_its_own(root, workers):
    compose = steps()

    def edit(index):
        assert type(compose) is v1.Compose and type(compose.transforms[0]) is v1.RandomResizedCrop
        compose.transforms[0] = v1.RandomResizedCrop(index + 1)
        return HandWritten(root, compose)[index].shape[1]

    assert list(DataLoader(Made(4, edit), None, num_workers=workers)) == [1, 2, 3, 4]


def test_a_patched_loader_or_compose_is_left_alone(root, monkeypatch):
    dataset = ImageFolder(root, Preset(v1.Compose([v1.Resize((4, 4)), v1.PILToTensor()])))
    for owner, name, patch in [
        (Image, "open", lambda file: Image.new("RGB", (9, 9), "red")),
        (folders, "pil_loader", lambda path: Image.new("RGB", (9, 9), "blue")),
        (v1.Compose, "__call__", lambda _, image: 7),
    ]:
        monkeypatch.setattr(owner, name, patch)
        assert plain(list(DataLoader(dataset, 4))) == plain(list(data.DataLoader(dataset, 4)))


def test_an_accelerated_compose_keeps_the_daemons_route(root):
    assert (
        DataLoader(ImageFolder(root, accelerate(steps()))).stats()["dataset"]["route"] == "built-in"
    )
    with pytest.raises(UsageError, match="accelerate"):
        DataLoader([0], accelerate="no")


@pytest.mark.parametrize(
    "compose",
    [
        create_transform(16, True, auto_augment="rand-m9-mstd0.5-inc1", re_prob=1, re_mode="pixel"),
        v2.Compose([v2.ToImage(), v2.ToDtype(torch.uint8, scale=True), steps(v2)]),
        v1.Compose([steps(v1, v1.TrivialAugmentWide()), v1.RandomErasing(1)]),
        v2.Compose([v2.ToImage(), steps(v2, v2.RandAugment()), v2.RandomErasing(1), v2.Identity()]),
    ],
)
def test_the_daemon_serves_modern_recipes(root, compose):
    (found, stats), (again, _) = (batches(ImageFolder(root, compose), n) for n in (0, 2))
    assert found == again and found[1][0][1][0][:3] == (torch.Tensor, torch.float32, (4, 3, 16, 16))
    assert stats["dataset"] == {"name": "ImageFolder", "route": "built-in", "batches_in_trainer": 0}


def test_steps_that_once_ran_as_python_share_a_place_so_a_later_flip_draws_as_then(root):
    def flipped(*middle):
        ending = [v1.RandomHorizontalFlip(), v1.ToTensor()]
        found, stats = batches(ImageFolder(root, v1.Compose([*middle, *ending])), 1)
        assert stats["dataset"]["route"] == "built-in"
        return found

    crop, invert = v1.RandomResizedCrop(16), v1.RandomInvert(1)
    assert flipped(crop, invert, invert, invert) == flipped(crop, invert)


def test_steps_that_differ_a_little_are_announced_or_left_to_torchvision(root, caplog):
    dataset = ImageFolder(root, v2.Compose([v2.ToImage(), v2.Resize((20, 20))]))
    (line,) = lines(caplog, loader := DataLoader(dataset, 4))
    assert "Resize" in line and "PIL image" in loader.stats()["transforms"][1]["note"]
    exact = plain(list(data.DataLoader(dataset, 4)))
    assert plain(list(DataLoader(dataset, 4, accelerate=False))) == exact != plain(list(loader))
    blurred = ImageFolder(root, steps(v1, v1.GaussianBlur(5)))
    assert "GaussianBlur" in DataLoader(blurred, accelerate=False).stats()["dataset"]["reason"]
    wrapped = ImageFolder(root, Preset(v2.Compose([dataset.transform, v2.GaussianBlur(5)])))
    assert batches(wrapped, 0)[0] == batches(wrapped, 2)[0]


def lines(caplog, loader):
    caplog.clear()
    for _ in range(2):
        list(loader)
    return [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize("workers", [0, 2])
def test_timms_dataset_decodes_only_its_crops(root, tmp_path, workers, caplog):
    training = create_transform(16, True, auto_augment="rand-m9", interpolation="random")
    assert lines(caplog, DataLoader(ImageDataset(str(root), transform=training), 4)) == []
    folder = shutil.copytree(root, tmp_path / "damaged")
    (folder / "0/2.jpeg").write_bytes((folder / "0/2.jpeg").read_bytes()[:900])
    for mode in ("RGB", "L"):
        dataset = ImageDataset(str(folder), input_img_mode=mode, transform=steps())
        dataset.target_transform = float
        assert batches(dataset, workers)[0] == batches(dataset, workers, accelerate=False)[0]
    for mode, count in (("RGB", 7), (None, 0)):
        dataset = ImageDataset(str(root), input_img_mode=mode)
        dataset.transform = lambda image: type(image) is LazyImage
        assert next(iter(DataLoader(dataset, 8, num_workers=workers)))[0].sum() == count
        assert not dataset[0][0]


def test_advice_for_a_detection_script_can_be_followed(tmp_path, caplog):
    (tmp_path / "a.jpg").write_bytes(image_file(picture(0, 200, 200), "jpeg"))
    coco = {
        "images": [{"id": 1, "file_name": "a.jpg", "width": 200, "height": 200}],
        "annotations": [{"id": 1, "image_id": 1, "category_id": 1, "bbox": [9, 9, 150, 150]}],
        "categories": [{"id": 1, "name": "cat"}],
    }
    (file := tmp_path / "coco.json").write_text(json.dumps(coco))
    flip = v2.Compose([v2.RandomHorizontalFlip(), v2.ToImage()])
    dataset = wrap_dataset_for_transforms_v2(CocoDetection(tmp_path, file, transforms=flip))
    (line,) = lines(caplog, DataLoader(data.Subset(dataset, [0]), collate_fn=list))
    assert "a Loader with the same transforms" in line
    assert "open_image" not in line and "For native speed" not in line
    assert lines(caplog, Loader(file, transforms=flip, workers=1)) == []
    assert lines(caplog, DataLoader(CocoDetection(tmp_path, file, steps()), collate_fn=list)) == []
    preset = [v2.RandomPhotometricDistort(), v2.RandomZoomOut(), *flip.transforms]
    (line,) = lines(caplog, Loader(file, transforms=preset, workers=1))
    assert "slow: RandomPhotometricDistort and RandomZoomOut have no built-in counterpart. " in line
    (line,) = lines(caplog, Loader(file, transforms=[v2.SanitizeBoundingBoxes()], workers=1))
    assert "only dataserver's own SanitizeBoundingBoxes is built in" in line


def test_one_line_says_what_is_slow(root, caplog):
    own, large = v1.Lambda(lambda image: image), image_file(picture(0, 200, 200), "jpeg")
    drop_in = functools.partial(DataLoader, batch_size=2, num_workers=2)
    ours = functools.partial(Loader, batch_size=4, workers=1, timeout=60)
    for loader, words in [
        (
            drop_in(ImageFolder(root, steps(v1, own))),
            "not in the daemon.*Lambda will run as Python",
        ),
        (
            drop_in(ImageFolder(root, Preset(steps()))),
            "since its transform Preset has no.*Change that",
        ),
        (drop_in(data.Subset(HandWritten(root), range(4))), "open_image"),
        (
            drop_in(Made(4, lambda _: GLOBAL(Image.open(io.BytesIO(large)).convert("RGB")))),
            "open_image",
        ),
        (
            ours(root, transforms=steps(v1, own)),
            "Lambda.* as Python.*no built-in.*use transforms",
        ),
        (ours(ImageFolder(root), transforms=[T.Resize((4, 4))]), "folder's path"),
    ]:
        (line,) = lines(caplog, loader)
        assert re.search(words, line) and "\n" not in line
    for loader in [
        drop_in(ImageFolder(root, steps())),
        drop_in(Lazily(root, steps())),
        drop_in(data.TensorDataset(torch.zeros(4, 3, 8, 8))),
        drop_in(Made(4, lambda _: GLOBAL(Image.new("RGB", (32, 32))))),
        drop_in(Made(4, lambda index: v1.Compose([abs])(index))),
        drop_in(Made(4, lambda index: GLOBAL(Image.fromarray(picture(index, 200, 200))))),
        ours(root, transforms=steps()),
        ours(list(range(4)), transforms=[T.Python(abs, input="sample")]),
    ]:
        assert lines(caplog, loader) == []
