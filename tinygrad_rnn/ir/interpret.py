"""Running a program again."""

from collections.abc import Callable, Sequence

from ..core.graph import Operand
from .program import Instruction, Program


def call_primitive(instruction: Instruction, operands: list[Operand]) -> Operand:
    """An instruction's primitive on arrays or on tensors."""
    return instruction.op(*operands, **instruction.attributes)


def interpret(
    program: Program,
    inputs: Sequence[Operand],
    execute: Callable[[Instruction, list[Operand]], Operand] = call_primitive,
) -> list[Operand]:
    """A program's outputs, where `execute` computes each instruction from its inputs' values."""
    values = list(inputs)
    for instruction in program.instructions[len(values) :]:
        if isinstance(instruction.op, str):
            values.append(instruction.attributes["value"])
        else:
            values.append(execute(instruction, [values[x.index] for x in instruction.inputs]))
    return [values[output.index] for output in program.outputs]
