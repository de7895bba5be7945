"""Reads a compiled kernel's machine code: what it takes of a processor, and whether it races.

On Hopper a matrix instruction (`wgmma`, or `HGMMA` in a listing) goes on running after it is
issued, until a wait. If its left operand is in registers, it reads them all that time. Triton can
leave one running across the end of a loop's turn, while the next turn loads new values into those
same registers (triton#9433). Nothing faults, and the sums are wrong only now and then.
"""

import re
import subprocess
import tempfile
from typing import NamedTuple

import triton

_INSTRUCTION = re.compile(r"\s*/\*([0-9a-f]+)\*/\s+(@!?U?P\w+\s+)?([A-Z][\w.]*)\s*(.*?)\s*;")
_LABEL = re.compile(r"\.L_\w+")
_REGISTER = re.compile(r"R(\d+)(\.reuse)?")
_PREDICATE = re.compile(r"!?U?P\w")
_LEFT_OPERAND_REGISTERS = 4
_MAX_RUNNING_GROUPS = 8  # Past this the oldest are joined, so that the search has an end.


class Instruction(NamedTuple):
    address: str
    is_conditional: bool
    name: str
    operands: list[str]


class Listing:
    """A kernel as `nvdisasm` prints it."""

    def __init__(self, text):
        self.instructions = []
        self._labels = {}
        for line in text.splitlines():
            if label := _LABEL.match(line):
                self._labels[label[0]] = len(self.instructions)
            elif found := _INSTRUCTION.match(line):
                operands = [each.strip() for each in found[4].split(",")]
                self.instructions.append(Instruction(found[1], bool(found[2]), found[3], operands))

    def races(self):
        """The instructions that write a register while a matrix instruction may be reading it."""
        return sorted(
            {
                f"{instruction.address} {instruction.name}"
                for instruction, running in self._walk()
                if any(_written(instruction) & group for group in running)
            }
        )

    def num_beside_products(self, name):
        """How many instructions of this name can run while a matrix instruction does."""
        return len(
            {
                instruction.address
                for instruction, running in self._walk()
                if instruction.name == name and len(running) > 1
            }
        )

    def _walk(self):
        """Follows every branch, and yields each instruction with what may be running before it.

        That is a set of registers for each group of matrix instructions that was committed and
        not waited for, oldest first, and one more for those that are not committed yet.
        """
        start = (0, (frozenset(),))
        seen = {start}
        pending = [start]
        while pending:
            index, running = pending.pop()
            instruction = self.instructions[index]
            yield instruction, running
            afterwards = _running_after(instruction, running)
            for successor in self._successors(index):
                if (successor, afterwards) not in seen:
                    seen.add((successor, afterwards))
                    pending.append((successor, afterwards))

    def _successors(self, index):
        instruction = self.instructions[index]
        kind = instruction.name.partition(".")[0]
        may_go_on = instruction.is_conditional or len(instruction.operands) > 1
        if (kind not in ("BRA", "EXIT", "RET") or may_go_on) and index + 1 < len(self.instructions):
            yield index + 1
        if kind == "BRA":
            yield self._labels[_LABEL.search(instruction.operands[-1])[0]]


def _running_after(instruction, running):
    *committed, uncommitted = running
    if "GMMA" in instruction.name:
        if left := _REGISTER.fullmatch(instruction.operands[1]):
            first = int(left[1])
            uncommitted |= frozenset(range(first, first + _LEFT_OPERAND_REGISTERS))
        if instruction.operands[-1] == "gsb0":
            committed.append(uncommitted)
            uncommitted = frozenset()
        if len(committed) > _MAX_RUNNING_GROUPS:
            committed[:2] = [committed[0] | committed[1]]
    elif instruction.name.startswith("WARPGROUP.DEPBAR"):
        num_left_running = int(instruction.operands[-1], 16)
        committed = committed[max(0, len(committed) - num_left_running) :]
    return (*committed, uncommitted)


def _written(instruction):
    """The registers that an instruction writes. Those of a store start with its address."""
    name, operands = instruction.name, instruction.operands
    if "GMMA" in name:
        return set()
    if name.startswith(("LOP3", "SHFL", "ATOMG")) and _PREDICATE.fullmatch(operands[0]):
        operands = operands[1:]  # These give a predicate first, and then their result.
    target = _REGISTER.fullmatch(operands[0])
    if target is None or name.startswith(("BAR", "WARPSYNC", "RET", "BRX")):
        return set()
    modifiers = name.split(".")
    count = 1
    if modifiers[0] == "LDSM" and modifiers[-1] in ("2", "4"):
        count = int(modifiers[-1])
    elif "128" in modifiers:
        count = 4
    elif {"64", "WIDE"} & set(modifiers) or name == "CS2R":
        count = 2
    return set(range(int(target[1]), int(target[1]) + count))


def describe(compiled):
    """The facts about one of Triton's compiled kernels, as JSON."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(compiled.asm["cubin"])
        binary.flush()
        tools = triton.knobs.nvidia
        usage = _output(tools.cuobjdump.path, "--dump-resource-usage", binary.name)
        listing = Listing(_output(tools.nvdisasm.path, "--print-code", binary.name))
    return {
        "name": compiled.name,
        "shared_bytes": compiled.metadata.shared,
        "warps": compiled.metadata.num_warps,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "races": listing.races(),
        "exps_beside_products": listing.num_beside_products("MUFU.EX2"),
        "instructions": sorted({each.name.partition(".")[0] for each in listing.instructions}),
    }


def _output(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout
