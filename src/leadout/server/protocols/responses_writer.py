"""Replies of OpenAI's Responses API."""

import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any, ClassVar

from leadout.chat.conversation import decode_arguments
from leadout.chat.parts import Kind
from leadout.server.failures import Failure
from leadout.server.protocols.base import new_id
from leadout.server.protocols.blocks import BlockWriter, Event
from leadout.server.protocols.encrypted import with_encrypted_content
from leadout.server.protocols.errors import openai_error
from leadout.server.protocols.figures import guard_report, speed_figures
from leadout.server.protocols.responses_input import ResponsesTool
from leadout.server.requests import PreparedRequest, Usage

# By an item's type. The arguments of a tool search are not streamed.
_STEMS = {
    "reasoning": "response.reasoning_text",
    "message": "response.output_text",
    "function_call": "response.function_call_arguments",
    "custom_tool_call": "response.custom_tool_call_input",
}


class ResponsesWriter(BlockWriter):
    # Or Codex would add its estimate of each `encrypted_content` to the usage, and compact early.
    headers: ClassVar[Mapping[str, str]] = {"x-reasoning-included": "true"}

    def __init__(
        self,
        prepared: PreparedRequest,
        usage: Usage,
        echoed: Mapping[str, Any],
        tools: Mapping[str, ResponsesTool],
        *,
        summarise: bool,
        put: Callable[[dict[str, Any], list[str]], bool] | None,
    ) -> None:
        """`tools` are the client's, by the model's names for them. `put` stores the response."""
        super().__init__(prepared, usage)
        self._head = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": prepared.model,
            "store": put is not None,
            **echoed,
        }
        self._tools = tools
        self._summarise = summarise
        self._put = put
        self._output: list[dict[str, Any]] = []
        self._item: dict[str, Any] = {}
        # The members by which an event names the open item.
        self._place: dict[str, Any] = {}
        self._sequence = count()

    def start(self) -> str:
        return self._snapshot("created") + self._snapshot("in_progress")

    def keep_alive(self) -> str:
        # Codex's idle timer is reset by events alone, not by comments.
        brief = {key: self._head[key] for key in ("id", "object", "created_at", "model")}
        response = {**brief, "status": "in_progress", "output": self._output}
        return self.frame({"type": "response.in_progress", "response": response})

    def end(self) -> str:
        return self._snapshot(self._status())

    def fail(self, failure: Failure) -> str:
        """Codex reads the first event, and OpenAI's SDK raises on the second."""
        error = {"code": failure.code or "server_error", "message": str(failure)}
        event = {"type": "error", **error, "param": failure.param, **openai_error(failure)}
        return self._snapshot("failed", status="failed", error=error) + self.frame(event)

    def save(self, replies: list[str]) -> dict[str, Any]:
        if self._put:
            self.abandon()
            status = self._status() if self.ending else "cancelled"
            response = self.result() | {"status": status, "output": self._output}
            self._head["store"] = self._put(response, replies)
        return {"store": self._head["store"]}

    def frame(self, event: Event) -> str:
        event["sequence_number"] = next(self._sequence)
        return super().frame(event)

    def result(self) -> dict[str, Any]:
        status, usage = self._status(), self.usage
        response = {
            **self._head,
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"}
            if status == "incomplete"
            else None,
            "output": list(map(with_encrypted_content, self._output)),
            "usage": None,
        }
        if self.ending:
            response["usage"] = {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": usage.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            }
            response |= speed_figures(self.prepared, usage) | guard_report({0: self.ending})
        return response

    def open(self, kind: Kind, name: str) -> list[Event]:
        item: dict[str, Any]
        if kind == "call":
            item = {**_call(name, self._tools.get(name)), "call_id": self.new_call_id("call_")}
        elif kind == "reasoning":
            item = {"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []}
        else:
            item = {"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []}
        self._item = item | {"status": "in_progress"}
        self._place = {"item_id": item["id"], "output_index": len(self._output)}
        events = [self._item_event("added")]
        if kind != "call":
            self._place["content_index"] = 0
            events.append(self._event("response.content_part.added", part=_part(kind, "")))
        events += self._summary_events("part.added", part=_summary(""))
        return events

    def extend(self, kind: Kind, text: str) -> list[Event]:
        return self._text_events("delta", delta=text) + self._summary_events(
            "text.delta", delta=text
        )

    def close(self, kind: Kind, text: str, *, complete: bool) -> list[Event]:
        self._item = self._item | {"status": "completed" if complete else "incomplete"}
        if self._item["type"] == "tool_search_call":
            self._item["arguments"], events = decode_arguments(text), []
        elif self._item["type"] == "custom_tool_call":
            self._item["input"], events = text, self._text_events("done", input=text)
        elif kind == "call":
            self._item["arguments"] = text
            events = self._text_events("done", name=self._item["name"], arguments=text)
        else:
            self._item["content"] = [_part(kind, text)]
            events = [
                *self._text_events("done", text=text),
                self._event("response.content_part.done", part=_part(kind, text)),
                *self._summary_events("text.done", text=text),
                *self._summary_events("part.done", part=_summary(text)),
            ]
            if kind == "reasoning" and self._summarise:
                self._item["summary"] = [_summary(text)]
        events.append(self._item_event("done"))
        self._output.append(self._item)
        return events

    def _status(self) -> str:
        if self.ending is None:
            return "in_progress"
        return "incomplete" if self.ending.reason == "length" else "completed"

    def _snapshot(self, name: str, **changes: object) -> str:
        return self.frame({"type": f"response.{name}", "response": self.result() | changes})

    def _item_event(self, stage: str) -> Event:
        index = self._place["output_index"]
        item = with_encrypted_content(self._item) if stage == "done" else self._item
        return {"type": f"response.output_item.{stage}", "output_index": index, "item": item}

    def _summary_events(self, stage: str, **members: object) -> list[Event]:
        """The summary is the whole reasoning, since a client may send it back in its place."""
        if self._item["type"] != "reasoning" or not self._summarise:
            return []
        event = self._event(f"response.reasoning_summary_{stage}", **members)
        event["summary_index"] = event.pop("content_index")
        return [event]

    def _text_events(self, stage: str, **members: object) -> list[Event]:
        if self._item["type"] == "message":
            members["logprobs"] = []
        stem = _STEMS.get(self._item["type"])
        return [self._event(f"{stem}.{stage}", **members)] if stem else []

    def _event(self, event_type: str, **members: object) -> Event:
        return {"type": event_type, **self._place, **members}


def _call(name: str, tool: ResponsesTool | None) -> dict[str, Any]:
    """A model may call a tool that nobody declared."""
    if tool and tool.type == "tool_search":
        search = {"type": "tool_search_call", "execution": "client", "arguments": {}}
        return {"id": new_id("tsc_"), **search}
    named = (
        {"namespace": tool.namespace, "name": tool.name}
        if tool and tool.namespace
        else {"name": name}
    )
    if tool and tool.type == "custom":
        return {"id": new_id("ctc_"), "type": "custom_tool_call", **named, "input": ""}
    return {"id": new_id("fc_"), "type": "function_call", **named, "arguments": ""}


def _summary(text: str) -> dict[str, Any]:
    return {"type": "summary_text", "text": text}


def _part(kind: Kind, text: str) -> dict[str, Any]:
    if kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
