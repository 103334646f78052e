"""What NVIDIA's assembler makes of a kernel's PTX."""

import functools
import importlib.metadata
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

_INSTRUCTION = re.compile(
    r"(?:(\.L\w+):\s*)?/\*[0-9a-f]{4,}\*/\s+(?:@!?U?P\w+ )?([^;]*);.*\n.*/\* (0x[0-9a-f]{16}) \*/"
)
_FIRST_PARAMETER = {"sm_80": 0x160, "sm_89": 0x160, "sm_90": 0x210}  # In constant bank 0.
_SCOREBOARDS = 6


@functools.cache
def tool(name: str) -> str | None:
    """One of NVIDIA's programs, from its wheel or else from PATH."""
    for wheel in "nvidia-cuda-nvcc", "nvidia-cuda-nvdisasm":
        for distribution in importlib.metadata.distributions(name=wheel):
            for file in distribution.files or ():
                if file.name == name:
                    return str(file.locate())
    return shutil.which(name)


def output_of(name: str, *arguments: object) -> str:
    if not (program := tool(name)):
        raise SystemExit(f"There is no {name}: pip install nvidia-cuda-nvcc nvidia-cuda-nvdisasm")
    command = [program, *map(str, arguments)]
    return subprocess.check_output(command, stderr=subprocess.STDOUT, text=True)


class Instruction(NamedTuple):
    """One line of SASS.

    Attributes:
      sets: the scoreboard that is busy until its result has come, or 7 for none.
      awaits: a bit for each scoreboard that it waits for.
      reads: for a load or a prefetch, the number of the kernel's parameter that it reads.
        An address of unknown origin counts as the first's.
    """

    label: str
    text: str
    sets: int
    awaits: int
    reads: int | None


class Code(NamedTuple):
    """A kernel in machine code. `local_bytes` are those of the stack and of spills together."""

    registers: int
    shared_bytes: int
    local_bytes: int
    instructions: list[Instruction]

    @property
    def loop(self) -> range:
        """The numbers of the instructions in the loop that multiplies, if there is one."""
        labels = {each.label: number for number, each in enumerate(self.instructions)}
        for end, each in enumerate(self.instructions):
            if jump := re.match(r"BRA.*`\((\S+)\)", each.text):
                body = range(labels[jump[1]], end + 1)
                if any(self.instructions[number].reads is not None for number in body):
                    return body
        return range(0)

    def executed(self, iterations: int) -> list[Instruction]:
        """By one thread, if it skips no branch."""
        loop, code = self.loop, self.instructions
        return code[: loop.start] + code[loop.start : loop.stop] * iterations + code[loop.stop :]

    def round_trips(self, iterations: int, parameters: range, prefetch: bool = True) -> int:
        """How often in a row a thread waits for memory, if only loads of `parameters` take time.

        Where a loop has a prefetch for each load, those of one iteration serve the next.
        """
        loop, code = self.loop, self.instructions
        body = code[loop.start : loop.stop]
        count = Counter((each.reads, each.text[:3]) for each in body)
        covered = {p for p in parameters if prefetch and count[p, "CCT"] == count[p, "LDG"]}
        now, arrivals, fetched = 0, [0] * _SCOREBOARDS, {}
        for part in code[: loop.start], *[body] * iterations, code[loop.stop :]:
            earlier, fetched = fetched if part is body else {}, {}
            for each in part:
                now = max([now, *(at for i, at in enumerate(arrivals) if each.awaits >> i & 1)])
                if each.text.startswith("CCTL") and each.reads in covered:
                    fetched[each.reads] = now + 1
                elif each.reads in parameters and each.sets < _SCOREBOARDS:
                    arrival = earlier.get(each.reads, now + 1)
                    arrivals[each.sets] = max(arrivals[each.sets], arrival)
        return now


def assemble(ptx: str, architecture: str, *, disassemble: bool = True) -> Code:
    with tempfile.TemporaryDirectory() as folder:
        source, cubin = Path(folder, "kernel.ptx"), Path(folder, "kernel.cubin")
        source.write_text(ptx)
        report = output_of("ptxas", "-v", "-arch", architecture, source, "-o", cubin)
        listing = output_of("nvdisasm", "-c", "-hex", cubin) if disassemble else ""

    def count(unit):
        return sum(map(int, re.findall(rf"(\d+) {unit}", report)))

    local = count("bytes stack frame") + count("bytes spill stores")
    instructions = list(_instructions(listing, architecture))
    return Code(count("registers"), count("bytes smem"), local, instructions)


def _instructions(listing, architecture):
    pointers = {}  # For each register that holds an address, the parameter that it came from.
    for label, text, second_word in _INSTRUCTION.findall(listing):
        if text.startswith("NOP"):
            continue
        control, (result, _, sources) = int(second_word, 16) >> 41, text.partition(",")
        sources = re.sub(r"desc\[\w+\]", "", sources or text)
        origins = [pointers.get(name) for name in re.findall(r"U?R\d+", sources)]
        for place in re.findall(r"c\[0x0\]\[(0x\w+)\]", sources):
            number, high_half = divmod(int(place, 16) - _FIRST_PARAMETER[architecture], 8)
            origins += [number] * (number >= 0 and not high_half)
        origin = next((each for each in origins if each is not None), None)
        is_load = text.startswith(("LDG", "CCTL"))
        if written := re.search(r" (U?R)(\d+)$", result):
            width = 4 if ".128" in result else 2 if re.search(r"\.(64|WIDE)", result) else 1
            names = [f"{written[1]}{int(written[2]) + place}" for place in range(width)]
            pointers |= dict.fromkeys(names) | {names[0]: None if is_load else origin}
        reads = (origin or 0) if is_load else None
        yield Instruction(label, text, control >> 5 & 7, control >> 11 & 63, reads)
