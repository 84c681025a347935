"""Second pass: the backward step, from the engine's own reverse pass and VJPs."""

from collections.abc import Collection, Iterator

from ..core import primitives as ops
from ..ir.differentiate import differentiate
from ..ir.program import Instruction
from .row_program import Block, Carry, LoopBody, ParameterGradient, RowProgram, get_block
from .split import KernelArrays


def differentiate_step(
    forward: LoopBody, program: RowProgram, arrays: KernelArrays, needs_grad: Collection[int]
) -> LoopBody:
    """The backward step, with the gradients of the inputs whose indices are in `needs_grad`."""
    carries = forward.carries  # each is differentiated, even if the initial state needs no gradient
    leaves = [
        value
        for value in program.instructions
        if value.op in ("sequence", "vector", "weight") and get_block(value).array in needs_grad
    ]
    incoming = [program.append_source("carried", x.old.width, x.end) for x in carries]
    seeds = [(carry.new.inputs[0], g) for carry, g in zip(carries, incoming, strict=True)]
    seeds += [(x.inputs[0], program.add_source("sequence", block)) for x, block in forward.writes]
    gradients = differentiate(program, seeds, [*[carry.old for carry in carries], *leaves])

    def copy_gradient(value: Instruction) -> Instruction:
        return program.append_copy(gradients.get(value) or program.add_constant(0), value.width)

    def get_target(value: Instruction) -> Block:
        return (block := get_block(value))._replace(array=arrays.get_gradient(block.array))

    backward = LoopBody([], [], [])
    for carry, g in zip(carries, incoming, strict=True):
        end = get_target(carry.old) if get_block(carry.old).array in needs_grad else None
        backward.carries.append(Carry(g, copy_gradient(carry.old), carry.end, end))
    for leaf in leaves:
        if arrays.inputs[get_block(leaf).array].role == "context":  # summed over time
            total = program.append_source("carried", leaf.width)
            new = (
                program.add_operation(ops.add, [total, gradients[leaf]])
                if leaf in gradients
                else total
            )
            backward.carries.append(Carry(total, program.append_copy(new), None, get_target(leaf)))
        elif leaf.op == "sequence":
            backward.writes.append((copy_gradient(leaf), get_target(leaf)))
        elif leaf in gradients:
            is_vector = leaf.op == "vector"
            terms = [(None, gradients[leaf])] if is_vector else _find_terms(gradients[leaf])
            for left, right in terms:
                right = program.materialize(right)
                backward.parameter_gradients.append(
                    ParameterGradient(left, right, get_target(leaf))
                )
    return backward


def _find_terms(gradient: Instruction) -> Iterator[tuple[Instruction, Instruction]]:
    """Each (a, g) of a weight's gradient, which is a sum of matmuls aᵀ g."""
    if gradient.op is ops.add:
        for term in gradient.inputs:
            yield from _find_terms(term)
    else:
        transposed, g = gradient.inputs
        yield transposed.inputs[0], g
