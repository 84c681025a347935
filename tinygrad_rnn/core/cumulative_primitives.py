"""The primitives that accumulate along axis 0. Each is a recurrence, and so is its gradient."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from . import primitives as ops
from .backend import Array
from .graph import Operand, Primitive

type Elements = Sequence[Array]  # arrays of one length; index t of each makes up element t


def _scan_prefixes(combine: Callable[[Elements, Elements], Elements], xs: Elements) -> Elements:
    """x₀, combine(x₀, x₁), … for an associative `combine(earlier, later)`: a parallel prefix scan.

    Combining adjacent elements halves the length, so the work is linear, in log n rounds.
    """
    results = [x.copy() for x in xs]
    if len(xs[0]) > 1:
        odd = _scan_prefixes(combine, combine([x[:-1:2] for x in xs], [x[1::2] for x in xs]))
        even = combine([x[: (len(xs[0]) - 1) // 2] for x in odd], [x[2::2] for x in xs])
        for result, odd_part, even_part in zip(results, odd, even, strict=True):
            result[1::2], result[2::2] = odd_part, even_part
    return results


def _scale(g: Operand, factor: Operand) -> Operand:
    return ops.mask_nan(g, g * factor)  # 0 stays 0, even if the factor is infinite


def _compose_affine(first: Elements, second: Elements) -> Elements:
    """The map s → a s + b that applies one such (a, b) and then another."""
    return first[0] * second[0], _scale(first[1], second[0]) + second[1]


def _delay(x: Operand, initial: float) -> Operand:
    """xₜ₋₁ for each t."""
    return ops.concat(ops.zeros_like(x[:1]) + initial, x[:-1], axis=0)


def _backpropagate(g: Operand, a: Operand) -> Operand:
    """The total gradient of each state sₜ, if ∂sₜ/∂sₜ₋₁ = aₜ: backpropagation through time."""
    return linear_recurrence(_delay(a[::-1], 0), g[::-1])[::-1]


def _logcumsumexp_vjp(g: Operand, out: Operand, x: Operand) -> Operand:
    def compute_weight(term: Operand) -> Operand:
        return ops.where(abs(out) == math.inf, 0, ops.exp(term - out))

    return _backpropagate(g, compute_weight(_delay(out, -math.inf))) * compute_weight(x)


# sₜ = aₜ sₜ₋₁ + bₜ, from s₀ = b₀
linear_recurrence: Primitive = Primitive(
    "linear_recurrence",
    ops.ignore_float_errors(lambda a, b: _scan_prefixes(_compose_affine, (a, b))[1]),
    lambda g, out, a, b: _scale(_backpropagate(g, a), _delay(out, 0)),
    lambda g, out, a, b: _backpropagate(g, a),
)
cumsum: Primitive = Primitive(
    "cumsum",
    ops.ignore_float_errors(lambda x: x.cumsum(0)),
    lambda g, out, x: cumsum(g[::-1])[::-1],
)
cumprod = Primitive(
    "cumprod",
    ops.ignore_float_errors(lambda x: x.cumprod(0)),
    lambda g, out, x: _scale(_backpropagate(g, x), _delay(out, 1)),  # never divides: x may be 0
)
logcumsumexp = Primitive(
    "logcumsumexp",
    ops.ignore_float_errors(lambda x: _scan_prefixes(lambda a, b: [np.logaddexp(*a, *b)], [x])[0]),
    _logcumsumexp_vjp,
)


@ops.ignore_float_errors
def accumulate(op: Primitive, x: Operand) -> Operand:
    """`op` of a tensor, computed in float64 if that is float32, since rounding errors add up."""
    if x.dtype != np.float32 or x.unrounded is not None:
        return op(x)
    return op(x.to(dtype=np.float64)).to(dtype=np.float32)
