"""Reads the text of a PTX module that has one kernel."""

import collections
import math
import re
from typing import NamedTuple

import numpy as np

from tests.support.emulator.dtypes import DTYPES, STORAGE
from tests.support.emulator.errors import EmulationError

_COMMENT = re.compile(r"//.*|/\*(?s:.*?)\*/|^\s*\.(?:loc|file)\s.*", re.MULTILINE)
_ENTRY = re.compile(r"\.entry\s+[\w$]+\s*\(([^)]*)\)([^{]*)\{")
_STATEMENT = re.compile(r"\s*(?:([{}])|([\w$]+):|([^;]*);)")
_INSTRUCTION = re.compile(r"(?:@(!?[%\w$]+)\s+)?([\w.:]+)(.*)", re.DOTALL)
_DEFAULT_QUALIFIER = re.compile(r"(?<=\.param)::entry|(?<=\.shared)::cta")
_OPERAND = re.compile(r"\[[^\]]*\]|[^\s,{}|]+")
_REGISTERS = re.compile(r"\.reg\s*\.(\w+)\s+(.*)", re.DOTALL)
_VARIABLE = re.compile(
    r"\.(?P<space>global|const|shared|local)\s+\.align\s+(?P<alignment>\d+)"
    r"\s+\.(?P<type>[bsuf]\d+)\s+(?P<name>[\w$]+)(?:\[(?P<count>\d*)\])?\s*(?:=(?P<values>[^;]*))?"
)


class Register(NamedTuple):
    name: str  # Unique in the kernel, even where scopes declare the same one.
    dtype: np.dtype


class Variable(NamedTuple):
    name: str
    space: str
    alignment: int
    contents: np.ndarray  # Bytes.


class Instruction(NamedTuple):
    text: str
    guard: str | None
    opcode: str
    operands: list[str]  # Without the braces that group them.
    registers: dict[str, Register]  # Those in scope.


class Kernel(NamedTuple):
    parameters: list[str]
    variables: list[Variable]
    block_sizes: range
    registers: dict[str, np.dtype]  # Those of all scopes.
    instructions: list[Instruction]
    labels: dict[str, int]  # Indices of instructions.


def parse(ptx):
    ptx = _COMMENT.sub("", ptx)
    entries = list(_ENTRY.finditer(ptx))
    if len(entries) != 1:
        raise EmulationError(f"the module has {len(entries)} kernels, not one")
    (entry,) = entries
    kernel = Kernel(
        parameters=re.findall(r"([\w$]+)\s*(?:,|$)", entry[1]),
        variables=[_variable(match) for match in _VARIABLE.finditer(ptx, 0, entry.start())],
        block_sizes=_block_sizes(entry[2]),
        registers={},
        instructions=[],
        labels={},
    )
    _read_body(kernel, _STATEMENT.finditer(ptx, entry.end()))
    return kernel


def _block_sizes(directives):
    match = re.search(r"\.(req|max)ntid\s+([\d,\s]+)", directives)
    if not match:
        return range(1, 1025)
    size = math.prod(map(int, match[2].split(",")))
    return range(size if match[1] == "req" else 1, size + 1)


def _variable(match):
    values = [int(value, 0) for value in re.findall(r"-?\w+", match["values"] or "")]
    count = 1 if match["count"] is None else int(match["count"] or len(values))
    contents = np.zeros(count, DTYPES[match["type"]])  # Initialisers leave out trailing zeros.
    contents[: len(values)] = values
    return Variable(match["name"], match["space"], int(match["alignment"]), contents.view(np.uint8))


def _read_body(kernel, statements):
    outermost = {}
    scopes = [outermost]
    for statement in statements:
        brace, label, text = statement.groups()
        if brace == "{":
            scopes.append(collections.ChainMap({}, scopes[-1]))
        elif brace == "}":
            if scopes.pop() is outermost:
                return
        elif label:
            if label in kernel.labels:
                raise EmulationError(f"two labels are named {label}")
            kernel.labels[label] = len(kernel.instructions)
        elif not text or text.startswith(".pragma"):
            continue
        elif not text.startswith("."):
            kernel.instructions.append(_instruction(text, scopes[-1]))
        elif match := _REGISTERS.fullmatch(text):
            suffix = "" if scopes[-1] is outermost else f"@{statement.start()}"
            for name in _register_names(match[2]):
                scopes[-1][name] = Register(name + suffix, STORAGE[match[1]])
                kernel.registers[name + suffix] = STORAGE[match[1]]
        elif match := _VARIABLE.fullmatch(text):
            kernel.variables.append(_variable(match))
        else:
            raise EmulationError("unknown directive").at(text)
    raise EmulationError("the kernel has no closing brace")


def _register_names(declaration):
    for name, count in re.findall(r"([%\w$]+)(?:<(\d+)>)?", declaration):
        yield from (f"{name}{i}" for i in range(int(count))) if count else [name]


def _instruction(text, registers):
    match = _INSTRUCTION.fullmatch(text)
    if not match:
        raise EmulationError("unknown instruction").at(text)
    guard, opcode, rest = match.groups()
    operands, opcode = _OPERAND.findall(rest), _DEFAULT_QUALIFIER.sub("", opcode)
    # Where punctuation or an operand's type changes the meaning, it becomes part of the opcode.
    if "|" in rest:
        opcode += "|p"
    elif opcode.startswith("mov") and "{" in rest and len(operands) > 2:
        opcode += f".{'unpack' if rest.lstrip().startswith('{') else 'pack'}{len(operands) - 1}"
    elif opcode.startswith(("cp.async.ca", "cp.async.cg")):
        operands = [*operands, operands[-1]][:4]  # By default, all the bytes are read.
        opcode += "|p" * (operands[3] in registers and registers[operands[3]].dtype == bool)
    return Instruction(text, guard, opcode, operands, registers)
