"""A file of prompts: JSON Lines, or plain text with one user message a line."""

import json
import logging
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from leadout.chat.conversation import Conversation, Message
from leadout.chat.prompt import ChatFormat
from leadout.chat.records import read_conversation
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import OptionError, RequestError
from leadout.text_files import LFS_POINTER, decode_text, failing_line, is_lfs_pointer

log = logging.getLogger(__name__)

MAX_FILE_BYTES = 2**30
MAX_LINE_CHARACTERS = 2**21

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_KEYS = ("messages", "prompt", "text")


@dataclass(frozen=True, slots=True)
class PromptLine:
    line: int
    # Text to be continued, token ids, or a conversation to reply to.
    content: str | list[int] | Conversation


@dataclass(frozen=True)
class PromptFile:
    path: Path
    is_plain: bool
    prompts: Sequence[PromptLine]
    # Lines of more than `MAX_LINE_CHARACTERS`, which are not read.
    long_lines: Sequence[int]

    @classmethod
    def read(cls, path: Path) -> "PromptFile":
        lines = [(number, line) for number, line in _lines(path) if line.strip()]
        if not lines:
            raise OptionError(f"{path} holds no prompts")
        is_json = path.suffix.lower() in _JSON_SUFFIXES or lines[0][1].lstrip().startswith("{")
        prompts, long_lines = [], []
        for number, line in lines:
            if len(line) > MAX_LINE_CHARACTERS:
                long_lines.append(number)
                continue
            try:
                prompts.append(
                    _parse(number, line) if is_json else PromptLine(number, line.strip())
                )
            except (ValueError, RequestError) as error:
                raise OptionError(f"{path}, line {number}: {error}") from None
        return cls(path, not is_json, prompts, long_lines)

    def encode(
        self,
        tokenizer: Tokenizer,
        chat: ChatFormat,
        *,
        vocab_size: int,
        longest: int,
    ) -> tuple[dict[int, Sequence[int]], int]:
        """The distinct prompts by line, as the server would give them to the model, and the
        number that were skipped as too long."""
        skipped = list(self.long_lines)
        distinct: dict[bytes, tuple[int, Sequence[int]]] = {}
        for prompt in self.prompts:
            content = prompt.content
            if isinstance(content, str) and self.is_plain and chat.template.source:
                content = Conversation(messages=[Message("user", content)])
            try:
                if isinstance(content, str):
                    tokens = tokenizer.encode(content, add_special_tokens=True)
                elif isinstance(content, Conversation):
                    tokens = chat.encode(chat.render(content))
                else:
                    tokens = content
                if not tokens:
                    raise RequestError("it has no tokens")
                if max(tokens) >= vocab_size:
                    raise RequestError(f"token ids must be under {vocab_size}")
            except RequestError as error:
                raise OptionError(f"{self.path}, line {prompt.line}: {error}") from None
            if len(tokens) > longest:
                skipped.append(prompt.line)
                continue
            packed = array("i", tokens)
            distinct.setdefault(packed.tobytes(), (prompt.line, packed))
        if skipped:
            log.warning(
                "Skipped %s prompt(s) of more than %s tokens or %s characters. "
                "The first is line %d of %s.",
                *(f"{count:,}" for count in (len(skipped), longest, MAX_LINE_CHARACTERS)),
                min(skipped),
                self.path,
            )
        if len(distinct) < 2:
            fitting = f" of at most {longest:,} tokens" if skipped else ""
            raise OptionError(
                f"{self.path} needs two different prompts{fitting}, as one is held out"
            )
        return dict(distinct.values()), len(skipped)


def _lines(path: Path) -> Iterator[tuple[int, str]]:
    try:
        with path.open("rb") as file:
            # A pipe has no size until it is read.
            data = file.read(MAX_FILE_BYTES + 1) if path.stat().st_size <= MAX_FILE_BYTES else None
    except OSError as error:
        raise OptionError(f"cannot read {path}: {error.strerror}") from None
    if data is None or len(data) > MAX_FILE_BYTES:
        raise OptionError(f"{path} is larger than the limit of 1 GiB; use a part of it")
    if is_lfs_pointer(data):
        raise OptionError(f"{path} {LFS_POINTER}")
    try:
        text = decode_text(data)
    except UnicodeDecodeError as error:
        raise _not_text(path, failing_line(error)) from None
    # Not `splitlines`, which also splits at characters that a JSON string may hold as they are.
    for number, line in enumerate(text.replace("\r\n", "\n").replace("\r", "\n").split("\n"), 1):
        if "\0" in line:
            raise _not_text(path, number)
        yield number, line


def _not_text(path: Path, line: int) -> OptionError:
    return OptionError(f"{path}, line {line}: it is not UTF-8 text; save the file as that")


def _parse(number: int, line: str) -> PromptLine:
    try:
        record = json.loads(line)
        json.dumps(record, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise ValueError(
            f"it is not JSON ({error.msg} at column {error.colno}); write one object a line"
        ) from None
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    except UnicodeEncodeError:
        raise ValueError("it holds half of a surrogate pair") from None
    key = next((key for key in _KEYS if key in record), None) if isinstance(record, dict) else None
    if key is None:
        raise ValueError('it must be an object with "messages", "prompt" or "text"')
    value = record[key]
    if key == "messages":
        return PromptLine(number, _before_its_reply(read_conversation(value, record.get("tools"))))
    if value and (isinstance(value, str) or (_is_list_of(value, int) and min(value) >= 0)):
        return PromptLine(number, value)
    raise ValueError(f'"{key}" must be text or a list of token ids, and not empty')


def _before_its_reply(conversation: Conversation) -> Conversation:
    """Without the replies at its end, which the model is to write itself."""
    messages = list(conversation.messages)
    while messages and messages[-1].role == "assistant":
        messages.pop()
    if not messages:
        raise ValueError('"messages" holds nothing to reply to')
    return replace(conversation, messages=messages)


def _is_list_of(value: object, kind: type) -> bool:
    return isinstance(value, list) and all(type(item) is kind for item in value)
