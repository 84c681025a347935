"""Each elementwise primitive on single numbers, for every backend.

A backend's numbers have + − × ÷, the comparisons < <= == != and & |. Its `m` supplies `number`,
`select`, `exp`, `expm1`, `log`, `log1p`, `tanh`, `sin`, `cos`, `floor`, `rint`, `sqrt` and `pow`.
"""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from ..core import primitives as ops
from ..core.graph import Elementwise, Primitive
from ..core.normal_distribution import compute_normal_cdf
from ..ir.array_functions import TracedPrimitive
from ..ir.interpret import interpret
from ..ir.program import Instruction

_MAX_UNROLLED_EXPONENT = 4

# Gives a value a buffer of its own, or repeats a single column along a row.
copy = Elementwise("copy", ops.detach.forward, lambda g, out, x: g)


def maximum(m: Any, a: Any, b: Any) -> Any:
    """The larger of two numbers, or NaN if either is."""
    return m.select((b < a) | (a != a), a, b)


def minimum(m: Any, a: Any, b: Any) -> Any:
    """The smaller of two numbers, or NaN if either is."""
    return m.select((a < b) | (a != a), a, b)


def _relu(m: Any, x: Any) -> Any:
    return m.select(x < 0, m.number(0), x)


def _create_comparison(test: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    return lambda m, a, b: m.select(test(a, b), m.number(1), m.number(0))


_FORMULAS: dict[Primitive, Callable[..., Any]] = {
    ops.add: lambda m, a, b: a + b,
    ops.subtract: lambda m, a, b: a - b,
    ops.multiply: lambda m, a, b: a * b,
    ops.divide: lambda m, a, b: a / b,
    ops.negative: lambda m, x: -x,
    ops.power: lambda m, x, n: m.pow(x, n),
    ops.exp: lambda m, x: m.exp(x),
    ops.log: lambda m, x: m.log(x),
    ops.expm1: lambda m, x: m.expm1(x),
    ops.log1p: lambda m, x: m.log1p(x),
    ops.sin: lambda m, x: m.sin(x),
    ops.cos: lambda m, x: m.cos(x),
    ops.normal_cdf: lambda m, x: compute_normal_cdf(x, m.exp, m.select),
    ops.floor: lambda m, x: m.floor(x),
    ops.rint: lambda m, x: m.rint(x),
    ops.sign: lambda m, x: m.select(x < 0, m.number(-1), m.select(-x < 0, m.number(1), x)),
    ops.zeros_like: lambda m, x: m.number(0),
    ops.sqrt: lambda m, x: m.sqrt(x),
    ops.tanh: lambda m, x: m.tanh(x),
    ops.sigmoid: lambda m, x: 1 / (1 + m.exp(-x)),
    ops.relu: _relu,
    ops.absolute: lambda m, x: m.select(x <= 0, 0 - x, x),
    ops.softplus: lambda m, x: _relu(m, x) + m.log1p(m.exp(m.select(x < 0, x, -x))),
    ops.maximum: maximum,
    ops.minimum: minimum,
    ops.mask_nan: lambda m, cause, x: m.select(cause == 0, m.number(0), x),
    ops.less: _create_comparison(operator.lt),
    ops.less_equal: _create_comparison(operator.le),
    ops.equal: _create_comparison(operator.eq),
    ops.not_equal: _create_comparison(operator.ne),
    ops.logical_and: _create_comparison(lambda a, b: (a != 0) & (b != 0)),
    ops.logical_or: _create_comparison(lambda a, b: (a != 0) | (b != 0)),
    ops.where: lambda m, condition, a, b: m.select(condition != 0, a, b),
    **dict.fromkeys((ops.detach, copy), lambda m, x: x),
}

# How a reduction starts, and how it takes in one more number.
REDUCTIONS: dict[Primitive, tuple[float, Callable[..., Any]]] = {
    ops.reduce_sum: (0.0, _FORMULAS[ops.add]),
    ops.reduce_max: (float("-inf"), maximum),
    ops.reduce_min: (float("inf"), minimum),
}


def has_formula(op: Primitive) -> bool:
    """Whether an elementwise primitive can be compiled."""
    return op in _FORMULAS


def compute(m: Any, value: Instruction, args: Sequence[Any]) -> Any:
    """An elementwise value, from the backend's numbers for its inputs."""
    if isinstance(value.op, TracedPrimitive):
        return interpret(value.op.program, args, functools.partial(compute, m))[0]
    args = [m.number(x) if isinstance(x, int | float) else x for x in args]
    if value.op is ops.power and value.inputs[1].op == "constant":
        exponent = value.inputs[1].attributes["value"]
        if abs(exponent) <= _MAX_UNROLLED_EXPONENT and exponent % 0.5 == 0:
            return _unroll_power(m, args[0], exponent)
    return _FORMULAS[value.op](m, *args)


def _unroll_power(m: Any, x: Any, exponent: float) -> Any:
    """xⁿ for a small whole or half n, by multiplying."""
    whole, half = divmod(abs(exponent), 1)
    if half and exponent != 0.5:  # as in NumPy, where only x ** 0.5 is a square root
        x = m.select((x == float("-inf")) | (x == 0), 0 - x, x)
    factors = [x] * int(whole) + ([m.sqrt(x)] if half else [])
    result = functools.reduce(operator.mul, factors) if factors else m.number(1)
    return 1 / result if exponent < 0 else result
