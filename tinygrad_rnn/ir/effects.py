"""The side-effect check: can one traced call of a function stand for every call?

It can if that call changes no outside state and calls nothing impure. `sys.monitoring` reports each
call that the user's code makes, in time to stop `print` or `np.random.normal` before it runs.
Assignments raise no such event, so `OutsideState` detects them afterwards, and undoes them.
"""

import builtins
import dis
import functools
import sys
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from ..core.locks import create_fork_safe_lock
from .errors import UntraceableError
from .outside_state import LruCache, OutsideState
from .tracer import SymbolicTensor

_PACKAGE = __name__.partition(".")[0]
# The code of these modules is not observed. It is pure, apart from the names below.
_PURE_MODULES = {
    *(f"{_PACKAGE}.{part}" for part in ("core", "ir", "compiler", "nn")),
    *"numpy builtins math cmath operator itertools functools collections contextlib".split(),  # noqa: SIM905
    *"abc bisect heapq re sre types typing".split(),  # noqa: SIM905
}
_IMPURE_MODULES = ("numpy.random", "numpy.lib._npyio_impl", f"{_PACKAGE}.")
_IMPURE_NAMES = {
    "builtins": "print input open exec eval breakpoint globals __import__",
    "operator": "call methodcaller",
    "numpy": "save savez savez_compressed savetxt tofile dump fromfile seterr set_printoptions",
    _PACKAGE: "assign replace_array backward retain_grad grad manual_seed get_generator set_device "
    "train eval to zero_grad load_state_dict weight create_uniform_parameter __init__ scan",
}
_PURE_NAMES = {"Tensor.to", "Tensor.__init__", "Parameter.__init__", "Primitive.__init__"}
_PURE_NAMES |= {"Dropout.__init__", "Module.__init__"}
# Libraries whose Python code can change a container of its own, or of its caller's.
_OBSERVED_MODULES = ("collections", "functools")
_READS_ANY_ATTRIBUTE = ("getattr", "__getattribute__")
_WRITES_ANY_ATTRIBUTE = ("setattr", "delattr", "vars", "__setattr__", "__delattr__")
_C_CALLABLES = (type, types.BuiltinFunctionType, type(np.apply_along_axis))
_UNRESERVED_TOOL_IDS = (4, 3, 5, 2, 1, 0)  # debuggers and coverage tools use the lowest
_IMMUTABLE_TYPE = 1 << 8  # CPython's flag, which only a class defined in C has

_events = sys.monitoring.events
_lock = create_fork_safe_lock()  # events are enabled for a code object, not for a thread


def call_if_pure[Result](owner: object, function: Callable[[], Result]) -> Result:
    """Call a function that runs the methods of `owner`.

    If it has a side effect, this raises `UntraceableError` with everything as it was before.
    """
    monitor = _Monitor()
    try:
        monitor.state.add("self", owner)
        return function()
    finally:
        if label := monitor.stop():
            reason = f"keeps Python state between steps, in `{label}`"
            raise UntraceableError(reason, monitor.find_mention(label))


class _Monitor:
    """Observes the user's functions as they are found. With none, it costs no monitoring."""

    def __init__(self) -> None:
        self.state = OutsideState(self._add_function, _is_opaque)
        self._tool_id: int | None = None
        self._thread = threading.get_ident()
        self._observed: dict[types.CodeType, int] = {}  # with its events
        self._started: set[types.CodeType] = set()

    def stop(self) -> str | None:
        """Stop observing, and undo all changes. Returns the label of one, if there was any."""
        if self._tool_id is not None:
            try:
                for code in self._observed:
                    sys.monitoring.set_local_events(self._tool_id, code, 0)
                for event in self._get_callbacks():
                    sys.monitoring.register_callback(self._tool_id, event, None)
                sys.monitoring.free_tool_id(self._tool_id)
            finally:
                _lock.release()
        state = self.state
        del self.state  # breaks the reference cycle, which holds the cell's weights
        return state.restore()

    def find_mention(self, name: str) -> tuple[str, int] | None:
        """The file and line at which observed code assigns to `name`, or else first reads it."""
        mentions = [
            (not x.opname.startswith(("STORE", "DELETE")), code.co_filename, x.positions.lineno)
            for code in self._started
            for x in dis.get_instructions(code)
            if x.argval == name and x.positions and x.positions.lineno
        ]
        return min(mentions)[1:] if mentions else None

    def _get_callbacks(self) -> dict[int, Callable[..., None]]:
        return {
            _events.PY_START: self._on_start,
            _events.CALL: self._on_call,
            _events.PY_RETURN: self._on_cached_return,
        }

    def _acquire_tool_id(self) -> int:
        if self._tool_id is None:
            _lock.acquire()
            free = [i for i in _UNRESERVED_TOOL_IDS if sys.monitoring.get_tool(i) is None]
            if not free:
                _lock.release()
                raise UntraceableError("cannot be checked: every sys.monitoring tool id is in use")
            self._tool_id = free[0]
            sys.monitoring.use_tool_id(self._tool_id, _PACKAGE)
            for event, callback in self._get_callbacks().items():
                sys.monitoring.register_callback(self._tool_id, event, callback)
        return self._tool_id

    def _observe(self, code: types.CodeType, events: int = 0) -> None:
        events |= _events.PY_START | _events.CALL | self._observed.get(code, 0)
        if self._observed.get(code) != events:
            sys.monitoring.set_local_events(self._acquire_tool_id(), code, events)
            self._observed[code] = events

    def _add_function(self, function: Any) -> None:
        if type(function) is not types.FunctionType:  # an `lru_cache` or a `cached_property`
            cached = function.__wrapped__ if type(function) is LruCache else function.func
            if type(cached) is types.FunctionType and not _is_trusted(cached):
                self._observe(cached.__code__, _events.PY_RETURN)
        elif not _is_trusted(function):
            self._observe(function.__code__)
            label = f"a default argument of {function.__name__}"
            self.state.add(label, (function.__defaults__, function.__kwdefaults__))
            for pair in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
                self.state.add(*pair)
        elif function.__name__ in ("step", "forward"):  # ours may use attributes that are not ours
            self.state.add_names(function.__code__.co_names)

    def _on_start(self, code: types.CodeType, offset: int) -> None:
        if threading.get_ident() != self._thread or code in self._started:
            return
        self._started.add(code)
        facts, namespace = _read_code(code), sys._getframe(1).f_globals
        for inner in facts.inner_code:
            self._observe(inner)
        self.state.assigned_names |= facts.assigned_names
        self.state.add_names(facts.names)
        self.state.add_namespace(namespace, namespace.copy)
        for name in facts.imported_names:
            self.state.add(name, sys.modules.get(name))
        if "__dict__" in facts.names:
            self.state.can_assign_any_name = True
            self.state.add_all_names()

    def _on_call(self, code: types.CodeType, offset: int, callee: Any, first_arg: Any) -> None:
        if type(callee) is types.FunctionType and _needs_no_check(
            callee.__module__, callee.__name__
        ):
            return
        if threading.get_ident() != self._thread:
            return
        for function in _unwrap(callee):
            self._check_callee(function)
        if callee is type and isinstance(first_arg, SymbolicTensor):
            raise UntraceableError("calls type() on a tensor that varies between steps")
        if isinstance(callee, _C_CALLABLES) and callee is not isinstance and callable(first_arg):
            for function in _unwrap(first_arg):
                self._check_callee(function)  # `map(print, …)` would call it unobserved

    def _check_callee(self, function: Any) -> None:
        is_python = type(function) is types.FunctionType
        if is_python and function.__code__ in self._observed:
            return
        if not _is_pure(function):
            name = getattr(function, "__qualname__", type(function).__name__)
            name = name.removesuffix(".__init__")
            raise UntraceableError(f"calls `{name}`, which may do something different at each step")
        if is_python or isinstance(function, type):
            self.state.add(function.__name__, function)
        elif (name := getattr(function, "__name__", "")) in _WRITES_ANY_ATTRIBUTE:
            self.state.can_assign_any_name = True
            self.state.add_all_names()
        elif name in _READS_ANY_ATTRIBUTE:
            self.state.add_all_names()

    def _on_cached_return(self, code: types.CodeType, offset: int, result: Any) -> None:
        parts = result if isinstance(result, tuple | list) else [result]
        if any(isinstance(part, SymbolicTensor) for part in parts):
            raise UntraceableError(f"caches a tensor that varies between steps, in {code.co_name}")


class _CodeFacts(NamedTuple):
    names: frozenset[str]  # that it may look up, as globals or attributes
    assigned_names: frozenset[str]
    imported_names: frozenset[str]
    inner_code: list[types.CodeType]


@functools.lru_cache(maxsize=1024)
def _read_code(code: types.CodeType) -> _CodeFacts:
    instructions = [(x.opname, x.argval) for x in dis.get_instructions(code)]
    stores = ("STORE_ATTR", "DELETE_ATTR", "STORE_GLOBAL", "DELETE_GLOBAL")
    # A class pattern, as in `case Config(rate=rate)`, has its attribute names in a tuple.
    constants = [x for part in code.co_consts for x in (part if type(part) is tuple else [part])]
    return _CodeFacts(
        frozenset([*code.co_names, *[x for x in constants if type(x) is str]]),
        frozenset([name for op, name in instructions if op in stores]),
        frozenset([name for op, name in instructions if op == "IMPORT_NAME"]),
        [x for x in constants if type(x) is types.CodeType],
    )


def _unwrap(callee: Any) -> Iterator[Any]:
    """The functions and classes that a call of `callee` starts with."""
    kind = type(callee)
    if kind is types.MethodType:
        yield from _unwrap(callee.__func__)
    elif kind is functools.partial:
        for part in filter(callable, [callee.func, *callee.args, *callee.keywords.values()]):
            yield from _unwrap(part)
    elif kind is LruCache:
        yield from _unwrap(callee.__wrapped__)
    elif issubclass(kind, type):
        yield callee
        for method in (kind.__call__, callee.__new__, callee.__init__):
            if type(method) is types.FunctionType:
                yield getattr(method, "__wrapped__", method)
    elif type(kind.__call__) is types.FunctionType:
        yield kind.__call__
    else:
        yield callee


def _get_module_name(item: Any) -> str:
    """The module that defines a function, a class, or the class that a C method belongs to."""
    if isinstance(item, types.ModuleType):
        return item.__name__
    receiver = getattr(item, "__self__", None)
    if not (receiver is None or isinstance(item, type) or isinstance(receiver, types.ModuleType)):
        classes = (receiver if isinstance(receiver, type) else type(receiver)).__mro__
        item = next((x for x in classes if item.__name__ in vars(x)), type(receiver))
    item = item if isinstance(item, type) else getattr(item, "__objclass__", item)
    name = getattr(item, "__module__", None) or type(item).__module__
    if name == "builtins" and getattr(builtins, item.__name__, None) is not item:
        return (
            "an extension" if isinstance(item, type) and item is not types.GeneratorType else name
        )
    return name.lstrip("_")


@functools.lru_cache(maxsize=1024)
def _is_pure_module(name: str) -> bool:
    parts = name.split(".")
    return parts[0] in _PURE_MODULES or ".".join(parts[:2]) in _PURE_MODULES


@functools.lru_cache(maxsize=1024)
def _needs_no_check(module: str | None, name: str) -> bool:
    """Whether this is a pure function of `core`, as most calls in a step are."""
    is_core = (module or "").startswith(f"{_PACKAGE}.core.")
    return is_core and name not in _IMPURE_NAMES[_PACKAGE].split()


def _is_trusted(function: Any) -> bool:
    """Whether a Python function runs unobserved. A wrapper may have another's `__module__`."""
    name = getattr(function, "__globals__", {}).get("__name__") or function.__module__ or ""
    return _is_pure_module(name) and name not in _OBSERVED_MODULES


@functools.lru_cache(maxsize=1024)
def _is_opaque(item: Any) -> bool:
    """Whether a class or a module holds nothing that belongs to the user."""
    name = item.__name__ if isinstance(item, types.ModuleType) else item.__module__
    if isinstance(item, type) and not _is_c_class(item):  # `exec` gives a class module "builtins"
        name = name if item.__name__ in vars(sys.modules.get(name, types)) else ""
    has_equations = name.startswith(f"{_PACKAGE}.nn.") and not name.endswith(("module", "cell"))
    is_container = isinstance(item, type) and name == "collections" and not _is_c_class(item)
    return name == _PACKAGE or (_is_pure_module(name) and not (has_equations or is_container))


def _is_pure(function: Any) -> bool:
    """Whether a call may go ahead: it is known to be pure, or its Python code can be observed."""
    module, name = _get_module_name(function), getattr(function, "__name__", "")
    if not _is_pure_module(module) or module.startswith(_IMPURE_MODULES[:2]):
        is_python = type(function) is types.FunctionType or (
            isinstance(function, type) and _is_python_class(function)
        )
        return is_python and not module.startswith(_IMPURE_MODULES)
    is_listed = name in _IMPURE_NAMES.get(module.partition(".")[0], "").split()
    return not is_listed or function.__qualname__ in _PURE_NAMES


def _is_python_class(kind: type) -> bool:
    """Whether each base is defined in Python or is pure."""
    return all(_is_pure_module(_get_module_name(x)) for x in kind.__mro__ if _is_c_class(x))


def _is_c_class(kind: type) -> bool:
    return bool(kind.__flags__ & _IMMUTABLE_TYPE)
