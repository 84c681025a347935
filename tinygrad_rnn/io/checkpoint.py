"""Checkpoints: a module's weights, an optimizer's state and metadata, in one safetensors file."""

import json
from collections.abc import Mapping
from typing import Any

from ..nn.module import Module
from ..optim import Optimizer
from .checkpoint_format import (
    LEGACY_VERSION,
    Arrays,
    CheckpointError,
    Header,
    make_corruption_error,
    read_checkpoint,
    write_checkpoint,
)
from .constants import get_constants, restore_constants
from .files import PathLike
from .metadata import Metadata, decode_metadata, encode_metadata

__all__ = ["CheckpointError", "load", "read_metadata", "save"]


def save(
    module: Module,
    path: PathLike,
    *,
    optimizer: Optimizer | None = None,
    metadata: Mapping[Any, object] | None = None,
) -> None:
    """Write a module's parameters and constants and, if given, `optimizer` state and `metadata`.

    The write is atomic: `path` holds either the previous file or the complete new one.
    """
    _require_module(module)
    arrays = _add_prefix("model.", module.state_dict())
    arrays |= _add_prefix("constant.", get_constants(module))
    try:
        header = {"metadata": encode_metadata(dict(metadata or {}))}
    except (TypeError, ValueError, RecursionError) as error:
        raise CheckpointError(f"cannot save {path}: {error}") from error
    if optimizer is not None:
        state = optimizer.state_dict()
        arrays |= _add_prefix("optimizer.", state.pop("moments"))
        state["parameters"] = _get_parameter_paths(module, optimizer)
        header["optimizer"] = json.dumps(state)
    write_checkpoint(path, header, arrays)


def load(module: Module, path: PathLike, *, optimizer: Optimizer | None = None) -> Metadata:
    """Restore a module and, if given, an optimizer from a checkpoint. Returns the metadata.

    The module keeps its device and dtype. After an error, module and optimizer are unchanged.
    """
    _require_module(module)
    header, arrays = read_checkpoint(path)
    metadata = _parse_metadata(path, header)
    if optimizer is not None and "optimizer" not in header:
        raise CheckpointError(f"{path} has no optimizer state: load it without optimizer=")
    try:
        weights = _select_prefix("model.", arrays)
        module.fit_state_dict(weights)  # raises before the optimizer changes
        if optimizer is not None:
            state = json.loads(header["optimizer"])
            if state["parameters"] != _get_parameter_paths(module, optimizer):
                raise ValueError("its optimizer has other parameters, or has them in another order")
            optimizer.load_state_dict(state | {"moments": _select_prefix("optimizer.", arrays)})
    except ValueError as error:
        raise CheckpointError(f"cannot load {path}: {error}") from error
    except (KeyError, TypeError) as error:
        raise make_corruption_error(path, error) from error
    module.load_state_dict(weights)
    restore_constants(module, _select_prefix("constant.", arrays))
    return metadata


def read_metadata(path: PathLike) -> Metadata:
    """Read a checkpoint's metadata, for example to construct the module to load it into."""
    return _parse_metadata(path, read_checkpoint(path)[0])


def _parse_metadata(path: PathLike, header: Header) -> Metadata:
    try:
        if header["version"] == LEGACY_VERSION:
            return dict(json.loads(header["metadata"]))
        return decode_metadata(header["metadata"])
    except (KeyError, TypeError, ValueError) as error:
        raise make_corruption_error(path, error) from error


def _require_module(module: object) -> None:
    if not isinstance(module, Module):
        raise TypeError(f"module must be an nn.Module, not {type(module).__name__}")


def _get_parameter_paths(module: Module, optimizer: Optimizer) -> list[str | None]:
    """The dotted path in `module` of each of the optimizer's parameters."""
    paths = {id(parameter): path for path, parameter in module.named_parameters()}
    return [paths.get(id(parameter)) for parameter in optimizer.params]


def _add_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {prefix + name: array for name, array in arrays.items()}


def _select_prefix(prefix: str, arrays: Arrays) -> Arrays:
    return {name[len(prefix) :]: array for name, array in arrays.items() if name.startswith(prefix)}
