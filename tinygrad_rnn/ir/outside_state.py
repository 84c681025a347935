"""The state outside a function that its running code can reach: find it, compare it, restore it.

Code reaches an attribute only by its name, so the search follows the names in the code that has
started running, and nothing else. Inside a container it follows every element.
"""

import array
import collections
import contextlib
import functools
import gc
import io
import operator
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.tensor import Tensor
from .errors import UntraceableError
from .newer_types import FrozenDict, LazyImport

LruCache: Any = type(functools.cache(len))

_MISSING = object()
# Objects of these types refer to no state. The package's tensor types are added as they are met.
_ATOMS = {int, float, complex, bool, str, bytes, range, slice, type(None), np.ufunc}
_ATOMS |= {types.MemberDescriptorType, types.GetSetDescriptorType}
_MUTABLE = (list, set, dict, collections.deque, bytearray, np.ndarray, types.CellType)
_CONTAINERS = (*_MUTABLE, tuple, frozenset, FrozenDict, types.MappingProxyType)
_WRAPPERS = {types.MethodType, functools.partial, property, staticmethod, classmethod}
_WRAPPERS |= {type({}.keys()), type({}.values()), type({}.items())}
_C_FUNCTIONS = (types.BuiltinFunctionType, types.MethodWrapperType)
_OPERATORS = "add sub mul truediv floordiv mod pow matmul and or xor lshift rshift"
_PROTOCOLS = (
    "call getattr getattribute setattr delattr get set getitem setitem delitem missing iter next "
    "len contains bool float int index neg pos abs invert eq ne lt le gt ge hash enter exit str "
    "format array"
)
# Methods that run although the calling code does not mention them.
_IMPLICIT_NAMES = frozenset(
    ["step", "forward", "vjps", "__wrapped__", *[f"__{name}__" for name in _PROTOCOLS.split()]]
    + [f"__{side}{name}__" for name in _OPERATORS.split() for side in ("", "r", "i")]
)


class _Namespace(NamedTuple):
    """The attributes of an object or a class, or a module's globals."""

    owner: Any
    read: Callable[[], dict[str, Any]]
    original: dict[str, Any]


class OutsideState:
    """Snapshots of everything reachable from the objects given to `add`.

    `on_function` is called with each Python function that is found. The classes and modules for
    which `is_opaque` holds are not searched.
    """

    def __init__(
        self, on_function: Callable[[Any], None], is_opaque: Callable[[Any], bool]
    ) -> None:
        self._on_function, self._is_opaque = on_function, is_opaque
        self._names = set(_IMPLICIT_NAMES)
        self._visited: dict[int, Any] = {}
        self._namespaces: dict[int, _Namespace] = {}
        self._containers: list[tuple[str, Any, Any]] = []
        self.assigned_names: set[str] = set()  # only these attributes are compared
        self.can_assign_any_name = False

    def add_names(self, names: Iterable[str]) -> None:
        """Follow these attribute names too, from every object that has been or will be found."""
        if new_names := set(names) - self._names:
            self._names |= new_names
            for namespace in list(self._namespaces.values()):
                self._follow(namespace, new_names)

    def add_all_names(self) -> None:
        """Follow every attribute of the objects found so far, as `getattr` may."""
        for owner, _, attributes in list(self._namespaces.values()):
            if type(owner) is not dict:  # of an object, not a module's globals
                self.add_names(name for name in attributes if not name.startswith("__"))

    def add_namespace(self, owner: Any, read: Callable[[], dict[str, Any]]) -> None:
        """Search the attributes of `owner`, of which `read` returns a copy."""
        if id(owner) not in self._namespaces:
            self._namespaces[id(owner)] = namespace = _Namespace(owner, read, read())
            self._follow(namespace, self._names)

    def _follow(self, namespace: _Namespace, names: set[str]) -> None:
        attributes = namespace.original
        for name in names.intersection(attributes):
            if type(item := attributes[name]) not in _ATOMS:
                self.add(name, item)

    def add(self, label: str, item: Any) -> None:
        """Search from `item`, which error messages call `label`."""
        kind = type(item)
        if kind in _ATOMS or id(item) in self._visited:
            return
        if issubclass(kind, Tensor) and self._is_opaque(kind):
            _ATOMS.add(kind)
            return
        self._visited[id(item)] = item
        if kind in (types.FunctionType, LruCache, functools.cached_property):
            self._on_function(item)
            self.add_namespace(item, item.__dict__.copy)
        elif issubclass(kind, _C_FUNCTIONS):
            if not isinstance(item.__self__, types.ModuleType):  # as in `log = history.append`
                self.add(label, item.__self__)
        elif kind is LazyImport:
            with contextlib.suppress(ImportError):  # the code may never reach that name
                self.add(label, item.resolve())
        elif issubclass(kind, type):
            for base in item.__mro__ + (() if kind is type else kind.__mro__):
                if not self._is_opaque(base):
                    self.add_namespace(base, vars(base).copy)
        elif kind is types.ModuleType:
            if not self._is_opaque(item):
                self.add_namespace(vars(item), vars(item).copy)
        elif kind in _WRAPPERS:
            for part in gc.get_referents(item):
                self.add(label, part)
        else:
            self._add_instance(label, item)

    def _add_instance(self, label: str, item: Any) -> None:
        kind = type(item)
        if hasattr(kind, "__next__") and not (isinstance(item, io.IOBase) and item.writable()):
            raise UntraceableError(f"uses the iterator `{label}`, which each step would advance")
        if issubclass(kind, _CONTAINERS):
            if issubclass(kind, _MUTABLE):
                self._containers.append((label, item, _copy_contents(item)))
            for part in _get_elements(item):
                self.add(label, part)
        elif issubclass(kind, (array.array, memoryview)):
            self.add(label, np.frombuffer(item, np.uint8))
        elif issubclass(kind, threading.local):
            self.add(label, threading.local.__getattribute__(item, "__dict__"))
        if kind not in _CONTAINERS:
            self.add_namespace(item, functools.partial(_get_attributes, item))
            self.add(label, kind)

    def restore(self) -> str | None:
        """Undo every change since the snapshots. Returns the label of one, if there was any."""
        changed = [label for label, *pair in self._containers if _restore_contents(*pair)]
        can_assign = self.assigned_names or self.can_assign_any_name
        for owner, read, original in self._namespaces.values() if can_assign else ():
            current = read()
            for name in {*current, *original} if self.can_assign_any_name else self.assigned_names:
                if current.get(name, _MISSING) is not original.get(name, _MISSING):
                    _set_attribute(owner, name, original.get(name, _MISSING))
                    changed.append(name)
        return min(changed, default=None)


def _get_attributes(item: Any) -> dict[str, Any]:
    """An object's own attributes, read without running any of its code."""
    kind: Any = type(item)
    attributes = dict(object.__getattribute__(item, "__dict__")) if kind.__dictoffset__ else {}
    for name, slot in _find_slots(kind):
        with contextlib.suppress(AttributeError):
            attributes[name] = slot.__get__(item)
    return attributes


@functools.lru_cache(maxsize=256)
def _find_slots(kind: type) -> list[tuple[str, Any]]:
    classes = [base for base in kind.__mro__ if "__slots__" in vars(base)]
    members = [member for base in classes for member in vars(base).items()]
    return [(name, x) for name, x in members if isinstance(x, types.MemberDescriptorType)]


def _set_attribute(owner: Any, name: str, value: Any) -> None:
    setter: Any = dict if type(owner) is dict else type if isinstance(owner, type) else object
    kind = "item" if setter is dict else "attr"
    if value is _MISSING:
        getattr(setter, f"__del{kind}__")(owner, name)
    else:
        getattr(setter, f"__set{kind}__")(owner, name, value)


def _get_elements(container: Any) -> Iterator[Any]:
    """A container's elements, or keys and values, read without running a subclass's code."""
    base: Any = next(kind for kind in _CONTAINERS if issubclass(type(container), kind))
    if base is types.CellType:
        yield from gc.get_referents(container)
    elif base is np.ndarray:
        yield from np.asarray(container).flat if container.dtype == object else ()
    else:
        yield from list(base.__iter__(container))
    if hasattr(base, "values"):
        yield from list(base.values(container))


def _copy_contents(container: Any) -> Any:
    return np.array(container) if isinstance(container, np.ndarray) else [*_get_elements(container)]


def _restore_contents(container: Any, original: Any) -> bool:
    """Put a container's original contents back. Returns whether they had changed."""
    if isinstance(container, np.ndarray):
        if is_changed := bool(container.tobytes() != original.tobytes()):
            container[...] = original
        return is_changed
    current = _copy_contents(container)
    if len(current) == len(original) and all(map(operator.is_, current, original)):
        return False
    if isinstance(container, types.CellType):
        container.cell_contents = original[0] if original else None
    elif isinstance(container, dict):
        mapping: Any = collections.OrderedDict
        mapping = mapping if isinstance(container, mapping) else dict
        mapping.clear(container)
        for key, value in zip(original, original[len(original) // 2 :], strict=False):
            mapping.__setitem__(container, key, value)
    else:
        base: Any = next(kind for kind in _MUTABLE if isinstance(container, kind))
        base.clear(container)
        (base.update if base is set else base.extend)(container, original)
    return True
