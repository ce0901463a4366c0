"""Turns a batch's arrays into JAX's, with no value changed."""

from typing import Any

import numpy as np

from dataserver_client.errors import UsageError


class JaxConverter:
    """The arrays go to JAX's default device, and never share memory with a slot."""

    def __init__(self) -> None:
        try:
            import jax
        except ImportError:
            raise UsageError('output="jax" needs JAX: `pip install jax`') from None
        self._jax = jax

    def __call__(self, value: Any, is_bfloat16: bool) -> Any:
        if not isinstance(value, np.ndarray) or value.dtype.kind not in "biufc":
            return value
        value = value.astype(value.dtype.newbyteorder("="), copy=False)
        if is_bfloat16:
            value = value.view(self._jax.numpy.bfloat16)
        elif value.dtype.char in "gG":
            raise UsageError(f'JAX has no {value.dtype}. Use output="numpy", and convert it')
        # JAX may keep using the memory that it is given until a later call. A copy frees the slot
        # at once.
        return self._jax.device_put(self._exact_copy(value))

    def _exact_copy(self, value: Any) -> Any:
        """Copy the array, and raise if JAX would silently change a value by narrowing it."""
        dtype = self._jax.dtypes.canonicalize_dtype(value.dtype)
        with np.errstate(over="ignore", under="ignore"):
            copy = _aligned(value.shape, dtype)
            np.copyto(copy, value, casting="unsafe")
        if dtype != value.dtype and not np.array_equal(copy, value, equal_nan=True):
            changed = value[(copy != value) & (value == value)].flat[0]
            raise UsageError(
                f"a batch holds the {value.dtype} value {changed}, which JAX would change by "
                f'making it {dtype}. Call jax.config.update("jax_enable_x64", True), or convert '
                'the field in a transform, or use output="numpy"'
            )
        return copy


def _aligned(shape: tuple[int, ...], dtype: Any) -> Any:
    """On the CPU, JAX copies once more unless the memory begins at a multiple of 64."""
    memory = np.empty(int(np.prod(shape)) * dtype.itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, memory, -memory.ctypes.data % 64)
