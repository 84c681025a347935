"""The primitives: each one's forward, then one VJP for each input.

`cumulative_primitives` has four more. A derivative exists only as a primitive's VJP.

In a VJP, `g` is the gradient of the loss with respect to the result `out`. VJPs ignore
broadcasting: the reverse pass sums each gradient back to its input's shape.
"""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .backend import Array, Shape, convert_array, get_array_device, get_array_module
from .graph import Elementwise, Operand, Primitive, SparseGradient, Value, Variadic
from .normal_distribution import compute_normal_cdf

# Infinities and NaN are ordinary results here: `where` may be about to discard them.
ignore_float_errors = np.errstate(all="ignore")

# Arithmetic

add = Elementwise("add", np.add, lambda g, out, a, b: g, lambda g, out, a, b: g)
subtract = Elementwise("subtract", np.subtract, lambda g, out, a, b: g, lambda g, out, a, b: -g)
negative = Elementwise("negative", np.negative, lambda g, out, x: -g)
multiply = Elementwise(
    "multiply", np.multiply, lambda g, out, a, b: g * b, lambda g, out, a, b: g * a
)
divide = Elementwise(
    "divide",
    ignore_float_errors(np.divide),
    lambda g, out, a, b: g / b,
    lambda g, out, a, b: -(g / b) * out,
)


def _decrement_power(x: Operand, n: Operand) -> Operand:
    """xⁿ⁻¹, except where that would turn the derivative of x⁰ at 0 into 0 · ∞."""
    if type(n) in (int, float):
        return x if n == 2 else x ** (n - 1 if n else 0)
    return x ** where((n == 0) & (x == 0), n, n - 1)


power = Elementwise(
    "power",
    ignore_float_errors(lambda x, n: x**n),
    lambda g, out, x, n: g * (n * _decrement_power(x, n)),
    lambda g, out, x, n: g * out * log(x + (x == 0)),  # 0ⁿ is constant in n
)

# Functions of one value

exp = Elementwise("exp", ignore_float_errors(np.exp), lambda g, out, x: g * out)
log: Primitive = Elementwise("log", ignore_float_errors(np.log), lambda g, out, x: g / x)
sqrt = Elementwise("sqrt", ignore_float_errors(np.sqrt), lambda g, out, x: g / (2 * out))
tanh = Elementwise("tanh", np.tanh, lambda g, out, x: g * (1 - out * out))
sigmoid = Elementwise(
    "sigmoid",
    ignore_float_errors(lambda x: np.reciprocal(1 + np.exp(-x))),
    lambda g, out, x: g * out * (1 - out),
)
softplus = Elementwise(
    "softplus",
    lambda x: np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x))),
    lambda g, out, x: g * sigmoid(x),
)
relu = Elementwise("relu", lambda x: np.maximum(x, 0), lambda g, out, x: g * (out > 0), masks=True)
absolute = Elementwise("abs", np.abs, lambda g, out, x: g * (x > 0) - g * (x < 0))
expm1 = Elementwise("expm1", ignore_float_errors(np.expm1), lambda g, out, x: g * exp(x))
log1p = Elementwise("log1p", ignore_float_errors(np.log1p), lambda g, out, x: g / (1 + x))
sin: Primitive = Elementwise("sin", ignore_float_errors(np.sin), lambda g, out, x: g * cos(x))
cos: Primitive = Elementwise("cos", ignore_float_errors(np.cos), lambda g, out, x: -g * sin(x))
normal_cdf = Elementwise(
    "normal_cdf",
    ignore_float_errors(lambda x: compute_normal_cdf(x, np.exp, _where)),
    lambda g, out, x: g * exp(-0.5 * x * x) / math.sqrt(2 * math.pi),
)

# Step functions, whose gradient is 0

zeros_like = Elementwise("zeros_like", np.zeros_like)
sign = Elementwise("sign", np.sign, lambda g, out, x: zeros_like(g))
floor = Elementwise("floor", np.floor, *sign.vjps)
rint = Elementwise("round", np.rint, *sign.vjps)

# Comparisons, which have no gradient

less = Elementwise("less", np.less)
less_equal = Elementwise("less_equal", np.less_equal)
equal = Elementwise("equal", np.equal)
not_equal = Elementwise("not_equal", np.not_equal)
logical_and = Elementwise("logical_and", np.logical_and)
logical_or = Elementwise("logical_or", np.logical_or)
detach = Elementwise("detach", lambda x: x)

# Selections


def _where(condition: Array, a: Array, b: Array) -> Array:
    if isinstance(condition, (int, float)):  # CuPy takes only an array
        condition = convert_array(condition, get_array_device(a if hasattr(a, "shape") else b))
    return np.where(condition, a, b)


where: Primitive = Elementwise(
    "where",
    _where,
    None,
    lambda g, out, condition, a, b: where(condition, g, 0),
    lambda g, out, condition, a, b: where(condition, 0, g),
    masks=True,
)
maximum = Elementwise(
    "maximum",
    np.maximum,
    lambda g, out, a, b: where(a == b, g * 0.5, g * (a > b)),  # a tie splits the gradient
    lambda g, out, a, b: where(a == b, g * 0.5, g * (b > a)),
    masks=True,
)
# Selecting the smaller of a and b is selecting the larger with the two exchanged.
minimum = Elementwise("minimum", np.minimum, *maximum.vjps[::-1], masks=True)

# `x`, with 0 in place of each NaN whose element of `cause` is 0. See `walk.mask_input_grads`.
mask_nan: Primitive = Elementwise(
    "mask_nan",
    lambda cause, x: np.where((cause == 0) & (x != x), 0, x),
    None,
    lambda g, out, cause, x: where(out == x, g, 0),
    masks=True,
)

# The product of matrices, or of stacks of them


def flatten_batch_axes(x: Operand) -> Operand:
    """A stack of matrices, (..., rows, columns), as one matrix of all their rows."""
    return x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


matmul: Primitive = Primitive(
    "matmul",
    np.matmul,
    lambda g, out, a, b: matmul(g, b.swapaxes(-1, -2)),
    lambda g, out, a, b: (
        matmul(flatten_batch_axes(a).T, flatten_batch_axes(g))
        if b.ndim == 2
        else matmul(a.swapaxes(-1, -2), g)
    ),
)

# Reductions, over a tuple of axes

type _Function = Callable[[Operand], Operand]


def _sum(x: Array, axis: Shape, keepdims: bool) -> Array:
    if x.dtype != np.float32:
        return x.sum(axis, keepdims=keepdims)
    # Along most axes NumPy adds in order, which in float32 is 1% off after a million terms.
    return x.sum(axis, dtype=np.float64, keepdims=keepdims).astype(np.float32)


def _expand(reduced: Operand, x: Operand, axis: Shape) -> Operand:
    """Repeat a reduced value along the axes of `x` that were reduced."""
    if 0 < len(reduced.shape) < len(x.shape):
        reduced = reduced.reshape([1 if i in axis else size for i, size in enumerate(x.shape)])
    return broadcast_to(reduced, shape=x.shape)


def distribute_to_extrema(
    g: Operand, out: Operand, x: Operand, expand: _Function, count: _Function
) -> Operand:
    """The VJP of a maximum or a minimum: equal shares of `g` for the elements that equal `out`."""
    is_selected = convert(x == expand(out), dtype=x.dtype)
    return expand(g) * is_selected / count(is_selected)


def _extremum_vjp(g: Operand, out: Operand, x: Operand, axis: Shape, keepdims: bool) -> Operand:
    return distribute_to_extrema(
        g, out, x, lambda y: _expand(y, x, axis), lambda y: y.sum(axis=axis, keepdims=True)
    )


reduce_sum = Primitive("sum", _sum, lambda g, out, x, axis, keepdims: _expand(g, x, axis))
reduce_max = Primitive(
    "max", lambda x, axis, keepdims: x.max(axis, keepdims=keepdims), _extremum_vjp, masks=True
)
reduce_min = Primitive(
    "min", lambda x, axis, keepdims: x.min(axis, keepdims=keepdims), _extremum_vjp, masks=True
)
argmax = Primitive("argmax", lambda x, axis, keepdims: x.argmax(axis, keepdims=keepdims))

# Moving elements: each VJP moves the gradient back to where its element came from


def _get_device(x: Operand) -> str:
    return get_array_device(x.array if isinstance(x, Value) else x)


convert: Primitive = Primitive(
    "convert",
    lambda x, dtype, device=None: convert_array(x, device or get_array_device(x), dtype),
    lambda g, out, x, dtype, device=None: convert(
        g, dtype=x.dtype, device=device and _get_device(x)
    ),
)
reshape = Primitive(
    "reshape", lambda x, shape: x.reshape(shape), lambda g, out, x, shape: g.reshape(x.shape)
)
transpose = Primitive(
    "transpose",
    lambda x, axes: x.transpose(axes),
    lambda g, out, x, axes: g.transpose(tuple(axes.index(i) for i in range(len(axes)))),
)
broadcast_to = Primitive(
    "broadcast_to", lambda x, shape: np.broadcast_to(x, shape), lambda g, out, x, shape: g
)
getitem = Primitive(
    "getitem",
    lambda x, index: x[index],
    lambda g, out, x, index: SparseGradient(index, g),
    masks=True,
)


def _scatter(*parts: Array, indices: Sequence[tuple[Any, ...]], shape: Shape) -> Array:
    """Zeros of `shape`, with each part added at its index."""
    xp, dtype = get_array_module(get_array_device(parts[0])), parts[0].dtype
    can_repeat = [any(isinstance(i, xp.ndarray) and i.dtype != bool for i in x) for x in indices]
    total = xp.zeros(shape, np.float64 if any(can_repeat) else dtype)  # as in `_sum`
    for index, part, is_repeating in zip(indices, parts, can_repeat, strict=True):
        if is_repeating:  # `+=` would count a repeated index once
            xp.add.at(total, index, part.astype(total.dtype))
        else:
            total[index] += part
    return total.astype(dtype, copy=False)


def _concat_vjp(g: Operand, out: Operand, *parts: Operand, axis: int) -> list[Operand]:
    edges = itertools.accumulate((part.shape[axis] for part in parts), initial=0)
    return [g[(slice(None),) * axis + (slice(*span),)] for span in itertools.pairwise(edges)]


scatter = Variadic(
    "scatter",
    _scatter,
    lambda g, out, *parts, indices, shape: [getitem(g, index=index) for index in indices],
)
concat = Variadic("concat", lambda *parts, axis: np.concatenate(parts, axis), _concat_vjp)
stack = Variadic(
    "stack",
    lambda *parts, axis: np.stack(parts, axis),
    lambda g, out, *parts, axis: [g[(slice(None),) * axis + (i,)] for i in range(len(parts))],
)
