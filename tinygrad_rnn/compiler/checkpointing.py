"""Gradient checkpointing: save a matrix state once a segment, and recompute it within each.

A d × d state saved at every step soon outgrows memory, and is cheap to compute again.
"""

import math
from typing import Any, NamedTuple, Protocol

from ..core.backend import Array, get_array_device, get_array_module
from .plan import Plan

MAX_SAVED_BYTES = 2**26  # a scan that would save more is run in segments


class ScanKernel(Protocol):
    """A plan, compiled for one device. For the order of `arrays`, see `split.KernelArrays`.

    Sequences and contexts are (T, batch, width) in the order they are visited; states, and a
    context's gradient, (batch, width); vectors (width,); and weights (rows, width). All may have
    any strides. The array of Python numbers is on the host.
    """

    def forward(self, arrays: list[Array]) -> Any:
        """Fill in the outputs, and return what `backward` will need."""

    def backward(self, arrays: list[Array], saved: Any) -> None:
        """Fill in the inputs' gradients; one that is not needed is None. This consumes `saved`."""

    def discard(self, saved: Any) -> None:
        """Release the memory of a forward call that will have no backward call."""


class _Checkpoints(NamedTuple):
    segments: list[slice]
    states: list[list[Array]]  # at the start of each segment
    saved: Any  # by the last segment's forward call


class CheckpointedKernel:
    """Runs a kernel over segments of time. Its plan must give every state's gradient."""

    def __init__(self, kernel: ScanKernel, plan: Plan) -> None:
        self._kernel, self._arrays = kernel, plan.arrays
        saved = [buffer for buffer in plan.forward.buffers if buffer.span == "all"]
        self._saved_bytes = sum(sum(buffer.widths) for buffer in saved) * plan.dtype.itemsize
        self._states = slice(1, 1 + plan.arrays.state_count)
        self._ys = plan.arrays.get_output(0)

    def forward(self, arrays: list[Array]) -> _Checkpoints:
        """Fill in the outputs, keeping only each segment's first states."""
        step_count, batch_size, _ = arrays[0].shape
        fitting = MAX_SAVED_BYTES // max(1, batch_size * self._saved_bytes)
        # At √T steps, the checkpoints take as much memory as one segment does.
        length = step_count if step_count <= fitting else max(math.isqrt(step_count), fitting // 4)
        segments = [slice(start, start + length) for start in range(0, step_count, length)]
        states, saved = [arrays[self._states]], None
        for segment in segments:
            if saved is not None:
                self._kernel.discard(saved)
            finals = arrays[self._ys + 1 :]
            states.append(finals if segment is segments[-1] else _create_like(finals))
            saved = self._kernel.forward(self._select(arrays, segment, states[-2], states[-1]))
        return _Checkpoints(segments, states[:-1], saved)

    def backward(self, arrays: list[Array], checkpoints: _Checkpoints) -> None:
        """Fill in the inputs' gradients, one segment at a time from the last."""
        segments, states, saved = checkpoints
        first_gradient, roles = self._arrays.get_gradient(0), [x.role for x in self._arrays.inputs]
        seeds, totals = arrays[self._ys + 1 : first_gradient], arrays[first_gradient:]
        for segment in reversed(segments):
            call, is_last = (
                self._select(arrays, segment, states.pop(), seeds),
                segment is segments[-1],
            )
            if not is_last:
                outputs = _create_like(call[self._ys :])
                saved = self._kernel.forward(call[: self._ys] + outputs)
            gradients = []
            for role, total in zip(roles, totals, strict=True):
                is_direct = segment is segments[0] if role == "state" else is_last
                if total is None or role == "sequence":
                    gradients.append(total if total is None else total[segment])
                else:
                    gradients += [total] if is_direct else _create_like([total])
            self._kernel.backward(call + gradients, saved)
            for role, total, gradient in zip(roles, totals, gradients, strict=True):
                if role not in ("sequence", "state") and gradient is not total:
                    total += gradient
            seeds = gradients[self._states]

    def discard(self, checkpoints: _Checkpoints) -> None:
        """Release the memory of a forward call that will have no backward call."""
        self._kernel.discard(checkpoints.saved)

    def _select(
        self, arrays: list[Array], segment: slice, states: list[Array], finals: list[Array]
    ) -> list[Array]:
        """A segment's inputs, then its outputs or their gradients."""
        selected = [x[segment] if x.ndim == 3 else x for x in arrays[: self._ys + 1]]
        selected[self._states] = states
        return selected + finals


def _create_like(arrays: list[Array]) -> list[Array]:
    return [get_array_module(get_array_device(x)).empty(x.shape, x.dtype) for x in arrays]
