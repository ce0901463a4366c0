"""A small far-field ptychographic reconstruction, fed by clustered batches.

    python examples/ptychography.py siemens-star-small.npz.bz2

The file is tike's tests/data/siemens-star-small.npz.bz2, or any with `data` (intensities, zero
frequency at the corners), `scan` (in pixels) and a first `probe`. It runs on CuPy if there is a
GPU, and otherwise on NumPy.
"""

import argparse
from typing import Any

import numpy as np

from dataserver_client import Clustered, Loader


def array_library() -> Any:
    try:
        import cupy

        return cupy if cupy.cuda.runtime.getDeviceCount() else np
    except (ImportError, RuntimeError):
        return np


class Solver:
    """Minibatch rPIE: the object and the probe move towards the measured amplitudes."""

    def __init__(self, xp: Any, scan: Any, probe: Any, photons: float) -> None:
        self.xp = xp
        self.origin = scan.min(axis=0)
        height, width = (int(side) for side in xp.rint(scan.max(axis=0) - self.origin))
        rows, columns = probe.shape
        self.object = xp.ones((height + rows, width + columns), "complex64")
        self.window = xp.arange(rows)[:, None] * self.object.shape[1] + xp.arange(columns)
        self.probe = probe * xp.sqrt(photons / (abs(probe) ** 2).sum())

    def update(self, frames: Any, scan: Any) -> Any:
        """Returns each frame's squared error before the update."""
        xp, flat = self.xp, self.object.reshape(-1)
        corners = xp.rint(scan - self.origin).astype("int64")
        pixels = (corners[:, 0] * self.object.shape[1] + corners[:, 1])[:, None, None] + self.window
        patches = flat[pixels]
        far = xp.fft.fft2(self.probe * patches, norm="ortho")
        amplitude = abs(far)
        residual = xp.sqrt(frames) - amplitude
        change = xp.fft.ifft2(far * (residual / (amplitude + 1e-6)), norm="ortho")

        def spread(values: Any) -> Any:
            weights = xp.broadcast_to(values, pixels.shape).ravel()
            return xp.bincount(pixels.ravel(), weights, flat.size)

        pull, light = self.probe.conj() * change, spread(abs(self.probe) ** 2)
        flat += (spread(pull.real) + 1j * spread(pull.imag)) / (0.8 * light + 0.2 * light.max())
        self.probe += (patches.conj() * change).sum(axis=0) / (abs(patches) ** 2).sum(axis=0).max()
        return (residual**2).sum(axis=(1, 2))


def reconstruct(path: str, epochs: int, count: int, xp: Any) -> tuple[Any, Any, list[float]]:
    """The object, each frame's last error in the file's order, and each epoch's relative error."""
    with Loader(
        path,
        batches=Clustered(by="scan", count=count, method="spread"),
        fields=("data", "scan", "range"),
        shuffle=True,
        resident=True,
        device=None if xp is np else "cuda",
        world_size=1,
    ) as loader:
        batches = list(loader)  # views of the resident stripe, so this copies nothing
        scan = xp.concatenate([batch.scan for batch in batches])
        photons = sum(float(batch.data.sum()) for batch in batches)
        probe = xp.asarray(loader.constants["probe"].squeeze())
        solver = Solver(xp, scan, probe, photons / len(scan))
        errors, history = xp.zeros(len(scan)), []  # the solver's own array, in plan order
        for epoch in range(epochs):
            for frames, positions, rows in loader:
                if rows:
                    errors[rows.start : rows.stop] = solver.update(frames, positions)
            history.append(float(errors.sum()) / photons)
            print(f"epoch {epoch}: error {history[-1]:.4f}")
        by_record = xp.empty_like(errors)
        by_record[xp.asarray(loader.plan.order)] = errors
    return solver.object, by_record, history


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("path")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--count", type=int, default=8, help="batches in an epoch")
    parser.add_argument("--out", help="an .npy file for the object")
    options = parser.parse_args()
    xp = array_library()
    found, by_record, _ = reconstruct(options.path, options.epochs, options.count, xp)
    print(f"On {xp.__name__}; frame {int(by_record.argmax())} fits worst.")
    if options.out:
        xp.save(options.out, found)


if __name__ == "__main__":
    main()
