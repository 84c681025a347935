"""What NumPy's functions do with a tensor: run our operation, read the elements, or raise."""

import inspect
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np

from . import primitives as ops
from .graph import Operand, Primitive, Value
from .mode import mode


def _with_float_input(op: Primitive) -> Callable[[Operand], Operand]:
    return lambda x: op(x if x.dtype.kind == "f" else x * 1.0)


_UFUNCS: dict[np.ufunc, Callable[..., Operand]] = {
    **{getattr(np, op.name): op for op in (ops.add, ops.subtract, ops.multiply, ops.divide)},
    **{getattr(np, op.name): op for op in (ops.power, ops.negative, ops.absolute)},
    **{getattr(np, op.name): op for op in (ops.maximum, ops.minimum, ops.less, ops.less_equal)},
    **{getattr(np, op.name): op for op in (ops.equal, ops.not_equal)},
    **{
        getattr(np, op.name): _with_float_input(op) for op in (ops.exp, ops.log, ops.sqrt, ops.tanh)
    },
    **{
        getattr(np, op.name): _with_float_input(op)
        for op in (ops.expm1, ops.log1p, ops.sin, ops.cos, ops.floor)
    },
    np.sign: ops.sign,
    np.rint: _with_float_input(ops.rint),
    **dict.fromkeys((np.logical_and, np.bitwise_and), ops.logical_and),
    **dict.fromkeys((np.logical_or, np.bitwise_or), ops.logical_or),
    np.greater: lambda a, b: ops.less(b, a),
    np.greater_equal: lambda a, b: ops.less_equal(b, a),
    np.square: lambda x: ops.power(x, 2),
    np.matmul: lambda a, b: operator.matmul(a, b) if isinstance(a, Value) else b.__rmatmul__(a),
}
# Each is a method of `Tensor` whose first argument is the same as NumPy's second.
_METHODS = {np.sum, np.mean, np.var, np.max, np.min, np.reshape, np.transpose}
_METHODS |= {np.std, np.prod, np.all, np.any, np.squeeze}
_FUNCTIONS: dict[Callable[..., Any], tuple[Callable[..., Any], inspect.Signature]] = {}
_READS_ONLY_THE_SHAPE = {np.zeros_like, np.ones_like, np.empty_like}
_READERS = ("matplotlib", "mpl_toolkits", "seaborn", "pandas", "numpy.testing", "numpy.ma")
_EQUIVALENTS = {
    "dot": "a @ b",
    "concatenate": "tr.concat",
    "stack": "tr.stack",
    "split": "tr.split",
    "where": "tr.where",
    "clip": "tr.clip(x, min, max)",
}


def implements[Function: Callable[..., Any]](
    numpy_function: Callable[..., Any],
) -> Callable[[Function], Function]:
    """Have NumPy's function run the decorated one, if that has all the parameters of the call."""

    def register(function: Function) -> Function:
        _FUNCTIONS[numpy_function] = function, inspect.signature(function)
        return function

    return register


def _accepts(signature: inspect.Signature, args: Any, kwargs: dict[str, Any]) -> bool:
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        return False
    return True


def call_ufunc(_: Value, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
    """`Tensor.__array_ufunc__`, which `np.exp(tensor)` and `array * tensor` call."""
    if "out" in kwargs or method == "at":
        raise TypeError(
            f"np.{ufunc.__name__} cannot write in place (out=, or `array += tensor`) when an "
            "argument is a tensor: write `a = a + b`, or convert the tensor with .numpy()"
        )
    if method == "__call__" and not kwargs and ufunc in _UFUNCS:
        return _UFUNCS[ufunc](*args)
    return _call_on_arrays(getattr(ufunc, method), ufunc.__name__, args, kwargs)


def call_function(
    _: Value, function: Callable[..., Any], types: object, args: Any, kwargs: dict[str, Any]
) -> Any:
    """`Tensor.__array_function__`, which `np.dot(array, tensor)` and the like call."""
    if function in (np.shape, np.ndim) and args:
        return getattr(args[0], function.__name__)
    if function in _READS_ONLY_THE_SHAPE and args and isinstance(args[0], Value):
        example = np.broadcast_to(np.zeros((), args[0].array.dtype), args[0].array.shape)
        return function(example, *args[1:], **kwargs)
    if function is np.swapaxes or mode.interpreter or _would_cut_graph((args, kwargs), depth=2):
        is_method = function is np.swapaxes or (function in _METHODS and len(args) <= 2)
        has_method = is_method and args and isinstance(args[0], Value)
        if has_method and kwargs.keys() <= {"axis", "keepdims"}:
            return getattr(args[0], function.__name__)(*args[1:], **kwargs)
        if function in _FUNCTIONS and _accepts(_FUNCTIONS[function][1], args, kwargs):
            return _FUNCTIONS[function][0](*args, **kwargs)
    return _call_on_arrays(function, function.__name__, args, kwargs)


def _call_on_arrays(
    function: Callable[..., Any], name: str, args: Any, kwargs: dict[str, Any]
) -> Any:
    """Call a function on NumPy copies, and raise if that has cut a result off from the graph."""
    tensors: list[Any] = []
    _map_tensors((args, kwargs), tensors.append)
    if not tensors:  # they are in a container of another type, which NumPy converts itself
        raise TypeError(f"np.{name} takes tensors only directly, or in lists and tuples")
    result = function(*_map_tensors(args, np.asarray), **_map_tensors(kwargs, np.asarray))
    is_reading = function in _READS_ONLY_THE_SHAPE or function is np.histogram
    if _has_floats(result) and not is_reading and _would_cut_graph(tensors, depth=3):
        raise TypeError(
            f"np.{name} got a tensor with requires_grad=True, and its result would have no "
            f"gradient. Use {_EQUIVALENTS.get(name, 'tensor operations')}; or, to read the "
            "elements only, pass tensor.detach() or tensor.numpy()"
        )
    return result


def _would_cut_graph(args: Any, depth: int) -> bool:
    """Whether an argument needs a gradient, and the caller, `depth` frames up, is not a plot."""
    needs_grad: list[bool] = []
    _map_tensors(args, lambda x: needs_grad.append(x._requires_grad))
    caller = sys._getframe(depth).f_globals.get("__name__", "")
    return mode.grad and any(needs_grad) and not caller.startswith(_READERS)


def _map_tensors(item: Any, function: Callable[[Value], object]) -> Any:
    """Nested lists, tuples and dicts, with `function` applied to each tensor in them."""
    if type(item) is dict:
        return {key: _map_tensors(part, function) for key, part in item.items()}
    if isinstance(item, list | tuple):
        parts = [_map_tensors(part, function) for part in item]
        return parts if isinstance(item, list) else tuple(parts)
    return function(item) if isinstance(item, Value) else item


def _has_floats(result: object) -> bool:
    if isinstance(result, list | tuple):
        return any(map(_has_floats, result))
    is_numeric = isinstance(result, np.ndarray | np.generic | float | complex)
    return is_numeric and np.asarray(result).dtype.kind in "fc"
