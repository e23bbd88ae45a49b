"""Parsing of PTX text into instructions."""

import re
from dataclasses import dataclass

_STATEMENT = re.compile(r"(?:@(?P<predicate>\S+)\s+)?(?P<opcode>\S+)\s*(?P<operands>.*)", re.DOTALL)
_OPERAND = re.compile(r"\{(?P<vector>[^}]*)\}|\[(?P<address>[^\]]*)\]|(?P<scalar>[^,\s]+)")
_LABEL = re.compile(r"[{}\s]*(\$\w+):")


@dataclass(frozen=True)
class Instruction:
    opcode: str
    name: str
    modifiers: list
    operands: list
    """A vector is a list of its registers, and an address a list of the terms to add."""
    predicate: str | None

    @property
    def type(self):
        return self.modifiers[-1]


def _parse_operand(match):
    return match["scalar"] or re.findall(r"[^,+\s]+", match["vector"] or match["address"])


def parse_ptx(ptx):
    """Return the instructions of the kernel in `ptx`, and the instruction index of each label."""
    body = re.sub(r"//.*", "", ptx).partition(".entry")[2].partition("{")[2].rpartition("}")[0]
    instructions, labels = [], {}
    for statement in body.split(";"):
        while label := _LABEL.match(statement):
            labels[label[1]], statement = len(instructions), statement[label.end() :]
        statement = statement.lstrip("{} \t\n")
        if statement and not statement.startswith("."):
            match = _STATEMENT.match(statement)
            name, *modifiers = re.sub(r"::\w+", "", match["opcode"]).split(".")
            operands = [_parse_operand(operand) for operand in _OPERAND.finditer(match["operands"])]
            instructions.append(Instruction(match["opcode"], name, modifiers, operands, match["predicate"]))
    return instructions, labels
