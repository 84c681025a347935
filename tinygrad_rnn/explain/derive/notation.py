"""Formatting expressions as plain text or as LaTeX."""

from __future__ import annotations

import math
import re
from fractions import Fraction

from ...core import primitives as ops
from ...core.graph import Primitive
from .expression import (
    ONES,
    Call,
    Expression,
    Symbol,
    dot,
    get_shape,
    inner,
    is_call,
    is_mean,
    is_number,
    is_transpose,
    juxtapose,
    softmax,
)

# Operator precedence, lowest first.
SUM, QUOTIENT, PRODUCT, MATMUL, POWER, ATOM = range(6)

_RELATIONS = {
    ops.less: ("<", ">"),
    ops.less_equal: ("≤", "≥"),
    ops.equal: ("==", "=="),
    ops.not_equal: ("≠", "≠"),
    ops.logical_and: ("∧", "∧"),
    ops.logical_or: ("∨", "∨"),
}
_FUNCTION_NAMES: dict[Primitive, str] = {ops.sigmoid: "σ", ops.maximum: "max", ops.minimum: "min"}
_FUNCTION_NAMES |= {ops.reduce_max: "largest", ops.reduce_min: "smallest"}


class TextNotation:
    """Plain text. `sizes` are the lengths that have a name, such as {"n_h": 32, "n_x": 8}."""

    def __init__(self, sizes: dict[str, int]) -> None:
        self.sizes = sizes
        self.sizes_used: set[str] = set()

    def format_expression(self, expression: Expression, min_precedence: int = SUM) -> str:
        """Format `expression`, in parentheses if its precedence is below `min_precedence`."""
        text, precedence = self.format_with_precedence(expression)
        return text if precedence >= min_precedence else self.parenthesize(text)

    def format_with_precedence(self, expression: Expression) -> tuple[str, int]:
        """The text of `expression`, and the precedence of its outermost operator."""
        if isinstance(expression, Symbol):
            return self.format_symbol(expression), ATOM
        if not isinstance(expression, Call):
            return self.format_number(expression)
        return self._format_operator_call(expression) or self._format_function_call(expression)

    def _format_operator_call(self, call: Call) -> tuple[str, int] | None:
        op, a, b = call.op, call.args[0], call.args[-1]
        if op is ops.convert:
            return self.format_with_precedence(a)
        if op is ops.add:
            is_negative = is_call(b, ops.negative) or (is_number(b) and b < 0)
            return self._format_infix(a, "+", b, ATOM if is_negative else SUM), SUM
        if op is ops.subtract:
            return self._format_infix(a, "−", b, QUOTIENT), SUM
        if op is ops.negative:
            return self.format_operator("−") + self.format_expression(a, QUOTIENT), SUM
        if op is ops.multiply:
            times = self.format_operator("·" if is_number(a) or is_number(b) else "⊙")
            return f"{self.format_factor(a)} {times} {self.format_factor(b)}", PRODUCT
        if op is ops.divide and not is_mean(call):
            return self.format_quotient(a, b)
        if op is ops.matmul:
            left, right = self.format_expression(a, MATMUL), self.format_expression(b, POWER)
            return left + self.format_operator(" ") + right, MATMUL
        if op is juxtapose:
            left, right = self.format_expression(a, MATMUL), self.format_expression(b, MATMUL)
            is_tight = re.fullmatch(r"\wᵀ\w", left + right)  # Cᵀq, but dCᵀ k
            return left + ("" if is_tight else self.format_operator(" ")) + right, MATMUL
        if op is dot:
            left, right = self.format_expression(a, POWER), self.format_expression(b, POWER)
            return left + self.format_dot() + right, QUOTIENT
        if op is inner:
            pair = self.format_operator(", ").join(map(self.format_expression, call.args))
            return self.format_operator("⟨") + pair + self.format_operator("⟩"), ATOM
        if op is ops.power and b == 2 and is_call(a, ops.tanh):
            function = self.format_function_name("tanh") + self.format_operator("²")
            return function + self.parenthesize(self.format_expression(a.args[0])), POWER
        if op is ops.power:
            base = self.format_base(a)
            return base + (self.format_operator("²") if b == 2 else self.format_exponent(b)), POWER
        if is_transpose(call):
            return self.format_base(a) + self.format_operator("ᵀ"), POWER
        if op in _RELATIONS:
            relation, mirrored = _RELATIONS[op]
            if is_number(a):
                a, relation, b = b, mirrored, a
            return self.parenthesize(self._format_infix(a, relation, b, SUM)), ATOM
        if op is ops.concat and len(call.shape) == 2 and call.params["axis"] == 1:
            blocks = map(self.format_expression, call.args)
            return f"[{self.format_operator(', ').join(blocks)}]", ATOM
        if op is ops.concat and call.params.get("is_vertical"):
            blocks = map(self.format_expression, call.args)
            return f"[{self.format_operator('; ').join(blocks)}]", ATOM
        if op is ops.getitem:
            array = self.format_expression(a, ATOM)
            return array + self._format_index(call.params["index"], get_shape(a)), ATOM
        return None

    def _format_infix(self, a: Expression, operator: str, b: Expression, b_precedence: int) -> str:
        left, right = self.format_expression(a), self.format_expression(b, b_precedence)
        return f"{left} {self.format_operator(operator)} {right}"

    def _format_function_call(self, call: Call) -> tuple[str, int]:
        name = _FUNCTION_NAMES.get(call.op, call.op.name)
        if is_mean(call) and isinstance(call.args[0], Call):
            name, call = "mean", call.args[0]
        arguments, params = [self.format_expression(arg) for arg in call.args], call.params
        if call.op is softmax and (len(call.shape), params.get("axis")) == (2, 1):
            params = {}
        if call.op in (ops.reduce_sum, ops.reduce_max, ops.reduce_min) and params:
            reduction = (len(get_shape(call.args[0])), params["axis"], params["keepdims"])
            if reduction == (2, (1,), True):
                name, params = "Σ_units" if name == "sum" else name, {}
            elif reduction == (2, (0,), False) and name == "sum":
                name, params = "Σ_batch", {}
        if call.op is ops.broadcast_to and get_shape(call.args[0]) == (*call.shape[:1], 1):
            name, params = "repeat", {"width": call.shape[-1]}
        if call.op is ops.reshape and call.shape and get_shape(call.args[0])[:1] == call.shape[:1]:
            params = {"shape": (-1, *call.shape[1:])}  # independent of the batch size
        if call.op is ops.scatter:
            indices = [self._format_index(index, call.shape) for index in params["indices"]]
            pairs = zip(arguments, indices, strict=True)
            arguments = [f"{block}{self.format_operator(' at ')}{index}" for block, index in pairs]
            params = {}
        arguments += [self.format_literal(f"{key}={setting}") for key, setting in params.items()]
        argument_list = self.parenthesize(self.format_operator(", ").join(arguments))
        return self.format_function_name(name) + argument_list, ATOM

    def _format_index(self, index: tuple[object, ...], shape: tuple[int, ...]) -> str:
        slices = [part for part in index if isinstance(part, slice) and part.step is None]
        if len(slices) < len(index):
            return f"[{self.format_literal(', '.join(map(_format_index_part, index)))}]"
        spans = []
        for part, length in zip(slices, shape, strict=False):
            start, stop, _ = part.indices(length)
            ends = [
                "" if end in (0, length) else self._format_size(end, length)
                for end in (start, stop)
            ]
            spans.append(self.format_operator(":").join(ends) if start < stop else "0:0")
        return f"[{self.format_operator(', ').join(spans)}]"

    def _format_size(self, index: int, length: int) -> str:
        """An index along an axis, in named sizes if the axis is composed of them."""
        for name, size in self.sizes.items():
            is_concatenated = length == sum(self.sizes.values())
            if index == size if is_concatenated else index % size == length % size == 0:
                self.sizes_used.add(name)
                count = index // size
                return (str(count) if count > 1 else "") + self.format_symbol(Symbol(name, ()))
        for name, size in self.sizes.items():  # one of two blocks, as in [x, context]
            if size in (index, length - index):
                self.sizes_used.add(name)
                sign = "" if size == index else self.format_operator("−")
                return sign + self.format_symbol(Symbol(name, ()))
        return str(index)

    def format_number(self, value: float) -> tuple[str, int]:
        """A number, exactly: as a short decimal, or else a small fraction, or else in full."""
        if value < 0:
            return self.format_operator("−") + self.format_number(-value)[0], SUM
        if float(f"{value:g}") == value or not math.isfinite(value):
            return self.format_decimal(f"{value:g}")
        ratio = Fraction(value).limit_denominator(1000)
        if math.isclose(ratio, value, rel_tol=1e-15):
            return f"{ratio.numerator}/{ratio.denominator}", QUOTIENT
        return self.format_decimal(repr(value))

    # Methods that LatexNotation overrides

    def format_factor(self, expression: Expression) -> str:
        return self.format_expression(
            expression, POWER if is_call(expression, ops.matmul, juxtapose) else PRODUCT
        )

    def format_dot(self) -> str:
        return "·"

    def format_quotient(self, numerator: Expression, denominator: Expression) -> tuple[str, int]:
        is_juxtaposed = is_call(numerator, juxtapose)
        left = self.format_expression(numerator) if is_juxtaposed else self.format_factor(numerator)
        return f"{left} / {self.format_expression(denominator, POWER)}", QUOTIENT

    def format_base(self, expression: Expression) -> str:
        return self.format_expression(expression, ATOM)

    def format_exponent(self, expression: Expression) -> str:
        return "^" + self.format_expression(expression, ATOM)

    def format_symbol(self, symbol: Symbol) -> str:
        time = {None: "", 0: "⟨t⟩", -1: "⟨t−1⟩", 1: "⟨t+1⟩"}[symbol.time]
        return "d" * symbol.is_gradient + symbol.name + time

    def format_decimal(self, digits: str) -> tuple[str, int]:
        return digits.replace("e-0", "e-"), ATOM

    def parenthesize(self, text: str) -> str:
        return f"({text})"

    def format_operator(self, operator: str) -> str:
        return operator

    def format_function_name(self, function: str) -> str:
        return function

    def format_literal(self, text: str) -> str:
        return text


def _format_index_part(part: object) -> str:
    if isinstance(part, slice):
        ends = ("" if end is None else str(end) for end in (part.start, part.stop, part.step))
        return ":".join(ends).removesuffix(":")
    return "..." if part is ... else str(part.tolist() if hasattr(part, "tolist") else part)


_LATEX_OPERATORS = {
    **{"−": "-", "·": r"\cdot", "⊙": r"\odot", " ": r"\,", "²": "^{2}", "ᵀ": r"^{\top}"},
    **{"≤": r"\leq", "≥": r"\geq", "==": "=", "≠": r"\neq", "∧": r"\wedge", "∨": r"\vee"},
    **{", ": r",\,", ":": "{:}", " at ": r"\ \mathrm{at}\ ", "+=": r"\mathrel{+}="},
    **{"; ": r";\,", "⟨": r"\langle ", "⟩": r"\rangle ", "log σ": r"\log\sigma"},
    **{"Σ_heads": r"\sum_{\mathrm{heads}}"},
    **{"σ": r"\sigma", "Σ_t": r"\sum_{t}"},
    **{"Σ_units": r"\sum_{\mathrm{units}}", "Σ_batch": r"\sum_{\mathrm{batch}}"},
}
_GREEK = {"alpha", "beta", "gamma", "delta", "lambda", "mu", "rho", "tau", "theta", "phi", "Gamma"}
_ESCAPES = {
    **{character: "\\" + character for character in "_$&#%{} "},
    **{character: f"{{{character}}}" for character in "<>:=+-*'"},
    **{"\\": r"{\backslash}", "^": r"{\wedge}", "~": r"{\sim}", "\n": r"\ "},
}


class LatexNotation(TextNotation):
    """LaTeX for math mode. `c_tilde` and `gamma_u` are typeset; other names stay as they are."""

    def format_quotient(self, numerator: Expression, denominator: Expression) -> tuple[str, int]:
        return (
            rf"\frac{{{self.format_expression(numerator)}}}{{{self.format_expression(denominator)}}}",
            POWER,
        )

    def format_base(self, expression: Expression) -> str:
        text = self.format_expression(expression, ATOM)
        has_time = isinstance(expression, Symbol) and expression.time is not None
        return self.parenthesize(text) if has_time else f"{{{text}}}"

    def format_dot(self) -> str:
        return r" \cdot "

    def format_exponent(self, expression: Expression) -> str:
        return f"^{{{self.format_expression(expression)}}}"

    def format_symbol(self, symbol: Symbol) -> str:
        shift = f"{symbol.time:+}" if symbol.time else ""
        time = "" if symbol.time is None else rf"^{{\langle t{shift} \rangle}}"
        return r"\mathrm{d}" * symbol.is_gradient + self._typeset_name(symbol.name) + time

    def _typeset_name(self, name: str) -> str:
        if name == ONES.name:
            return r"\mathbf{1}"
        if name.startswith("√"):
            return rf"\sqrt{{{self._typeset_name(name[1:])}}}"
        head, *tail = name.split("_")
        is_letter = re.fullmatch("[A-Za-zε]", head) or head in _GREEK
        if not is_letter or not all(re.fullmatch("[A-Za-z0-9]+", word) for word in tail):
            return self.format_literal(name)
        head = r"\epsilon" if head == "ε" else "\\" + head if head in _GREEK else head
        if tail[:1] in (["tilde"], ["hat"], ["bar"]):
            head = rf"\{tail.pop(0)}{{{head}}}"
        subscript = ",".join(word if len(word) < 3 else self.format_literal(word) for word in tail)
        return f"{head}_{{{subscript}}}" if subscript else head

    def format_decimal(self, digits: str) -> tuple[str, int]:
        mantissa, _, exponent = digits.partition("e")
        if not exponent:
            return (r"\infty" if digits == "inf" else digits), ATOM
        scale = "" if mantissa == "1" else rf"{mantissa} \cdot "
        return f"{scale}10^{{{int(exponent)}}}", PRODUCT

    def parenthesize(self, text: str) -> str:
        return rf"\left({text}\right)" if r"\frac" in text else f"({text})"

    def format_operator(self, operator: str) -> str:
        return _LATEX_OPERATORS.get(operator, operator)

    def format_function_name(self, function: str) -> str:
        return _LATEX_OPERATORS.get(function) or self.format_literal(function)

    def format_literal(self, text: str) -> str:
        return rf"\mathrm{{{''.join(_ESCAPES.get(character, character) for character in text)}}}"
