"""The `leadout` program: choose a command, and turn any failure into one message."""

import difflib
import os
import sys
import traceback
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from leadout.cli import chat, serve
from leadout.cli.terminal import logging_to_stderr
from leadout.errors import LeadoutError, OptionError

# Each module has a `SUMMARY`, a `parser()` and a `run(words)`.
_COMMANDS = {"serve": serve, "chat": chat}
_HELP = ("-h", "--help")


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, 2 for a bad option, 1 for another failure, or 128 plus a signal's number."""
    try:
        with logging_to_stderr():
            _dispatch(sys.argv[1:] if argv is None else argv)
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
    return 0


def _dispatch(argv: Sequence[str]) -> None:
    if not argv:
        raise OptionError(f"no command given\n\n{_overview()}")
    name, *words = argv
    if name in _HELP:
        print(_overview())
    elif name == "--version":
        print(f"leadout {_version()}")
    elif name not in _COMMANDS:
        close = difflib.get_close_matches(name, _COMMANDS, 1)
        hint = f"did you mean {close[0]}?" if close else f"use one of {', '.join(_COMMANDS)}"
        raise OptionError(f"unknown command {name!r}; {hint}")
    elif any(word in _HELP for word in words):
        print(_COMMANDS[name].parser().help(), end="")
    else:
        _COMMANDS[name].run(words)


def _overview() -> str:
    commands = "\n".join(f"  {name:8}{module.SUMMARY}" for name, module in _COMMANDS.items())
    return (
        f"usage: leadout COMMAND MODEL [options]\n\n{commands}\n\n"
        "`leadout COMMAND --help` lists a command's options; `leadout --version` gives the version."
    )


def _version() -> str:
    try:
        return metadata.version("leadout")
    except metadata.PackageNotFoundError:
        return "(not installed)"


def _explain(error: Exception) -> str:
    if isinstance(error, LeadoutError | OSError):
        return str(error)
    if isinstance(error, MemoryError):
        return "out of memory; try --quantization nvfp4 or a smaller --max-model-len"
    frame = traceback.extract_tb(error.__traceback__)[-1]
    return (
        f"unexpected {type(error).__name__} in {Path(frame.filename).name}:{frame.lineno}: {error}"
        "\nThis is a bug in Leadout. `python -X dev -m leadout ...` shows the traceback."
    )
