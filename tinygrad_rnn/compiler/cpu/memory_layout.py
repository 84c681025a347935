"""The layout of a compiled loop's working memory.

Compiled loops compute only on this memory, whose rows are padded and aligned. The caller's arrays,
which may have any sizes and strides, are copied in and out.

There are three allocations. The packed parameters are shared by all threads. Each thread group has
a workspace, with the buffers saved for the backward loop and the running loop's other buffers. In
the backward loop it also has accumulators, with its partial sum of each parameter's gradient.
"""

from typing import Any

from ...core import primitives as ops
from ...ir.array_functions import TracedPrimitive
from ...ir.program import Instruction, find_ancestors
from ..integer_math import round_up
from ..plan import Plan
from ..row_program import ParameterGradient
from ..schedule import LOOP, Buffer, Loop, MatmulStage
from .machine import Target

CACHE_LINE = 64
_WEIGHT_BYTES_PER_THREAD = 2**18
# These can produce a denormal from a normal number, or the reverse: log(exp(−90)) is −90.
_DENORMAL_SENSITIVE_OPS = {ops.exp, ops.softplus, ops.log, ops.sqrt, ops.divide, ops.power}
_DENORMAL_SENSITIVE_OPS |= {ops.normal_cdf}


class MemoryLayout:
    """Offsets and sizes in bytes. Those that depend on the call work on integers or registers."""

    def __init__(self, plan: Plan, target: Target) -> None:
        self.target = target
        buffers = [
            buffer for loop in (plan.forward, plan.backward) if loop for buffer in loop.buffers
        ]
        self.widest_row_size = max(self.get_row_stride(buffer.widths) for buffer in buffers)
        self.keeps_denormals = any(
            map(_needs_denormals, find_ancestors(plan.forward_step.get_results()))
        )
        self.loops = [plan.forward, *([plan.backward] if plan.backward else [])]
        self.packed: dict[Instruction, int] = {}  # the offset of each vector and weight
        self.packed_size = 0
        for loop in self.loops:
            matmuls = [stage for stage in loop.stages if isinstance(stage, MatmulStage)]
            for value in [v for stage in matmuls for v in stage.values] + loop.vectors:
                if value not in self.packed:
                    self.packed[value] = self.packed_size
                    depth = value.inputs[0].width if value.inputs else 1
                    self.packed_size += depth * target.get_padded_size(value.width)
        self.packed_size = round_up(self.packed_size, CACHE_LINE)
        self.recurrent_size = sum(  # of the weights that every step reads
            stage.left.width * target.get_padded_size(value.width)
            for stage in plan.forward.phases[LOOP]
            if isinstance(stage, MatmulStage)
            for value in stage.values
        )
        self.max_group_size = max(1, self.recurrent_size // _WEIGHT_BYTES_PER_THREAD)

        self.accumulators: list[tuple[ParameterGradient, int]] = []
        self.accumulators_size = 0
        for gradient in plan.backward_step.parameter_gradients if plan.backward_step else ():
            self.accumulators.append((gradient, self.accumulators_size))
            row_stride = self.get_row_stride([gradient.right.width])
            self.accumulators_size += len(gradient.target.rows) * row_stride

        self.gradient_shapes = plan.parameter_gradient_shapes

        self.saved = [buffer for buffer in plan.forward.buffers if buffer.span == "all"]
        # For each loop: bytes for one sample, as (each step, each step of a chunk, just once).
        self._sample_sizes: list[tuple[int, int, int]] = [
            (
                self._sum_row_strides(loop, "all"),
                self._sum_row_strides(loop, "chunk"),
                self.compute_offsets(loop, 0, 0, 1)[1],
            )
            for loop in self.loops
        ]

    def get_row_stride(self, widths: list[int]) -> int:
        """The row stride: an odd number of cache lines, so a column spans all cache sets."""
        return round_up(sum(map(self.target.get_padded_size, widths)), CACHE_LINE) | CACHE_LINE

    def _sum_row_strides(self, loop: Loop, span: str) -> int:
        return sum(self.get_row_stride(b.widths) for b in self.get_buffers(loop) if b.span == span)

    def get_buffers(self, loop: Loop) -> list[Buffer]:
        """The buffers that a loop uses, in address order."""
        return self.saved + [buffer for buffer in loop.buffers if buffer.span != "all"]

    def compute_offsets(
        self, loop: Loop, steps: Any, chunk: Any, rows: Any
    ) -> tuple[dict[Buffer, Any], Any]:
        """The offset of each buffer, and the end of the last one."""
        offsets, end = {}, 0
        for buffer in self.get_buffers(loop):
            offsets[buffer] = end
            step_counts = {"all": steps, "chunk": chunk, "step": 1}
            step_count = step_counts[buffer.span] + int(buffer.is_carried)
            end = end + step_count * rows * self.get_row_stride(buffer.widths)
        return offsets, end

    def get_workspace_size(self, steps: int, chunk: int, rows: int) -> int:
        """The bytes that one thread group needs for its buffers."""
        sizes = [steps * a + chunk * b + c for a, b, c in self._sample_sizes]
        return rows * max(sizes)


def _needs_denormals(value: Instruction) -> bool:
    """Whether flushing denormals to zero could cause more than a denormal-sized error."""
    has_constant_operand = bool(value.inputs) and value.inputs[-1].op in ("constant", "vector")
    if value.op is ops.divide and has_constant_operand:
        return False
    return value.op in _DENORMAL_SENSITIVE_OPS or isinstance(value.op, TracedPrimitive)
