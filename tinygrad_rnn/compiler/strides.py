"""An array's memory layout, and whether several of its axes can be iterated as one."""

import itertools
from typing import Any

import numpy as np

from ..core.backend import Shape

type ArrayLayout = tuple[Shape, Shape, np.dtype[Any]]  # an array's shape, strides and dtype


def broadcast_strides(layout: ArrayLayout, shape: Shape) -> Shape:
    """The array's strides once it is broadcast to `shape`."""
    array_shape, strides, _ = layout
    kept = [0 if size == 1 else stride for size, stride in zip(array_shape, strides, strict=True)]
    return (*[0] * (len(shape) - len(array_shape)), *kept)


def merge_strides(sizes: Shape, strides: Shape) -> int | None:
    """The stride of some axes taken as one, if they have one."""
    axes = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    if any(outer != size * stride for (_, outer), (size, stride) in itertools.pairwise(axes)):
        return None
    return axes[-1][1] if axes else 0
