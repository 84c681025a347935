"""Tracing functions that are written for NumPy arrays: users' primitives and optimizer updates."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from ..core import primitives as ops
from ..core.backend import DType, Shape
from ..core.graph import Elementwise, Node, Operand, Params, Primitive
from ..core.mode import no_grad, use_interpreter
from ..core.tensor import Tensor, apply
from .cache import BoundedCache
from .errors import UntraceableError
from .interpret import interpret
from .program import Program, describe
from .tracer import BUILT_IN_PRIMITIVES, SymbolicTensor, Tracer

EXAMPLE_SHAPE = (2, 2)  # for a function that works on any shape
_OTHER_SHAPE = (3, 5, 7)  # shows whether it reads the shape


class SymbolicArray(SymbolicTensor):
    """A symbolic tensor that has more of an array's interface."""

    __slots__ = ("successor",)

    successor: SymbolicArray  # the result of an in-place operation on it

    def astype(self, dtype: DType) -> Tensor:
        """The elements as floats."""
        if np.dtype(dtype).kind != "f":
            raise TypeError(f"astype({np.dtype(dtype)}) has no kernel")
        return self * 1.0

    def get_final_value(self) -> SymbolicArray:
        """What the array holds after every in-place operation so far."""
        return self.successor.get_final_value() if hasattr(self, "successor") else self

    def _update(self, op: Primitive, other: Operand) -> SymbolicArray:
        result: SymbolicArray = op(self, other)
        self.successor = result
        return result

    __iadd__ = functools.partialmethod(_update, ops.add)
    __imul__ = functools.partialmethod(_update, ops.multiply)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is np.where:
            return apply(ops.where, args, kwargs)
        return super().__array_function__(function, types, args, kwargs)


class ArrayTracer(Tracer):
    """A tracer whose symbolic tensors are `SymbolicArray`s."""

    tensor_type = SymbolicArray

    def evaluate_symbolic(
        self, op: Primitive, args: Sequence[Operand], params: Params
    ) -> tuple[Tensor, Node]:
        is_mask = op is ops.convert and args[0].dtype == bool and not params.get("device")
        if is_mask and params["dtype"].kind == "f":  # `convert` is not elementwise
            op, args, params = ops.multiply, (args[0], 1.0), {}
        return super().evaluate_symbolic(op, args, params)


class TracedPrimitive(Elementwise):
    """A user's primitive as it is now, with its forward and VJPs as programs of our primitives."""

    def __init__(self, name: str, programs: Sequence[Program | None]) -> None:
        forward, *vjps = [functools.partial(_run_program, x) if x else None for x in programs]
        assert forward and programs[0]
        super().__init__(name, forward, *vjps)
        self.program = programs[0]


def _run_program(program: Program, *inputs: Operand) -> Operand:
    return interpret(program, inputs)[0]


_traced_primitives = BoundedCache[Hashable, TracedPrimitive](256)


def trace_primitive(op: Primitive, arity: int, params: Params, dtype: DType) -> TracedPrimitive:
    """Trace a user's elementwise primitive. The same formulas give the same object."""
    try:
        programs = [
            function and _trace_formula(function, arity + 2 * (i > 0), params, dtype)
            for i, function in enumerate([op.forward, *op.vjps])
        ]
    except (UntraceableError, Exception) as error:
        reason = f"uses the primitive {op.name}, whose forward or VJP has no kernel ({error})"
        raise UntraceableError(reason) from None
    key = op.name, *[x and x.get_signature() for x in programs]
    return _traced_primitives.get_or_create(key, lambda: TracedPrimitive(op.name, programs))


def _trace_formula(
    function: Callable[..., Any], input_count: int, params: Params, dtype: DType
) -> Program:
    """The program of a formula, which must be the same for inputs of any shape."""
    programs = [
        _trace_on_shape(function, input_count, params, dtype, shape)
        for shape in (EXAMPLE_SHAPE, _OTHER_SHAPE)
    ]
    first, second = (
        [(x.op, [i.index for i in x.inputs], repr(x.attributes)) for x in program.instructions]
        for program in programs
    )
    if first != second:
        raise TypeError("it depends on its inputs' shape, or differs between calls")
    return programs[0]


def _trace_on_shape(
    function: Callable[..., Any], input_count: int, params: Params, dtype: DType, shape: Shape
) -> Program:
    with use_interpreter(None), no_grad():
        tracer = ArrayTracer()
        inputs = [tracer.create_input(i, shape, dtype) for i in range(input_count)]
        result = tracer.trace(functools.partial(function, **params), *inputs)
    if tracer.captured or not isinstance(result, SymbolicArray):
        raise TypeError("it uses an array that is not one of its inputs")
    program = Program()
    instructions = {
        x: program.append(describe(x, "input", (), {"index": i})) for i, x in enumerate(inputs)
    }
    program.add_tape(tracer.tape, instructions)
    program.outputs = [instructions[result]]
    for value, node in tracer.tape:
        if node.op is ops.add and value.dtype == bool:  # compiled code would count to 2
            raise TypeError("it adds booleans")
        if not (node.op.elementwise and node.op in BUILT_IN_PRIMITIVES):
            raise TypeError(f"it uses {node.op.name}")
    return program
