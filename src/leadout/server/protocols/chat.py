"""OpenAI's chat completions."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import AliasPath, BeforeValidator, Field

from leadout.chat.conversation import (
    FREEFORM_KEY,
    Conversation,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
)
from leadout.chat.parts import Part
from leadout.errors import RequestError
from leadout.server.protocols.base import Fields, Writer
from leadout.server.protocols.choices import ChoicesBody, ChoicesWriter
from leadout.server.protocols.history import Arguments, Content, History
from leadout.server.protocols.logprobs import token_logprobs
from leadout.server.protocols.options import Items, Messages, Pattern, Schema, Tools
from leadout.server.protocols.thinking import ThinkingFields, gateway_reasoning
from leadout.server.requests import ChoiceStep, ParsedRequest, PreparedRequest, Usage

_ARGUMENTS_KEYS = {"function": "arguments", "custom": "input"}
_GATEWAYS = "thinking_blocks", "reasoning_details"


def mode_as_object(choice: object) -> object:
    return {"type": choice} if isinstance(choice, str) else choice


class Function(Fields):
    name: str
    arguments: Arguments = Field(default_factory=dict)


class CustomCall(Fields):
    name: str
    input: str = ""


class Call(Fields):
    """Also a tool's name in `tool_choice`. A type that is not known has neither member."""

    id: str = ""
    type: str = "function"
    function: Function | None = None
    custom: CustomCall | None = None

    def call(self) -> ToolCall | None:
        if self.custom:
            return ToolCall(self.id, self.custom.name, {FREEFORM_KEY: self.custom.input})
        if self.function:
            return ToolCall(self.id, self.function.name, self.function.arguments)
        return None


class ChatMessage(Fields):
    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Content = ()
    reasoning: str | None = None
    reasoning_content: str | None = None
    thinking_blocks: Content = ()
    reasoning_details: Content = ()
    tool_calls: Items[Call] = ()
    function_call: Function | None = None
    tool_call_id: str | None = None
    name: str | None = None

    def misplaced(self) -> Iterable[str]:
        of_replies = "reasoning", "reasoning_content", *_GATEWAYS, "tool_calls", "function_call"
        if self.role == "assistant":
            return ("tool_call_id",)
        return of_replies if self.role in ("tool", "function") else (*of_replies, "tool_call_id")

    def messages(self, history: History) -> list[Message]:
        if self.role == "tool" or self.role == "function":
            text = history.text(self.content, "tool")
            return [Message("tool", text, answers=self.tool_call_id, name=self.name)]
        if self.role != "assistant":
            turn = history.messages("user" if self.role == "user" else "system", self.content)
            return [m if m.role == "tool" else replace(m, name=self.name) for m in turn]
        [reply] = history.messages("assistant", self.content)
        calls = [*reply.calls]
        for each in self.tool_calls:
            if call := each.call():
                calls.append(call)
            else:
                history.left_out.add(f"tool_calls.type={each.type}")
        if self.function_call:
            calls.append(ToolCall("", self.function_call.name, self.function_call.arguments))
        relayed = gateway_reasoning({name: getattr(self, name) for name in _GATEWAYS}, history)
        reasoning = self.reasoning or self.reasoning_content or relayed or reply.reasoning
        return [replace(reply, reasoning=reasoning, calls=calls, name=self.name)]


class CustomTool(Fields):
    name: str
    description: str | None = None
    grammar: Pattern | None = Field(
        None, validation_alias=AliasPath("format", "grammar", "definition")
    )


class ChatTool(Fields):
    type: str = "function"
    function: Schema | None = None
    custom: CustomTool | None = None

    @property
    def is_hosted(self) -> bool:
        return self.type not in ("function", "custom")

    def tool(self) -> Tool:
        if self.type == "custom" and self.custom:
            return Tool.of_text(self.custom.name, self.custom.description, self.custom.grammar)
        if self.type == "function" and self.function is not None:
            return Tool(self.function)
        raise RequestError(f"a tool of type {self.type} needs the member `{self.type}`")


class AllowedTools(Fields):
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[Call]


class ChatToolChoice(Call):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"] = "function"
    allowed_tools: AllowedTools | None = None

    def choice(self, *, parallel: bool) -> ToolChoice:
        if self.type == "function" or self.type == "custom":
            if (named := self.call()) is None:
                raise RequestError(f"tool_choice of type {self.type} needs {self.type}.name")
            return ToolChoice("required", [named.name], parallel=False)
        if self.type == "allowed_tools":
            allowed = self.allowed_tools or AllowedTools(tools=())
            if not (names := [named.name for tool in allowed.tools if (named := tool.call())]):
                raise RequestError("tool_choice of type allowed_tools needs at least one tool")
            return ToolChoice(allowed.mode, names, parallel)
        return ToolChoice(self.type, parallel=parallel)


class ConversationFields(ThinkingFields):
    messages: Messages[ChatMessage] = ()
    tools: Tools[ChatTool] = ()
    tool_choice: Annotated[ChatToolChoice, BeforeValidator(mode_as_object)] | None = None
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    documents: Items[dict[str, Any]] = ()
    add_generation_prompt: bool = True
    continue_final_message: bool = False

    def history(self) -> History:
        history = History(tool.tool() for tool in self.tools if not tool.is_hosted)
        history.left_out |= {f"tools.type={tool.type}" for tool in self.tools if tool.is_hosted}
        return history

    def conversation(self, history: History) -> Conversation:
        messages = [each for message in self.messages for each in message.messages(history)]
        choice = self.tool_choice or ChatToolChoice(type="auto")
        documents = {"documents": self.documents} if self.documents else {}
        switch = {} if self.switch is None else {"enable_thinking": self.switch}
        ending: Literal["reply", "closed"] = "reply" if self.add_generation_prompt else "closed"
        return Conversation(
            messages=messages or [Message("user")] * bool(self.messages),
            tools=history.tools,
            tool_choice=choice.choice(parallel=self.parallel_tool_calls),
            template_kwargs={**documents, **switch, **self.chat_template_kwargs},
            ending="continue" if self.continue_final_message else ending,
        )


class ChatBody(ChoicesBody, ConversationFields):
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def parse(self) -> ParsedRequest:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true")
        limit = (
            self.max_tokens if self.max_completion_tokens is None else self.max_completion_tokens
        )
        history = self.history()
        return ParsedRequest(
            model=self.model,
            input=self.conversation(history),
            sampling=self.choice_sampling(
                max_tokens=limit, logprobs=self.top_logprobs if self.logprobs else None
            ),
            n=self.n,
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            speculate=self.speculation,
            reasoning_effort=self.effort,
            guard=self.guard(self.budgets),
            without_effect=[*self.unknown(), *self.overruled(), *history.left_out],
        )

    def writer(self, prepared: PreparedRequest, usage: Usage) -> Writer:
        return _ChatWriter(prepared, usage, self)


class _ChatWriter(ChoicesWriter):
    id_prefix = "chatcmpl-"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"

    def __init__(self, prepared: PreparedRequest, usage: Usage, body: ChatBody) -> None:
        super().__init__(prepared, usage, body)
        self._running = set(range(prepared.choices))
        self._custom_tools = {t.custom.name for t in body.tools if t.type == "custom" and t.custom}
        # The type of each choice's latest call.
        self._call_types = ["function"] * prepared.choices

    def whole(self, choices: Sequence[ChoiceStep]) -> dict[str, Any]:
        return super().whole(choices) | self.prompt_token_ids(0) | self.prompt_scores(choices[0])

    def start(self) -> str:
        delta = {"role": "assistant", "content": ""}
        return "".join(
            self._bare_chunk(choice, delta, **(self.prompt_token_ids(0) if choice == 0 else {}))
            for choice in range(self.prepared.choices)
        )

    def keep_alive(self) -> str:
        # SDKs swallow a comment, so the idle timers of their users would fire.
        return self._bare_chunk(min(self._running, default=0), {})

    def message(self, step: ChoiceStep) -> dict[str, Any]:
        members = self._members(step.choice, step.parts)
        for call in members.get("tool_calls", ()):
            del call["index"]
        content = None if members else ""
        return {"message": {"role": "assistant", "content": content, **members}}

    def delta(self, step: ChoiceStep) -> dict[str, Any]:
        if step.ending:
            self._running.discard(step.choice)
        return {"delta": self._members(step.choice, step.parts)}

    def logprobs(self, step: ChoiceStep) -> dict[str, Any]:
        return {
            "content": [token_logprobs(self.prepared.tokenizer, token) for token in step.tokens]
        }

    def _bare_chunk(self, choice: int, delta: dict[str, str], **others: object) -> str:
        members = {"index": choice, "delta": delta, "logprobs": None, "finish_reason": None}
        return self.chunk(members, **others)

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
                call_type = "custom" if text in self._custom_tools else "function"
                members.setdefault("tool_calls", []).append(
                    {
                        "index": len(self.call_ids[choice]),
                        "id": self.new_call_id("call_", choice),
                        "type": call_type,
                        call_type: {"name": text, _ARGUMENTS_KEYS[call_type]: ""},
                    }
                )
                self._call_types[choice] = call_type
            elif kind == "arguments":
                call_type = self._call_types[choice]
                running = {"index": len(self.call_ids[choice]) - 1, call_type: {}}
                call = members.setdefault("tool_calls", [running])[-1]
                call[call_type][_ARGUMENTS_KEYS[call_type]] = text
        return members
