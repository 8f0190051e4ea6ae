"""One request's use of the store: what is put back into its history, and what is kept of it."""

import asyncio
import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from leadout.chat.conversation import Conversation
from leadout.chat.parts import Part
from leadout.chat.recognition import Recognition, Restoration
from leadout.server.failures import PromptTooLong
from leadout.server.limits import MAX_BODY_BYTES
from leadout.server.preprocessing import Preprocessor
from leadout.server.protocols.base import Writer
from leadout.server.requests import ChoiceStep, ParsedRequest, PreparedRequest
from leadout.server.store.shelf import Record, Shelf

Result = TypeVar("Result")

# The share of the context that restored reasoning leaves to the reply.
_REPLY_SHARE = 1 / 16
# Reasoning is left out in steps of this many characters for each token of the context, about an
# eighth of it. The prompt then begins alike for several turns, and stays cached.
_STEP_CHARACTERS = 0.5
_MOST_TRIES = 3


class Recall:
    """Its blocking methods, and making it, must stay off the event loop."""

    def __init__(self, shelf: Shelf, parsed: ParsedRequest, preprocessor: Preprocessor) -> None:
        self._shelf = shelf
        self._parsed = parsed
        self._preprocessor = preprocessor
        self._recognition: Recognition | None = None
        self._restoration: Restoration | None = None
        self._parts: dict[int, list[Part]] = defaultdict(list)
        restores = shelf.is_on and preprocessor.restores(parsed.restore_reasoning)
        remembers = shelf.is_on and preprocessor.restores()
        history = parsed.input if isinstance(parsed.input, Conversation) else None
        if history and (restores or remembers):
            self._recognition = Recognition(history, shelf)
            if restores:
                first = preprocessor.first_with_reasoning(history, parsed)
                self._restoration = self._recognition.restored(MAX_BODY_BYTES, first)
        shelf.allowance = math.inf
        self._keeps = shelf.is_on and parsed.reuse_cached_prefix and history is not None

    def tokenize(self) -> list[int]:
        return self._fitted(self._preprocessor.tokenize, len)

    def render(self) -> str:
        """The text of what `tokenize` gives, which settles how much is restored."""
        self.tokenize()
        restoration = self._restoration
        return self._preprocessor.render(
            self._request(restoration) if restoration else self._parsed
        )

    def prepare(self) -> PreparedRequest:
        prepared = self._fitted(self._preprocessor.prepare, lambda each: each.prompt_tokens)
        if not self._restoration:
            idle = ["restore_reasoning"] if self._parsed.restore_reasoning else []
            return replace(prepared, without_effect=sorted([*prepared.without_effect, *idle]))
        [prompt] = prepared.prompts
        bare = max(prompt.turns_without_reasoning - self._restoration.thoughtless, 0)
        prompts = [replace(prompt, turns_without_reasoning=bare)]
        return replace(prepared, prompts=prompts, turns_restored=len(self._restoration.replies))

    async def keep(self, steps: Sequence[ChoiceStep], writer: Writer) -> dict[str, Any]:
        """Hear of steps that `writer` has written, before the client can answer them.

        Returns the members of the reply that have changed.
        """
        if not self._keeps:
            return {}
        for step in steps:
            self._parts[step.choice] += step.parts
        ended = {step.choice: self._parts.pop(step.choice) for step in steps if step.ending}
        return await asyncio.to_thread(self._write, ended, writer) if ended else {}

    async def keep_unfinished(self, writer: Writer) -> None:
        """A client that stops a stream may go on from what it has got."""
        if self._parts:
            await asyncio.to_thread(self._write, self._parts, writer)

    def _write(self, replies: dict[int, list[Part]], writer: Writer) -> dict[str, Any]:
        records, recognition = [], self._recognition
        for choice, parts in replies.items():
            if recognition and (found := recognition.memento(parts, writer.call_ids[choice])):
                records.append(Record(found.name, {found.name: found.value}, found.marks))
        if records:
            self._shelf.write(records)
        return writer.save([record.name for record in records])

    def _fitted(
        self, make: Callable[[ParsedRequest], Result], length: Callable[[Result], int]
    ) -> Result:
        if not (restoration := self._restoration):
            return make(self._parsed)
        if not restoration.replies:
            return make(self._request(restoration))
        room = int(self._preprocessor.max_model_len * (1 - _REPLY_SHARE))
        try:
            if length(made := make(self._request(restoration))) <= room:
                return made
        except PromptTooLong:
            pass
        self._restoration = self._shortened(restoration, room)
        return make(self._request(self._restoration))

    def _shortened(self, whole: Restoration, room: int) -> Restoration:
        """Every route measures alike here, so that a count of tokens agrees with the prompt."""
        step = self._preprocessor.max_model_len * _STEP_CHARACTERS
        shorter, cut = whole, 0.0
        for _ in range(_MOST_TRIES + 1):
            try:
                tokens = len(self._preprocessor.tokenize(self._request(shorter)))
            except PromptTooLong as error:
                tokens = error.tokens
            if tokens <= room:
                return shorter
            characters = sum(
                len(message.content) + len(message.reasoning or "")
                for message in shorter.conversation.messages
            )
            cut += math.ceil((tokens - room) * characters / tokens / step) * step
            if not (shorter := whole.without_oldest(cut)).replies:
                break
        return whole.without_oldest(math.inf)

    def _request(self, restoration: Restoration) -> ParsedRequest:
        return replace(self._parsed, input=restoration.conversation)
