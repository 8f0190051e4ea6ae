"""Requests to OpenAI's Responses API. Nothing is stored, so each holds its whole history."""

from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from leadout.chat.conversation import Conversation, Message, ToolChoice
from leadout.errors import RequestError
from leadout.server.protocols.base import Fields, GenerationBody, Writer
from leadout.server.protocols.chat import mode_as_object
from leadout.server.protocols.options import Messages, OutputFormat, SamplingFields, Tools
from leadout.server.protocols.responses_input import Input, Item, Named, ResponsesTool
from leadout.server.protocols.responses_writer import ResponsesWriter
from leadout.server.requests import ParsedRequest, PreparedRequest, Usage

_NEEDS_STORAGE = ("previous_response_id", "conversation", "prompt", "background")


def _text_as_message(value: object) -> object:
    return [{"role": "user", "content": value}] if isinstance(value, str) else value


class ResponsesToolChoice(Named):
    type: Literal["none", "auto", "required", "function", "custom", "allowed_tools"]
    mode: Literal["auto", "required"] = "auto"
    tools: Tools[Named] = ()

    def choice(self, *, parallel: bool) -> ToolChoice:
        if self.type == "function" or self.type == "custom":
            return ToolChoice("required", [self.full_name], parallel=False)
        if self.type == "allowed_tools":
            if not (names := [tool.full_name for tool in self.tools if tool.name]):
                raise RequestError("tool_choice of type allowed_tools needs at least one function")
            return ToolChoice(self.mode, names, parallel)
        return ToolChoice(self.type, parallel=parallel)


class ReasoningOptions(Fields):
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
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    metadata: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def parse(self) -> ParsedRequest:
        without_effect = list(self.unknown())
        for name in _NEEDS_STORAGE:
            if name in without_effect:
                raise RequestError(
                    f"{name} is not supported, as this server stores nothing; "
                    "send the whole conversation in input"
                )
        instructions = [] if self.instructions is None else [Message("system", self.instructions)]
        # A history may consist of nothing but items that are left out.
        turns = self._input.messages or [Message("user")] * bool(self.input)
        choice = self.tool_choice or ResponsesToolChoice(type="auto")
        return ParsedRequest(
            model=self.model,
            input=Conversation(
                messages=instructions + turns,
                tools=self._input.tools,
                tool_choice=choice.choice(parallel=self.parallel_tool_calls),
                template_kwargs=self.chat_template_kwargs,
            ),
            sampling=self.sampling(self.text.format, max_tokens=self.max_output_tokens),
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            speculate=self.speculation,
            reasoning_effort=self.reasoning.effort,
            guard=self.guard(),
            without_effect=[*without_effect, *self._input.left_out],
        )

    def writer(self, prepared: PreparedRequest, usage: Usage) -> Writer:
        choice = self.tool_choice or ResponsesToolChoice(type="auto")
        named = choice.type in ("function", "custom", "allowed_tools")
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
        return ResponsesWriter(prepared, usage, echoed, self._input.declared)

    @cached_property
    def _input(self) -> Input:
        return Input(self.tools, self.input)
