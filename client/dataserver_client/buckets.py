"""Describes batches of records that are alike in shape or in length."""

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

from dataserver_client.common.checks import check_int
from dataserver_client.common.schema import Array
from dataserver_client.errors import UsageError
from dataserver_client.protocol.messages import MAX_ROWS


class Buckets(ABC):
    """The base of both kinds of buckets. `by` is None, a field's name, or one size per record."""

    _measures: ClassVar[Literal["aspect", "length"]]
    batch_size: int | None
    by: Any

    @abstractmethod
    def _settings(self) -> dict[str, Any]:
        """What decides the buckets besides the sizes, as plain data for a saved state."""

    def _check(self) -> None:
        if self.batch_size is not None:
            rows = check_int("batch_size", self.batch_size, 1, MAX_ROWS)
            object.__setattr__(self, "batch_size", rows)
        if isinstance(self.by, numbers.Integral) and not isinstance(self.by, bool):
            object.__setattr__(self, "by", str(self.by))  # It names a member of a tuple.
        elif self.by is not None and not isinstance(self.by, str):
            object.__setattr__(self, "by", self._sizes(self.by))

    def _sizes(self, given: Any) -> Array:
        """Copy the sizes into an array that has one number for each record."""
        try:
            sizes = np.array(given, np.float64)
        except (TypeError, ValueError):
            sizes = np.empty(())
        is_aspect = self._measures == "aspect"
        if sizes.ndim != 1 and not (is_aspect and sizes.shape[1:] == (2,)):
            each = "width / height or (height, width)" if is_aspect else "length"
            raise UsageError(
                f"by must be a field's name, or an array of each record's {each}, not {given!r:.60}"
            )
        usable = np.isfinite(sizes) & (sizes > 0 if is_aspect else sizes >= 0)
        for record in np.argwhere(~usable)[:1, 0]:
            raise UsageError(
                f"by gives record {record} the size {sizes[record].tolist()}. A size must be "
                f"finite and {'above 0' if is_aspect else 'not negative'}"
            )
        return sizes if sizes.ndim == 1 else sizes[:, 1] / sizes[:, 0]


@dataclass(frozen=True, eq=False)
class AspectBuckets(Buckets):
    """Puts images of about one aspect ratio in each batch. Pass it as `Loader(batches=...)`.

    `boundaries` are the ratios of width to height at which the next bucket begins. The ratios come
    from the images' headers, unless `by` is a field's name or an array that gives them.
    """

    _measures = "aspect"

    batch_size: int | None = None  # None means the Loader's.
    boundaries: Sequence[float] = (0.5, 0.63, 0.79, 1.0, 1.26, 1.59, 2.0)
    by: Any = None

    def __post_init__(self) -> None:
        self._check()
        try:
            ratios = tuple(sorted({float(ratio) for ratio in self.boundaries}))
        except (TypeError, ValueError):
            ratios = ()
        if not ratios or not all(0 < ratio < math.inf for ratio in ratios):
            raise UsageError(
                "boundaries must be ratios of width to height, such as (0.75, 1, 1.33), not "
                f"{self.boundaries!r}"
            )
        object.__setattr__(self, "boundaries", ratios)

    def _settings(self) -> dict[str, Any]:
        return {"batches": "AspectBuckets", "boundaries": list(self.boundaries)}


@dataclass(frozen=True, eq=False)
class LengthBuckets(Buckets):
    """Puts records of about one length in each batch. Pass it as `Loader(batches=...)`.

    A batch's number of rows times its longest row is at most `max_tokens`. `by` names the field
    whose length counts, or a field that holds that length. `batch_size`, here or in the Loader,
    also limits the rows.
    """

    _measures = "length"

    max_tokens: int
    by: Any = None
    batch_size: int | None = None

    def __post_init__(self) -> None:
        self._check()
        object.__setattr__(self, "max_tokens", check_int("max_tokens", self.max_tokens, 1, 1 << 52))

    def _settings(self) -> dict[str, Any]:
        return {"batches": "LengthBuckets", "max_tokens": self.max_tokens}
