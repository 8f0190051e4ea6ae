"""Reading the text of a kernel's PTX."""

import re
from typing import NamedTuple

# They are the first registers, in the order that `machine/grid.cpp` fills them.
SPECIAL_REGISTERS = (
    *("%tid.x", "%laneid", "%ntid.x"),
    *(f"%{name}.{axis}" for name in ("ctaid", "nctaid") for axis in "xyz"),
)

_ENTRY = re.compile(r"\.entry\s+\w+\((?P<parameters>.*?)\).*?\{(?P<body>.*?)\$L__func_end", re.S)
_TABLE = re.compile(r"^\.global .*\.b8 (\S+)\[\d+\] = \{(.*)\};", re.M)
_FILE = re.compile(r'^\s*\.file\s+(\d+)\s+"(?:.*/)?(.*?)"', re.M)
# A source position, a label, or a statement. Braces that only open a scope are passed over.
_ITEM = re.compile(
    r"\.loc\s+(?P<file>\d+)\s+(?P<line>\d+).*|(?P<label>[$\w]+):(?!:)|(?P<statement>[@.\w][^;]*);"
)
_STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.S)
_OPERAND = re.compile(r"\{.*?\}|\[.*?\]|[^\s,]+", re.S)


class Instruction(NamedTuple):
    opcode: str
    # Each is a list of names and numerals: one, a vector's, or an address's base and offset.
    operands: list[list[str]]
    guard: str | None
    guard_value: bool
    source: str  # the line of Python that it was compiled from

    def __str__(self):
        return f"`{self.opcode}` from {self.source}"


class Program(NamedTuple):
    parameters: list[str]
    instructions: list[Instruction]
    # The index of the instruction after each.
    labels: dict[str, int]
    # Constants in global memory.
    tables: dict[str, bytes]


def parse(ptx):
    ptx = re.sub(r"//.*", "", ptx)
    entry, files = _ENTRY.search(ptx), dict(_FILE.findall(ptx))
    instructions, labels, source = [], {}, "the prologue"
    for item in _ITEM.finditer(entry["body"]):
        if item["file"]:
            source = f"{files[item['file']]}:{item['line']}"
        elif item["label"]:
            labels[item["label"]] = len(instructions)
        elif not item["statement"].startswith("."):
            negated, guard, opcode, operands = _STATEMENT.fullmatch(item["statement"]).groups()
            operands = [_operand(text) for text in _OPERAND.findall(operands)]
            instructions.append(Instruction(opcode, operands, guard, not negated, source))
    return Program(
        [declaration.split()[-1] for declaration in entry["parameters"].split(",")],
        instructions,
        labels,
        {name: bytes(map(int, values.split(","))) for name, values in _TABLE.findall(ptx)},
    )


def numeral(text):
    """Its 64 bits, or `None` if the text is a name. A float is written as its bits."""
    if re.fullmatch(r"0[fd][0-9A-Fa-f]{8,16}", text):
        return int(text[2:], 16)
    return int(text.removesuffix("U"), 0) % 2**64 if re.match(r"-?\d", text) else None


def _operand(text):
    if text.startswith("["):
        base, _, offset = text.strip("[]").partition("+")
        return [base.strip(), offset.strip() or "0"]
    return re.split(r"\s*[,|]\s*", text.strip("{}").strip())
