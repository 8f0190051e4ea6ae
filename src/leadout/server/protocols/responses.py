"""Requests to OpenAI's Responses API."""

from functools import cached_property, partial
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, PrivateAttr

from leadout.chat.conversation import Conversation, Message, ToolChoice
from leadout.errors import RequestError
from leadout.server.limits import MAX_MESSAGES
from leadout.server.protocols.base import Fields, GenerationBody, Writer
from leadout.server.protocols.chat import mode_as_object
from leadout.server.protocols.options import Items, Messages, OutputFormat, SamplingFields, Tools
from leadout.server.protocols.responses_input import Input, Item, Named, ResponsesTool
from leadout.server.protocols.responses_writer import ResponsesWriter
from leadout.server.requests import ParsedRequest, PreparedRequest, Usage
from leadout.server.store.responses import Json, Responses
from leadout.server.store.shelf import Shelf

_REFUSED = ("conversation", "prompt", "background")
_SUMMARIES = ("auto", "concise", "detailed")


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
    summary: str | None = None


class TextOptions(Fields):
    format: OutputFormat | None = None


class ResponsesBody(GenerationBody, SamplingFields):
    input: Annotated[Messages[Item], BeforeValidator(_text_as_message)] = ()
    # The same items as they were sent, for the store.
    sent_input: Annotated[Any, BeforeValidator(_text_as_message)] = Field(
        (), validation_alias="input"
    )
    previous_response_id: str | None = None
    store: bool | None = None
    include: Items[str] = ()
    instructions: str | None = None
    tools: Tools[ResponsesTool] = ()
    tool_choice: Annotated[ResponsesToolChoice, BeforeValidator(mode_as_object)] | None = None
    parallel_tool_calls: bool = True
    max_output_tokens: int | None = None
    reasoning: ReasoningOptions = Field(default_factory=ReasoningOptions)
    text: TextOptions = Field(default_factory=TextOptions)
    metadata: dict[str, Any] = Field(default_factory=dict)
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)
    # Where the response is to be stored, if it is.
    _responses: Responses | None = PrivateAttr(None)

    def fetch(self, shelf: Shelf) -> None:
        """Afterwards the input is the whole conversation, without references."""
        responses = Responses(shelf)
        if self.store is not False and self.cache_prompt and shelf.is_on:
            self._responses = responses
        sent: list[Json] = []
        if self.previous_response_id:
            sent = responses.conversation(self.previous_response_id)
        elif "input" not in self.model_fields_set:
            raise RequestError("input is required, unless there is a previous_response_id")
        if len(sent) + len(self.input) > MAX_MESSAGES:
            raise RequestError(f"the conversation has more than {MAX_MESSAGES:,} items")
        items = list(map(Item.model_validate, sent))
        for item, record in zip(self.input, self.sent_input, strict=True):
            if item.type == "item_reference" and record.get("id"):
                item = Item.model_validate(record := responses.item(str(record["id"])))
            items.append(item)
            sent.append(record)
        self.input, self.sent_input = tuple(items), sent

    def parse(self) -> ParsedRequest:
        without_effect = list(self.unknown())
        if set(self.include) - {"reasoning.encrypted_content"}:
            without_effect.append("include")
        if self.store and not self._responses:
            without_effect.append("store")
        for name in _REFUSED:
            if name in without_effect:
                raise RequestError(
                    f"{name} is not supported; send the conversation in input, "
                    "or continue it with previous_response_id"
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
            "previous_response_id": self.previous_response_id,
            "temperature": self.temperature,
            "top_p": self.top_p,
            "tool_choice": choice.model_dump(exclude_unset=True) if named else choice.type,
            "tools": [tool.model_dump(exclude_unset=True) for tool in self.tools],
        }
        return ResponsesWriter(
            prepared,
            usage,
            echoed,
            self._input.declared,
            # A client without state may send back nothing but the summary.
            summarise=self.reasoning.summary in _SUMMARIES or self.store is False,
            put=partial(self._responses.put, self.sent_input) if self._responses else None,
        )

    @cached_property
    def _input(self) -> Input:
        return Input(self.tools, self.input)
