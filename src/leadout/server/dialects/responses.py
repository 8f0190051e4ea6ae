"""Requests to OpenAI's Responses API. Nothing is stored, so each holds its whole history."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from leadout.chat.conversation import Conversation, Message, Tool, ToolCall, ToolChoice
from leadout.errors import RequestError
from leadout.server.dialects.base import Fields, GenerationBody, Writer
from leadout.server.dialects.chat import Arguments, mode_as_object
from leadout.server.dialects.options import (
    Messages,
    OutputFormat,
    SamplingFields,
    Schema,
    Text,
    Tools,
    flattened,
)
from leadout.server.dialects.responses_writer import ResponsesWriter
from leadout.server.job import Job, Plan, Usage
from leadout.server.limits import MAX_TOOLS

_NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background")


def _text_as_message(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class Named(Fields):
    name: str = ""
    namespace: str = ""

    @property
    def full_name(self) -> str:
        """The model sees one flat list of tools."""
        return f"{self.namespace}.{self.name}" if self.namespace else self.name


class Item(Named):
    type: Literal["message", "reasoning", "function_call", "function_call_output"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Text = ()
    summary: Text = ()
    call_id: str = ""
    arguments: Arguments = Field(default_factory=dict)
    output: Text = ()


class ResponsesTool(Named):
    type: str
    description: str | None = None
    parameters: Schema | None = None
    strict: bool = False
    tools: Tools["ResponsesTool"] = ()

    def tool(self) -> Tool:
        return Tool.of(self.full_name, self.description, self.parameters, strict=self.strict)


class ResponsesToolChoice(Named):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[Named] = ()

    def choice(self, *, parallel: bool) -> ToolChoice:
        if self.type == "function":
            return ToolChoice("required", [self.full_name], parallel=False)
        if self.type == "allowed_tools":
            if not (names := [tool.full_name for tool in self.tools if tool.name]):
                raise RequestError("tool_choice of type allowed_tools needs at least one function")
            return ToolChoice(self.mode, names, parallel)
        return ToolChoice(self.type, parallel=parallel)


class Reasoning(Fields):
    effort: str | None = None


class TextOptions(Fields):
    format: OutputFormat | None = None


class ResponsesBody(GenerationBody, SamplingFields):
    input: Annotated[Messages[Item], BeforeValidator(_text_as_message)]
    instructions: str | None = None
    tools: Tools[ResponsesTool] = ()
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(mode_as_object)] | None = None
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    reasoning: Reasoning = Field(default_factory=Reasoning)
    text: TextOptions = Field(default_factory=TextOptions)
    metadata: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def job(self) -> Job:
        without_effect = list(self.unknown())
        for name in _NEEDS_STORAGE:
            if name in without_effect:
                raise RequestError(
                    f"{name} is not supported, as this server stores nothing; "
                    "send the whole conversation in input"
                )
        tools = list(self._flat_tools())
        if len(tools) > MAX_TOOLS:
            raise RequestError(f"the namespaces hold more than {MAX_TOOLS} tools")
        without_effect += [f"tools.type={tool.type}" for tool in tools if tool.type != "function"]
        instructions = [] if self.instructions is None else [Message("system", self.instructions)]
        choice = self.tool_choice or ResponsesToolChoice(type="auto")
        return Job(
            model=self.model,
            input=Conversation(
                messages=instructions + _messages(self.input),
                tools=[tool.tool() for tool in tools if tool.type == "function"],
                tool_choice=choice.choice(parallel=self.parallel_tool_calls),
                template_kwargs=self.chat_template_kwargs,
            ),
            sampling=self.sampling(self.text.format, max_tokens=self.max_output_tokens),
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            reasoning_effort=self.reasoning.effort,
            guard=self.guard(),
            without_effect=without_effect,
        )

    def writer(self, plan: Plan, usage: Usage) -> Writer:
        namespaced = {
            tool.full_name: {"namespace": tool.namespace, "name": tool.name}
            for tool in self._flat_tools()
            if tool.namespace
        }
        choice = self.tool_choice or ResponsesToolChoice(type="auto")
        named = choice.type in ("function", "allowed_tools")
        echoed = {
            "instructions": self.instructions,
            "max_output_tokens": self.max_output_tokens,
            "metadata": self.metadata,
            "parallel_tool_calls": self.parallel_tool_calls,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tool_choice": choice.model_dump(exclude_unset=True) if named else choice.type,
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools],
        }
        return ResponsesWriter(plan, usage, echoed, namespaced)

    def _flat_tools(self) -> Iterator[ResponsesTool]:
        for tool in self.tools:
            if tool.type == "namespace":
                yield from (t.model_copy(update={"namespace": tool.name}) for t in tool.tools)
            else:
                yield tool


def _messages(items: Sequence[Item]) -> list[Message]:
    """One assistant turn arrives as several items: reasoning first, then text and calls."""
    messages: list[Message] = []
    for item in items:
        if item.type == "function_call_output":
            messages.append(Message("tool", flattened(item.output, "tool"), answers=item.call_id))
        elif item.type == "reasoning":
            reasoning = flattened(item.content or item.summary, "assistant")
            messages.append(Message("assistant", reasoning=reasoning or None))
        elif item.type == "function_call" or item.role == "assistant":
            continues = messages and messages[-1].role == "assistant"
            messages.append(_extended(messages.pop() if continues else Message("assistant"), item))
        elif item.role is None:
            raise RequestError("an input message needs a role")
        else:
            role: Literal["user", "system"] = "user" if item.role == "user" else "system"
            messages.append(Message(role, flattened(item.content, role)))
    return messages


def _extended(turn: Message, item: Item) -> Message:
    if item.type == "message":
        return replace(turn, content=turn.content + flattened(item.content, "assistant"))
    if not item.name:
        raise RequestError("a function_call item needs a name")
    return replace(
        turn, calls=[*turn.calls, ToolCall(item.call_id, item.full_name, item.arguments)]
    )
