"""Vectorized exp, log, tanh and pow. LLVM's intrinsics make a library call for each lane."""

import math
from collections.abc import Sequence

import numpy as np

from .code import Code, Register, RegisterLike, Variable
from .machine import Target

_LN2_HIGH = 0.693145751953125  # few enough bits that n times it is exact
_LN2_LOW = 1.4286068203094173e-06
_LN2_FIRST, _LN2_LOWEST = 0.6931471805598903, 5.497923018708371e-14  # the same, with 42 bits first
_TWO_THIRDS_LOW = 2**-53 / 3  # what 2 / 3 loses to rounding


def _two_sum(a: Register, b: Register) -> tuple[Register, Register]:
    """a + b, and its rounding error."""
    rounded = a + b
    from_b = rounded - a
    return rounded, (a - (rounded - from_b)) + (b - from_b)


class VectorMath:
    """The functions that `formulas` requires of a backend, on vectors of `lanes` elements."""

    def __init__(self, code: Code, target: Target, lanes: int) -> None:
        self.code, self.target, self.lanes = code, target, lanes
        self.select = code.select
        info = np.finfo(target.dtype)
        self._mantissa_bits, self._bias = info.nmant, info.maxexp - 1
        self._integer = f"i{info.bits}"
        self._is_float32 = info.bits == 32

    def number(self, value: float) -> Register:
        """A constant in every lane."""
        return self.code.constant(self.target.get_vector_type(self.lanes), value)

    def _call_intrinsic(self, name: str, *args: RegisterLike) -> Register:
        zero = self.number(0)
        full_name = f"llvm.{name}.v{self.lanes}f{8 * self.target.itemsize}"
        return self.code.call(full_name, *map(zero.coerce, args), returns=zero.type)

    def load_broadcast(self, address: Register) -> Register:
        """The number at an address, in every lane."""
        # Without the fence, LLVM compares one lane and broadcasts the mask, which is slower.
        vector = self.code.broadcast(address, self.target.element, self.lanes)
        return self._call_intrinsic("arithmetic.fence", vector)

    def multiply_add(self, a: RegisterLike, b: RegisterLike, c: RegisterLike) -> Register:
        """a · b + c, in one instruction where there is one."""
        return self._call_intrinsic("fmuladd", a, b, c)

    def sqrt(self, x: Register) -> Register:
        """The square root."""
        return self._call_intrinsic("sqrt", x)

    def sin(self, x: Register) -> Register:
        """The sine, by a library call for each lane."""
        return self._call_intrinsic("sin", x)

    def cos(self, x: Register) -> Register:
        """The cosine, by a library call for each lane."""
        return self._call_intrinsic("cos", x)

    def floor(self, x: Register) -> Register:
        """x rounded down."""
        return self._call_intrinsic("floor", x)

    def rint(self, x: Register) -> Register:
        """x rounded to the nearest whole number, with ties to even."""
        return self._call_intrinsic("rint", x)

    def pow(self, x: Register, n: Register) -> Register:
        """xⁿ, as exp(n log |x|). The exponent's error grows by up to 700, so it has extra bits."""
        magnitude = self._call_intrinsic("fabs", x)
        if self._is_float32:
            double = VectorMath(
                self.code, self.target._replace(dtype=np.dtype(np.float64)), self.lanes
            )
            power = n.cast("fpext", "double") * double.log(magnitude.cast("fpext", "double"))
            result = double.exp(power).cast("fptrunc", "float")
        else:
            high, low = self._log_double_double(magnitude)
            power, error = self._two_product(n, high)
            result = self.exp(power)
            corrected = self.multiply_add(result, self.multiply_add(n, low, error), result)
            result = self.select((result > 0) & (result < math.inf), corrected, result)
        result = self.select((n == 0) | (magnitude == 1), 1, result)
        is_integer, is_even = (self._call_intrinsic("floor", y) == y for y in (n, n * 0.5))
        signed = self.select(is_even, result, self._call_intrinsic("copysign", result, x))
        return self.select(
            is_integer, signed, self.select((x < 0) & (x > -math.inf), math.nan, result)
        )

    def _two_product(self, a: Register, b: RegisterLike) -> tuple[Register, Register]:
        """a · b, and its rounding error."""
        rounded = a * b
        return rounded, self._call_intrinsic("fma", a, b, -rounded)

    def _log_double_double(self, x: Register) -> tuple[Register, Register]:
        """log x for float64, as in `log`, and its rounding error."""
        is_denormal = x < 2.0 ** (1 - self._bias)
        exponent, m = self._split_exponent(self.select(is_denormal, x * 2.0**64, x))
        exponent = self.select(is_denormal, exponent - 64, exponent)
        numerator, (denominator, denominator_low) = m - 1, _two_sum(self.number(1), m)
        inverse = 1 / denominator
        s = numerator * inverse
        residual = self._call_intrinsic("fma", -s, denominator, numerator)
        s_low = (residual - s * denominator_low) * inverse
        square, square_low = self._two_product(s, s)
        cube, cube_low = self._two_product(square, s)
        third, third_low = self._two_product(cube, 2 / 3)
        series = self._evaluate_polynomial(square, [2 / (2 * k + 1) for k in range(2, 13)])
        remainder = series * square * cube
        low = (cube_low + square_low * s) * (2 / 3) + cube * _TWO_THIRDS_LOW + third_low
        low += 2 * s_low / (1 - square) + exponent * _LN2_LOWEST
        high = exponent * _LN2_FIRST
        for term in (s + s, third, remainder):
            high, error = _two_sum(high, term)
            low += error
        high, low = _two_sum(high, low)
        return self._fix_log_special_cases(x, high), low

    def _evaluate_polynomial(self, x: Register, coefficients: Sequence[float]) -> Register:
        result = self.number(coefficients[-1])
        for coefficient in reversed(coefficients[:-1]):
            result = self.multiply_add(result, x, coefficient)
        return result

    def _clamp(self, x: Register, upper_bound: float) -> Register:
        return self.code.minimum(self.code.maximum(x, (1 - self._bias) * math.log(2)), upper_bound)

    def _reduce_exp_range(self, x: Register) -> tuple[Register, Register]:
        """2ⁿ⁻¹ and r with eˣ = 2ⁿ eʳ and |r| ≤ ½ log 2. Halved, so that it overflows no sooner."""
        # Adding this rounds to an integer, and leaves 2ⁿ⁻¹'s exponent in the lowest bits.
        rounding_bias = 1.5 * 2**self._mantissa_bits + self._bias - 1
        rounded = self.multiply_add(x, 1 / math.log(2), rounding_bias)
        n = rounded - rounding_bias
        remainder = self.multiply_add(n, -_LN2_LOW, self.multiply_add(n, -_LN2_HIGH, x))
        bits = rounded.cast("bitcast", self._integer) << self._mantissa_bits
        return bits.cast("bitcast", self.target.element), remainder

    def _get_doubled_exp_series(self) -> list[float]:
        return [2 / math.factorial(k) for k in range(8 if self._is_float32 else 14)]

    def exp(self, x: Register) -> Register:
        """eˣ. Results below about the smallest normal number are 0."""
        return self._exp_in_range(self._clamp(x, (self._bias + 2) * math.log(2)))

    def _exp_in_range(self, x: Register) -> Register:
        half_power, remainder = self._reduce_exp_range(x)
        return half_power * self._evaluate_polynomial(remainder, self._get_doubled_exp_series())

    def tanh(self, x: Register) -> Register:
        """(e²ˣ − 1) / (e²ˣ + 1), with the numerator formed so as to stay accurate near 0."""
        numerator = self._expm1_up_to_40(x + x)
        return numerator / (numerator + 2)

    def expm1(self, x: Register) -> Register:
        """eˣ − 1, accurate near 0."""
        return self.select(x < 40, self._expm1_up_to_40(x), self.exp(x))

    def _expm1_up_to_40(self, x: Register) -> Register:
        half_power, remainder = self._reduce_exp_range(self._clamp(x, 40))
        series = remainder * self._evaluate_polynomial(
            remainder, self._get_doubled_exp_series()[1:]
        )
        return self.multiply_add(half_power, series, self.multiply_add(half_power, 2, -1))

    def log(self, x: Register) -> Register:
        """log x = n log 2 + 2 atanh((m − 1) / (m + 1)), where x = 2ⁿ m and m is near 1."""
        exponent, m = self._split_exponent(x)
        s = (m - 1) / (m + 1)
        series = [2 / (2 * k + 1) for k in range(5 if self._is_float32 else 11)]
        result = self.multiply_add(
            exponent, math.log(2), s * self._evaluate_polynomial(s * s, series)
        )
        return self._fix_log_special_cases(x, result)

    def _split_exponent(self, x: Register) -> tuple[Register, Register]:
        bits = x.cast("bitcast", self._integer)
        lowest = self.number(math.sqrt(0.5)).cast("bitcast", self._integer)
        n = (bits - lowest) >> self._mantissa_bits
        m = (bits - (n << self._mantissa_bits)).cast("bitcast", self.target.element)
        return n.cast("sitofp", self.target.element), m

    def _fix_log_special_cases(self, x: Register, log: Register) -> Register:
        """`log`, corrected where x is 0, negative, infinite or NaN."""
        log = self.select(x < math.inf, log, x)
        return self.select(x <= 0, self.select(x == 0, self.number(-math.inf), math.nan), log)

    def log1p(self, x: Register) -> Register:
        """log(1 + x), corrected for the rounding of 1 + x."""
        rounded = 1 + x
        is_exact = (rounded == 1) | (x == math.inf)
        return self.select(is_exact, x, self.log(rounded) * (x / (rounded - 1)))


class DenormalVectorMath(VectorMath):
    """For code that preserves denormal numbers, as NumPy does."""

    def exp(self, x: Register) -> Register:
        """eˣ, which where it is tiny is the square of the exponential of x / 2."""
        limit = (self._bias - 8) * math.log(2)
        result = Variable(self.code, self._exp_in_range(x))
        with self.code.if_then(self.code.any(self._call_intrinsic("fabs", x) > limit)):
            may_underflow = x < -limit
            root = super().exp(self.select(may_underflow, x * 0.5, x))
            result.set(root * self.select(may_underflow, root, 1))
        return result.get()

    def log(self, x: Register) -> Register:
        """log x, which where x is tiny is log(2⁶⁴ x) − 64 log 2."""
        is_denormal = x < 2.0 ** (1 - self._bias)
        result = super().log(self.select(is_denormal, x * 2.0**64, x))
        return result - self.select(is_denormal, self.number(64 * math.log(2)), 0)
