"""OpenAI's chat completions."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from leadout.chat.conversation import (
    Conversation,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    decode_arguments,
)
from leadout.chat.parts import Part
from leadout.engine.interface import Token
from leadout.errors import RequestError
from leadout.server.dialects.base import Fields, Writer, new_id
from leadout.server.dialects.choices import ChoicesBody, ChoicesWriter
from leadout.server.dialects.figures import token_logprobs
from leadout.server.dialects.options import Items, Messages, Schema, Text, Tools, flattened
from leadout.server.job import Job, Plan, Step, Usage


def _decoded(arguments: object) -> object:
    return decode_arguments(arguments) if isinstance(arguments, str) else arguments


def mode_as_object(choice: object) -> object:
    return {"type": choice} if isinstance(choice, str) else choice


Arguments = Annotated[dict[str, Any], BeforeValidator(_decoded)]


class Function(Fields):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class Call(Fields):
    id: str = ""
    function: Function


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text = ()
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[Call] = ()
    tool_call_id: str | None = None
    name: str | None = None

    def message(self) -> Message:
        return Message(
            "system" if self.role == "developer" else self.role,
            flattened(self.content, self.role),
            reasoning=self.reasoning or self.reasoning_content or None,
            calls=[ToolCall(c.id, c.function.name, c.function.arguments) for c in self.tool_calls],
            answers=self.tool_call_id,
            name=self.name,
        )


class ChatTool(Fields):
    type: Literal["function"] = "function"
    function: Schema


class NamedTool(Fields):
    function: Function


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[NamedTool]


class ChatToolChoice(Fields):
    type: Literal["none", "auto", "required", "function", "allowed_tools"] = "function"
    function: Function | None = None
    allowed_tools: AllowedTools | None = None

    def choice(self, *, parallel: bool) -> ToolChoice:
        if self.type == "function":
            if self.function is None:
                raise RequestError("tool_choice of type function needs function.name")
            return ToolChoice("required", [self.function.name], parallel=False)
        if self.type == "allowed_tools":
            if not (allowed := self.allowed_tools) or not allowed.tools:
                raise RequestError("tool_choice of type allowed_tools needs at least one tool")
            return ToolChoice(allowed.mode, [t.function.name for t in allowed.tools], parallel)
        return ToolChoice(self.type, parallel=parallel)


class ConversationFields(Fields):
    messages: Messages[ChatMessage] = ()
    tools: Tools[ChatTool] = ()
    tool_choice: Annotated[ChatToolChoice, BeforeValidator(mode_as_object)] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    enable_thinking: bool | None = None
    documents: Items[dict[str, Any]] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def conversation(self) -> Conversation:
        choice = self.tool_choice or ChatToolChoice(type="auto")
        documents = {"documents": self.documents} if self.documents else {}
        switch = {} if self.enable_thinking is None else {"enable_thinking": self.enable_thinking}
        ending: Literal["reply", "closed"] = "reply" if self.add_generation_prompt else "closed"
        return Conversation(
            messages=[message.message() for message in self.messages],
            tools=[Tool(tool.function) for tool in self.tools],
            tool_choice=choice.choice(parallel=self.parallel_tool_calls),
            template_kwargs={**documents, **switch, **self.chat_template_kwargs},
            ending="continue" if self.continue_final_message else ending,
        )


class ChatBody(ChoicesBody, ConversationFields):
    max_tokens: int | None = None
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    reasoning_effort: str | None = None

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        return Job(
            model=self.model,
            input=self.conversation(),
            sampling=self.choice_sampling(
                max_tokens=limit, logprobs=self.top_logprobs if self.logprobs else None
            ),
            n=self.n,
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            reasoning_effort=self.reasoning_effort,
            guard=self.guard(),
            without_effect=list(self.unknown()),
        )

    def writer(self, plan: Plan, usage: Usage) -> Writer:
        return _ChatWriter(plan, usage, self)


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, plan: Plan, usage: Usage, body: ChatBody) -> None:
        super().__init__(plan, usage, body)
        self._calls_begun = [0] * plan.choices

    def whole(self, choices: Sequence[Step]) -> dict[str, Any]:
        return super().whole(choices) | self.prompt_token_ids(0)

    def start(self) -> str:
        delta = {"role": "assistant", "content": ""}
        return "".join(
            self.chunk(
                {"index": choice, "delta": delta, "logprobs": None, "finish_reason": None},
                **(self.prompt_token_ids(0) if choice == 0 else {}),
            )
            for choice in range(self.plan.choices)
        )

    def message(self, step: Step) -> dict[str, Any]:
        members = self._members(step.choice, step.parts)
        for call in members.get("tool_calls", ()):
            del call["index"]
        content = None if members else ""
        return {"message": {"role": "assistant", "content": content, **members}}

    def delta(self, step: Step) -> dict[str, Any]:
        return {"delta": self._members(step.choice, step.parts)}

    def logprobs(self, choice: int, tokens: Sequence[Token]) -> dict[str, Any]:
        return {"content": [token_logprobs(self.plan.tokenizer, token) for token in tokens]}

    def _members(self, choice: int, parts: Sequence[Part]) -> dict[str, Any]:
        """Clients join repeated strings, so a call's id, type and name are written only once."""
        members: dict[str, Any] = {}
        for kind, text in parts:
            if kind == "content":
                members["content"] = members.get("content", "") + text
            elif kind == "reasoning":
                # Clients read one name or the other, and none reads both.
                members["reasoning"] = members["reasoning_content"] = text
            elif kind == "call":
                members.setdefault("tool_calls", []).append(
                    {
                        "index": self._calls_begun[choice],
                        "id": new_id("call_"),
                        "type": "function",
                        "function": {"name": text, "arguments": ""},
                    }
                )
                self._calls_begun[choice] += 1
            elif kind == "arguments":
                running = {"index": self._calls_begun[choice] - 1, "function": {}}
                members.setdefault("tool_calls", [running])[-1]["function"]["arguments"] = text
        return members
