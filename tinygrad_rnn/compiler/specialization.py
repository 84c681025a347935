"""A fused function's compiled calls, forward and backward, for arguments of one memory layout."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from ..core.backend import Array, DType, Shape, get_array_module
from .backends import import_backend
from .fused_function import FusedFunction
from .strides import ArrayLayout


class Specialization:
    """The calls for arguments that have the given `layouts` and broadcast to `shape`."""

    def __init__(
        self,
        function: FusedFunction,
        device: str,
        dtype: DType,
        shape: Shape,
        layouts: Sequence[ArrayLayout],
    ) -> None:
        self._function, self._dtype, self._shape = function, dtype, shape
        self._xp, self._drops_axis = get_array_module(device), function.result.width == 1
        axis = len(shape) - 1 if function.has_reduction else None
        row_call = import_backend(device, "row_call").RowCall
        self._create_call = functools.partial(row_call, dtype, shape, axis)
        self._forward_call = self._create_call(function.forward, layouts)
        self._backward_calls: dict[Shape, Any] = {}  # by the seed's strides

        # The backward call's arrays are numbered: the forward call's, the seed, then its own.
        backward = function.backward
        values = [*function.inputs, *function.forward.writes, function.seed, *backward.writes]
        self._backward_reads = [values.index(value) for value in backward.reads]
        self._gradients = [values.index(g) if g else None for g in function.gradients]

    def forward(self, args: Sequence[Array]) -> tuple[Array, list[Array]]:
        """The result, and all that the call read and wrote."""
        reads = [np.asarray(x, self._dtype) if _is_number(x) else x for x in args]
        writes = self._forward_call(reads)
        return writes[0][..., 0] if self._drops_axis else writes[0], reads + writes

    def backward(self, saved: list[Array], g: Array) -> list[Array | None]:
        """Each argument's gradient, in `shape`. `g` need only broadcast to the result."""
        g = self._xp.asarray(g, self._dtype)
        arrays = [*saved, g[..., None] if self._drops_axis else g]
        if self._function.backward.writes:
            reads = [arrays[i] for i in self._backward_reads]
            if g.strides not in self._backward_calls:
                layouts = [(x.shape, x.strides, x.dtype) for x in reads]
                call = self._create_call(self._function.backward, layouts)
                self._backward_calls[g.strides] = call
            arrays += self._backward_calls[g.strides](reads)
        gradients, shape = [None if i is None else arrays[i] for i in self._gradients], self._shape
        return [
            x if x is None or x.shape == shape else np.broadcast_to(x, shape) for x in gradients
        ]


def _is_number(x: object) -> bool:
    return isinstance(x, int | float | np.floating)
