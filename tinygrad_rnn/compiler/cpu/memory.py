"""A pool of memory for compiled code. Reuse avoids the page faults of new memory."""

import math
import weakref

import numpy as np

from ...core.backend import Array, Shape
from ..integer_math import round_up
from .memory_layout import CACHE_LINE

MAX_POOLED_BYTES = 256 * 2**20
MAX_POOLED_BUFFERS = 16
_MIN_POOLED_ARRAY_BYTES = 4 * 2**20  # malloc reuses smaller blocks by itself


class AlignedBuffer:
    """At least `size` bytes from an aligned `address`."""

    def __init__(self, size: int) -> None:
        self.size, self.array = size, np.empty(size + CACHE_LINE, np.uint8)
        self.address = round_up(self.array.ctypes.data, CACHE_LINE)


_pool: dict[int, AlignedBuffer] = {}  # by id, oldest first; `pop` is atomic


def acquire_buffer(size: int) -> AlignedBuffer:
    """An uninitialized buffer of at least `size` bytes, for the caller's exclusive use."""
    for key, buffer in reversed(_pool.copy().items()):
        if size <= buffer.size <= 2 * size and _pool.pop(key, None) is buffer:
            return buffer
    return AlignedBuffer(size)


def release_buffer(buffer: AlignedBuffer) -> None:
    """Return a buffer to the pool. One that is never released is garbage collected."""
    _pool[id(buffer)] = buffer
    if len(_pool) == 1 and buffer.size <= MAX_POOLED_BYTES:
        return
    pooled_bytes = 0
    for count, (key, pooled) in enumerate(reversed(_pool.copy().items())):
        pooled_bytes += pooled.size
        if count >= MAX_POOLED_BUFFERS or pooled_bytes > MAX_POOLED_BYTES:
            _pool.pop(key, None)


def allocate_array(shape: Shape, dtype: np.dtype) -> Array:
    """Like `np.empty`. A large array's memory returns to the pool when its last view is freed."""
    count = math.prod(shape)
    if not _MIN_POOLED_ARRAY_BYTES <= count * dtype.itemsize <= MAX_POOLED_BYTES:
        return np.empty(shape, dtype)
    buffer = acquire_buffer(count * dtype.itemsize)
    offset = buffer.address - buffer.array.ctypes.data
    # The base of `owner` is no array, so NumPy makes `owner` itself the base of every view.
    owner = np.frombuffer(buffer.array.data, dtype, count, offset)
    weakref.finalize(owner, release_buffer, buffer).atexit = False
    return owner.reshape(shape)
