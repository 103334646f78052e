"""A writer of LLVM IR as text, in which every value is a vector."""

import collections
import contextlib
import itertools
import struct
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from jax.experimental import pallas as pl

from qjax.lowering.compiler.target import Target

_SUFFIXES = {"half": "f16", "float": "f32", "double": "f64"}
_STACK_LIMIT = 2048  # Bytes. Larger temporaries go to the thread's arena.
CACHE_LINE = 64


class Vector(NamedTuple):
    """An SSA value or a constant. A scalar is a vector of width 1."""

    name: str
    element: str
    width: int

    @property
    def type(self) -> str:
        return f"<{self.width} x {self.element}>"

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def _literal(value: float, element: str) -> str:
    if element not in _SUFFIXES:
        return str(int(value))
    exact = float(np.float32(value)) if element == "float" else float(value)
    return "0x" + struct.pack(">d", exact).hex()


def splat(value: float, element: str, width: int) -> Vector:
    return Vector(f"splat ({element} {_literal(value, element)})", element, width)


def like(vector: Vector, value: float) -> Vector:
    return splat(value, vector.element, vector.width)


def constant(values: Sequence[float], element: str) -> Vector:
    items = ", ".join(f"{element} {_literal(value, element)}" for value in values)
    return Vector(f"<{items}>", element, len(values))


class Module:
    """Functions, and the tables and declarations that they share."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self._parts: dict[str, None] = {}
        self._tables: dict[bytes, str] = {}

    def add(self, text: str) -> None:
        self._parts[text] = None

    def table(self, values: np.ndarray) -> str:
        """A pointer to a constant copy of `values`."""
        data = values.tobytes()
        if data not in self._tables:
            name, space = f"@table{len(self._tables)}", self.target.spaces.tables
            text = "".join(f"\\{byte:02x}" for byte in data)
            contents = f'[{len(data)} x i8] c"{text}", align {CACHE_LINE}'
            self.add(f"{name} = private addrspace({space}) constant {contents}")
            self._tables[data] = name
        return self._tables[data]

    def __str__(self) -> str:
        return "\n".join(self._parts)


class Builder:
    """Writes the body of one function.

    If the target has a stack, the function also has a pointer `%arena` to memory of its own.
    """

    def __init__(self, module: Module) -> None:
        self.module, self.target = module, module.target
        self.arena_bytes = 0
        # What has been computed already, in the scopes that dominate the present one.
        self.known: collections.ChainMap[Hashable, Any] = collections.ChainMap()
        self.loops: list[tuple[str, int | str]] = []  # The counter and the end of each open one.
        self._spaces: dict[str, int] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._surroundings: dict[str, str] = {}
        self._numbers = itertools.count()

    def finish(self, signature: str) -> None:
        self.module.add(f"{signature} {{\n{self}\nret void\n}}")

    def __str__(self) -> str:
        around = self._surroundings
        return "\n".join([*self._entry, *around, *self._lines, *reversed(around.values())])

    def surround(self, first: str, last: str) -> None:
        """Code for the function's start and end, once however often it is asked for."""
        self._surroundings[first] = last

    def statement(self, text: str) -> None:
        self._lines.append(text)

    def once(self, text: str) -> None:
        """A statement that need not be repeated."""
        if text not in self.known:
            self.known[text] = True
            self.statement(text)

    def ordered(self, text: str) -> str:
        """An instruction whose result depends on when it runs."""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"{name} = {text}")
        return name

    def pure(self, text: str) -> str:
        """An instruction that need not be repeated."""
        if (name := self.known.get(text)) is None:
            name = self.known[text] = self.ordered(text)
        return name

    def binary(self, operation: str, a: Vector, b: Vector | float) -> Vector:
        b = b if isinstance(b, Vector) else like(a, b)
        return a._replace(name=self.pure(f"{operation} {a}, {b.name}"))

    def shift_to_nearest_even(self, bits: Vector, shift: int) -> Vector:
        odd = self.binary("and", self.binary("lshr", bits, shift), 1)
        raised = self.binary("add", self.binary("add", bits, odd), 2 ** (shift - 1) - 1)
        return self.binary("lshr", raised, shift)

    def compare(self, predicate: str, a: Vector, b: Vector | float) -> Vector:
        kind = "fcmp" if a.element in _SUFFIXES else "icmp"
        return self.binary(f"{kind} {predicate}", a, b)._replace(element="i1")

    def select(self, condition: Vector, yes: Vector, no: Vector) -> Vector:
        return yes._replace(name=self.pure(f"select {condition}, {yes}, {no}"))

    def cast(self, operation: str, a: Vector, element: str, width: int | None = None) -> Vector:
        result = Vector("", element, width or a.width)
        return result._replace(name=self.pure(f"{operation} {a} to {result.type}"))

    def shuffle(self, a: Vector, lanes: Sequence[int], b: Vector | None = None) -> Vector:
        if list(lanes) == list(range(a.width)):
            return a
        other = b or a._replace(name="poison")
        mask = constant(lanes, "i32") if any(lanes) else splat(0, "i32", len(lanes))
        return Vector(self.pure(f"shufflevector {a}, {other}, {mask}"), a.element, len(lanes))

    def resize(self, a: Vector, width: int) -> Vector:
        """`a`, cut or repeated. Intrinsics take only whole registers."""
        return self.shuffle(a, [lane % a.width for lane in range(width)])

    def as_integers(self, a: Vector, bits: int) -> Vector:
        """The same register, seen as integers of another width."""
        return self.cast("bitcast", a, f"i{bits}", a.width * int(a.element[1:]) // bits)

    def broadcast(self, scalar: Vector, width: int) -> Vector:
        if scalar.name.startswith("splat"):
            return scalar._replace(width=width)
        return self.shuffle(scalar, [0] * width)

    def scalar(self, a: Vector) -> str:
        """The first lane, as an LLVM scalar."""
        return self.pure(f"extractelement {a}, i32 0")

    def assemble(self, scalars: Sequence[str], element: str) -> Vector:
        result = Vector("poison", element, len(scalars))
        for lane, scalar in enumerate(scalars):
            name = self.pure(f"insertelement {result}, {element} {scalar}, i32 {lane}")
            result = result._replace(name=name)
        return result

    def call(self, function: str, result: Vector, *arguments: Vector) -> Vector:
        """A pure function that returns the type of `result`."""
        types = ", ".join(argument.type for argument in arguments)
        self.module.add(f"declare {result.type} @{function}({types})")
        text = f"call {result.type} @{function}({', '.join(map(str, arguments))})"
        return result._replace(name=self.pure(text))

    def intrinsic(self, name: str, *arguments: Vector) -> Vector:
        """One of LLVM's elementwise intrinsics."""
        a = arguments[0]
        suffix = f"v{a.width}{_SUFFIXES.get(a.element, a.element)}"
        return self.call(f"llvm.{name}.{suffix}", a, *arguments)

    def instruction(self, call: str, **operands: Any) -> str:
        """A pure call that a `Target` spells out. The operands are names, or lists of them."""
        return self.pure(f"call {call.format(**operands)}")

    def on_words(self, call: str, **operands: Vector) -> Vector:
        """An `instruction` from scalars to an i32, for each lane of the operands."""
        lanes = [
            {name: self.scalar(self.shuffle(vector, [lane])) for name, vector in operands.items()}
            for lane in range(max(vector.width for vector in operands.values()))
        ]
        return self.assemble([self.instruction(call, **scalars) for scalars in lanes], "i32")

    def placed(self, pointer: str, space: int) -> str:
        """Notes the address space that `pointer` points into."""
        self._spaces[pointer] = space
        return pointer

    def typed(self, pointer: str) -> str:
        return f"ptr addrspace({self._spaces.get(pointer, 0)}) {pointer}"

    def table(self, values: np.ndarray) -> str:
        return self.placed(self.module.table(values), self.target.spaces.tables)

    def offset(self, pointer: str, size: int | str, element: str = "i8") -> str:
        if not size:
            return pointer
        moved = self.pure(f"getelementptr {element}, {self.typed(pointer)}, i64 {size}")
        return self.placed(moved, self._spaces.get(pointer, 0))

    def load(self, pointer: str, element: str, width: int, alignment: int) -> Vector:
        name = self.ordered(f"load <{width} x {element}>, {self.typed(pointer)}, align {alignment}")
        return Vector(name, element, width)

    def store(self, pointer: str, value: Vector, alignment: int) -> None:
        self.statement(f"store {value}, {self.typed(pointer)}, align {alignment}")

    def prefetch(self, pointer: str, far: bool = False) -> None:
        """Fetches a line into the first cache, or only the second. Any address is harmless."""
        self.module.add("declare void @llvm.prefetch.p0(ptr, i32, i32, i32)")
        self.statement(f"call void @llvm.prefetch.p0(ptr {pointer}, i32 0, i32 {3 - far}, i32 1)")

    def allocate(self, size: int) -> str:
        """Temporary memory. LLVM keeps a small piece in registers if its indices are constant."""
        name = f"%m{next(self._numbers)}"
        if size <= _STACK_LIMIT or not self.target.has_stack:
            space = self.target.spaces.stack
            self._entry.append(f"{name} = alloca [{size} x i8], align 32, addrspace({space})")
            return self.placed(name, space)
        self._entry.append(f"{name} = getelementptr i8, ptr %arena, i64 {self.arena_bytes}")
        self.arena_bytes += pl.cdiv(size, CACHE_LINE) * CACHE_LINE
        return name

    def label(self) -> str:
        return f"b{next(self._numbers)}"

    @contextlib.contextmanager
    def when(self, condition: str, then_go_to: str | None = None) -> Iterator[None]:
        """Code that runs if the i1 `condition` holds."""
        body, after = self.label(), self.label()
        self.statement(f"br i1 {condition}, label %{body}, label %{after}\n{body}:")
        self.known = self.known.new_child()
        yield
        self.known = self.known.parents
        self.statement(f"br label %{then_go_to or after}\n{after}:")

    def loop_head(self) -> str:
        """Starts a block that later code may go back to."""
        head = self.label()
        self.statement(f"br label %{head}\n{head}:")
        return head

    @contextlib.contextmanager
    def count(self, start: int | str, stop: int | str) -> Iterator[str]:
        """A loop over the i64 values from `start` to `stop`, which must be greater."""
        before, last, after = self.loop_head(), self.label(), self.label()
        head = self.loop_head()
        counter = self.ordered(f"phi i64 [{start}, %{before}], [%{last}.next, %{last}]")
        self.known = self.known.new_child()
        self.loops.append((counter, stop))
        yield counter
        self.loops.pop()
        self.known = self.known.parents
        self.statement(f"br label %{last}\n{last}:\n%{last}.next = add nuw nsw i64 {counter}, 1")
        done = self.ordered(f"icmp eq i64 %{last}.next, {stop}")
        self.statement(f"br i1 {done}, label %{after}, label %{head}\n{after}:")


class Variable:
    """A vector that loops can update. LLVM turns it into a register."""

    def __init__(self, b: Builder, initial: Vector) -> None:
        self._b, self._initial = b, initial
        self._pointer = b.allocate(8 * initial.width)
        self.set(initial)

    def get(self) -> Vector:
        _, element, width = self._initial
        return self._b.load(self._pointer, element, width, self._b.target.alignment)

    def set(self, value: Vector) -> None:
        self._b.store(self._pointer, value, self._b.target.alignment)
