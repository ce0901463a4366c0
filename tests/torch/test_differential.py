"""Runs the same script with torch's DataLoader and with ours, and compares all that it gets."""

import multiprocessing
import os
import random
import sys
import types
import warnings

import numpy as np
import pytest
from PIL import Image, ImageFile, ImageOps, JpegImagePlugin, PngImagePlugin
from timm.data import create_transform
from torch.utils import data
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder
from torchvision.transforms import InterpolationMode, v2

import torch
from dataserver_client.torch import DataLoader
from support.data import picture, write_folder
from support.drop_in import Buckets, Drawing, Made, plain, seed_all, seeded

pytestmark = pytest.mark.usefixtures("running_daemon")
any_workers = pytest.mark.parametrize("workers", [0, 2])


def compare(script):
    """`script` is given a loader class. Returns our last loader's route."""
    loaders = []

    def ours(*arguments, **keywords):
        loaders.append(DataLoader(*arguments, **keywords))
        return loaders[-1]

    seed_all(0)
    # Ours forks on every Python, while torch's follows a default that changed in 3.14.
    method = multiprocessing.get_start_method(allow_none=True)
    multiprocessing.set_start_method("fork", force=True)
    try:
        expected = plain(script(data.DataLoader))
    finally:
        multiprocessing.set_start_method(method, force=True)
    seed_all(0)
    assert plain(script(ours)) == expected
    return loaders[-1].stats()["dataset"]["route"]


def outcomes(loader):
    """Each batch, or the built-in class of its error."""
    found, batches = [], iter(loader)
    for _ in range(len(loader)):
        try:
            found.append(next(batches))
        except Exception as error:
            kinds = (FileNotFoundError, OSError, ValueError, IndexError, RuntimeError)
            found.append(next(kind for kind in kinds if isinstance(error, kind)).__name__)
    # After an error torch's iterator is in a cycle, and collecting it there takes ten seconds.
    getattr(batches, "_shutdown_workers", int)()
    return found


# Samplers


class Keyed:
    """It has no length, and gives back whatever key it is asked for."""

    def __getitem__(self, key):
        return repr(key)


def distributed(**arguments):
    return data.DistributedSampler(range(23), 4, 3, **arguments)


SAMPLERS = {
    "sequential": lambda: data.SequentialSampler(range(23)),
    "random": lambda: data.RandomSampler(range(23)),
    "random, own generator": lambda: data.RandomSampler(range(23), generator=seeded(1)),
    "replacement": lambda: data.RandomSampler(range(23), True, 70, generator=seeded(1)),
    "subset": lambda: data.SubsetRandomSampler(torch.tensor([3, -1, 7, 9, 2, 11])),
    "weighted": lambda: data.WeightedRandomSampler(range(23), 20),
    "distributed": lambda: distributed(seed=4),
    "distributed, trimmed": lambda: distributed(drop_last=True),
    "random module": lambda: Drawing(lambda _: random.sample(range(23), 9)),
    "numpy": lambda: Drawing(lambda _: np.random.permutation(23)),
    "odd keys": lambda: [-1, torch.tensor(3), "name", (1, 224), np.int8(2), None, slice(2), 99],
}


@any_workers
@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize("name", SAMPLERS)
def test_a_sampler_gives_its_own_keys_in_its_own_order(name, batch_size, workers):
    def script(kind):
        sampler, dataset = SAMPLERS[name](), Made(23, repr)
        loader, passes = kind(dataset, batch_size, sampler=sampler, num_workers=workers), []
        for epoch in (0, 1, 1):
            getattr(sampler, "set_epoch", int)(epoch)
            passes.append((list(loader), torch.rand(())))
        return passes

    compare(script)


@any_workers
@pytest.mark.parametrize(
    "batches",
    [Buckets, lambda: [[1], [], (2, 3), torch.tensor([4, 5]), np.arange(2), range(2), ["key"]]],
)
def test_batch_samplers(batches, workers):
    arguments = {"collate_fn": list, "num_workers": workers}
    compare(lambda kind: list(kind(Keyed(), batch_sampler=batches(), **arguments)))


@any_workers
def test_endless_samplers(workers):
    def script(kind):
        sampler = data.RandomSampler(range(9), True, int(1e100), generator=seeded(0))
        loader = kind(Made(9), 4, sampler=sampler, num_workers=workers)
        return [batch for _, batch in zip(range(20), loader, strict=False)]

    compare(script)


def test_with_no_workers_nothing_runs_ahead():
    def script(kind):
        dataset = Made(99)
        loader = kind(dataset, 2, sampler=Drawing(lambda _: (dataset.length for _ in range(40))))
        found = []
        for batch in loader:
            found.append(batch)
            dataset.length, dataset.make = dataset.length - 1, len(found).__mul__
            loader.batch_sampler.batch_size += 1
        return found

    compare(script)


def test_a_sampler_may_prepare_the_dataset_as_it_starts():
    class Pairing(Buckets):
        def __iter__(self):
            self.dataset.make = self.epoch.__add__
            return super().__iter__()

    def script(kind):
        sampler, passes = Pairing(), []
        sampler.dataset = Made(30)
        loader = kind(sampler.dataset, batch_sampler=sampler, num_workers=1)
        for sampler.epoch in (1, 2):
            passes.append(list(loader))
        return passes

    compare(script)


# Datasets


@any_workers
def test_the_dataset_sees_the_trainers_state(workers, monkeypatch, tmp_path):
    (tmp_path / "lines.txt").write_bytes("\u00e9\r\nb\r\nc\r\n".encode())

    def script(kind):
        monkeypatch.setitem(sys.modules, "settings", settings := types.ModuleType("settings"))
        labels, shared = [0] * 5000, torch.zeros(4).share_memory_()

        def sample(index):
            shared[index] += 1
            with open(tmp_path / "lines.txt") as file:
                file.seek(4)
                line = file.readline()
            seen = sys.modules["settings"].crop, os.environ["FOLD"], labels[index + 77]
            return (*seen, shared[index].item(), known.setdefault(index, settings.crop), line)

        with multiprocessing.Manager() as manager:
            known, passes = manager.dict(), []
            loader = kind(Made(4, sample), 2, num_workers=workers)
            for epoch in range(3):
                settings.crop, labels[78] = 10 + epoch, epoch
                monkeypatch.setenv("FOLD", str(epoch))
                batches = iter(loader)
                settings.crop = -1  # only a loader with no workers sees this
                passes.append(list(batches))
        return passes, shared

    compare(script)


@pytest.mark.parametrize("persistent", [False, True])
def test_workers_are_torchs(persistent):
    def start(number):
        dataset = data.get_worker_info().dataset
        dataset.starts = [*dataset.starts, number]

    def script(kind):
        def sample(_):
            info = data.get_worker_info()
            assert info.dataset is dataset
            dataset.calls += 1
            return info.id, info.num_workers, dataset.starts, dataset.calls, dataset.epoch

        def collate(samples):
            return samples, data.get_worker_info().id

        dataset = Made(7, sample)
        dataset.starts, dataset.calls, passes = [], 0, []
        arguments = {"worker_init_fn": start, "persistent_workers": persistent}
        loader = kind(dataset, 2, num_workers=2, collate_fn=collate, **arguments)
        for dataset.epoch in range(2):
            passes.append(list(loader))
        return passes

    compare(script)


# Image folders


MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
SCALE = v2.ToDtype(torch.float32, scale=True)


def pipelines(tv):
    size, tensor = tv.Resize((9, 10)), tv.ToTensor()
    yield "built-in", [tv.Resize(12), tv.CenterCrop(11), tensor, tv.Normalize(MEAN, STD)]
    yield "built-in", [tv.Resize((7, 60), InterpolationMode.BICUBIC), tv.PILToTensor()]
    yield "built-in", [tv.Resize((9, 7), InterpolationMode.NEAREST), tensor]
    yield "built-in", [tv.RandomResizedCrop((8, 9), (9, 9), (0.5, 0.5)), tv.PILToTensor()]
    yield "built-in", [size, tensor, tv.RandomHorizontalFlip(1), tv.Normalize([0.1], [0.3])]
    yield "built-in", [size, tv.RandomCrop((15, 14), (1, 2, 3, 4), fill=(9, 8, 7)), tensor]
    yield "built-in", [size, tv.RandomCrop((33, 34), 12, padding_mode="reflect"), tensor]
    yield "built-in", [size, tv.PILToTensor(), tv.ConvertImageDtype(torch.float16)]
    yield "built-in", [tv.Compose([size, tensor]), tv.ConvertImageDtype(torch.bfloat16)]
    yield "built-in", [tensor]  # the pictures differ in size, which is an error
    yield "built-in", [tv.RandomCrop(999), tensor]  # and so is this
    yield "python", [size, tv.RandomCrop((13, 14), 2, fill=300), tensor]
    yield "python", [size, tensor, tv.ConvertImageDtype(torch.float64)]
    yield "built-in", [tv.CenterCrop(45), tensor]
    yield "built-in", [size, tv.Grayscale(), tv.Pad(2, 7), tensor, tv.Normalize([0.1], [0.3])]
    yield "built-in", [size, tv.RandomAffine((9, 9), fill=3), tv.RandomAutocontrast(1), tensor]
    yield "built-in", [size, tv.RandomApply([tv.ColorJitter(saturation=(2, 2))], 1), tensor]
    yield "python", [size, tv.RandomApply([tv.Grayscale()], 1), tensor]
    yield "python", [size, tv.RandomRotation((9, 9), fill=300), tensor]
    yield "python", [size, tensor, tv.RandomErasing(0), tv.Normalize(MEAN, STD)]
    yield "python", [tensor, size]
    yield "python", [tv.Resize((9, 10), InterpolationMode.LANCZOS), tensor]
    yield "python", [lambda image: image.convert("P"), size, tv.PILToTensor()]
    yield "python", [ImageOps.exif_transpose, size, tensor]
    yield "python", [size, lambda image: np.array(image, np.float64), tensor]


with warnings.catch_warnings(action="ignore"):  # v2.ToTensor is deprecated
    PIPELINES = [(route, tv.Compose(steps)) for tv in (v1, v2) for route, steps in pipelines(tv)]
PIPELINES += [
    ("built-in", v2.Compose([v2.Resize((9, 8)), v2.ToImage(), SCALE, v2.Normalize(MEAN, STD)])),
    ("built-in", v2.Compose([v2.Resize((9, 8)), v2.ToImage(), v2.ToDtype(torch.float32)])),
    ("python", v2.Compose([v2.ToImage(), v2.Resize((9, 8), antialias=False), SCALE])),
    ("built-in", v2.Compose([v2.ToImage(), v2.CenterCrop(33), v2.RandomInvert(1), SCALE])),
    ("built-in", create_transform(12, interpolation="bicubic")),
]
SMALL = v1.Compose([v1.Resize((6, 7)), v1.ToTensor()])


@pytest.fixture(scope="module")
def odd_pictures(tmp_path_factory):
    """Every mode that people save, upright and on its side, and some under a wrong suffix."""
    root = tmp_path_factory.mktemp("odd")
    (root / "a").mkdir()
    turned = Image.Exif()
    turned[0x112] = 6
    kinds = [("JPEG", mode) for mode in ("RGB", "L", "CMYK")]
    kinds += [("PNG", mode) for mode in ("RGB", "RGBA", "LA", "P", "1", "I;16")]
    kinds += [("TIFF", "F"), ("TIFF", "I"), ("BMP", "RGB"), ("WEBP", "RGBA"), ("GIF", "P")]
    for number, (kind, mode) in enumerate(kinds):
        for side, size in enumerate([(40, 90), (70, 31)]):
            pixels = picture(number, *size)
            image = Image.fromarray(pixels)
            if mode in ("I;16", "I", "F"):
                image = Image.fromarray(pixels[..., 0].astype(np.uint16) * 2)
            file = root / "a" / f"{number}-{side}.{('jpg', 'png')[side]}"
            image.convert(mode).save(file, kind, exif=turned.tobytes() if side else b"")
    return root


@pytest.mark.parametrize(("route", "pipeline"), PIPELINES)
def test_a_pipeline_gives_torchvisions_bytes(odd_pictures, route, pipeline):
    assert compare(lambda kind: outcomes(kind(ImageFolder(odd_pictures, pipeline), 5))) == route


def test_the_daemon_itself_decodes_every_mode(odd_pictures):
    loader = DataLoader(ImageFolder(odd_pictures, SMALL), 5)
    list(loader)
    assert loader.stats()["dataset"]["batches_in_trainer"] == 0


@pytest.fixture
def root(tmp_path):
    return write_folder(tmp_path / "pictures", 12, 3)


@any_workers
def test_edits_to_an_image_folder_show_when_they_do_with_torch(tmp_path, workers):
    def script(kind):
        root = write_folder(tmp_path / kind.__name__, 12, 3)
        folder = ImageFolder(root, v1.Compose([v1.Resize((6, 7)), v1.ToTensor()]))
        samples, subset = folder.samples, data.Subset(folder, list(range(12)))
        loader = kind(subset, 4, num_workers=workers)
        passes = [list(loader), list(loader)]  # by now the pixels are cached
        for edit in (
            lambda: samples.__setitem__(9, (samples[9][0], 7)),
            lambda: subset.indices.reverse(),
            lambda: setattr(folder.transform.transforms[0], "size", (5, 5)),
        ):
            batches = iter(loader)
            passes.append(next(batches))
            edit()
            passes += [list(batches), list(loader)]
        Image.new("RGB", (30, 30), "red").save(samples[2][0])
        passes.append(list(loader))
        Image.new("RGB", (30, 30), "blue").save(added := str(root / "class_000" / "0.png"))
        samples[0] = (added, 1)
        passes.append(list(loader))
        os.remove(samples[5][0])
        return passes, outcomes(kind(folder, 4, num_workers=workers)), outcomes(loader)

    compare(script)


def test_a_file_rewritten_during_a_pass_is_read_as_it_is_then(tmp_path):
    def script(kind):
        folder = ImageFolder(write_folder(tmp_path / kind.__name__, 12, 3), SMALL)
        batches = iter(kind(folder, 4))
        first = next(batches)
        Image.new("RGB", (30, 30), "red").save(folder.samples[9][0])
        return [first, *batches]

    assert compare(script) == "built-in"


@any_workers
def test_what_the_daemon_cannot_load_is_loaded_as_by_torch(root, workers, monkeypatch):
    notes = PngImagePlugin.PngInfo()
    notes.add_itxt("history", "edited " * 300_000, zip=True)
    Image.new("RGB", (9, 9), "red").save(root / "class_000" / "0.png", pnginfo=notes)
    (root / "class_002" / "broken.jpg").write_bytes(b"not a picture")
    monkeypatch.setattr(PngImagePlugin, "MAX_TEXT_CHUNK", 16 << 20)
    folder = ImageFolder(root, SMALL)
    batches = [
        [0, 1],
        [2, -1],
        [torch.tensor(3), np.int8(4)],
        [],
        [5, 99],
        *[[n] for n in range(14)],
    ]
    route = compare(lambda kind: outcomes(kind(folder, batch_sampler=batches, num_workers=workers)))
    assert route == "built-in"


def upturned(function):
    return lambda *arguments, **keywords: function(*arguments, **keywords).rotate(180)


class Toy(ImageFile.ImageFile):
    format = "TOY"

    def _open(self):
        self._size, self._mode = (4, 4), "RGB"
        self.tile = [ImageFile._Tile("raw", (0, 0, 4, 4), 4, "RGB")]


def register_opener(patch, _):
    Image.init()
    patch.setitem(Image.OPEN, "JPEG", (Toy, lambda head: True))


def drafting(image, read=JpegImagePlugin.JpegImageFile._open):
    read(image)
    image.draft("L", (1, 1))


PATCHES = {
    "reader": lambda patch, _: patch.setattr(JpegImagePlugin.JpegImageFile, "_open", drafting),
    "loader": lambda patch, _: patch.setattr(
        "torchvision.datasets.folder.pil_loader", upturned(lambda x: Image.open(x).convert("RGB"))
    ),
    "open": lambda patch, _: patch.setattr(Image, "open", upturned(Image.open)),
    "convert": lambda patch, _: patch.setattr(
        Image.Image, "convert", upturned(Image.Image.convert)
    ),
    "opener": register_opener,
    "class": lambda patch, _: patch.setattr(v1.Resize, "forward", upturned(v1.Resize.forward)),
    "function": lambda patch, _: patch.setattr(
        v1.functional, "resize", upturned(v1.functional.resize)
    ),
    "instance": lambda patch, step: patch.setattr(step, "forward", upturned(step.forward)),
    "hook": lambda _, step: step.register_forward_hook(lambda *call: call[2].rotate(180)),
    "collate": lambda patch, _: patch.setitem(
        data._utils.collate.default_collate_fn_map, int, lambda labels, **_: list(labels)
    ),
}


@pytest.mark.parametrize("name", PATCHES)
def test_a_patched_library_is_obeyed(root, name):
    def script(kind):
        folder = ImageFolder(root, v1.Compose([resize := v1.Resize((6, 7)), v1.ToTensor()]))
        loader = kind(folder, 6, num_workers=1)
        before = list(loader)
        with pytest.MonkeyPatch.context() as patch:
            PATCHES[name](patch, resize)
            after = list(loader)
        assert plain(before) != plain(after)
        return after

    assert compare(script) == "python"
