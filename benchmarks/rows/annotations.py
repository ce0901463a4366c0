"""COCO's boxes through a resize and a flip, in images for each second of CPU time.

Everything is timed in its first epoch. A batch has uint8 images in one block, and lists of boxes
and labels. The annotations are generated, with COCO's 7 objects an image.
"""

import itertools
import json
import os

import numpy as np
from PIL import Image

from benchmarks.cpu_time import adopt_orphans, cpu_rate
from benchmarks.data import Data
from benchmarks.harness import Row, Trial
from benchmarks.peers import TORCH_TUNING
from benchmarks.timing import GROUP, WARM_UP, WORKERS

_BATCH = 32
_SIZE = (512, 512)
_CLASSES = 80


def instances(data):
    """Return the COCO file for the folder of photographs, and write it at first use."""
    folder, path = data.photo_folder(), data.folder / "instances.json"
    if path.exists():
        return path
    random, images, annotations = np.random.default_rng(0), [], []
    for id, file in enumerate(sorted(folder.glob("*/*"))):
        with Image.open(file) as image:
            size = image.size
        name = str(file.relative_to(folder))
        images.append({"id": id, "file_name": name, "width": size[0], "height": size[1]})
        for _ in range(random.integers(1, 14)):
            box = (random.uniform(0.02, 0.5, (2, 2)) * size).round(2).ravel().tolist()
            own = {"bbox": box, "category_id": int(random.integers(_CLASSES)), "iscrowd": 0}
            annotations.append({"id": len(annotations), "image_id": id, **own})
    categories = [{"id": id, "name": f"class {id}"} for id in range(_CLASSES)]
    document = {"images": images, "annotations": annotations, "categories": categories}
    path.with_suffix(".unfinished").write_text(json.dumps(document))
    os.rename(path.with_suffix(".unfinished"), path)
    return path


def _first_epoch(loader, seconds):
    count = max(len(loader) - WARM_UP, WARM_UP + GROUP)
    return cpu_rate(itertools.islice(loader, count), seconds)


def ours(seconds, folder, file):
    from dataserver_client import Loader
    from dataserver_client import transforms as T

    adopt_orphans()
    steps = [T.Resize(_SIZE), T.RandomHorizontalFlip()]
    settings = {"shuffle": True, "output": "torch", "workers": WORKERS}
    # Some of the photographs have an EXIF orientation, which torchvision ignores too.
    settings |= {"root": folder, "exif_orientation": "ignore", "transforms": steps}
    with Loader(file, _BATCH, **settings) as loader:
        return _first_epoch(loader, seconds)


def _collate(samples):
    """`default_collate` stacks the images straight into shared memory."""
    import torch

    images, targets = zip(*samples, strict=True)
    # One tensor for all boxes costs far less to send from a worker than one for each image.
    boxes, labels = (torch.cat([x[key] for x in targets]) for key in ("boxes", "labels"))
    return (
        torch.utils.data.default_collate(images),
        boxes,
        labels,
        [len(x["labels"]) for x in targets],
    )


def torchvision_v2(seconds, folder, file):
    """It resizes uint8 tensors, which is v2's fast path. torchvision.io decodes no faster."""
    from torch.utils.data import DataLoader
    from torchvision import datasets
    from torchvision.transforms import v2

    steps = v2.Compose(
        [v2.ToImage(), v2.Resize(_SIZE), v2.RandomHorizontalFlip(), v2.ToPureTensor()]
    )
    coco = datasets.CocoDetection(folder, file, transforms=steps)
    dataset = datasets.wrap_dataset_for_transforms_v2(coco, target_keys=("boxes", "labels"))
    adopt_orphans()
    loader = DataLoader(dataset, _BATCH, True, collate_fn=_collate, **TORCH_TUNING)
    return _first_epoch(loader, seconds)


def _trial(label, function):
    return Trial(label, function, "torchvision", folder=Data.photo_folder, file=instances)["cpu"]


ROWS = [
    Row(
        "coco",
        "COCO with boxes, resized to 512 by 512 and flipped",
        "images/CPU s",
        _trial("dataserver", ours),
        _trial("DataLoader with v2", torchvision_v2),
        at_least=2.5,
    ),
]
