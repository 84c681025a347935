"""`primitive`: an elementwise operation whose forward and VJPs a user writes on tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from . import primitives as ops
from .functions import as_float
from .graph import Elementwise, Operand, Params, Primitive
from .lifetime import GraphError
from .mode import Interpreter, disable_updates, no_grad, use_interpreter
from .tensor import Tensor, TensorLike, apply, evaluate, wrap_array

type Formula = Callable[..., TensorLike]


def primitive(name: str, forward: Formula, *vjps: Formula | None) -> Callable[..., Tensor]:
    """A new elementwise operation with its own gradient, which it takes in place of `forward`'s.

    `forward(*inputs)` gives the result, in the inputs' broadcast shape. For each input, a
    `vjp(g, out, *inputs)` gives its gradient from the gradient `g` of the result `out`; or pass
    None for an input without one. All are written with tensor operations. Keyword arguments of a
    call are constants, and are passed on to each.

        spike = primitive("spike", lambda x: x > 0, lambda g, out, x: g * sigmoid(x))
    """
    is_valid = callable(forward) and vjps and all(vjp is None or callable(vjp) for vjp in vjps)
    if not (isinstance(name, str) and name and is_valid):
        raise TypeError(
            "primitive takes a name, a function forward(*inputs), and for each input a function "
            "vjp(g, out, *inputs) or None"
        )
    return CustomPrimitive(name, forward, vjps)


class CustomPrimitive(Elementwise):
    """Adapts formulas on tensors to the engine, which passes arrays unless it is tracing them."""

    def __init__(self, name: str, forward: Formula, vjps: Sequence[Formula | None]) -> None:
        super().__init__(
            name,
            functools.partial(_run_forward, name, forward),
            *[vjp and functools.partial(_run_vjp, name, vjp) for vjp in vjps],
        )

    def __call__(self, *inputs: TensorLike, **params: Any) -> Tensor:
        if len(inputs) != len(self.vjps):
            raise TypeError(
                f"{self.name} got {len(inputs)} inputs but has {len(self.vjps)} VJPs: give "
                "primitive() a VJP or None for each input, and pass constants by keyword"
            )
        if not any(isinstance(x, Tensor) and x.dtype.kind == "f" for x in inputs):
            inputs = (as_float(inputs[0]), *inputs[1:])
        return apply(self, inputs, params)


def _run_forward(name: str, forward: Formula, /, *inputs: Operand, **params: Any) -> Operand:
    def require_constant(x: object) -> None:
        if isinstance(x, Tensor) and x.requires_grad:
            raise GraphError(
                f"the forward of {name} uses {x.name or 'a tensor'}, which requires a gradient "
                "but is not one of its inputs, and so would get none. Pass it as an input with "
                "a VJP of its own, or detach() it"
            )

    def evaluate_constants(op: Primitive, args: Sequence[Operand], params: Params) -> Tensor:
        for arg in () if op is ops.detach else args:
            require_constant(arg)
        return evaluate(op, args, params)

    shape = np.broadcast_shapes(*[getattr(x, "shape", ()) for x in inputs])

    def call(*tensors: Operand) -> Tensor:
        return _require_shape(forward(*tensors, **params), shape, f"the forward of {name}")

    return _call_on_tensors(call, inputs, evaluate_constants, require_constant)


def _run_vjp(name: str, vjp: Formula, /, *args: Operand, **params: Any) -> Operand:
    def call(g: Tensor, *tensors: Operand) -> Tensor:
        return _require_shape(vjp(g, *tensors, **params), g.shape, f"a VJP of {name}")

    return _call_on_tensors(call, args)


@disable_updates
def _call_on_tensors(
    function: Callable[..., Tensor],
    args: Sequence[Operand],
    interpreter: Interpreter | None = None,
    check_result: Callable[[Tensor], None] | None = None,
) -> Operand:
    """A tensor from tensors, or an array from arrays, as a built-in primitive's formulas give."""
    if any(isinstance(x, Tensor) for x in args):
        return function(*args)
    with use_interpreter(interpreter), no_grad():
        result = function(*[x if isinstance(x, int | float) else wrap_array(x) for x in args])
    if check_result:
        check_result(result)
    return result.array if result.unrounded is None else result.unrounded


def _require_shape(result: object, shape: tuple[int, ...], label: str) -> Tensor:
    if not isinstance(result, Tensor):
        raise TypeError(
            f"{label} must return a tensor, not {type(result).__name__}: "
            "write it with tensor operations"
        )
    if result.shape != shape:
        raise ValueError(
            f"{label} must be elementwise and return the inputs' broadcast shape {shape}, "
            f"not {result.shape}"
        )
    return result
