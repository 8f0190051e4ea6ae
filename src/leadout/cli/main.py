"""The `leadout` program: choose a command, and turn any failure into one message."""

import difflib
import importlib
import os
import sys
import traceback
from collections.abc import Sequence
from pathlib import Path
from types import ModuleType

from leadout.cli.limits import allow_many_connections, keep_pytorch_within_quota
from leadout.cli.terminal import logging_to_stderr
from leadout.errors import GPU_MEMORY_REMEDY, LeadoutError, OptionError, is_out_of_gpu_memory
from leadout.version import full_version

# Each is a module of `commands` with a `SUMMARY`, a `parser()` and a `run(words)`, which may
# return an exit status. They import torch late, so that help comes at once.
_COMMANDS = (
    "serve",
    "chat",
    "ps",
    "fit",
    "cache",
    "doctor",
    "quantize",
    "diff",
    "gguf repair",
    "gguf export",
    "bench spec",
    "bench speed",
    "bench agent",
    "bench loops",
    "bench compare",
    "train-drafter",
)
_HELP = ("-h", "--help")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for a bad option, 1 for another failure, or 128 plus a signal's number."""
    try:
        with logging_to_stderr():
            status = _dispatch(sys.argv[1:] if argv is None else argv)
        sys.stdout.flush()
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        # The interpreter flushes once more at exit, and would complain.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except Exception as error:
        if sys.flags.dev_mode:
            raise
        print(f"leadout: error: {_explain(error)}", file=sys.stderr)
        return 2 if isinstance(error, OptionError) else 1
    return status


def _dispatch(argv: Sequence[str]) -> int:
    if not argv:
        raise OptionError(f"no command given\n\n{_overview(_COMMANDS)}")
    group = [name for name in _COMMANDS if name.startswith(f"{argv[0]} ")]
    length = 2 if group else 1
    name, words = " ".join(argv[:length]), argv[length:]
    if name == "--version":
        print(f"leadout {full_version()}")
    elif name.rpartition(" ")[2] in _HELP:
        print(_overview(group or _COMMANDS))
    elif name not in _COMMANDS:
        close = difflib.get_close_matches(name, _COMMANDS, 1) if len(argv) >= length else []
        hint = f"did you mean {close[0]}?" if close else f"use {', '.join(group or _COMMANDS)}"
        raise OptionError(f"unknown command {name!r}; {hint}")
    elif any(word in _HELP for word in words):
        print(_module(name).parser().help(), end="")
    else:
        allow_many_connections()
        keep_pytorch_within_quota()
        return _module(name).run(words) or 0
    return 0


def _module(command: str) -> ModuleType:
    return importlib.import_module(
        f"leadout.cli.commands.{command.replace(' ', '_').replace('-', '_')}"
    )


def _overview(commands: Sequence[str]) -> str:
    lines = "\n".join(f"  {name:15}{_module(name).SUMMARY}" for name in commands)
    return (
        f"usage: leadout COMMAND [arguments]\n\n{lines}\n\n"
        "`leadout COMMAND --help` lists a command's options; `leadout --version` gives the version."
    )


def _explain(error: Exception) -> str:
    if isinstance(error, LeadoutError | OSError):
        return str(error)
    if is_out_of_gpu_memory(error):
        return GPU_MEMORY_REMEDY
    if isinstance(error, MemoryError):
        return "out of memory; try --quantization nvfp4 or a smaller --max-model-len"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"unexpected {type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {error}"
        "\nThis is a bug in Leadout. `python -X dev -m leadout ...` shows the traceback."
    )
