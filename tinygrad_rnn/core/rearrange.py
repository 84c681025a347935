"""Functions that move or select elements, composed from indexing, `concat` and `where`."""

from collections.abc import Sequence

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from numpy.typing import ArrayLike

from .creation import full
from .functions import concat, split, where
from .numpy_protocols import implements
from .tensor import Axis, Tensor, TensorLike, as_tensor
from .torch_spellings import explain_torch_keywords


@implements(np.flip)
@explain_torch_keywords
def flip(x: TensorLike, axis: Axis = None) -> Tensor:
    """x with its elements in reverse order along some axes, or along all."""
    values = as_tensor(x)
    axes = range(values.ndim) if axis is None else normalize_axis_tuple(axis, values.ndim)
    return values[tuple(slice(None, None, -1 if i in axes else None) for i in range(values.ndim))]


@implements(np.roll)
@explain_torch_keywords
def roll(x: TensorLike, shift: int | Sequence[int], axis: Axis = None) -> Tensor:
    """x with its elements moved `shift` indices along each axis; the last wrap around."""
    result = as_tensor(x)
    if axis is None:
        return roll(result.flatten(), shift, 0).reshape(result.shape)
    axes = normalize_axis_tuple(axis, result.ndim, allow_duplicate=True)
    for distance, i in zip(*np.broadcast_arrays(_as_integers(shift, "shift"), axes), strict=True):
        if start := int(-distance % max(result.shape[i], 1)):
            result = concat(split(result, [start], i)[::-1], i)
    return result


@implements(np.pad)
def pad(x: TensorLike, pad_width: ArrayLike, *, constant_values: TensorLike = 0) -> Tensor:
    """x with a constant around it. `pad_width` has a pair (before, after) for each axis.

    As in NumPy, one pair or one number applies to every axis.
    """
    result, widths = as_tensor(x), _as_integers(pad_width, "pad_width")
    shapes = [(), (1,), (2,), *[(rows, n) for rows in (1, result.ndim) for n in (1, 2)]]
    if widths.shape not in shapes or (widths < 0).any():
        raise ValueError(
            f"pad: pad_width must be a pair (before, after) of sizes ≥ 0 for each of "
            f"{result.ndim} axes, as in ((0, 0), (1, 2)), not {pad_width!r}"
        )
    value = as_tensor(constant_values, result.dtype, result.device)
    values = full((result.ndim, 2), value) if value.ndim else None
    for axis, sizes in enumerate(np.broadcast_to(widths, (result.ndim, 2)).tolist()):
        parts = [result]
        for side, size in enumerate(sizes):
            shape = (*result.shape[:axis], size, *result.shape[axis + 1 :])
            if size:
                parts.insert(2 * side, full(shape, value if values is None else values[axis, side]))
        result = concat(parts, axis) if any(sizes) else result
    return result


@implements(np.tril)
@explain_torch_keywords
def tril(x: TensorLike, k: int = 0) -> Tensor:
    """x, (..., rows, columns), with zeros above diagonal k. Diagonal 0 is the main one."""
    values = as_tensor(x)
    return where(_get_diagonal_indices(values) <= k, values, values.dtype.type(0))


@implements(np.triu)
@explain_torch_keywords
def triu(x: TensorLike, k: int = 0) -> Tensor:
    """x, (..., rows, columns), with zeros below diagonal k. Diagonal 0 is the main one."""
    values = as_tensor(x)
    return where(_get_diagonal_indices(values) >= k, values, values.dtype.type(0))


@implements(np.take_along_axis)
@explain_torch_keywords
def take_along_axis(x: TensorLike, indices: TensorLike, axis: int | None = -1) -> Tensor:
    """x's elements at `indices` along an axis: (B, n) and indices (B, k) give (B, k) on axis 1."""
    values = as_tensor(x).flatten() if axis is None else as_tensor(x)
    axis, selected = normalize_axis_index(axis or 0, values.ndim), _as_integers(indices, "indices")
    if selected.ndim != values.ndim:
        raise ValueError(
            f"take_along_axis: x of shape {values.shape} and indices of shape {selected.shape} "
            "must have the same number of axes"
        )
    grids = np.indices(values.shape, sparse=True)
    return values[(*grids[:axis], selected, *grids[axis + 1 :])]


def _get_diagonal_indices(x: Tensor) -> np.ndarray:
    """For each element of a matrix, column − row."""
    if x.ndim == 0:
        raise ValueError("tril and triu need a matrix, (..., rows, columns), not shape ()")
    return np.arange(x.shape[-1]) - np.arange(x.shape[-min(2, x.ndim)])[:, None]


def _as_integers(data: TensorLike, name: str) -> np.ndarray:
    array = as_tensor(data, device="cpu").numpy()
    if array.dtype.kind != "i" and array.size:
        raise TypeError(f"{name} must be integers, but has dtype {array.dtype}")
    return array.astype(np.intp)
