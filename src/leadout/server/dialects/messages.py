"""Anthropic's Messages API."""

from collections.abc import Iterator, Mapping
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
from leadout.chat.parts import Kind
from leadout.server.dialects.base import Fields, GenerationBody, Writer, new_id
from leadout.server.dialects.blocks import BlockWriter, Event
from leadout.server.dialects.errors import anthropic_error
from leadout.server.dialects.figures import guard_report, speculation_metrics
from leadout.server.dialects.options import (
    Budget,
    Items,
    Messages,
    OutputFormat,
    SamplingFields,
    Schema,
    Stops,
    Text,
    TextPart,
    Tools,
    flattened,
    text_as_part,
)
from leadout.server.failures import Failure
from leadout.server.job import Job, Plan, Usage

# Claude Code opens its system prompt with this, and some versions change it on every request.
_BILLING_HEADER = "x-anthropic-billing-header:"
# Nothing is signed, but some clients drop a thinking block whose signature is empty.
_SIGNATURE = "leadout"
_STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}
_DELTAS: Mapping[Kind, tuple[str, str]] = {
    "reasoning": ("thinking_delta", "thinking"),
    "content": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class Block(TextPart):
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: dict[str, Any] = Field(default_factory=dict)
    tool_use_id: str = ""
    content: Text = ()
    is_error: bool = False


class Turn(Fields):
    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], BeforeValidator(text_as_part)]

    def messages(self) -> Iterator[Message]:
        if self.role == "assistant":
            yield self._reply()
            return
        results, others = self._split("tool_result")
        for result in results:
            text = flattened(result.content, "tool")
            yield Message("tool", "Error: " * result.is_error + text, answers=result.tool_use_id)
        if others or not results:
            yield Message(self.role, flattened(others, self.role))

    def _reply(self) -> Message:
        markup, texts = self._split("thinking", "redacted_thinking", "tool_use")
        thoughts = [block.thinking for block in markup if block.type == "thinking"]
        return Message(
            "assistant",
            flattened(texts, "assistant"),
            reasoning="".join(thoughts) or None,
            calls=[ToolCall(b.id, b.name, b.input) for b in markup if b.type == "tool_use"],
        )

    def _split(self, *types: str) -> tuple[list[Block], list[Block]]:
        return (
            [block for block in self.content if block.type in types],
            [block for block in self.content if block.type not in types],
        )


class MessagesTool(Fields):
    type: str = "custom"
    name: str = ""
    description: str | None = None
    input_schema: Schema = Field(default_factory=dict)
    strict: bool = False

    def tool(self) -> Tool:
        return Tool.of(self.name, self.description, self.input_schema, strict=self.strict)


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
    system: Text | None = None
    max_tokens: int | None = None
    stop_sequences: Stops = ()
    tools: Tools[MessagesTool] = ()
    tool_choice: MessagesToolChoice = Field(default_factory=MessagesToolChoice)
    thinking: Thinking | None = None
    output_config: OutputConfig = Field(default_factory=OutputConfig)
    output_format: OutputFormat | None = None
    chat_template_kwargs: dict[str, Any] = Field(default_factory=dict)

    def job(self) -> Job:
        hosted = [f"tools.type={tool.type}" for tool in self.tools if tool.type != "custom"]
        budget = self.thinking.budget_tokens if self.thinking else None
        return Job(
            model=self.model,
            input=self._conversation(),
            sampling=self.sampling(
                self.output_config.format or self.output_format,
                max_tokens=self.max_tokens,
                stop=(*self.stop_sequences, *self.stop),
            ),
            stream=self.stream,
            reuse_cached_prefix=self.cache_prompt,
            reasoning_effort=self.output_config.effort,
            guard=self.guard({"thinking.budget_tokens": budget}),
            without_effect=[*self.unknown(), *hosted],
        )

    def writer(self, plan: Plan, usage: Usage) -> Writer:
        return _MessagesWriter(plan, usage)

    def _conversation(self) -> Conversation:
        messages = [message for turn in self.messages for message in turn.messages()]
        system = [p for p in self.system or () if not (p.text or "").startswith(_BILLING_HEADER)]
        if system:
            messages.insert(0, Message("system", flattened(system, "system")))
        thinking = {"enable_thinking": self.thinking.type != "disabled"} if self.thinking else {}
        last = messages[-1]
        return Conversation(
            messages=messages,
            tools=[tool.tool() for tool in self.tools if tool.type == "custom"],
            tool_choice=self.tool_choice.choice(),
            template_kwargs={**thinking, **self.chat_template_kwargs},
            ending="continue" if last.role == "assistant" and not last.calls else "reply",
        )


class _MessagesWriter(BlockWriter):
    def __init__(self, plan: Plan, usage: Usage) -> None:
        super().__init__(plan, usage)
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
            "model": self.plan.model,
            "content": self._content,
            **self._stop(),
            **self._totals(),
        }

    def open(self, kind: Kind, name: str) -> list[Event]:
        if kind == "call":
            self._block = {"type": "tool_use", "id": new_id("toolu_"), "name": name, "input": {}}
        elif kind == "reasoning":
            self._block = {"type": "thinking", "thinking": "", "signature": ""}
        else:
            self._block = {"type": "text", "text": ""}
        return [self._event("start", content_block=self._block)]

    def extend(self, kind: Kind, text: str) -> Event:
        delta_type, key = _DELTAS[kind]
        return self._event("delta", delta={"type": delta_type, key: text})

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
        return {"usage": counts, **speculation_metrics(self.plan, usage), **report}
