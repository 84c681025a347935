"""Abstract arrays, which have a type but no elements, and the type of each operation's result."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from ..core import primitives as ops
from ..core.backend import DeviceError, DType, Shape
from ..core.graph import Params, Primitive
from ..core.mode import use_interpreter
from ..core.tensor import Tensor, evaluate, wrap_array
from .errors import UntraceableError

type Number = bool | int | float


class AbstractArray:
    """The type of an array. If `is_batched`, index b of axis 0 depends on sample b alone."""

    device = "cpu"

    def __init__(self, shape: Shape, dtype: DType, is_batched: bool, is_weak: bool) -> None:
        self.shape, self.dtype, self.is_batched, self.is_weak = shape, dtype, is_batched, is_weak
        self.ndim, self.size = len(shape), math.prod(shape)

    def __len__(self) -> int:
        return self.shape[0]

    def _read(self, *args: object, **kwargs: object) -> NoReturn:
        raise UntraceableError("reads a tensor's elements (with `if`, .item() or .numpy(), say)")

    __array__ = item = get = _read


class _AbstractCudaArray(AbstractArray):
    device = "cuda"
    __cuda_array_interface__ = None  # read by `get_array_device`


def create_abstract_array(
    shape: Shape, dtype: DType, device: str = "cpu", is_batched: bool = True, is_weak: bool = False
) -> AbstractArray:
    """A new abstract array on "cpu" or "cuda"."""
    array_type = AbstractArray if device == "cpu" else _AbstractCudaArray
    return array_type(shape, dtype, is_batched, is_weak)


def infer_result(
    op: Primitive, operands: Sequence[AbstractArray | Number], params: Params
) -> AbstractArray:
    """The type of an operation's result, found by evaluating it on examples."""
    arrays = [x for x in operands if isinstance(x, AbstractArray)]
    if len(devices := {x.device for x in arrays}) > 1:
        raise DeviceError(f"{op.name}: one tensor is on 'cpu' and another on 'cuda'")
    shape = None  # where it is known, examples of one element suffice
    if op.elementwise:
        shape = np.broadcast_shapes(*(x.shape for x in arrays))
    elif op is ops.matmul and arrays[0].shape[-1] == arrays[1].shape[-2]:
        a, b = (x.shape for x in arrays)
        shape = (*np.broadcast_shapes(a[:-2], b[:-2]), a[-2], b[-1])
    examples = [
        _create_example(x, x.shape if shape is None else (1,) * x.ndim)
        if isinstance(x, AbstractArray)
        else x
        for x in operands
    ]
    on_host = {**params, "device": None} if "device" in params else params
    with use_interpreter(None):
        result = evaluate(op, examples, on_host)
    shape = result.shape if shape is None else shape
    device = params.get("device") or devices.pop()
    is_batched = _keeps_batch_axis(op, arrays, params, shape)
    return create_abstract_array(
        shape, result.dtype, device, is_batched, result.unrounded is not None
    )


def _create_example(array: AbstractArray, shape: Shape) -> Tensor:
    example = wrap_array(np.broadcast_to(np.ones((), array.dtype), shape))
    example.unrounded = np.broadcast_to(1.0, shape) if array.is_weak else None
    return example


def _keeps_batch_axis(
    op: Primitive, arrays: Sequence[AbstractArray], params: Params, shape: Shape
) -> bool:
    """Whether index b of the result's axis 0 depends on no other sample than b."""
    batched = [x for x in arrays if x.is_batched]
    if not batched or any(x.shape[:1] != shape[:1] for x in batched):
        return False
    has_same_rank = all(x.ndim == len(shape) for x in batched)
    if op is ops.matmul:  # a matrix on the right is summed along its axis 0
        return has_same_rank and (len(shape) > 2 or not arrays[1].is_batched)
    if op.elementwise or op in (ops.convert, ops.broadcast_to):
        return has_same_rank
    if op in (ops.reduce_sum, ops.reduce_max, ops.reduce_min):
        return 0 not in params["axis"]
    if op is ops.argmax:
        return params["axis"] not in (None, 0)
    if op in (ops.concat, ops.stack):
        return bool(params["axis"] > 0)
    if op is ops.transpose:
        return bool(params["axes"][0] == 0)
    if op is ops.getitem:
        return _index_keeps_batch_axis(params["index"], batched[0].shape)
    if op is ops.scatter:
        return all(_index_keeps_batch_axis(index, shape) for index in params["indices"])
    return op is ops.reshape or hasattr(op, "keeps_batch_axis")


def _index_keeps_batch_axis(index: tuple[Any, ...], shape: Shape) -> bool:
    samples = np.arange(shape[0]).reshape(-1, *[1] * (len(shape) - 1))
    selected = np.broadcast_to(samples, shape)[index]
    return selected.shape[:1] == shape[:1] and bool(np.equal(selected.T, samples.ravel()).all())
