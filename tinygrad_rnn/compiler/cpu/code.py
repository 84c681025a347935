"""A builder for LLVM assembly, with Python's operators for arithmetic."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator

import numpy as np

type RegisterLike = Register | float  # a Python number becomes a constant
type Integer = Register | int


def _create_arithmetic_method(
    name: str, reflected: bool = False
) -> Callable[[Register, RegisterLike], Register]:
    def method(self: Register, other: RegisterLike) -> Register:
        a, b = (self.coerce(other), self) if reflected else (self, self.coerce(other))
        integer_name = "sdiv" if name == "div" else name
        op = f"f{name}" if self.is_float else integer_name
        return self.code.emit(self.type, f"{op} {a.typed}, {b.name}")

    return method


def _create_comparison_method(
    float_predicate: str, integer_predicate: str
) -> Callable[[Register, RegisterLike], Register]:
    def method(self: Register, other: RegisterLike) -> Register:
        op = f"fcmp {float_predicate}" if self.is_float else f"icmp {integer_predicate}"
        return self.code.emit(
            self.get_type_with("i1"), f"{op} {self.typed}, {self.coerce(other).name}"
        )

    return method


class Register:
    """An SSA value: a scalar, a vector or a pointer."""

    def __init__(self, code: Code, type: str, name: str) -> None:
        self.code, self.type, self.name = code, type, name
        self.typed = f"{type} {name}"
        self.element = type.rstrip(">").rpartition(" ")[2]
        self.is_float = self.element in ("float", "double")

    def get_type_with(self, element: str) -> str:
        """The type with the same lane count and another element type."""
        return self.type.replace(self.element, element)

    def coerce(self, other: RegisterLike) -> Register:
        """A Python number as a constant of this type."""
        return other if isinstance(other, Register) else self.code.constant(self.type, other)

    def cast(self, op: str, element: str) -> Register:
        """Each lane converted, or reinterpreted, as another element type."""
        type = self.get_type_with(element)
        return self.code.emit(type, f"{op} {self.typed} to {type}")

    def __add__(self, other: RegisterLike) -> Register:
        if self.type != "ptr":
            return self.__radd__(other)
        offset = self.code.integer(0).coerce(other)  # in bytes
        return self.code.emit("ptr", f"getelementptr i8, {self.typed}, {offset.typed}")

    def __neg__(self) -> Register:
        return self.code.emit(self.type, f"fneg {self.typed}")

    __radd__ = _create_arithmetic_method("add")
    __sub__, __rsub__ = (
        _create_arithmetic_method("sub"),
        _create_arithmetic_method("sub", reflected=True),
    )
    __mul__ = __rmul__ = _create_arithmetic_method("mul")
    __truediv__ = __floordiv__ = _create_arithmetic_method("div")
    __rtruediv__ = _create_arithmetic_method("div", reflected=True)
    __and__, __or__ = _create_arithmetic_method("and"), _create_arithmetic_method("or")
    __lshift__, __rshift__ = _create_arithmetic_method("shl"), _create_arithmetic_method("ashr")
    __lt__, __le__ = (
        _create_comparison_method("olt", "slt"),
        _create_comparison_method("ole", "sle"),
    )
    __gt__, __ge__ = (
        _create_comparison_method("ogt", "sgt"),
        _create_comparison_method("oge", "sge"),
    )
    __eq__ = _create_comparison_method("oeq", "eq")  # type: ignore[assignment]
    __ne__ = _create_comparison_method("une", "ne")  # type: ignore[assignment]


class Variable:
    """A mutable value in a stack slot, which LLVM promotes to registers."""

    def __init__(self, code: Code, start: Register) -> None:
        self.code, self.type, self.address = code, start.type, code.allocate_stack(start.type)
        self.set(start)

    def get(self) -> Register:
        """Load the current value."""
        return self.code.load(self.address, self.type)

    def set(self, value: Register) -> None:
        """Store a new value."""
        self.code.store(value, self.address)


class Code:
    """An LLVM module, emitted one instruction at a time."""

    def __init__(self) -> None:
        self._lines: list[str] = []
        self._slots: list[str] = []
        self._declarations: dict[str, str] = {}
        self._counter = itertools.count()

    def __str__(self) -> str:
        return "\n".join([*self._declarations.values(), *self._lines])

    @contextlib.contextmanager
    def function(self, name: str, *types: str, linkage: str = "") -> Iterator[list[Register]]:
        """Emit a void function. Yields its arguments."""
        outer = self._lines, self._slots
        self._lines, self._slots = [], []
        args = [Register(self, type, f"%a{i}") for i, type in enumerate(types)]
        yield args
        signature = f"void @{name}({', '.join(arg.typed for arg in args)})"
        # Without the last attribute, LLVM splits 512-bit vectors in two.
        head = f'define {linkage} {signature} noinline nounwind "min-legal-vector-width"="512" {{'
        self._declarations[name] = "\n".join([head, *self._slots, *self._lines, "ret void", "}"])
        self._lines, self._slots = outer

    def create_name(self, prefix: str) -> str:
        """A name that is unique in this module."""
        return f"{prefix}{next(self._counter)}"

    def emit(self, type: str, instruction: str) -> Register:
        """Append an instruction, and return its result."""
        name = self.create_name("%v")
        self._lines.append(f"{name} = {instruction}")
        return Register(self, type, name)

    def constant(self, type: str, number: float) -> Register:
        """A number, in every lane if the type is a vector."""
        element = Register(self, type, "").element
        text = str(number)
        if element in ("float", "double"):
            exact = float(np.float32(number)) if element == "float" else float(number)
            text = "0x" + struct.pack(">d", exact).hex()
        return Register(self, type, text if element == type else f"splat ({element} {text})")

    def integer(self, number: Integer) -> Register:
        """A 64-bit integer."""
        return number if isinstance(number, Register) else self.constant("i64", number)

    def allocate_stack(self, type: str) -> Register:
        """The address of a new stack slot for one value."""
        name = self.create_name("%v")
        self._slots.append(f"{name} = alloca {type}")
        return Register(self, "ptr", name)

    def load(self, address: Register, type: str) -> Register:
        """The value at an address."""
        return self.emit(type, f"load {type}, {address.typed}, align 1")

    def store(self, value: Register, address: Register) -> None:
        """Store a value at an address."""
        self._lines.append(f"store {value.typed}, {address.typed}, align 1")

    def make_opaque(self, address: Register) -> Register:
        """The same address, behind an optimization barrier."""
        return self.emit("ptr", f'call ptr asm "", "=r,0"({address.typed}) nounwind memory(none)')

    def load_acquire(self, address: Register) -> Register:
        """Load an integer atomically, with acquire ordering."""
        return self.emit("i64", f"load atomic i64, {address.typed} acquire, align 8")

    def store_release(self, number: Integer, address: Register) -> None:
        """Store an integer atomically, with release ordering."""
        typed = self.integer(number).typed
        self._lines.append(f"store atomic {typed}, {address.typed} release, align 8")

    def atomic_add(self, address: Register, increment: int) -> None:
        """Add to an integer atomically, with release ordering."""
        self.emit("i64", f"atomicrmw add {address.typed}, i64 {increment} release")

    def compare_exchange(self, address: Register, old: Integer, new: Integer) -> Register:
        """Replace `old` with `new` atomically, with acquire ordering. True on success."""
        old, new = self.integer(old), self.integer(new)
        swap = f"cmpxchg {address.typed}, {old.typed}, {new.typed} acquire acquire"
        return self.emit("i1", f"extractvalue {self.emit('{i64, i1}', swap).typed}, 1")

    def shuffle(self, a: Register, b: Register, lanes: list[int]) -> Register:
        """The chosen lanes of `a` followed by `b`."""
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.emit(
            f"<{len(lanes)} x {a.element}>", f"shufflevector {a.typed}, {b.typed}, {order}"
        )

    def broadcast(self, address: Register, element: str, lanes: int) -> Register:
        """The number at an address, in every lane."""
        scalar = self.load(address, f"<1 x {element}>")
        return self.shuffle(scalar, scalar, [0] * lanes)

    def select(self, condition: Register, a: RegisterLike, b: RegisterLike) -> Register:
        """`a` where the condition is true, and `b` elsewhere."""
        reference = next((x for x in (a, b) if isinstance(x, Register)), self.integer(0))
        a, b = reference.coerce(a), reference.coerce(b)
        return self.emit(a.type, f"select {condition.typed}, {a.typed}, {b.typed}")

    def any(self, mask: Register) -> Register:
        """Whether any lane of the mask is true."""
        bits = f"i{mask.type[1:].split()[0]}"
        return self.emit(bits, f"bitcast {mask.typed} to {bits}") != 0

    def minimum(self, a: Register, b: RegisterLike) -> Register:
        """The smaller of two numbers; NaN if `a` is."""
        return self.select(a > b, b, a)

    def maximum(self, a: Register, b: RegisterLike) -> Register:
        """The larger of two numbers; NaN if `a` is."""
        return self.select(a < b, b, a)

    def call(self, name: str, *args: Integer, returns: str = "void") -> Register:
        """Call a function of this module, an exported symbol or an LLVM intrinsic."""
        registers = [self.integer(arg) for arg in args]
        types = ", ".join(register.type for register in registers)
        self._declarations.setdefault(name, f"declare {returns} @{name}({types})")
        call = f"call {returns} @{name}({', '.join(register.typed for register in registers)})"
        if returns != "void":
            return self.emit(returns, call)
        self._lines.append(call)
        return Register(self, returns, "")

    def call_indirect(self, function: Register, *args: Register) -> None:
        """Call the function at an address."""
        self._lines.append(f"call void {function.name}({', '.join(arg.typed for arg in args)})")

    @contextlib.contextmanager
    def if_then(self, condition: Register) -> Iterator[None]:
        """An if statement."""
        label = next(self._counter)
        self._lines += [
            f"br {condition.typed}, label %then{label}, label %end{label}",
            f"then{label}:",
        ]
        yield
        self._lines += [f"br label %end{label}", f"end{label}:"]

    @contextlib.contextmanager
    def while_loop(self, condition: Callable[[], Register]) -> Iterator[None]:
        """A while loop."""
        label = next(self._counter)
        self._lines += [f"br label %top{label}", f"top{label}:"]
        with self.if_then(condition()):
            yield
            self._lines += [f"br label %top{label}", f"never{label}:"]

    @contextlib.contextmanager
    def for_range(self, start: Integer, stop: Integer, step: Integer = 1) -> Iterator[Register]:
        """A loop like `for i in range(start, stop, step)`, with a positive step."""
        counter = Variable(self, self.integer(start))
        with self.while_loop(lambda: counter.get() < stop):
            i = counter.get()
            yield i
            counter.set(i + step)
