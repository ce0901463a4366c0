"""Applies a Python dataset's `kinds` to its samples."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dataserver.ops.clips import split_clips, stacked_frames
from dataserver.ops.column_names import spellings_of, title_of
from dataserver.ops.coordinates import as_coordinates, is_typed, like
from dataserver.ops.images import put_values
from dataserver.ops.pairs import prepare_images
from dataserver.ops.rows import RowBatch
from dataserver.usercode.call import blaming_record
from dataserver.usercode.columns import Links, is_pil, leaves
from dataserver_client.common.schema import COORDINATE_ROLES
from dataserver_client.errors import UsageError, unknown_name
from dataserver_client.usercode.nesting import LeafPath, name_of

_PICTURES = ("image", "mask", "class_mask")


def put_declared(rows: RowBatch, samples: Sequence[Any], kinds: Mapping[str, str]) -> None:
    """Add a column for each leaf of the samples, of the kind that `kinds` gives it."""
    rows.roles = kinds

    def is_one_value(links: Links) -> bool:
        return rows.role_of(name_of(LeafPath(links))) in (*COORDINATE_ROLES, "video")

    found = leaves(samples, is_leaf=is_one_value)
    put_values(rows, [(links, _converted(rows, links, values)) for links, values in found], {})
    known = dict.fromkeys(key for name in rows.columns for key in reversed(spellings_of(name)))
    for key in kinds:
        if key not in known:
            raise UsageError(f"in kinds: {unknown_name('field', key, known)}")
    split_clips(rows)
    if any(rows.role_of(name) in _PICTURES for name in rows.named("array")):
        prepare_images(rows, "`kinds`")
    for name in rows.named("array"):
        if (kind := rows.role_of(name)) in _PICTURES:
            raise UsageError(
                f"{title_of(name)} cannot be of kind {kind!r}, which needs a PIL image, or an "
                "array or tensor of two or three axes"
            )


def _converted(rows: RowBatch, links: Links, values: Sequence[Any]) -> Sequence[Any]:
    name = name_of(LeafPath(links))
    role = rows.role_of(name)
    if role in COORDINATE_ROLES and not is_typed(values[0]):
        title = title_of(name)
        return [like(as_coordinates(value, role, title), value) for value in values]
    if role == "video":
        with blaming_record():
            return list(map(stacked_frames, values))
    if role == "array":
        with blaming_record():  # Pillow decodes a file only now.
            return [np.asarray(value) if is_pil(value) else value for value in values]
    return values
