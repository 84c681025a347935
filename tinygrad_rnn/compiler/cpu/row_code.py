"""Emit a `RowPass` as an LLVM function that works directly on the caller's arrays, row by row.

It is `row_pass(table, part, part_count)`. The table has each array's row stride, then each array's
`id`, then for each part its first row, end row, first column and end column. A row's last vector
is moved back to end with the row, so it may repeat some columns, but no access is out of bounds.
"""

import contextlib
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ...core import primitives as ops
from ...ir.program import Instruction, find_ancestors
from .. import formulas
from ..fused_function import RowPass
from .code import Code, Integer, Register, Variable
from .emit import load_data_pointer
from .lanes import create_lane_mask, reduce_lanes
from .machine import Target
from .thread_pool import PART_TYPES
from .vector_math import DenormalVectorMath

_VECTORS_PER_PARTIAL_SUM = 256  # blocked summation keeps a long row's rounding error small
_MAX_TILE_ELEMENTS = 2048  # so that a tile stays in the L1 cache

type _Registers = dict[Instruction, Register]


class ArrayFormat(NamedTuple):
    """How the rows of an input array are stored."""

    is_boolean: bool
    is_broadcast: bool  # its column stride is 0


def emit_row_pass(
    row_pass: RowPass, formats: Sequence[ArrayFormat], target: Target, lanes: int
) -> str:
    """The assembly, for rows of at least `lanes` columns."""
    code = Code()
    with code.function("row_pass", *PART_TYPES) as (table, part, _):
        stored = row_pass.reads + row_pass.writes
        row_strides, ids, bounds = (table + 8 * i * len(stored) for i in range(3))
        first_row, end_row, first_column, end_column = (
            code.load(bounds + 8 * (4 * part + i), "i64") for i in range(4)
        )
        arrays = {
            value: (load_data_pointer(code, ids + 8 * i), code.load(row_strides + 8 * i, "i64"))
            for i, value in enumerate(stored)
        }
        rows_in_cache = code.integer(_MAX_TILE_ELEMENTS) // (end_column - first_column)
        tile_height = code.maximum(code.minimum(rows_in_cache, target.lanes), 1)
        with code.for_range(first_row, end_row, tile_height) as row:
            rows = row, code.minimum(row + tile_height, end_row)
            math = DenormalVectorMath(code, target, lanes)
            _TileEmitter(math, row_pass, formats, arrays, rows, (first_column, end_column)).emit()
    return str(code)


class _TileEmitter:
    """Emits a tile of a few rows: one loop for each reduction, and one for the remaining outputs.

    Each loop covers all the tile's rows, which hides the latency of one row's reduction. A value
    that is constant along a row is `uniform`: one vector, with a lane for each row of the tile.
    """

    def __init__(
        self,
        math: DenormalVectorMath,
        row_pass: RowPass,
        formats: Sequence[ArrayFormat],
        arrays: dict[Instruction, tuple[Register, Register]],
        rows: tuple[Register, Register],
        columns: tuple[Register, Register],
    ) -> None:
        """`arrays` has each stored value's address and row stride. Ranges are (first, end)."""
        self.math, self.code, self.target = math, math.code, math.target
        self.uniform_math = DenormalVectorMath(self.code, self.target, self.target.lanes)
        self.row_pass, self.arrays, self.rows, self.columns = row_pass, arrays, rows, columns
        self.in_memory = dict(zip(row_pass.reads, formats, strict=True))
        self.uniform: _Registers = {}
        self.row_addresses: _Registers = {}  # of the current row

    def emit(self) -> None:
        """Emit the whole pass for this tile."""
        for value in self.row_pass.values:
            if value in self.in_memory:
                if self.in_memory[value].is_broadcast:
                    self.uniform[value] = self._gather_uniform(value)
                continue
            if value.op == "constant":
                self.uniform[value] = self.uniform_math.number(value.attributes["value"])
            elif value.op in (ops.reduce_max, ops.reduce_min) and value.inputs[0] in self.uniform:
                self.uniform[value] = self.uniform[value.inputs[0]]  # all elements are equal
            elif not value.is_elementwise:
                self.uniform[value] = self._gather_uniform(value)
            elif all(arg in self.uniform for arg in value.inputs):
                args = [self.uniform[arg] for arg in value.inputs]
                self.uniform[value] = formulas.compute(self.uniform_math, value, args)
            if value in self.arrays and value.width == 1:
                self._store_uniform(value)
        if remaining := [
            v for v in self.row_pass.writes if v.width > 1 and v not in self.in_memory
        ]:
            with (
                self._for_each_row() as (uniform, _),
                self.code.for_range(*self.columns, self.math.lanes) as column,
            ):
                self._compute(remaining, column, uniform)

    @contextlib.contextmanager
    def _for_each_row(self) -> Iterator[tuple[_Registers, Register]]:
        """Yields the row's uniform values, each in every lane, and its lane's offset in bytes."""
        code, (first_row, end_row) = self.code, self.rows
        spilled = {v: Variable(code, x) for v, x in self.uniform.items() if v.op != "constant"}
        with code.for_range(0, end_row - first_row) as lane:
            row, lane_offset = first_row + lane, lane * self.target.itemsize
            self.row_addresses = {
                v: data + row * stride for v, (data, stride) in self.arrays.items()
            }
            uniform = {
                value: self.math.load_broadcast(spilled[value].address + lane_offset)
                if value in spilled
                else self.math.number(value.attributes["value"])
                for value in self.uniform
            }
            yield uniform, lane_offset

    def _gather_uniform(self, value: Instruction) -> Register:
        """A reduction or a broadcast input, with one lane for each row."""
        vector = Variable(self.code, self.uniform_math.number(1))
        with self._for_each_row() as (uniform, lane_offset):
            if value in self.in_memory:
                scalar = self._load(value, 0, 1)
            else:
                scalar = reduce_lanes(self.math, value.op, self._reduce_vectors(value, uniform))
            self.code.store(scalar, vector.address + lane_offset)
        return vector.get()

    def _store_uniform(self, value: Instruction) -> None:
        with self._for_each_row() as (uniform, _):
            scalar = self.code.shuffle(uniform[value], uniform[value], [0])
            self.code.store(scalar, self.row_addresses[value])

    def _reduce_vectors(self, value: Instruction, uniform: _Registers) -> Register:
        """The lanewise reduction of the vectors in the current row."""
        code, math, (first_column, end_column) = self.code, self.math, self.columns
        identity, combine = formulas.REDUCTIONS[value.op]
        block_width = _VECTORS_PER_PARTIAL_SUM * math.lanes
        result = Variable(code, math.number(identity))
        with code.for_range(first_column, end_column, block_width) as start:
            partial = Variable(code, math.number(identity))
            end = code.minimum(start + block_width, end_column)
            with code.for_range(start, end, math.lanes) as column:
                (term,) = self._compute(value.inputs, column, uniform)
                if value.op is ops.reduce_sum and math.lanes > 1:
                    is_repeated = create_lane_mask(math, column + math.lanes - end_column)
                    term = code.select(is_repeated, identity, term)
                partial.set(combine(math, partial.get(), term))
            result.set(combine(math, result.get(), partial.get()))
        return result.get()

    def _compute(
        self, values: Sequence[Instruction], column: Register, uniform: _Registers
    ) -> list[Register]:
        """`values` at one vector of columns. Each intermediate that has an array is stored."""
        column = self.code.minimum(column, self.columns[1] - self.math.lanes)
        registers = dict(uniform)
        for value in find_ancestors(values, {*registers, *self.in_memory}):
            if value in self.in_memory:
                if value not in registers:
                    registers[value] = self._load(value, column, self.math.lanes)
                continue
            if value not in registers:
                args = [registers[arg] for arg in value.inputs]
                registers[value] = formulas.compute(self.math, value, args)
            if value in self.arrays and value.width > 1:
                address = self.row_addresses[value] + column * self.target.itemsize
                self.code.store(registers[value], address)
                self.in_memory[value] = ArrayFormat(is_boolean=False, is_broadcast=False)
        return [registers[value] for value in values]

    def _load(self, value: Instruction, column: Integer, lanes: int) -> Register:
        row, target = self.row_addresses[value], self.target
        if self.in_memory[value].is_boolean:
            return self.code.load(row + column, f"<{lanes} x i8>").cast("uitofp", target.element)
        return self.code.load(row + column * target.itemsize, target.get_vector_type(lanes))
