"""Scores as probabilities."""

from ..core.functions import as_float, exp, log
from ..core.tensor import Tensor, TensorLike
from ..core.torch_spellings import explain_torch_keywords
from .fusion import fused


@explain_torch_keywords
def softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """Probabilities that sum to 1 along an axis, in x's shape."""
    x = as_float(x)
    return _fused_softmax(x) if _is_last_axis(axis, x) else _softmax(x, axis)


@explain_torch_keywords
def log_softmax(x: TensorLike, axis: int = -1) -> Tensor:
    """The logarithm of `softmax`, in x's shape, accurate where a probability is tiny."""
    x = as_float(x)
    return _fused_log_softmax(x) if _is_last_axis(axis, x) else _log_softmax(x, axis)


def subtract_max(x: Tensor, axis: int = -1) -> Tensor:
    """Subtract the largest element: softmax does not change, and exp cannot overflow."""
    return x - x.detach().max(axis, keepdims=True)


def _softmax(x: Tensor, axis: int = -1) -> Tensor:
    weights = exp(subtract_max(x, axis))
    return weights / weights.sum(axis, keepdims=True)


def _log_softmax(x: Tensor, axis: int = -1) -> Tensor:
    shifted = subtract_max(x, axis)
    return shifted - log(exp(shifted).sum(axis, keepdims=True))


def _is_last_axis(axis: int, x: Tensor) -> bool:
    return type(axis) is int and axis in (-1, x.ndim - 1)


_fused_softmax = fused("softmax")(_softmax)
_fused_log_softmax = fused("log_softmax")(_log_softmax)
