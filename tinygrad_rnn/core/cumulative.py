"""Running sums and products along an axis, and sums of exponentials in log space."""

import math

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from . import cumulative_primitives as cumulative_ops
from .functions import as_float, exp, log, where
from .graph import Primitive
from .numpy_protocols import implements
from .tensor import Axis, Tensor, TensorLike, as_tensor
from .torch_spellings import explain_torch_keywords


@implements(np.cumsum)
@explain_torch_keywords
def cumsum(x: TensorLike, axis: int | None = None) -> Tensor:
    """The running sum along an axis, in x's shape; without an axis, of x flattened."""
    return _accumulate_along(cumulative_ops.cumsum, as_tensor(x), axis)


@implements(np.cumprod)
@explain_torch_keywords
def cumprod(x: TensorLike, axis: int | None = None) -> Tensor:
    """The running product along an axis, in x's shape; without an axis, of x flattened."""
    return _accumulate_along(cumulative_ops.cumprod, as_tensor(x), axis)


@explain_torch_keywords
def logcumsumexp(x: TensorLike, axis: int | None = None) -> Tensor:
    """log(cumsum(eˣ)) without overflow, in x's shape; without an axis, of x flattened."""
    return _accumulate_along(cumulative_ops.logcumsumexp, as_float(x), axis)


@explain_torch_keywords
def logsumexp(x: TensorLike, axis: Axis = None, keepdims: bool = False) -> Tensor:
    """log(sum(eˣ)) over some axes, or over all, without overflow.

    An infinite result, as for a row that is all −∞, passes gradient 0.
    """
    values = as_float(x)
    if values.size == 0:
        return log(values.sum(axis, keepdims))
    largest = values.detach().max(axis, keepdims=True)
    is_infinite = abs(largest) == math.inf
    total = exp(where(is_infinite, 0, values) - where(is_infinite, 0, largest)).sum(axis, True)
    result = largest + log(total)
    return result if keepdims else result.squeeze(axis)


def _accumulate_along(op: Primitive, x: Tensor, axis: int | None) -> Tensor:
    """Apply a primitive that accumulates along axis 0 to any axis."""
    x, axis = (x.flatten(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    if x.size == 0:
        return x
    result: Tensor = cumulative_ops.accumulate(op, x.swapaxes(0, axis))
    return result.swapaxes(0, axis)
