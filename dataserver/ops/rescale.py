"""The ops that resize an image and keep its aspect ratio. Each picks the factor differently."""

from abc import abstractmethod

import numpy as np

from dataserver.ops.base import Draws, Path
from dataserver.ops.geometry import Filters, GeometricOp, Geometry, draw_filters
from dataserver_client import transforms as T
from dataserver_client.common.schema import Array, Indices

_TOO_LONG = 1 << 30  # Rendering refuses such a side, and no arithmetic overflows before that.


class _RescaleOp(GeometricOp):
    @abstractmethod
    def _sizes(self, draws: Draws, sizes: Indices) -> Array:
        """The new sizes, whose fractions will be dropped."""

    def sample_params(self, draws: Draws, sizes: Indices) -> tuple[Indices, Filters]:
        resized = self._sizes(draws, sizes).clip(1, _TOO_LONG).astype(np.int64)
        return resized, draw_filters(self.transform.interpolation, draws, used=0)

    def apply(self, params: tuple[Indices, Filters], geometry: Geometry) -> None:
        geometry.resize(*params, self.source, like_pillow=True)


class ShortestSizeOp(_RescaleOp, runs=T.RandomShortestSize):
    def _sizes(self, draws: Draws, sizes: Indices) -> Array:
        sides, longest = np.array(self.transform.min_size), self.transform.max_size
        shortest = sides[(draws.uniform(1) * len(sides)).astype(np.intp)]
        factors = shortest / sizes.min(axis=1, keepdims=True)
        if longest is not None:
            factors = np.minimum(factors, longest / sizes.max(axis=1, keepdims=True))
        return np.asarray(sizes * factors)


class ScaleJitterOp(_RescaleOp, runs=T.ScaleJitter):
    def _sizes(self, draws: Draws, sizes: Indices) -> Array:
        least, most = self.transform.scale_range
        scales = least + draws.uniform(1) * (most - least)
        fitting = (np.array(self.transform.target_size) / sizes).min(axis=1, keepdims=True)
        # torchvision multiplies in single precision, which decides sizes that are nearly whole.
        factors = fitting.astype(np.float32) * scales.astype(np.float32)
        return np.asarray(sizes.astype(np.float32) * factors)


class ResizeKeepRatioOp(_RescaleOp, runs=T.ResizeKeepRatio):
    def __init__(self, transform: T.ResizeKeepRatio, path: Path) -> None:
        super().__init__(transform, path)
        self.is_random = not isinstance(transform.interpolation, str)

    def _sizes(self, draws: Draws, sizes: Indices) -> Array:
        ratios, longest = sizes / np.array(self.transform.size[::-1]), self.transform.longest
        ratio = ratios.max(axis=1) * longest + ratios.min(axis=1) * (1 - longest)
        return np.asarray(np.rint(sizes / ratio[:, None]))
