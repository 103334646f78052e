"""What a GPU would launch, read from XLA's optimized HLO."""

import re
from typing import NamedTuple

_COMPUTATION = re.compile(r"^(ENTRY )?%(\S+) .*\{\n((?:  .*\n)*)\}", re.MULTILINE)
_INSTRUCTION = re.compile(r"%\S+ = (.*?) ([a-z-]+)\((.*)")
_FREE = {
    "parameter",
    "constant",
    "bitcast",
    "tuple",
    "get-tuple-element",
    "async-done",
    "fusion-done",
}


class Launch(NamedTuple):
    """A kernel, a library's call or a copy. `target` is a custom call's, or else the opcode."""

    target: str
    result: str
    text: str


def launches(compiled) -> list[Launch]:
    """In order, with a loop's body once for each iteration."""
    found = _COMPUTATION.findall(compiled.as_text())
    bodies = {name: body for _, name, body in found}

    def within(name):
        for result, opcode, rest in _INSTRUCTION.findall(bodies[name]):
            if opcode == "while":
                iterations = int(re.search(r'"known_trip_count":\{"n":"(\d+)"', rest)[1])
                yield from list(within(re.search(r"body=%([\w.-]+)", rest)[1])) * iterations
            elif opcode in ("call", "async-start"):
                yield from within(re.search(r"(?:to_apply|calls)=%([\w.-]+)", rest)[1])
            elif opcode not in _FREE and "AllocateBuffer" not in rest:
                target = re.search(r'custom_call_target="(.*?)"', rest)
                yield Launch(target[1] if target else opcode, result, rest)

    return list(within(next(name for is_entry, name, _ in found if is_entry)))
