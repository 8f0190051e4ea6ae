"""What the Responses and Messages APIs share: a reply of blocks, streamed as named events."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any

from leadout.chat.parts import Kind
from leadout.server.protocols.base import Writer, encode
from leadout.server.requests import ChoiceStep, Ending, PreparedRequest, Usage

Event = dict[str, Any]


class BlockWriter(Writer):
    """A block is a run of reasoning, a run of content, or one call.

    A whole reply is made by the same calls as a stream, so the two cannot differ.
    """

    def __init__(self, prepared: PreparedRequest, usage: Usage) -> None:
        super().__init__(prepared, usage)
        self.ending: Ending | None = None
        self._kind: Kind | None = None
        self._pieces: list[str] = []

    @abstractmethod
    def open(self, kind: Kind, name: str) -> list[Event]:
        """`name` is the tool's, if the block is a call."""

    @abstractmethod
    def extend(self, kind: Kind, text: str) -> list[Event]: ...

    @abstractmethod
    def close(self, kind: Kind, text: str, *, complete: bool) -> list[Event]:
        """`text` is all that the block was extended by."""

    @abstractmethod
    def result(self) -> dict[str, Any]:
        """The reply, with the blocks that have closed."""

    def whole(self, choices: Sequence[ChoiceStep]) -> dict[str, Any]:
        self._events(choices[0])
        return self.result()

    def step(self, step: ChoiceStep) -> str:
        return "".join(map(self.frame, self._events(step)))

    def frame(self, event: Event) -> str:
        return f"event: {event['type']}\ndata: {encode(event)}\n\n"

    def abandon(self) -> None:
        """Close the open block of a reply that will get no further."""
        self._close(complete=False)

    def _events(self, step: ChoiceStep) -> list[Event]:
        events: list[Event] = []
        for kind, text in step.parts:
            if kind == "call_end":
                events += self._close(complete=True)
                continue
            if kind == "call" or kind not in (self._kind, "arguments"):
                events += self._close(complete=self._kind != "call")
                self._kind = kind
                events += self.open(kind, text)
            if kind != "call":
                assert self._kind is not None
                self._pieces.append(text)
                events += self.extend(self._kind, text)
        if step.ending:
            self.ending = step.ending
            events += self._close(complete=self._kind != "call" and step.ending.reason != "length")
        return events

    def _close(self, *, complete: bool) -> list[Event]:
        if self._kind is None:
            return []
        kind, text = self._kind, "".join(self._pieces)
        self._kind, self._pieces = None, []
        return self.close(kind, text, complete=complete)
