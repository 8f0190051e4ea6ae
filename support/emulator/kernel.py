"""Building the machine, and loading a kernel's PTX into it."""

import ctypes
import hashlib
import os
import platform
import subprocess
import weakref
from ctypes import c_bool, c_char_p, c_int, c_void_p
from pathlib import Path

import numpy as np

from support.emulator import ptx

_SOURCES = Path(__file__).parent / "machine"
_FLAGS = ["-std=c++20", "-O3", "-ffp-contract=off", "-fno-trapping-math", "-shared", "-fPIC"]
_POISON = 2**64 - 1


class KernelFaultError(AssertionError):
    """What a GPU would have punished with a crash, a hang or a wrong result."""


def build_machine(folder):
    """Compiles it into `folder`, unless that holds a build of the same sources."""
    flags = [*_FLAGS, *(["-march=x86-64-v3"] if platform.machine() == "x86_64" else [])]
    sources = b"".join(path.read_bytes() for path in sorted(_SOURCES.iterdir()))
    library = folder / f"{hashlib.sha256(sources + str(flags).encode()).hexdigest()[:16]}.so"
    if not library.exists():
        partial = library.with_suffix(f".{os.getpid()}")
        subprocess.run(["c++", *flags, _SOURCES / "grid.cpp", "-o", partial], check=True)
        partial.replace(library)
    machine = ctypes.CDLL(library)
    for name, result, arguments in [
        ("new_kernel", c_void_p, []),
        ("delete_kernel", None, [c_void_p]),
        ("failed_instruction", c_int, [c_void_p]),
        ("add_instruction", c_char_p, [c_void_p, c_char_p, c_int, c_bool, c_void_p]),
        (
            "launch",
            c_char_p,
            [c_void_p, *[c_void_p, c_int] * 2, c_void_p, c_int, c_int, c_bool, c_void_p],
        ),
    ]:
        function = getattr(machine, name)
        function.restype, function.argtypes = result, arguments
    return machine


class Kernel:
    def __init__(self, machine, name, text, *, warps, shared_bytes):
        self._machine, self._name, self._shape = machine, name, (warps, shared_bytes)
        self._program = program = ptx.parse(text)
        self._tables = {
            name: np.frombuffer(data, np.uint8) for name, data in program.tables.items()
        }
        self._handle = machine.new_kernel()
        weakref.finalize(self, machine.delete_kernel, self._handle)
        names = [*ptx.SPECIAL_REGISTERS, *program.parameters]
        self._registers = {name: index for index, name in enumerate(names)}
        for instruction in program.instructions:
            self._add(instruction)
        self._initial = np.array(list(map(self._initial_value, self._registers)), np.uint64)

    def run(self, grid, arguments, allocations, *, backwards):
        """`arguments` are bits. `allocations` are the addresses and sizes that it may touch.

        Returns which of those it read, and which it wrote.
        """
        first, initial = len(ptx.SPECIAL_REGISTERS), self._initial.copy()
        # Triton adds two pointers to scratch memory, which these kernels do not use.
        assert len(arguments) + 2 == len(self._program.parameters)
        initial[first : first + len(arguments)] = np.array(arguments, np.uint64)
        tables = [(table.ctypes.data, table.nbytes) for table in self._tables.values()]
        places = np.array([*allocations, *tables], np.uint64)
        uses = np.zeros((2, len(places)), np.bool_)
        self._check(
            self._machine.launch(
                self._handle,
                *(initial.ctypes.data, len(initial), places.ctypes.data, len(places)),
                *((c_int * 3)(*(*grid, 1, 1)[:3]), *self._shape, backwards),
                uses.ctypes.data,
            )
        )
        return uses[:, : len(allocations)]

    def _add(self, instruction):
        jumps = instruction.opcode.startswith("bra")
        number = self._program.labels.__getitem__ if jumps else self._register
        words = [word for each in instruction.operands for word in (len(each), *map(number, each))]
        self._check(
            self._machine.add_instruction(
                self._handle,
                instruction.opcode.encode(),
                self._register(instruction.guard) if instruction.guard else -1,
                instruction.guard_value,
                (c_int * (len(words) + 1))(*words, 0),
            )
        )

    def _register(self, name):
        assert name in ptx.SPECIAL_REGISTERS or not set(name) & set(".!"), f"{name} is not emulated"
        return self._registers.setdefault(name, len(self._registers))

    def _initial_value(self, name):
        if name in self._tables:
            return self._tables[name].ctypes.data
        if name == "global_smem" or name.startswith("__local_depot"):
            return 0
        return _POISON if (value := ptx.numeral(name)) is None else value

    def _check(self, fault):
        if fault:
            where = self._program.instructions[self._machine.failed_instruction(self._handle)]
            raise KernelFaultError(f"in {self._name}, at {where}: {fault.decode()}")
