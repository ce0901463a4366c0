"""Other people's datasets and transforms, as they are."""

import os

import numpy as np
import pytest
import torchvision
from PIL import Image
from torch.utils import data as torch_data
from torchvision import transforms as v1

import torch
from dataserver_client import Loader, UsageError
from dataserver_client import transforms as T
from dataserver_client.usercode.map_style import summarize
from support.data import picture, write_folder
from support.scripts import run_script

os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"  # or importing it would call its makers' server
os.environ["HF_DATASETS_OFFLINE"] = "1"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_folder(tmp_path_factory.mktemp("pictures"), 8)
    with Loader(folder, workers=1, timeout=60) as loader:  # keeps the daemon for the whole file
        len(loader)
        yield folder


def batches(data, batch_size=8, **arguments):
    with Loader(data, batch_size, output="torch", timeout=100, **arguments) as loader:
        return list(loader)


def assert_same(found, expected):
    torch.testing.assert_close(found, expected, atol=0, rtol=0)


def test_a_torchvision_dataset_gives_what_a_dataloader_gives(folder):
    compose = v1.Compose([v1.Resize((9, 12)), v1.ToTensor()])
    dataset = torch_data.Subset(torchvision.datasets.ImageFolder(folder, compose), [5, 1, 7, 2])
    assert_same(batches(dataset, 3), list(torch_data.DataLoader(dataset, 3)))
    (plain,) = batches(torchvision.datasets.ImageFolder(folder), transforms=compose)
    assert_same(plain, tuple(batches(folder, transforms=compose)[0]))


def test_tensors_keep_their_dtypes(folder):
    dtypes = (torch.bfloat16, torch.float16, torch.bool, torch.int32)
    large = torch.arange(8 << 14).reshape(8, -1)
    dataset = torch_data.TensorDataset(large, *(torch.arange(8).to(dtype) for dtype in dtypes))
    assert_same(batches(dataset)[0], dataset.tensors)
    assert_same(batches(dataset, collate_fn=torch_data.default_collate)[0], dataset.tensors)


def test_a_dataset_s_tensors_take_transforms(folder):
    images = torch.rand(8, 3, 6, 7)
    dataset = torch_data.TensorDataset(images, torch.arange(8))
    steps = [T.Python(lambda x: (x[0].mul_(2), x[1].neg()), "sample"), T.RandomHorizontalFlip(1)]
    assert_same(batches(dataset, transforms=steps)[0], (2 * images.flip(3), -torch.arange(8)))


def test_a_dataset_s_tensors_may_be_changed_in_place(folder):
    class Clamping(torch_data.TensorDataset):
        def __getitem__(self, index):
            return self.tensors[0][index].clamp_(max=1)[:2]

    assert_same(batches(Clamping(torch.full((8, 1 << 15), 5))), [torch.ones(8, 2, dtype=int)])


def test_an_iterable_dataset_is_refused():
    with pytest.raises(UsageError, match="map-style"):
        Loader(torch_data.ChainDataset([]))


def test_timm(folder):
    import timm.data

    evaluation = timm.data.create_transform(32)
    expected = torch.stack([evaluation(Image.open(file)) for file in sorted(folder.glob("*/*"))])
    assert_same(batches(folder, transforms=evaluation)[0].image, expected)
    training = timm.data.create_transform(32, True, auto_augment="rand-m9", re_prob=1)
    whole = batches(folder, transforms=training)[0].image
    assert_same(torch.cat([x.image for x in batches(folder, 3, transforms=training)]), whole)


def test_albumentations_replays_wherever_it_is_kept(folder):
    import albumentations as A

    def make():
        return A.Compose([A.RandomCrop(8, 8), A.HorizontalFlip(), A.CoarseDropout(fill_mask=0)])

    pixels, held = picture(0, 40, 40), make()
    sample = {"image": pixels, "mask": pixels[..., 0].copy(), "label": 3}

    class Fresh(list):
        def __getitem__(self, index):
            return make()(image=pixels)

    for data, steps in [
        ([sample] * 8, [held]),
        ([sample] * 8, [T.Python(lambda x: held(**x), "sample")]),
        (Fresh(range(8)), None),
    ]:
        (whole,) = batches(data, transforms=steps)
        assert len(whole["image"].unique(dim=0)) == 8
        parts = batches(data, 3, transforms=steps)
        assert_same(torch.cat([part["image"] for part in parts]), whole["image"])
    (whole,) = batches([sample] * 8, transforms=[held])
    assert_same(whole["image"][:, :1], whole["mask"])
    (batch,) = batches(folder, transforms=A.Compose([A.Resize(6, 7), A.ToTensorV2()]))
    assert batch.image.shape == (8, 3, 6, 7) and batch.label.tolist() == [0] * 4 + [1] * 4


def test_albumentations_refuses_a_mask_that_it_would_pass_over(folder):
    import albumentations as A

    pixels = picture(0, 40, 40)
    data, flip = [{"image": pixels, "label": pixels[..., 0]}], [A.OneOf([A.HorizontalFlip()], p=1)]
    with pytest.raises(UsageError, match=r"key 'label'.*additional_targets"):
        batches(data, transforms=A.Compose(flip))
    (batch,) = batches(data, transforms=A.Compose(flip, additional_targets={"label": "mask"}))
    assert_same(batch["image"][:, :1], batch["label"])
    assert batches(data, transforms=A.Compose([A.Blur()]))


def test_hugging_face(folder, tmp_path):
    import datasets

    files = sorted(map(str, folder.glob("*/*")))
    columns = {"image": files, "label": list(range(8)), "ids": [[1] * n for n in range(8)]}
    built = datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image())
    built.save_to_disk(tmp_path / "saved")
    compose = v1.Compose([v1.Resize((9, 12)), v1.ToTensor()])
    expected = batches(folder, transforms=compose)[0].image
    for dataset in (built, datasets.load_from_disk(tmp_path / "saved")):
        (batch,) = batches(dataset, transforms=compose)
        assert_same(batch["image"], expected)
        assert batch["ids"] == columns["ids"] and batch["label"].tolist() == columns["label"]
    numbers = built.select_columns("label").with_format("torch")
    assert_same(batches(numbers, 3), list(torch_data.DataLoader(numbers, 3)))
    assert summarize(built) != summarize(built.shuffle(seed=0))
    with pytest.raises(UsageError, match="the value of one of its keys"):
        Loader(datasets.DatasetDict(train=built))


def test_a_library_that_is_imported_late_is_seeded_and_kept_to_one_thread(tmp_path):
    script = """
    import sys
    from dataserver_client import Loader

    class Late(list):
        def __getitem__(self, index):
            import cv2, torch
            return torch.rand(()), torch.get_num_threads(), cv2.getNumThreads()

    with Loader(Late(range(4)), 4, workers=1, timeout=90) as loader:
        (first,) = loader
        loader.set_epoch(0)
        (again,) = loader
    assert first[0].tolist() == again[0].tolist() and len(set(first[0])) == 4
    assert {*first[1], *first[2]} == {1} and "torch" not in sys.modules
    """
    run_script(tmp_path, script)


def test_classes_of_a_script_work_in_spawned_ranks(tmp_path):
    script = """
    import multiprocessing
    from dataserver_client import Loader

    class Squares(list):
        def __getitem__(self, index):
            return index * index

    def train(rank):
        with Loader(Squares(range(4)), 2, rank=rank, world_size=2, timeout=60) as loader:
            print(*next(iter(loader)), end=" ")

    if __name__ == "__main__":
        spawn = multiprocessing.get_context("spawn")
        for process in [spawn.Process(target=train, args=[rank]) for rank in range(2)]:
            process.start()
    """
    assert sorted(np.array(run_script(tmp_path, script).split(), int)) == [0, 1, 4, 9]
