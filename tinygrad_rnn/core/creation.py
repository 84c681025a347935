"""Constant tensors. Without a `dtype`, their floats are weakly typed; see `promotion`."""

import numpy as np
from numpy.typing import DTypeLike

from . import primitives as ops
from .backend import Shape, convert_array, get_device
from .tensor import Tensor, TensorLike, apply, as_tensor, unpack_shape


def eye(
    n: int,
    m: int | None = None,
    *,
    requires_grad: bool = False,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """The identity matrix, (n, n), or (n, m) with ones on the main diagonal."""
    return _create_constant(np.eye(n, m), requires_grad, dtype, device)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    requires_grad: bool = False,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """start, start + step, … before `stop`, or from 0 before `start`. Integers give integers."""
    if step == 0:
        raise ValueError("arange: step must not be 0")
    low, high = (np.asarray(x).item() for x in ((0, start) if stop is None else (start, stop)))
    return _create_constant(np.arange(low, high, step), requires_grad, dtype, device)


def full(
    shape: int | Shape,
    fill_value: TensorLike,
    *,
    requires_grad: bool = False,
    dtype: DTypeLike | None = None,
    device: str | None = None,
) -> Tensor:
    """A tensor of the given shape, filled with a value. A tensor as the value gets a gradient."""
    shape = unpack_shape((shape,))
    if not isinstance(fill_value, Tensor):
        return _create_constant(np.full(shape, fill_value), requires_grad, dtype, device)
    result = apply(ops.broadcast_to, (fill_value.to(device, dtype),), {"shape": shape})
    return Tensor(result, True) if requires_grad and not result.requires_grad else result


def zeros_like(
    x: TensorLike, *, requires_grad: bool = False, dtype: DTypeLike | None = None
) -> Tensor:
    """Zeros in x's shape and dtype, on its device."""
    result = apply(ops.zeros_like, (as_tensor(x),), {}).to(dtype=dtype)
    return Tensor(result, True) if requires_grad else result


def ones_like(
    x: TensorLike, *, requires_grad: bool = False, dtype: DTypeLike | None = None
) -> Tensor:
    """Ones in x's shape and dtype, on its device."""
    zeros = zeros_like(x, dtype=dtype)
    result = ~zeros if zeros.dtype == bool else zeros + 1
    return Tensor(result, True) if requires_grad else result


def _create_constant(
    array: np.ndarray, requires_grad: bool, dtype: DTypeLike | None, device: str | None
) -> Tensor:
    if dtype is not None or array.dtype != np.float64:
        return Tensor(array, requires_grad, dtype, device)
    tensor = Tensor.from_weak_array(convert_array(array, device or get_device()))
    return Tensor(tensor, True) if requires_grad else tensor
