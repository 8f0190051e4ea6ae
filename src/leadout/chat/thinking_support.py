"""What a template does with reasoning, found by rendering small conversations."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

from leadout.chat.conversation import Message, ToolCall
from leadout.errors import RequestError

# Takes messages and template arguments.
Render = Callable[[Sequence[Message], Mapping[str, Any]], str]
# Of which replies a template prints the reasoning. A turn is all since the user's last message.
Printed = Literal["all", "turn", "none"]

_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")
_EARLIER, _LATEST = "qezq", "qlzq"


def nearest_efforts(render: Render) -> dict[str, str]:
    """For each usual `reasoning_effort` that the template refuses, the nearest that it takes."""

    def takes(effort: str) -> bool:
        arguments = {"enable_thinking": True, "reasoning_effort": effort}
        return _text(render, [Message("user", "?")], arguments) is not None

    taken = [rank for rank, effort in enumerate(_EFFORTS) if takes(effort)]
    return {
        effort: _EFFORTS[min(reversed(taken), key=lambda other: abs(other - rank))]
        for rank, effort in enumerate(_EFFORTS)
        if taken and rank not in taken
    }


def printed_reasoning(render: Render, arguments: Mapping[str, Any]) -> Printed:
    call = ToolCall("call00000", "probe", {"key": ""})
    messages = [
        Message("user", "?"),
        Message("assistant", "!", _EARLIER),
        Message("user", "?"),
        Message("assistant", "", _LATEST, [call]),
        Message("tool", "!", answers=call.id, name=call.name),
    ]
    if (text := _text(render, messages, arguments)) is None or _EARLIER in text:
        return "all"
    return "turn" if _LATEST in text else "none"


def _text(render: Render, messages: Sequence[Message], arguments: Mapping[str, Any]) -> str | None:
    try:
        return render(messages, arguments)
    except RequestError:
        return None
