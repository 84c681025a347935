"""A module's constants: the leaf tensors and NumPy arrays that it holds beside its parameters.

A fixed random matrix or a mask determines the outputs as much as a parameter does.
"""

from collections.abc import Iterator

import numpy as np

from ..core.tensor import Tensor
from ..nn.module import Module, Parameter
from .checkpoint_format import Arrays


def get_constants(module: Module) -> Arrays:
    """Each constant as a NumPy array, by dotted path."""
    tensors = {path: tensor.numpy() for path, tensor in _find_tensors(module)}
    return tensors | {path: getattr(owner, name) for path, owner, name in _find_arrays(module)}


def restore_constants(module: Module, saved: Arrays) -> None:
    """Set each constant that has a saved value of the same shape, keeping its dtype and device.

    Other constants are unchanged: an attribute may cache a value that depends on the last batch.
    """
    for path, tensor in _find_tensors(module):
        if path in saved and saved[path].shape == tensor.shape:
            tensor.assign(saved[path])
    for path, owner, name in _find_arrays(module):
        current = getattr(owner, name)
        if path in saved and saved[path].shape == current.shape:
            setattr(owner, name, saved[path].astype(current.dtype))


def _find_tensors(module: Module) -> Iterator[tuple[str, Tensor]]:
    for path, member in module.find_members():
        if isinstance(member, Tensor) and not isinstance(member, Parameter) and member.node is None:
            yield path, member


def _find_arrays(module: Module) -> Iterator[tuple[str, Module, str]]:
    """The dotted path, owner and attribute name of each numeric NumPy array."""
    for path, member in module.find_members():
        if isinstance(member, Module):
            for name, value in list(vars(member).items()):
                if type(value) is np.ndarray and value.dtype.kind in "biuf":
                    yield f"{path}.{name}" if path else name, member, name
