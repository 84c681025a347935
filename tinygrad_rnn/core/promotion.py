"""Type promotion: the device and the float dtype in which an operation computes.

Numbers, lists, arrays and integer tensors take the dtype of the widest float tensor. If there is
none, as in `mask * 0.1`, the result is weakly typed, as in JAX: it is float32, but also keeps its
float64 elements in `unrounded`, which it supplies if it later meets a float64 tensor.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from .arrays import FLOAT32
from .backend import Array, DeviceError, DType, convert_array, get_device
from .graph import Operand, Primitive, Value

# Tensors and Python numbers; their arrays; which of them require a gradient; the float dtype.
type Arguments = tuple[Sequence[Operand], list[Array], list[bool], DType | None]


def unpack_arguments(op: Primitive, args: Sequence[Any], tensor_type: Any) -> Arguments:
    """An operation's arguments, promoted unless they are numbers and tensors of one float type."""
    arrays, needs_grad, dtype, array_type = [], [], None, None
    for arg in args:
        if isinstance(arg, Value):
            array = arg.array
            if dtype is None:
                dtype, array_type = array.dtype, type(array)
            if (
                array.dtype is not dtype
                or type(array) is not array_type
                or arg.unrounded is not None
            ):
                return promote_arguments(op, args, tensor_type)
            arrays.append(array)
            needs_grad.append(arg._requires_grad)
        elif type(arg) in (int, float):
            arrays.append(arg)
            needs_grad.append(False)
        else:
            return promote_arguments(op, args, tensor_type)
    return args, arrays, needs_grad, dtype if dtype is not None and dtype.kind == "f" else None


def promote_arguments(op: Primitive, args: Sequence[Any], tensor_type: Any) -> Arguments:
    """Convert each argument to a Python number or a `tensor_type`, all on one device."""
    tensors = [arg for arg in args if isinstance(arg, tensor_type)]
    devices = {tensor.device for tensor in tensors} or {get_device()}
    if len(devices) > 1:
        raise DeviceError(
            f"{op.name}: one tensor is on 'cpu' and another on 'cuda'. Move one with .to(device)"
        )
    (device,) = devices
    dtype = _get_float_dtype(tensors)

    def promote(arg: Any) -> Operand:
        if isinstance(arg, int | float | np.number | np.bool_):
            return np.asarray(arg).item()
        if isinstance(arg, tensor_type):
            return arg.to(dtype=dtype) if arg.dtype.kind in "iu" else arg
        is_mask = getattr(arg, "dtype", None) == np.bool_
        tensor = tensor_type(arg, dtype=None if is_mask else dtype, device=device)
        if dtype is None and isinstance(arg, list | tuple) and tensor.dtype == FLOAT32:
            return tensor_type.from_weak_array(convert_array(arg, device, np.float64))
        return tensor

    inputs = [promote(arg) for arg in args]
    dtype = _get_float_dtype(inputs)
    arrays = [_get_array(x, dtype) for x in inputs]
    return inputs, arrays, [isinstance(x, Value) and x._requires_grad for x in inputs], dtype


def _get_float_dtype(inputs: Sequence[Operand]) -> DType | None:
    """The widest dtype of the float tensors that are not weakly typed."""
    dtypes = [x.array.dtype for x in inputs if isinstance(x, Value) and x.unrounded is None]
    return max((dtype for dtype in dtypes if dtype.kind == "f"), default=None)


def _get_array(x: Operand, dtype: DType | None) -> Array:
    if not isinstance(x, Value):
        return x
    is_rounded = x.unrounded is None or (dtype is not None and dtype == FLOAT32)
    return x.array if is_rounded else x.unrounded
