"""The recipes of rows/recipes.py as DALI's CPU pipelines. Each gives normalized floats, NCHW."""

import itertools

import numpy as np

from benchmarks.cpu_time import cpu_rate
from benchmarks.timing import BATCH, WORKERS

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_RATIOS = [3 / 4, 4 / 3]


def _measure(graph, batch_size, seconds):
    from nvidia.dali import pipeline_def

    settings = {"num_threads": WORKERS, "device_id": None, "prefetch_queue_depth": 4}
    pipeline = pipeline_def(graph, enable_conditionals=True, batch_size=batch_size, **settings)()
    pipeline.build()
    outputs = (pipeline.run()[:-1] for _ in itertools.count())  # the last is the labels
    return cpu_rate(([[np.asarray(x.as_tensor()) for x in views]] for views in outputs), seconds)


def _flipped_and_normalized(images):
    from nvidia.dali import fn

    mean, std = [255 * x for x in MEAN], [255 * x for x in STD]
    return fn.crop_mirror_normalize(images, mirror=fn.random.coin_flip(), mean=mean, std=std)


def rand_augment(seconds, folder):
    """It decodes only the crop, and erases before the floats are made, which costs less."""
    from nvidia.dali import fn, types
    from nvidia.dali.auto_aug import rand_augment as policy

    def graph():
        files, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=True)
        images = fn.decoders.image_random_crop(
            files, device="cpu", random_area=[0.08, 1.0], random_aspect_ratio=_RATIOS
        )
        images = fn.resize(images, size=[224, 224], interp_type=types.INTERP_CUBIC, antialias=True)
        images = policy.rand_augment(images, n=2, m=9, interp_type=types.INTERP_NN, fill_value=0)
        if fn.random.coin_flip(probability=0.25):
            corner = fn.random.uniform(range=[0, 0.4], shape=2)
            extent = fn.random.uniform(range=[0.15, 0.6], shape=2)
            images = fn.erase(images, anchor=corner, shape=extent, normalized=True)
        return _flipped_and_normalized(images), labels

    return _measure(graph, BATCH, seconds)


def _dino_view(images, size, scale, blur, solarize):
    """One matrix does the whole colour jitter, and DALI chooses the blur's width from sigma."""
    from nvidia.dali import fn, types

    view = fn.random_resized_crop(
        images,
        size=[size, size],
        random_area=list(scale),
        random_aspect_ratio=_RATIOS,
        interp_type=types.INTERP_CUBIC,
        antialias=True,
    )
    if fn.random.coin_flip(probability=0.8):
        view = fn.color_twist(
            view,
            brightness=fn.random.uniform(range=[0.6, 1.4]),
            contrast=fn.random.uniform(range=[0.6, 1.4]),
            saturation=fn.random.uniform(range=[0.8, 1.2]),
            hue=fn.random.uniform(range=[-36.0, 36.0]),
        )
    if fn.random.coin_flip(probability=0.2):
        view = fn.saturation(view, saturation=0.0)
    if fn.random.coin_flip(probability=blur):
        view = fn.gaussian_blur(view, sigma=fn.random.uniform(range=[0.1, 2.0]))
    if solarize and fn.random.coin_flip(probability=solarize):
        view = fn.lookup_table(
            view,
            keys=list(range(256)),
            values=[float(min(level, 255 - level)) for level in range(256)],
            dtype=types.UINT8,
        )
    return _flipped_and_normalized(view)


def dino(seconds, folder, views, batch_size):
    from nvidia.dali import fn

    def graph():
        files, labels = fn.readers.file(file_root=folder, shuffle_after_epoch=True)
        images = fn.decoders.image(files, device="cpu")
        return *[_dino_view(images, *view) for view in views], labels

    return _measure(graph, batch_size, seconds)
