"""Machines to plan for, which need not be this one."""

from leadout.backends.select import describe
from leadout.loader import overheads
from leadout.loader.machine import Machine

_BACKENDS = {"host": "cpu", "gpu": "cuda", "unified": "cuda", "metal": "mlx"}


def device(memory):
    """The back end that such memory has by default."""
    return describe(_BACKENDS[memory.kind], memory)


def machine(files, memory, slow_bytes=0):
    """Nothing else uses its slow tier."""
    described = device(memory)
    process = overheads.process_bytes(described, files.layout.vocab_size, files.tensor_count)
    return Machine(described, process, slow_bytes, slow_bytes)
