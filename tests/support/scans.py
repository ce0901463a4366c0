"""Makes scans, and checks a loader's batches against them."""

import h5py
import numpy as np

from support.arrays import assert_same, write_hdf5


def make_scan(records=120, side=24):
    random = np.random.default_rng(records)
    return {
        "data": random.integers(0, 1000, (records, side, side), np.int32),
        "position": random.random((records, 2), np.float32),
        "weight": random.random((records, 3)).astype(np.complex64),
    }


def write_cxi(path, scan, **options):
    arrays = {
        "cxi_version": 160,
        "entry_1/data_1/data": scan["data"],
        "entry_1/data_1/translation": scan["position"],
        "entry_1/instrument_1/detector_1/mask": np.eye(scan["data"].shape[1], dtype=np.uint32),
    }
    write_hdf5(path, {name: x for name, x in arrays.items() if np.ndim(x) < 3})
    with h5py.File(path, "a") as file:
        file.create_dataset("entry_1/data_1/data", data=scan["data"], **options)
    return path


def check_batch(batch, plan, scan, read=np.asarray):
    """Its rows must be those that its range names. Returns the range."""
    records = plan.order[batch.range.start : batch.range.stop]
    for name in set(batch._fields) - {"range"}:
        expected = records if name == "record" else scan[name][records]
        assert_same(read(getattr(batch, name)), expected)
    return batch.range


def check_epoch(loader, scan, read=np.asarray):
    """The ranges, in the order in which they came."""
    return [check_batch(batch, loader.plan, scan, read) for batch in loader]
