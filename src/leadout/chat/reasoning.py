"""The think tags, and where a prompt or a message stands in relation to them."""

from dataclasses import replace
from typing import Literal

from leadout.chat.conversation import Message

THINK_OPEN = "<think>"
THINK_CLOSE = "</think>"

# Where the prompt leaves the model: inside its reasoning, free to begin it, or past it.
Thinking = Literal["open", "optional", "closed"]


def thinking_after(prompt: str) -> Thinking:
    """Only the end of the prompt counts: tags in earlier turns say nothing of this one."""
    tail = prompt.rstrip()
    if tail.endswith(THINK_OPEN):
        return "open"
    return "closed" if tail.endswith(THINK_CLOSE) else "optional"


def with_reasoning_apart(message: Message) -> Message:
    """Many clients keep a turn's reasoning in its content, between tags."""
    text = message.content.lstrip()
    if message.role != "assistant" or not text.startswith(THINK_OPEN):
        return message
    reasoning, _, content = text.removeprefix(THINK_OPEN).partition(THINK_CLOSE)
    if message.reasoning and message.reasoning.strip() != reasoning.strip():
        return message  # an answer that happens to begin with the tag
    return replace(message, reasoning=message.reasoning or reasoning or None, content=content)


def leaves_reasoning_open(message: Message) -> bool:
    """Whether a model that continues this message is still thinking."""
    if message.role != "assistant" or message.calls:
        return False
    if not message.content:
        return bool(message.reasoning)
    return not with_reasoning_apart(message).content and THINK_CLOSE not in message.content
