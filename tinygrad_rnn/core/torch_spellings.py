"""Errors that give our spelling for PyTorch's."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import numpy as np

_KEYWORDS = {
    "dim": "axis=",
    "dims": "axis=",
    "keepdim": "keepdims=",
    "shifts": "shift=",
    "diagonal": "k=",
    "start_dim": "x.reshape(len(x), -1) or the like",
}
# Methods of PyTorch's tensors that are functions of the same name here.
_FUNCTION_NAMES = """abs clip cos cumprod cumsum exp expm1 flip floor log log1p log_softmax
logsumexp relu roll round sigmoid sign sin softmax split sqrt tanh tril triu""".split()  # noqa: SIM905
_METHODS_AND_FUNCTIONS = {
    "unsqueeze": "an index with None, such as x[:, None]",
    "permute": "x.transpose(*axes)",
    "chunk": "tr.split(x, sections, axis)",
    "unbind": "list(x), after x.swapaxes(0, axis)",
    "clamp": "tr.clip(x, min, max)",
    "gather": "tr.take_along_axis(x, indices, axis)",
    "masked_fill": "tr.where(mask, value, x)",
    "pow": "x ** n",
    "numel": "x.size",
    "clone": "x itself, since no operation writes in place, or tr.Tensor(x) for a new leaf",
    **dict.fromkeys(("matmul", "mm", "bmm", "dot"), "a @ b"),
}
_METHODS = {
    **_METHODS_AND_FUNCTIONS,
    **{name: f"tr.{name}(x)" for name in _FUNCTION_NAMES},
    **dict.fromkeys(("view", "view_as"), "x.reshape(*shape)"),
    **dict.fromkeys(("expand", "expand_as"), "broadcasting, as in x + tr.zeros(shape)"),
    **dict.fromkeys(("data", "copy_"), "x.detach() to read, and x.assign(value) to write"),
    **{name: f'x.to("{name}")' for name in ("cpu", "cuda")},
    "float": "x.to(dtype=np.float32)",
    "double": "x.to(dtype=np.float64)",
    "long": "x.to(dtype=np.int64)",
    "dim": "x.ndim",
    "t": "x.T",
    "contiguous": "x itself, since every operation takes any memory layout",
    "requires_grad_": "x.requires_grad = True",
    "zero_": "x.assign(0), or optimizer.zero_grad() for gradients",
}
PACKAGE_SPELLINGS = {
    **_METHODS_AND_FUNCTIONS,
    **{name: f"x.{name}(axis)" for name in "sum mean var std prod max min argmax all any".split()},  # noqa: SIM905
    **{name: f"x.{name}()" for name in ("reshape", "transpose", "squeeze", "flatten")},
    **dict.fromkeys(("tensor", "as_tensor", "from_numpy"), "tr.Tensor(data)"),
    **{name: f"np.{name}" for name in ("float32", "float64", "int64")},
    "cat": "tr.concat(parts, axis)",
    "autograd": "tr.grad, or tr.primitive for a Function",
}
NN_SPELLINGS = {
    "ModuleList": "a list",
    "ModuleDict": "a dict",
    "ParameterList": "a list",
    "CrossEntropyLoss": "the function nn.cross_entropy",
    "MSELoss": "the function nn.mse_loss",
    "BCEWithLogitsLoss": "the function nn.binary_cross_entropy_with_logits",
    "functional": "the functions in tr and nn, such as tr.softmax and nn.cross_entropy",
    "utils": "optim.clip_grad_norm to clip, and layer(xs, lengths=lengths) to pack sequences",
    **{x: f"the function tr.{x.lower()}" for x in ("ReLU", "Tanh", "Sigmoid", "GELU", "SiLU")},
}


def _format_hint(theirs: str, ours: str) -> str:
    return f"{theirs} is PyTorch's spelling: use {ours}"


def create_attribute_error(owner: str, name: str, spellings: Mapping[str, str]) -> AttributeError:
    """The error for a missing attribute, with our spelling if `spellings` has one."""
    hint = f". {_format_hint(name, spellings[name])}" if name in spellings else ""
    return AttributeError(f"{owner} has no attribute {name!r}{hint}")


def explain_torch_keywords[**Args, Result](
    function: Callable[Args, Result],
) -> Callable[Args, Result]:
    """Decorate a function, so that its error for `dim=` or the like names our keyword."""

    @functools.wraps(function)
    def call(*args: Args.args, **kwargs: Args.kwargs) -> Result:
        try:
            return function(*args, **kwargs)
        except TypeError:
            if hints := [_format_hint(f"{x}=", _KEYWORDS[x]) for x in kwargs if x in _KEYWORDS]:
                raise TypeError(f"{function.__name__}: {'; '.join(hints)}") from None
            raise

    return call


class TorchMethodErrors:
    """A base of `Tensor`. Unlike `__getattr__`, its properties slow no other attribute down."""

    __slots__ = ()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _METHODS]


def _raise_method_error(name: str, tensor: object) -> NoReturn:
    raise create_attribute_error("Tensor", name, _METHODS)


for _name in _METHODS:
    setattr(TorchMethodErrors, _name, property(functools.partial(_raise_method_error, _name)))


class ElementCount(int):
    """`Tensor.size`: an int, with a clear error for PyTorch's `x.size(0)`."""

    __slots__ = ()

    def __call__(self, *args: object, **kwargs: object) -> NoReturn:
        raise TypeError(
            _format_hint("x.size(axis)", "x.shape[axis]. x.size is the number of elements")
        )

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        # NumPy takes a subclass of int for an int64, which would widen a float32 array.
        operands = [int(x) if type(x) is ElementCount else x for x in args]
        return getattr(ufunc, method)(*operands, **kwargs)
