"""Anthropic's Messages API."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from pydantic import Field

from leadout.chat.conversation import Conversation, Message, Tool, ToolChoice, decode_arguments
from leadout.chat.parts import Kind
from leadout.server.failures import Failure
from leadout.server.protocols.base import Fields, GenerationBody, Writer, new_id
from leadout.server.protocols.blocks import BlockWriter, Event
from leadout.server.protocols.errors import anthropic_error
from leadout.server.protocols.figures import guard_report, speed_figures
from leadout.server.protocols.history import Content, History
from leadout.server.protocols.options import (
    Budget,
    Messages,
    OutputFormat,
    SamplingFields,
    Schema,
    Stops,
    Tools,
)
from leadout.server.requests import ParsedRequest, PreparedRequest, Usage

# Nothing is signed, but some clients drop a thinking block whose signature is empty.
_SIGNATURE = "leadout"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS: Mapping[Kind, tuple[str, str]] = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Content


def _since_compaction(turns: Sequence[Turn]) -> list[Turn]:
    """A compaction's summary stands for everything before it. One without a summary had failed."""
    kept: list[Turn] = []
    for turn in turns:
        summary, blocks = None, list[dict[str, Any]]()
        for block in turn.content:
            if block.get("type") != "compaction":
                blocks.append(block)
            elif isinstance(block.get("content"), str):
                summary, blocks = block, []
        if summary:
            changes = summary.get("tool_changes")
            changes = (
                [c for c in changes if isinstance(c, dict)] if isinstance(changes, list) else []
            )
            content = {"text": summary["content"]}, *changes
            kept = [Turn.model_construct(role="user", content=content)]
        if blocks or not summary:
            kept.append(turn.model_copy(update={"content": blocks}))
    return kept


class MessagesTool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Schema = Field(default_factory=dict)
    strict: bool = False
    defer_loading: bool = False

    @property
    def is_hosted(self) -> bool:
        return self.type != "custom"

    def tool(self, *, may_defer: bool) -> Tool:
        tool = Tool.of(self.name, self.description, self.input_schema, strict=self.strict)
        return replace(tool, deferred=may_defer and self.defer_loading)


class MessagesToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False

    def choice(self) -> ToolChoice:
        if self.type == "tool":
            return ToolChoice("required", [self.name], parallel=False)
        parallel = not self.disable_parallel_tool_use
        return ToolChoice("required" if self.type == "any" else self.type, parallel=parallel)


class Thinking(Fields):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: Budget | None = None


class OutputConfig(Fields):
    effort: str | None = None
    format: OutputFormat | None = None


class MessagesBody(GenerationBody, SamplingFields):
    messages: Annotated[Messages[Turn], Field(min_length=1)]
    system: Content = ()
    max_tokens: int | None = None
    stop_sequences: Stops = ()
    tools: Tools[MessagesTool] = ()
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def parse(self) -> ParsedRequest:
        hosted = [f"tools.type={tool.type}" for tool in self.tools if tool.is_hosted]
        budget = self.thinking.budget_tokens if self.thinking else None
        history = History(self._client_tools())
        return ParsedRequest(
            model=self.model,
            input=self._conversation(history),
            sampling=self.sampling(
                self.output_config.format or self.output_format,
                max_tokens=self.max_tokens,
                stop=(*self.stop_sequences, *self.stop),
            ),
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            speculate=self.speculation,
            reasoning_effort=self.output_config.effort,
            guard=self.guard({"thinking.budget_tokens": budget}),
            without_effect=[*self.unknown(), *hosted, *history.left_out],
        )

    def writer(self, prepared: PreparedRequest, usage: Usage) -> Writer:
        return _MessagesWriter(prepared, usage)

    def _client_tools(self) -> list[Tool]:
        """A tool is kept back only if the client has one that could search for it."""
        own = [tool for tool in self.tools if not tool.is_hosted]
        hosted_search = any(tool.type.startswith("tool_search") for tool in self.tools)
        may_defer = not hosted_search and not all(tool.defer_loading for tool in own)
        return [tool.tool(may_defer=may_defer) for tool in own]

    def _conversation(self, history: History) -> Conversation:
        messages = history.messages("system", self.system) if self.system else []
        for turn in _since_compaction(self.messages):
            messages += history.messages(turn.role, turn.content)
        messages = messages or [Message("user")]
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        last = messages[-1]
        return Conversation(
            messages=messages,
            tools=history.tools,
            tool_choice=self.tool_choice.choice(),
            template_kwargs={**thinking, **self.chat_template_kwargs},
            ending="continue" if last.role == "assistant" and not last.calls else "reply",
        )


class _MessagesWriter(BlockWriter):
    def __init__(self, prepared: PreparedRequest, usage: Usage) -> None:
        super().__init__(prepared, usage)
        self._id = new_id("msg_")
        self._content: list[dict[str, Any]] = []
        self._block: dict[str, Any] = {}

    def start(self) -> str:
        return self.frame({"type": "message_start", "message": self.result()})

    def keep_alive(self) -> str:
        return self.frame({"type": "ping"})

    def end(self) -> str:
        closing = {"type": "message_delta", "delta": self._stop(), **self._totals()}
        return self.frame(closing) + self.frame({"type": "message_stop"})

    def fail(self, failure: Failure) -> str:
        return self.frame(anthropic_error(failure))

    def result(self) -> dict[str, Any]:
        return {
            "id": self._id,
            "type": "message",
            "role": "assistant",
            "model": self.prepared.model,
            "content": self._content,
            **self._stop(),
            **self._totals(),
        }

    def open(self, kind: Kind, name: str) -> list[Event]:
        if kind == "call":
            call_id = self.new_call_id("toolu_")
            self._block = {"type": "tool_use", "id": call_id, "name": name, "input": {}}
        elif kind == "reasoning":
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            self._block = {"type": "text", "text": ""}
        return [self._event("start", content_block=self._block)]

    def extend(self, kind: Kind, text: str) -> list[Event]:
        delta_type, key = _DELTAS[kind]
        return [self._event("delta", delta={"type": delta_type, key: text})]

    def close(self, kind: Kind, text: str, *, complete: bool) -> list[Event]:
        events = [self._event("stop")]
        filled: dict[str, Any]
        if kind == "call":
            filled = {"input": decode_arguments(text)}
        elif kind == "reasoning":
            filled = {"thinking": text, "signature": _SIGNATURE}
            signed = {"type": "signature_delta", "signature": _SIGNATURE}
            events.insert(0, self._event("delta", delta=signed))
        else:
            filled = {"text": text}
        self._content.append(self._block | filled)
        return events

    def _event(self, stage: str, **members: object) -> Event:
        return {"type": f"content_block_{stage}", "index": len(self._content), **members}

    def _stop(self) -> dict[str, Any]:
        ending = self.ending
        if ending and ending.reason == "stop" and isinstance(ending.finish.stop_reason, str):
            return {"stop_reason": "stop_sequence", "stop_sequence": ending.finish.stop_reason}
        return {"stop_reason": ending and _STOP_REASONS[ending.reason], "stop_sequence": None}

    def _totals(self) -> dict[str, Any]:
        usage = self.usage
        counts = {
            # This API counts cached tokens apart from the input, not within it.
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
        }
        if not self.ending:
            return {"usage": counts}
        report = guard_report({0: self.ending})
        return {"usage": counts, **speed_figures(self.prepared, usage), **report}
