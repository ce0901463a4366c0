"""The ops that pad an image, or fit it into a frame."""

from typing import Any

import numpy as np

from dataserver.ops.base import Draws, Path
from dataserver.ops.geometry import GeometricOp, Geometry
from dataserver_client import transforms as T
from dataserver_client.common.schema import Indices
from dataserver_client.errors import BadRecordError


class PadOp(GeometricOp, runs=T.Pad):
    is_random = False

    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self._margins = np.array(transform.padding).reshape(2, 2)  # before, and after
        self.padding = self.make_padding() if self._margins.max() > 0 else None

    def apply(self, params: None, geometry: Geometry) -> None:
        margins = self._margins
        if self.padding and self.padding.mode != "constant" and margins.min() < 0:
            # Negative margins are cropped first, so that the padding cannot repeat those pixels.
            geometry.crop(*self._window(geometry.sizes, np.minimum(margins, 0)))
            margins = np.maximum(margins, 0)
        geometry.crop(*self._window(geometry.sizes, margins), self.padding)

    def _window(self, sizes: Indices, margins: Indices) -> tuple[Indices, Indices]:
        padded = sizes + margins.sum(axis=0)
        if padded.min() < 1:
            width, height = sizes[padded.min(axis=1).argmin()]
            raise BadRecordError(
                f"Pad's padding {self.transform.padding} leaves nothing of an image of "
                f"{width}x{height} (width x height). Resize it first, or cut off less"
            )
        return -margins[0], padded


class LetterboxOp(GeometricOp, runs=T.Letterbox):
    is_random = False

    def __init__(self, transform: Any, path: Path) -> None:
        super().__init__(transform, path)
        self._frame, self.padding = np.array(transform.size[::-1]), self.make_padding()

    def sample_params(self, draws: Draws, sizes: Indices) -> Indices:
        factors = (self._frame / sizes).min(axis=1, keepdims=True)
        factors = factors if self.transform.scale_up else np.minimum(factors, 1)
        fitted: Indices = np.maximum(np.rint(sizes * factors).astype(np.int64), 1)
        return fitted

    def apply(self, sizes: Indices, geometry: Geometry) -> None:
        geometry.resize(sizes, self.transform.interpolation, self.source, like_pillow=True)
        before = (self._frame - sizes) // 2 * self.transform.center
        geometry.crop(-before, self._frame, self.padding)
