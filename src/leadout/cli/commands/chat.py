"""`leadout chat`."""

import json
import logging
import sys
from collections.abc import Sequence
from contextlib import closing, suppress
from dataclasses import asdict

from rich.console import Console

from leadout.chat.parts import Part
from leadout.cli.dialogue import Answer, Dialogue
from leadout.cli.flags import table, values
from leadout.cli.flags.parser import Flag, Parser
from leadout.cli.flags.settings import resolve
from leadout.cli.terminal import load_with_progress
from leadout.errors import OptionError, RequestError

log = logging.getLogger(__name__)

SUMMARY = "Chat with a model in the terminal, or answer one --prompt."

_OWN_FLAGS = (
    Flag("--prompt -p", help="answer this and exit; - reads it from standard input"),
    Flag("--system", help="a system message"),
    Flag("--json", values.boolean, "with --prompt, print the reply and its figures as JSON"),
    Flag(
        "--seed", values.integer, "repeat a sampled reply", into="override_generation_config.seed"
    ),
    Flag("--trust-remote-code", values.boolean, has_effect=False),
)
_HELP = """\
/clear   forget the conversation, and keep the system message
/exit    leave, as Ctrl-D does
/help    show this list
Ctrl-C stops a reply. Any other line goes to the model."""


def parser() -> Parser:
    return Parser("leadout chat", SUMMARY, {"chat": _OWN_FLAGS, **table.INFERENCE})


def run(words: Sequence[str]) -> None:
    arguments = parser().parse(words)
    given = arguments.settings()
    prompt = given.get("prompt")
    if given.get("json") and prompt is None:
        raise OptionError("--json needs --prompt")
    launch = resolve(arguments)
    if prompt == "-" and not (prompt := sys.stdin.read().strip()):
        raise OptionError("--prompt - found nothing on standard input")
    launch.announce()
    with closing(load_with_progress(launch.engine)) as engine:
        dialogue = Dialogue(engine, launch.server, given.get("system"))
        if prompt is None:
            _converse(dialogue)
        elif given.get("json"):
            print(json.dumps(asdict(dialogue.ask(prompt, lambda _: None)), indent=2))
        else:
            _answer(dialogue, prompt)


def _converse(dialogue: Dialogue) -> None:
    """One turn a line. A person carries on after a failed turn; a script stops there."""
    person = sys.stdin.isatty()
    if person:
        with suppress(ImportError):
            import readline  # noqa: F401 (importing it gives `input` line editing and history)
        log.info("Type a message, or /help for the commands. Ctrl-D leaves.")
    while True:
        try:
            line = input("> " if person else "").strip()
        except EOFError:
            return
        if line == "/exit":
            return
        try:
            if line == "/clear":
                dialogue.clear()
            elif line == "/help":
                print(_HELP, file=sys.stderr)
            elif line:
                _answer(dialogue, line)
        except (KeyboardInterrupt, RequestError) as error:
            if not person:
                raise
            log.warning("This turn is dropped: %s", str(error) or "interrupted")


def _answer(dialogue: Dialogue, text: str) -> None:
    """Only the answer goes to standard output. Reasoning and figures are dim, on standard error."""
    aside = Console(stderr=True, style="dim", highlight=False)
    open_line: str | None = None

    def write(kind: str, text: str) -> None:
        if kind == "reasoning":
            aside.out(text, end="")
        else:
            print(text, end="", flush=True)

    def show(part: Part) -> None:
        nonlocal open_line
        if open_line not in (None, part.kind):
            write("reasoning", "\n")
        write(part.kind, part.text)
        open_line = part.kind

    try:
        answer = dialogue.ask(text, show)
    finally:
        if open_line:
            write(open_line, "\n")
    for event in answer.loop_guard:
        log.warning("%s", event)
    aside.out(_figures(answer))


def _figures(answer: Answer) -> str:
    rate = f" at {answer.tokens_per_second:.1f} tok/s" if answer.tokens_per_second else ""
    figures = [
        f"{answer.completion_tokens} tokens{rate}",
        f"{answer.prompt_tokens} prompt tokens ({answer.cached_tokens} cached) "
        f"in {answer.seconds_to_first_token:.2f} s",
    ]
    if answer.drafted_tokens:
        figures.append(f"{answer.accepted_tokens} of {answer.drafted_tokens} drafts accepted")
    stopped = any(event.action == "stopped" for event in answer.loop_guard)
    if answer.finish_reason == "length" and not stopped:
        figures.append("stopped at the length limit")
    return f"[{'; '.join(figures)}]"
