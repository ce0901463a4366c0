"""The files that `check-gpu` makes for itself."""

import io
import os
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

MANY, FEW = 4096, 8  # photographs, for a card and for the emulated device
_DISTINCT = 64


def generated_photo(seed: int) -> bytes:
    """Detail at every scale, with about the size and sampling of ImageNet's photographs."""
    size = (500, 375) if seed % 3 else (375, 500)
    return _jpeg(seed, size, quality=95, subsampling=0 if seed % 4 else 2)


def write_photos(folder: Path, count: int) -> Path:
    (folder / "0").mkdir(parents=True)
    for number in range(count):
        path = folder / "0" / f"{number}.jpg"
        if number < _DISTINCT:
            path.write_bytes(generated_photo(number))
        else:
            os.link(path.with_name(f"{number % _DISTINCT}.jpg"), path)
    return folder


def write_odd_files(folder: Path) -> Path:
    """One small file for each path through the kernels, and for each way around them."""
    kinds: list[dict[str, Any]] = [
        *({"subsampling": sampling} for sampling in ("4:4:4", "4:2:2", "4:2:0")),
        {"mode": "L"},
        {"quality": 100, "optimize": True},
        {"quality": 5},
        {"restart_marker_blocks": 3},
        {"progressive": True},
        {"mode": "CMYK"},
        {"format": "PNG"},
    ]
    files = [_jpeg(n, (97 + 13 * n, 150 - 7 * n), **kind) for n, kind in enumerate(kinds)]
    files += [files[0][:-500], files[1][:-500] + files[1][-2:]]
    for number, file in enumerate(files):
        (label := folder / str(number % 2)).mkdir(parents=True, exist_ok=True)
        (label / f"{number:02d}.jpg").write_bytes(file)
    return folder


def _jpeg(
    seed: int, size: tuple[int, int], mode: str = "RGB", format: str = "JPEG", **settings: Any
) -> bytes:
    random, pixels = np.random.default_rng(seed), np.full((size[1], size[0], 3), 128.0)
    for cells, strength, channels in ((4, 90, 3), (16, 40, 3), (64, 25, 3), (256, 22, 1)):
        noise = random.integers(0, 256, (cells, cells, channels), np.uint8).squeeze()
        layer = np.asarray(Image.fromarray(noise).resize(size, Image.Resampling.BICUBIC))
        pixels += (np.atleast_3d(layer) / 128 - 1) * strength
    image, file = Image.fromarray(pixels.clip(0, 255).astype(np.uint8)), io.BytesIO()
    image.convert(mode).save(file, format, **settings)
    return file.getvalue()
