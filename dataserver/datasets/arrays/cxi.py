"""CXI, the HDF5 convention of coherent X-ray imaging: frames, and the position of each."""

from dataclasses import replace

import numpy as np

from dataserver.datasets.arrays.field_selection import FieldSelection, choose, field_names, selected
from dataserver.datasets.arrays.hdf5 import Hdf5Array, Hdf5File
from dataserver.datasets.arrays.stored import MemoryArray, StoredArray
from dataserver_client.errors import DatasetError
from dataserver_client.spec import DatasetSpec

_DETECTOR = "instrument_1/detector_1"
# The paths under /entry_1 at which each array is looked for, in order.
_PATHS = {
    "data": ("data_1/data", f"{_DETECTOR}/data", "image_1/data"),
    "position": (
        "sample_1/geometry_1/translation",
        "sample_1/geometry/translation",
        "data_1/translation",
        f"{_DETECTOR}/translation",
    ),
    "mask": (f"{_DETECTOR}/mask", "image_1/mask"),
    "probe": ("instrument_1/source_1/probe", "instrument_1/source_1/illumination"),
}


def is_cxi(file: Hdf5File) -> bool:
    return "entry_1" in file.root and ("cxi_version" in file.root or bool(_find(file, "data")))


def _find(file: Hdf5File, role: str) -> Hdf5Array | None:
    found = (file.plain_array(f"entry_1/{path}") for path in _PATHS[role])
    return next((array for array in found if array is not None), None)


def choose_cxi(file: Hdf5File, spec: DatasetSpec) -> FieldSelection:
    unwanted = {"data", "position"} - {*selected(spec).values()} if spec.select else set()
    known = {role: x for role in _PATHS if role not in unwanted and (x := _find(file, role))}
    wanted = [name for name in selected(spec).values() if name not in known]
    others = {
        name: array
        for name, array in file.arrays(wanted, strict=False).items()
        if name in wanted
        or not (
            isinstance(array, Hdf5Array) and any(array.array == x.array for x in known.values())
        )
    }
    roles: dict[str, StoredArray] = dict(known)
    if "data" not in unwanted:
        roles |= _frames_and_positions(file, known, spec.axis)
    fields = spec.select or tuple(role for role in ("data", "position") if role in roles)
    choice = choose(
        roles | others, replace(spec, select=fields, axis=spec.axis or 0), str(file.path)
    )
    # The mask is a constant, even if it happens to have as many rows as there are frames.
    served = [array for array, _ in choice.fields.values()]
    rest = {
        name: x
        for name, x in others.items()
        if x not in served and not x.flaw and not x.varies and len(x.shape) < 3
    }
    choice.constants = {name: rest[stored] for stored, name in field_names(rest).items()}
    choice.constants |= {
        x: roles[x] for x in ("mask", "probe") if x in roles and roles[x] not in served
    }
    return choice


def _frames_and_positions(
    file: Hdf5File, known: dict[str, Hdf5Array], axis: int | str | None
) -> dict[str, StoredArray]:
    """Return the frames and positions with one row a record, however they are stored."""
    if "data" not in known:
        raise DatasetError(
            f"{file.path} has no frames at /entry_1/data_1/data, as a CXI file would. "
            "Name its arrays with `select`"
        )
    frames: StoredArray = known["data"]
    if axis is not None or frames.flaw:
        return {}
    if len(frames.shape) == 2:  # a lone picture
        frames = MemoryArray(np.asarray(frames.load())[None], frames.stamps)
    positions: StoredArray | None = known.get("position")
    if positions is None or not frames.shape:
        return {"data": frames}
    count = frames.shape[0]
    if len(positions.shape) != 2 or positions.shape[0] != count:
        values = np.atleast_2d(positions.load())
        values = values.T if values.shape in ((2, count), (3, count)) else values
        if len(values) != count:
            raise DatasetError(
                f"{file.path} has {count:,} frames, but its translations are {positions.shape}. "
                'To serve the frames alone, set select = ["data"]'
            )
        positions = MemoryArray(values, positions.stamps)
    return {"data": frames, "position": positions}
