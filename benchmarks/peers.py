"""Other people's loaders on our work. Each runs in its own Python, and Caffe's is 3.7."""

import itertools
import os
from pathlib import Path

import numpy as np

from benchmarks.timing import BATCH, WORKERS, endless, rate

TORCH_TUNING = {"num_workers": WORKERS, "persistent_workers": True, "prefetch_factor": 4}


def dali(seconds, folder, shards=False):
    """With `shards`, the folder holds tars, each with DALI's index beside it."""
    from nvidia.dali import fn, pipeline_def, types

    @pipeline_def(batch_size=BATCH, num_threads=WORKERS, device_id=None, prefetch_queue_depth=4)
    def photos():
        if shards:
            tars, indexes = (sorted(map(str, Path(folder).glob(x))) for x in ("*.tar", "*.idx"))
            files, labels = fn.readers.webdataset(
                paths=tars, index_paths=indexes, ext=["jpg", "cls"], random_shuffle=True
            )
        else:
            files, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files, device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=[3 / 4, 4 / 3]
        )
        images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_LINEAR, antialias=True)
        flips = fn.random.coin_flip()
        planar = fn.crop_mirror_normalize(images, mirror=flips, dtype=types.UINT8)
        return planar, labels

    pipeline = photos()
    pipeline.build()
    batches = ([np.asarray(pipeline.run()[0].as_tensor())] for _ in itertools.count())
    return {"rate": rate(batches, seconds)}


def torch_rate(dataset, seconds, batch_size=BATCH):
    from torch.utils.data import DataLoader

    return {"rate": rate(endless(DataLoader(dataset, batch_size, True, **TORCH_TUNING)), seconds)}


def pillow(seconds, folder):
    from torchvision import datasets, transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    recipe = transforms.Compose([*steps, transforms.PILToTensor()])
    return torch_rate(datasets.ImageFolder(folder, recipe), seconds)


def webdataset(seconds, folder):
    """Each worker reads its own shards without end, and makes whole batches."""
    import webdataset as wds
    from torch.utils.data import DataLoader
    from torchvision import transforms

    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    recipe = transforms.Compose([*steps, transforms.PILToTensor()])
    tars = sorted(map(str, Path(folder).glob("*.tar")))
    samples = wds.WebDataset(tars, shardshuffle=len(tars)).repeat().shuffle(1000).decode("pil")
    batches = samples.to_tuple("jpg", "cls").map_tuple(recipe, int).batched(BATCH)
    return {"rate": rate(DataLoader(batches, None, **TORCH_TUNING), seconds)}


def torchvision_decoder(seconds, folder):
    from torchvision import datasets, io
    from torchvision.transforms import v2

    recipe = v2.Compose([v2.RandomResizedCrop(224, antialias=True), v2.RandomHorizontalFlip()])
    dataset = datasets.ImageFolder(folder, recipe, loader=lambda file: io.decode_image(file, "RGB"))
    return torch_rate(dataset, seconds)


def ffcv(seconds, folder):
    """Its resize is OpenCV's INTER_AREA, and cannot be changed."""
    from ffcv import transforms
    from ffcv.fields import decoders
    from ffcv.loader import Loader, OrderOption

    from benchmarks import page_cache

    image = [
        decoders.RandomResizedCropRGBImageDecoder((224, 224)),
        transforms.RandomHorizontalFlip(),
        transforms.ToTensor(),
        transforms.ToTorchImage(channels_last=False),
    ]
    pipelines = {"image": image, "label": [decoders.IntDecoder(), transforms.ToTensor()]}
    path = _beton(Path(folder))
    with page_cache.held([path]):
        loader = Loader(path, BATCH, WORKERS, order=OrderOption.RANDOM, pipelines=pipelines)
        return {"rate": rate(endless(loader), seconds)}


def _beton(folder):
    """FFCV's own format, but with the very JPEGs that the others decode, not re-encoded ones."""
    from ffcv.fields import IntField, RGBImageField
    from ffcv.writer import DatasetWriter
    from PIL import Image

    class Unchanged(RGBImageField):
        def encode(self, destination, file, malloc):
            content = np.fromfile(file, np.uint8)
            destination["width"], destination["height"] = Image.open(file).size
            destination["mode"] = 0  # JPEG
            destination["data_ptr"], storage = malloc(content.nbytes)
            storage[:] = content

    path, unfinished = str(folder) + ".beton", str(folder) + ".beton.unfinished"
    if not os.path.exists(path):
        field = RGBImageField(write_mode="jpg")
        field.encode = Unchanged().encode  # the writer knows fields by their exact class
        writer = DatasetWriter(unfinished, {"image": field, "label": IntField()}, num_workers=1)
        writer.from_indexed_dataset([(f, int(f.parent.name)) for f in sorted(folder.glob("*/*"))])
        os.sync()
        os.rename(unfinished, path)
    return path


def caffe(seconds, nets, net, layers, database):
    """A Data layer has one thread, so two layers are two workers. `database` is in the net."""
    os.environ["GLOG_minloglevel"] = "2"  # noqa: SIM112
    import caffe

    caffe.set_mode_cpu()
    running = [caffe.Net(f"{nets}/{net}.prototxt", caffe.TRAIN) for _ in range(layers)]
    return {"rate": rate(([one.forward()["data"]] for one in itertools.cycle(running)), seconds)}
