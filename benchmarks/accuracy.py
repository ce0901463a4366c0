"""Trains a small network with torchvision's steps and with ours, over several seeds.

`python -m benchmarks.accuracy [DATASET]` needs torch and torchvision. The dataset is anything that
a Loader reads as images and classes; by default digits are drawn in random colours.

The two sides draw other numbers, so only their means can agree. The loss on the augmented batches
shows how strong the augmentation is, and a third run without any shows that it matters. The exit
status is 1 if the two sides' means lie further apart than chance explains.
"""

import argparse
import itertools
import math
import statistics
import sys
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from torchvision import datasets
from torchvision.transforms import v2

import torch
from benchmarks.cpu_time import adopt_orphans, family_cpu_s
from dataserver_client import Loader
from dataserver_client import transforms as T

_SIDE, _BATCH = 28, 50
_TRAINING, _HELD_OUT = 2000, 4000
_MEAN, _STD = (0.5,) * 3, (0.25,) * 3
_SEEDS, _MOST_STANDARD_ERRORS = 8, 3.5  # chance exceeds this once in about 300 times


def _steps(library, to_floats=()):
    return [
        library.RandomResizedCrop(_SIDE, (0.6, 1.0)),
        library.RandAugment(),
        library.RandomApply([library.ColorJitter(0.4, 0.4, 0.4, 0.1)], 0.5),
        library.RandomGrayscale(0.1),
        library.RandomApply([library.GaussianBlur(3)], 0.2),
        *to_floats,
        library.Normalize(_MEAN, _STD),
        library.RandomErasing(0.25),
    ]


def _drawn_digits():
    random = np.random.default_rng(0)
    for number in range(_TRAINING + _HELD_OUT):
        dark, light = (tuple(random.integers(low, low + 110, 3)) for low in (0, 146))
        image = Image.new("RGB", (_SIDE, _SIDE), dark)
        font = ImageFont.load_default(int(random.integers(20, 28)))
        ImageDraw.Draw(image).text(random.uniform(12, 16, 2), str(number % 10), light, font, "mm")
        angle = random.uniform(-30, 30)
        yield image.rotate(angle, Image.Resampling.BILINEAR, fillcolor=dark), number % 10


def _records(path):
    settings = {"color": "rgb", "layout": "NHWC", "transforms": [T.Resize((_SIDE, _SIDE))]}
    with Loader(path, 1000, shuffle=True, fields=("image", "label"), **settings) as loader:
        for images, labels in loader:
            yield from zip(map(Image.fromarray, images.copy()), labels.tolist(), strict=True)


def _split(records, folder):
    """Writes the images to train on, and returns the others and their classes as tensors."""
    training = min(_TRAINING, len(records) // 2)
    classes = sorted({label for _, label in records[:training]})
    for number, (image, label) in enumerate(records[:training]):
        path = folder / f"{classes.index(label):05}" / f"{number}.png"
        path.parent.mkdir(exist_ok=True)
        image.save(path)
    held_out = [each for each in records[training:][:_HELD_OUT] if each[1] in classes]
    images = torch.stack([_plain()(image) for image, _ in held_out])
    return images, torch.tensor([classes.index(label) for _, label in held_out])


def _to_floats():
    return [v2.PILToTensor(), v2.ToDtype(torch.float32, scale=True)]


def _plain():
    return v2.Compose([*_to_floats(), v2.Normalize(_MEAN, _STD)])


def _torchvision(folder, seed):
    dataset = datasets.ImageFolder(folder, v2.Compose(_steps(v2, _to_floats())))
    return torch.utils.data.DataLoader(dataset, _BATCH, shuffle=True)


def _ours(folder, seed, steps=None):
    steps = steps or _steps(T)
    return Loader(folder, _BATCH, shuffle=True, seed=seed, transforms=steps, output="torch")


def _unaugmented(folder, seed):
    return _ours(folder, seed, [T.Normalize(_MEAN, _STD)])


def _network(classes):
    layers = []
    for before, after in ((3, 16), (16, 32), (32, 32)):
        convolution = torch.nn.Conv2d(before, after, 3, stride=2, padding=1, bias=False)
        layers += [convolution, torch.nn.BatchNorm2d(after), torch.nn.ReLU()]
    return torch.nn.Sequential(*layers, torch.nn.Flatten(), torch.nn.Linear(32 * 4 * 4, classes))


def _train(loader, network, epochs, held_out):
    optimizer = torch.optim.AdamW(network.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.01, epochs * len(loader))
    losses = []
    for _ in range(epochs):
        for images, labels in loader:
            loss = torch.nn.functional.cross_entropy(network(images), labels)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            schedule.step()
            losses.append(loss.item())
    with torch.no_grad():
        right = network.eval()(held_out[0]).argmax(1) == held_out[1]
    late = losses[len(losses) // 2 :]
    return {"accuracy in %": 100 * right.float().mean().item(), "late loss": statistics.mean(late)}


def _compare(results):
    """Prints each measure, and returns whether ours agrees with torchvision's in all."""
    agrees = True
    for measure in results["torchvision"][0]:
        print(f"\n{measure}: mean, standard deviation and range")
        values = {side: [run[measure] for run in runs] for side, runs in results.items()}
        for side, each in values.items():
            spread = f"{statistics.stdev(each):.3f}  {min(each):.3f} to {max(each):.3f}"
            print(f"  {side:<18}{statistics.mean(each):7.3f}  {spread}")
        ours, theirs = values["dataserver"], values["torchvision"]
        difference = statistics.mean(ours) - statistics.mean(theirs)
        error = math.sqrt((statistics.variance(ours) + statistics.variance(theirs)) / len(ours))
        print(f"  ours less theirs  {difference:+7.3f}, with a standard error of {error:.3f}")
        agrees &= abs(difference) <= _MOST_STANDARD_ERRORS * error
    return agrees


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("dataset", nargs="?", metavar="DATASET")
    parser.add_argument("--seeds", type=int, default=_SEEDS, metavar="N", help="8 by default")
    parser.add_argument("--epochs", type=int, default=8, metavar="N", help="8 by default")
    options = parser.parse_args()
    if options.seeds < 2 or options.epochs < 1:
        parser.error("a spread takes at least two seeds and one epoch")
    adopt_orphans()
    torch.set_num_threads(1)
    sides = {"torchvision": _torchvision, "dataserver": _ours, "no augmentation": _unaugmented}
    results = {side: [] for side in sides}
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        source = _records(options.dataset) if options.dataset else _drawn_digits()
        held_out = _split(list(itertools.islice(source, _TRAINING + _HELD_OUT)), folder)
        classes, training = (len(list(folder.glob(pattern))) for pattern in ("*", "*/*"))
        print(f"{classes} classes, {training} images to train on and {len(held_out[1])} held out")
        for seed in range(options.seeds):
            for side, make_loader in sides.items():
                torch.manual_seed(seed)
                network, loader = _network(classes), make_loader(folder, seed)
                results[side].append(_train(loader, network, options.epochs, held_out))
            latest = (f"{side} {runs[-1]['accuracy in %']:.2f}%" for side, runs in results.items())
            print(f"seed {seed}:", ", ".join(latest), flush=True)
    agrees = _compare(results)
    print(f"\n{family_cpu_s():.0f} s of CPU time")
    if options.seeds < _SEEDS:
        print(f"A verdict takes {_SEEDS} seeds.")
        return 0
    print("The two agree." if agrees else "The two DIFFER.")
    return int(not agrees)


if __name__ == "__main__":
    sys.exit(main())
