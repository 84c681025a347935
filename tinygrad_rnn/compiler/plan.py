"""The passes after `split`: from a step in blocks to the loops that a backend emits."""

from collections.abc import Collection
from typing import NamedTuple

from ..core.backend import DType, Shape
from .differentiate import differentiate_step
from .row_program import LoopBody, RowProgram
from .schedule import Loop, schedule
from .split import KernelArrays


class Plan(NamedTuple):
    """A step after each pass. The backward parts are None when no gradient is needed."""

    dtype: DType
    arrays: KernelArrays
    forward_step: LoopBody
    backward_step: LoopBody | None
    forward: Loop
    backward: Loop | None

    @property
    def parameter_gradient_shapes(self) -> dict[int, Shape]:
        """The shape of each array that receives a parameter's gradient, by its index."""
        return {
            self.arrays.get_gradient(i): self.arrays.inputs[i].shape
            for i in sorted(self.differentiated_inputs)
            if self.arrays.inputs[i].role in ("vector", "weight")
        }

    @property
    def differentiated_inputs(self) -> set[int]:
        """The inputs for which the backward loop writes a gradient."""
        carries, writes, sums = self.backward_step or ([], [], [])
        blocks = [c.end for c in carries] + [b for _, b in writes] + [x.target for x in sums]
        return {block.array - self.arrays.get_gradient(0) for block in blocks if block}


def create_plan(
    program: RowProgram,
    arrays: KernelArrays,
    forward: LoopBody,
    dtype: DType,
    needs_grad: Collection[int],
) -> Plan:
    """Plan a scan that gives the gradients of the traced inputs with indices in `needs_grad`."""
    indices = {i for i, x in enumerate(arrays.inputs) if x.source in needs_grad}
    backward = differentiate_step(forward, program, arrays, indices) if indices else None
    return Plan(dtype, arrays, forward, backward, *schedule(forward, backward, program))
