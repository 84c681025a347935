"""Checkpoint metadata as JSON, with type tags for the values that JSON would alter."""

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

type Metadata = dict[Any, Any]  # keys and values are the caller's

_TAG = "$type"
_DTYPE_KINDS = "biufU"  # booleans, integers, floats and strings
_DECODERS: dict[str, Callable[[Any], object]] = {
    "dict": dict,
    "tuple": tuple,
    "float": float,
    "ndarray": lambda value: np.array(value["data"], value["dtype"]).reshape(value["shape"]),
}


def encode_metadata(metadata: Mapping[Any, object]) -> str:
    """Serialize to strict JSON. Raises `TypeError` for a value that would not round-trip."""
    return json.dumps(_encode_value(metadata, "metadata"), allow_nan=False)


def decode_metadata(text: str) -> Metadata:
    """The inverse of `encode_metadata`."""
    return dict(json.loads(text, object_hook=_decode_object))


def _encode_value(value: object, location: str) -> object:
    if isinstance(value, np.generic) and value.dtype.kind in _DTYPE_KINDS:
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return {_TAG: "float", "value": str(value)}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        items = [_encode_value(item, f"{location}[{i}]") for i, item in enumerate(value)]
        return items if isinstance(value, list) else {_TAG: "tuple", "value": items}
    if isinstance(value, Mapping):
        pairs = [
            (
                _encode_value(key, f"{location} key"),
                _encode_value(item, f"{location}[{key!r}]"),
            )
            for key, item in value.items()
        ]
        is_json_object = all(isinstance(key, str) and key != _TAG for key in value)
        return dict(pairs) if is_json_object else {_TAG: "dict", "value": pairs}
    if type(value) is np.ndarray and value.dtype.kind in _DTYPE_KINDS:
        data = _encode_value(value.ravel().tolist(), location)
        fields = {"dtype": value.dtype.str, "shape": value.shape, "data": data}
        return {_TAG: "ndarray", "value": fields}
    raise TypeError(
        f"{location} has unsupported type {type(value).__name__}; use None, numbers, strings, "
        "lists, tuples, dicts, or NumPy arrays of numbers or strings"
    )


def _decode_object(fields: dict[str, Any]) -> object:
    return _DECODERS[fields[_TAG]](fields["value"]) if _TAG in fields else fields
