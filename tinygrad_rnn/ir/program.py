"""`Program`: a function as a list of typed instructions, in topological order."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..core.arrays import FLOAT64
from ..core.backend import DType, Shape
from ..core.graph import Node, Params, Primitive
from ..core.tensor import Tensor
from .abstract import AbstractArray, Number, create_abstract_array
from .tracer import is_static


@dataclass(eq=False, slots=True)
class Instruction:
    """One value of a program.

    `op` is a primitive, whose params are `attributes`. Or it names a source that has no inputs:

    | op         | the value is                               | attributes            |
    |------------|--------------------------------------------|-----------------------|
    | "input"    | an argument of the program                 | `index` in its inputs |
    | "constant" | a Python number                            | `value`               |
    | "number"   | a Python number that may differ in a rerun | `value`, `index`      |

    If `is_batched`, `shape` is that of one sample, of any rank, and omits the batch axis.
    """

    op: Any
    inputs: tuple[Instruction, ...]
    attributes: Params
    shape: Shape
    dtype: DType = FLOAT64
    is_batched: bool = True
    name: str | None = None
    index: int = 0  # in its program, so an instruction sorts after its inputs

    @property
    def width(self) -> int:
        """The number of elements in `shape`."""
        return math.prod(self.shape)

    @property
    def is_elementwise(self) -> bool:
        """Whether each element depends only on the same element of each input."""
        return bool(self.inputs) and self.op.elementwise

    def to_abstract(self, batch_size: int) -> AbstractArray | Number:
        """The value's type, with the batch axis if it has one; or the number that it is."""
        if self.op in ("constant", "number"):
            return self.attributes["value"]  # type: ignore[no-any-return]
        shape = (batch_size, *self.shape) if self.is_batched else self.shape
        return create_abstract_array(shape, self.dtype, is_batched=self.is_batched)


class Program:
    """Instructions, some of which are the `inputs` and some the `outputs`."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []
        self.inputs: list[Instruction] = []
        self.outputs: list[Instruction] = []

    @classmethod
    def from_tape(
        cls,
        tape: Sequence[tuple[Tensor, Node]],
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
    ) -> Program:
        """The program of a tracer's tape. `inputs` must include every tensor that it only reads."""
        program, instructions = cls(), dict[Tensor, Instruction]()
        for index, tensor in enumerate(inputs):
            instructions[tensor] = program.append(describe(tensor, "input", (), {"index": index}))
        program.inputs = list(program.instructions)
        program.add_tape(tape, instructions, has_variable_numbers=True)
        program.outputs = [instructions[tensor] for tensor in outputs]
        return program

    def append(self, instruction: Instruction) -> Instruction:
        """Add an instruction as it is."""
        instruction.index = len(self.instructions)
        self.instructions.append(instruction)
        return instruction

    def add(self, instruction: Instruction) -> Instruction:
        """Add an instruction, and return its value. A subclass may simplify it first."""
        return self.append(instruction)

    def add_constant(self, value: Number) -> Instruction:
        """Add a Python number."""
        return self.add(Instruction("constant", (), {"value": value}, (), is_batched=False))

    def add_tape(
        self,
        tape: Iterable[tuple[Tensor, Node]],
        instructions: dict[Tensor, Instruction],
        has_variable_numbers: bool = False,
    ) -> None:
        """Add a tape's operations. `instructions` maps its leaves, and gains its results."""
        number_indices = itertools.count()

        def add_operand(op: Primitive, index: int, x: Tensor | Number) -> Instruction:
            if isinstance(x, Tensor):
                return instructions[x]
            if not has_variable_numbers or is_static(op, index, x):
                return self.add_constant(x)
            attributes = {"value": x, "index": next(number_indices)}
            return self.add(Instruction("number", (), attributes, (), is_batched=False))

        for tensor, node in tape:
            inputs = tuple(add_operand(node.op, i, x) for i, x in enumerate(node.inputs))
            instructions[tensor] = self.add(describe(tensor, node.op, inputs, node.params))

    def get_signature(self) -> Hashable:
        """A key that is equal for programs that compute the same, whatever their names."""
        instructions = [
            (x.op, *[i.index for i in x.inputs], repr(x.attributes), x.shape, x.dtype)
            for x in self.instructions
        ]
        return *instructions, *[x.index for x in self.outputs]


def describe(
    tensor: Tensor, op: Primitive | str, inputs: tuple[Instruction, ...], attributes: Params
) -> Instruction:
    """An instruction that has the type and the name of `tensor`."""
    is_batched = getattr(tensor.array, "is_batched", False)
    shape = tensor.shape[1:] if is_batched else tensor.shape
    return Instruction(op, inputs, attributes, shape, tensor.dtype, is_batched, tensor.name)


def find_ancestors(
    roots: Iterable[Instruction], boundary: Collection[Instruction] = ()
) -> list[Instruction]:
    """The roots and all that they depend on, in order, looking no further back than `boundary`."""
    visited = set(roots)
    pending = list(visited)
    while pending:
        instruction = pending.pop()
        for source in () if instruction in boundary else instruction.inputs:
            if source not in visited:
                visited.add(source)
                pending.append(source)
    return sorted(visited, key=lambda instruction: instruction.index)
