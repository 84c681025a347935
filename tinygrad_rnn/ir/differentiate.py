"""A program's gradients, from tracing the engine's own reverse pass and VJPs."""

from collections.abc import Collection, Sequence

from ..core.graph import Node
from ..core.mode import no_grad, use_interpreter
from ..core.tensor import Tensor
from ..core.walk import backpropagate, select_descendants
from .abstract import AbstractArray
from .program import Instruction, Program
from .tracer import Tracer


def differentiate(
    program: Program,
    seeds: Sequence[tuple[Instruction, Instruction]],
    sources: Collection[Instruction],
    batch_size: int = 2,
) -> dict[Instruction, Instruction]:
    """Add instructions for the gradients of `sources`, and return each one that `seeds` reach.

    A seed is a result and the instruction that holds its gradient. Every gradient is masked: where
    it is 0, it stays 0 through an infinite derivative.
    """
    with use_interpreter(None), no_grad():
        tracer, tape = Tracer(), list[tuple[Tensor, Node | None]]()
        operands = {x: x.to_abstract(batch_size) for x in program.instructions}
        tensors = {
            x: tracer.wrap_symbolic(array)
            for x, array in operands.items()
            if isinstance(array, AbstractArray)
        }
        for instruction, tensor in tensors.items():
            node = None
            if instruction.inputs and instruction.op.vjps:
                inputs = [tensors.get(x, operands[x]) for x in instruction.inputs]
                arrays = [operands[x] for x in instruction.inputs]
                node = Node(instruction.op, inputs, arrays, instruction.attributes)
            tape.append((tensor, node))

        def run_reverse_pass() -> dict[Tensor, Tensor]:
            totals: dict[Tensor, Tensor] = {}
            for result, seed in ((tensors[x], tensors[g]) for x, g in seeds):
                totals[result] = totals[result] + seed if result in totals else seed
            path = select_descendants([tensors[x] for x in sources], tape)
            return dict(backpropagate(path, totals, create_graph=True, mask_all=True))

        gradients = tracer.trace(run_reverse_pass)
    instructions = {tensor: x for x, tensor in tensors.items()}
    program.add_tape(tracer.tape, instructions)
    return {x: instructions[gradients[tensors[x]]] for x in sources if tensors[x] in gradients}


def find_differentiable_inputs(output: Instruction) -> set[int]:
    """The indices of the program's inputs to which a gradient of `output` flows."""
    visited, pending = {output}, [output]
    while pending:
        instruction = pending.pop()
        vjps = instruction.op.vjps if instruction.inputs else ()
        for i, source in enumerate(instruction.inputs if vjps else ()):
            if vjps[min(i, len(vjps) - 1)] and source not in visited:  # a `Variadic` has one VJP
                visited.add(source)
                pending.append(source)
    return {x.attributes["index"] for x in visited if x.op == "input"}
