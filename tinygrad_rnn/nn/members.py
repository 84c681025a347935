"""Finding the tensors and modules among an object's attributes."""

import collections
import dataclasses
import functools
import gc
import types
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from ..core.tensor import Tensor
from ..ir.newer_types import FrozenDict

type Children = Iterable[tuple[object, Any]]

_LEAF_TYPES = {int, float, bool, str, type(None)}
# Not searched further. Their attributes are global, and so belong to no one module.
_SHARED_TYPES = (type, types.ModuleType, Tensor)


def get_record_children(item: Any) -> Children:
    """(key, element) for each element of a mapping, a deque, a dataclass or a `SimpleNamespace`."""
    if isinstance(item, Mapping):
        return item.items()
    if isinstance(item, types.SimpleNamespace):
        return vars(item).items()
    if dataclasses.is_dataclass(type(item)):
        fields = {x.name: getattr(item, x.name, None) for x in dataclasses.fields(item)}
        return (fields | getattr(item, "__dict__", {})).items()
    return enumerate(item) if isinstance(item, collections.deque) else ()


def get_any_children(item: Any) -> Children:
    """The same, also for sets, closures and the attributes of any other object."""
    if isinstance(item, set | frozenset):
        return enumerate(item)
    if isinstance(item, functools.partial | types.MethodType | types.CellType):
        return enumerate(gc.get_referents(item))
    if isinstance(item, types.FunctionType):
        return zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
    attributes = {} if isinstance(item, _SHARED_TYPES) else getattr(item, "__dict__", {})
    return [*get_record_children(item), *attributes.items()]


def _get_attributes(module: object) -> dict[str, Any]:
    if not hasattr(module, "__slots__"):
        return vars(module)
    state: Any = object.__getstate__(module)  # (dict or None, slots), if any slot is set
    return (state[0] or {}) | state[1] if isinstance(state, tuple) else vars(module)


def search_members(
    root: object, module_type: type, get_children: Callable[[Any], Children] = get_record_children
) -> list[tuple[str, Any]]:
    """Each object inside `root`, once, with its dotted path, depth first.

    Modules, lists, tuples and dicts are searched first, so they decide a shared object's path.
    """
    members: dict[int, tuple[str, Any]] = {id(root): ("", root)}
    deferred: list[tuple[str, Any]] = []

    _add_members("", _get_attributes(root).items(), module_type, members, deferred)
    for path, item in deferred:  # the list grows as it is read
        _add_members(f"{path}.", get_children(item), module_type, members, deferred)
    return list(members.values())


def _add_members(
    prefix: str,
    children: Children,
    module_type: type,
    members: dict[int, tuple[str, Any]],
    deferred: list[tuple[str, Any]],
) -> None:
    for key, child in children:
        if type(child) in _LEAF_TYPES or id(child) in members:
            continue
        members[id(child)] = member = f"{prefix}{key}", child
        if isinstance(child, Tensor):
            continue
        inside = _get_attributes(child) if isinstance(child, module_type) else child
        if isinstance(inside, (list, tuple, dict, FrozenDict)):
            pairs = enumerate(inside) if isinstance(inside, list | tuple) else inside.items()
            _add_members(f"{prefix}{key}.", pairs, module_type, members, deferred)
        else:
            deferred.append(member)
