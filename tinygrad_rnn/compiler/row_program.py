"""The subset of the IR that backends emit: every value is one row of floats for each sample.

Booleans are 0 and 1, a tensor is flattened, and only `strided` looks at its axes. Besides
primitives, `op` may be:

| op         | the value is                  | attributes                                         |
|------------|-------------------------------|----------------------------------------------------|
| "sequence" | a new row at each step        | `block` of an array (T, batch, ·)                  |
| "carried"  | a row from the previous step  | `block` of the first step's (batch, ·), or None    |
| "vector"   | one row for all samples       | `block` of an array (·,)                           |
| "weight"   | the right operand of a matmul | `block` of a matrix                                |
| "constant" | a number in the code          | `value`                                            |
"""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..core import primitives as ops
from ..core.backend import Shape
from ..core.graph import Elementwise, Params, Primitive
from ..ir.program import Instruction, Program
from .formulas import REDUCTIONS, copy
from .strided import AXIS_REDUCTIONS, Access, gather

_WHOLE_ROW = {"axis": (1,), "keepdims": True}


class Block(NamedTuple):
    """Some columns of one of the arrays that compiled code is called with."""

    array: int
    columns: range
    rows: range = range(1)  # of a weight
    transposed: bool = False

    @property
    def T(self) -> Block:
        """The same block of a weight, transposed."""
        return self._replace(transposed=not self.transposed)

    @property
    def shape(self) -> tuple[int, int]:
        """Rows and columns, as a matmul sees them."""
        shape = len(self.rows), len(self.columns)
        return shape[::-1] if self.transposed else shape


def get_block(value: Instruction) -> Block:
    """The block that a source reads, or that a matmul has as its weight."""
    source = value.inputs[1] if value.op is ops.matmul else value
    return source.attributes["block"]  # type: ignore[no-any-return]


def get_access(value: Instruction) -> Access:
    """The access of a `gather`, or of one of `AXIS_REDUCTIONS`."""
    return value.attributes["access"]  # type: ignore[no-any-return]


class RowProgram(Program):
    """A program that lowers each instruction to rows, and eliminates common subexpressions."""

    def __init__(self) -> None:
        super().__init__()
        self._known: dict[Hashable, Instruction] = {}

    def add(self, instruction: Instruction) -> Instruction:
        op, inputs, width = instruction.op, instruction.inputs, instruction.width
        if op == "constant":
            value = float(instruction.attributes["value"])
            return self._intern(Instruction(op, (), {"value": value}, (), is_batched=False))
        if op == "number":
            self.inputs.append(self.append_source("sequence", width))
            return self.inputs[-1]
        if op is gather:
            return self.add_gather(inputs[0], instruction.attributes["access"])
        if op in AXIS_REDUCTIONS:
            return self.add_reduction(
                AXIS_REDUCTIONS[op], inputs[0], instruction.attributes["access"]
            )
        if op is ops.transpose and inputs[0].op == "weight":
            return self.add_weight(get_block(inputs[0]).T)
        if not instruction.is_batched:  # a weight's gradient, which `differentiate` takes apart
            return self.append(instruction)
        if op in (ops.convert, ops.reshape) or (op is ops.reduce_sum and inputs[0].width == 1):
            return inputs[0]
        return self.add_operation(copy if op is ops.broadcast_to else op, inputs, width)

    def add_operation(
        self, op: Primitive, inputs: Sequence[Instruction], width: int | None = None
    ) -> Instruction:
        """A reduction, a matmul, or an elementwise operation as wide as its widest input."""
        if op is ops.reduce_sum and inputs[0].width == 1:
            return inputs[0]
        attributes: Params = _WHOLE_ROW if op in REDUCTIONS else {}
        if isinstance(op, Elementwise):
            width = width or max(x.width for x in inputs)
            shape = next((get_access(x).shape for x in inputs if x.op is gather), ())
            inputs = [self.materialize(x, unless=shape) for x in inputs]
        elif op is ops.matmul:
            width, inputs = inputs[1].shape[1], [self.materialize(inputs[0]), inputs[1]]
        else:
            width = 1
        return self._intern(Instruction(op, tuple(inputs), attributes, (width,)))

    def add_gather(self, row: Instruction, access: Access) -> Instruction:
        """A row that is broadcast, transposed or sliced. Its users read through `access`."""
        if not access.is_identity:
            row, access = self.resolve(row, access.squeeze())
        width = math.prod(access.shape)
        if access.is_identity:
            return row
        if row.width == 1:
            return self.add_operation(copy, [row], width)
        value = self._intern(Instruction(gather, (row,), {"access": access}, (width,)))
        return value if width > 1 else self.materialize(value)  # any user may broadcast one column

    def resolve(self, row: Instruction, access: Access) -> tuple[Instruction, Access]:
        """An equivalent access to a row that is no `gather`."""
        if row.op is gather and (composed := access.compose(get_access(row))):
            return row.inputs[0], composed
        return self.materialize(row), access

    def add_reduction(self, op: Primitive, row: Instruction, access: Access) -> Instruction:
        """The sum, maximum or minimum over the axes that have stride 0 in `access`."""
        access = access.squeeze()
        if access.row_width == 1:
            return self.add_operation(op, [row])
        if access.is_identity:
            return row
        reduction = next(x for x, whole in AXIS_REDUCTIONS.items() if whole is op)
        inputs = (self.materialize(row, unless=access.shape),)
        return self._intern(Instruction(reduction, inputs, {"access": access}, (access.row_width,)))

    def materialize(self, value: Instruction, unless: Shape = ()) -> Instruction:
        """A value that can be stored: a copy of a `gather`, unless that has the given shape."""
        if value.op is gather and get_access(value).shape != unless:
            return self.add_operation(copy, [value])
        return value

    def add_source(self, op: str, block: Block) -> Instruction:
        """A sequence, a carried value or a vector."""
        return self._intern(Instruction(op, (), {"block": block}, (len(block.columns),)))

    def add_weight(self, block: Block) -> Instruction:
        """The right operand of a matmul."""
        weight = Instruction("weight", (), {"block": block}, block.shape, is_batched=False)
        return self._intern(weight)

    def append_source(self, op: str, width: int, block: Block | None = None) -> Instruction:
        """A source that is distinct from every other."""
        return self.append(Instruction(op, (), {"block": block}, (width,)))

    def append_copy(self, value: Instruction, width: int | None = None) -> Instruction:
        """A copy that is distinct from every other, and so can have a buffer of its own."""
        return self.append(Instruction(copy, (value,), {}, (width or value.width,)))

    def _intern(self, new: Instruction) -> Instruction:
        key = new.op, new.inputs, new.shape, *new.attributes.values()
        if key not in self._known:
            self._known[key] = self.append(new)
        return self._known[key]


class Carry(NamedTuple):
    """A value that one step passes to the next."""

    old: Instruction
    new: Instruction
    start: Block | None  # the source of the first step's; None for zeros
    end: Block | None  # the destination of the last step's, if it has one


class ParameterGradient(NamedTuple):
    """leftᵀ · right, or without `left` just right, summed over all samples and steps."""

    left: Instruction | None
    right: Instruction
    target: Block


class LoopBody(NamedTuple):
    """One step of a loop over time, forward or backward: all that it has to produce."""

    carries: list[Carry]
    writes: list[tuple[Instruction, Block]]  # to arrays (T, batch, ·)
    parameter_gradients: list[ParameterGradient]

    def get_results(self) -> list[Instruction]:
        """The values that leave the step."""
        summed = [value for x in self.parameter_gradients for value in x[:2] if value]
        return [carry.new for carry in self.carries] + [value for value, _ in self.writes] + summed
