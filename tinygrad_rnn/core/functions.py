"""Functions of tensors. Each is a primitive, or a few of them put together."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from numpy.typing import DTypeLike

from . import primitives as ops
from .arrays import freeze_array, require_supported
from .backend import Array, convert_array, get_array_module, get_device
from .graph import Primitive
from .numpy_protocols import implements
from .tensor import Tensor, TensorLike, apply, as_tensor, unpack_shape, wrap_array
from .torch_spellings import ElementCount, explain_torch_keywords

_NUMBER_TYPES = (int, float, ElementCount)


def as_float(x: TensorLike) -> Tensor:
    """Integers and booleans as float32: NumPy would compute on the narrow ones in float16."""
    if not isinstance(x, Tensor):
        if type(x) in _NUMBER_TYPES:
            return Tensor.from_weak_array(convert_array(x, get_device(), np.float64))
        x = Tensor(x)
    return x if x.array.dtype.kind == "f" else x.to(dtype=np.float32)  # type: ignore[no-any-return]


def exp(x: TensorLike) -> Tensor:
    """eˣ, elementwise."""
    return apply(ops.exp, (as_float(x),), {})


def log(x: TensorLike) -> Tensor:
    """The natural logarithm, elementwise."""
    return apply(ops.log, (as_float(x),), {})


def expm1(x: TensorLike) -> Tensor:
    """eˣ − 1, elementwise, accurate near 0."""
    return apply(ops.expm1, (as_float(x),), {})


def log1p(x: TensorLike) -> Tensor:
    """log(1 + x), elementwise, accurate near 0."""
    return apply(ops.log1p, (as_float(x),), {})


def sin(x: TensorLike) -> Tensor:
    """The sine of radians, elementwise."""
    return apply(ops.sin, (as_float(x),), {})


def cos(x: TensorLike) -> Tensor:
    """The cosine of radians, elementwise."""
    return apply(ops.cos, (as_float(x),), {})


def sqrt(x: TensorLike) -> Tensor:
    """The square root, elementwise."""
    return apply(ops.sqrt, (as_float(x),), {})


def tanh(x: TensorLike) -> Tensor:
    """The hyperbolic tangent, elementwise: between −1 and 1."""
    return apply(ops.tanh, (as_float(x),), {})


def sigmoid(x: TensorLike) -> Tensor:
    """σ(x) = 1 / (1 + e⁻ˣ), elementwise: between 0 and 1."""
    return apply(ops.sigmoid, (as_float(x),), {})


def relu(x: TensorLike) -> Tensor:
    """max(x, 0), elementwise, with gradient 0 at 0."""
    return apply(ops.relu, (as_float(x),), {})


def softplus(x: TensorLike) -> Tensor:
    """log(1 + eˣ), elementwise, without overflow."""
    return apply(ops.softplus, (as_float(x),), {})


def log_sigmoid(x: TensorLike) -> Tensor:
    """log σ(x), elementwise, accurate where σ(x) underflows."""
    return -softplus(-as_float(x))


def silu(x: TensorLike) -> Tensor:
    """x σ(x), elementwise; also called swish."""
    values = as_float(x)
    return values * sigmoid(values)


def gelu(x: TensorLike) -> Tensor:
    """x Φ(x), elementwise, where Φ is the distribution function of the standard normal."""
    values = as_float(x)
    return values * apply(ops.normal_cdf, (values,), {})


def abs(x: TensorLike) -> Tensor:
    """The absolute value, elementwise, with gradient 0 at 0."""
    return apply(ops.absolute, (x,), {})


def sign(x: TensorLike) -> Tensor:
    """−1, 0 or 1, elementwise, with gradient 0."""
    values = as_tensor(x)
    return values if values.dtype == bool else apply(ops.sign, (values,), {})


def floor(x: TensorLike) -> Tensor:
    """The largest whole number that is at most x, elementwise, with gradient 0."""
    return _round_floats(ops.floor, x)


@implements(np.round)
def round(x: TensorLike) -> Tensor:
    """The nearest whole number, elementwise, with gradient 0. A tie goes to the even one."""
    return _round_floats(ops.rint, x)


def _round_floats(op: Primitive, x: TensorLike) -> Tensor:
    values = as_float(x) if type(x) is float else as_tensor(x)
    return apply(op, (values,), {}) if values.dtype.kind == "f" else values


@implements(np.clip)
def clip(x: TensorLike, min: TensorLike = None, max: TensorLike = None) -> Tensor:
    """x limited to [min, max], elementwise. At a bound, x's gradient is 0, as in `relu`."""
    result = as_float(x) if type(x) is float else as_tensor(x)
    if min is not None:
        result = _replace_by_bound(result <= min, min, result)
    return result if max is None else _replace_by_bound(result >= max, max, result)


def _replace_by_bound(is_outside: Tensor, bound: TensorLike, x: Tensor) -> Tensor:
    if type(bound) not in _NUMBER_TYPES or math.isnan(bound):  # NaN must reach the result
        is_outside = is_outside | apply(ops.not_equal, (bound, bound), {}).to(x.device)
    return where(is_outside, bound, x)


def maximum(a: TensorLike, b: TensorLike) -> Tensor:
    """The larger of two broadcast values, elementwise. A tie shares the gradient."""
    return apply(ops.maximum, (a, b), {})


def minimum(a: TensorLike, b: TensorLike) -> Tensor:
    """The smaller of two broadcast values, elementwise. A tie shares the gradient."""
    return apply(ops.minimum, (a, b), {})


def where(condition: TensorLike, a: TensorLike, b: TensorLike) -> Tensor:
    """`a` where the condition holds and `b` elsewhere, all three broadcast together.

    An element that is not selected gets gradient 0, even if it is NaN or infinite.
    """
    return apply(ops.where, (condition, a, b), {})


@explain_torch_keywords
def concat(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors along an axis that they have: (2, 3) and (2, 4) give (2, 7) on axis 1."""
    return apply(ops.concat, tuple(parts), {"axis": normalize_axis_index(axis, _get_rank(parts))})


@explain_torch_keywords
def stack(parts: Sequence[TensorLike], axis: int = 0) -> Tensor:
    """Join tensors of one shape along a new axis: n of (2, 3) give (n, 2, 3) on axis 0."""
    # A number goes in as a 0-d array, which takes the tensors' dtype; NumPy would make it float64.
    items = tuple([np.array(part) if type(part) in _NUMBER_TYPES else part for part in parts])
    return apply(ops.stack, items, {"axis": normalize_axis_index(axis, _get_rank(items) + 1)})


def _get_rank(parts: Sequence[TensorLike]) -> int:
    if len(parts) == 0:
        raise ValueError("there are no tensors to join")
    return parts[0].ndim if isinstance(parts[0], Tensor) else int(np.ndim(parts[0]))


@explain_torch_keywords
def split(x: TensorLike, sections: int | Sequence[int], axis: int = 0) -> list[Tensor]:
    """Split an axis into a number of equal parts, or at a list of indices, as NumPy does."""
    x = as_tensor(x)
    axis = normalize_axis_index(axis, x.ndim)
    size = x.shape[axis]
    if isinstance(sections, int | np.integer):
        if sections < 1 or size % sections:
            raise ValueError(f"split: axis {axis} of {x.shape} has no {sections} equal parts")
        sections = [i * size // sections for i in range(1, sections)]
    spans = itertools.pairwise([0, *sections, size])
    return [x[(slice(None),) * axis + (slice(*span),)] for span in spans]


def zeros(
    *shape: Any,
    requires_grad: bool = False,
    dtype: DTypeLike = np.float32,
    device: str | None = None,
) -> Tensor:
    """A tensor of zeros of the given shape."""
    xp = get_array_module(device or get_device())
    return _create_leaf(xp.zeros(unpack_shape(shape), dtype), requires_grad)


def ones(
    *shape: Any,
    requires_grad: bool = False,
    dtype: DTypeLike = np.float32,
    device: str | None = None,
) -> Tensor:
    """A tensor of ones of the given shape."""
    xp = get_array_module(device or get_device())
    return _create_leaf(xp.ones(unpack_shape(shape), dtype), requires_grad)


def _create_leaf(array: Array, requires_grad: bool) -> Tensor:
    """`Tensor(array)`, without copying an array that is new."""
    require_supported(array.dtype, requires_grad)
    tensor = wrap_array(freeze_array(array))
    tensor.requires_grad = requires_grad
    return tensor
