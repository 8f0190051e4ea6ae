"""A made-up coding session, for a run without files. Its agent reads modules and edits them."""

import itertools
import json

from leadout.tools.bench.conversations import Call, Conversation, Function, Message
from leadout.tools.bench.prompts import Prompts

_MODULES = 4
_PARAGRAPHS_A_MODULE = 3
_SYSTEM = "You are a coding agent. Read a file before you change it, and say why you do each step."
_PARAMETERS = {"read": ("path",), "replace": ("path", "old", "new")}


def conversations(count: int) -> list[Conversation]:
    subjects = Prompts.load().subjects
    code, thoughts = subjects["code"].paragraphs(), subjects["design"].paragraphs()
    made = []
    for number in range(1, count + 1):
        task = f"Ticket {number}: let the booking service take its database as `store`."
        messages = [Message(role="system", content=_SYSTEM), Message(role="user", content=task)]
        for module in range(_MODULES):
            path = f"booking/part_{number}_{module}.py"
            parts = list(itertools.islice(code, _PARAGRAPHS_A_MODULE))
            old = "".join(parts[1].splitlines(keepends=True)[:6])
            new = f"# Changed for ticket {number}.\n{old.replace('db', 'store')}"
            for name, values, result in (
                ("read", [path], "".join(parts)),
                ("replace", [path, old, new], f"Changed {path}."),
            ):
                arguments = json.dumps(dict(zip(_PARAMETERS[name], values, strict=True)))
                function = Function(name=name, arguments=arguments)
                call = Call(id=f"call{len(messages):05}", function=function)
                messages += [
                    Message(role="assistant", content=next(thoughts).strip(), tool_calls=[call]),
                    Message(role="tool", content=result, tool_call_id=call.id),
                ]
        tools = list(map(_tool, _PARAMETERS))
        made.append(Conversation(name=f"generated {number}", messages=messages, tools=tools))
    return made


def _tool(name: str) -> dict[str, object]:
    keys = _PARAMETERS[name]
    properties = {key: {"type": "string"} for key in keys}
    schema = {"type": "object", "properties": properties, "required": keys}
    function = {"name": name, "description": f"{name.title()} text.", "parameters": schema}
    return {"type": "function", "function": function}
