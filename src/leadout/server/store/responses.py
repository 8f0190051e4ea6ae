"""Stored responses, their output items, and the input that each was given.

An input is stored as a *context*: the longest input stored before that it begins with, and the
items that follow. So a conversation takes room in proportion to its length, whether its client
names the previous response or sends everything again.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

from leadout.server.failures import Failure, unknown_id
from leadout.server.limits import MAX_BODY_BYTES
from leadout.server.store.shelf import Record, Shelf

Json = dict[str, Any]


class Responses:
    def __init__(self, shelf: Shelf) -> None:
        self._shelf = shelf

    def get(self, response_id: str) -> Json:
        stored = self._shelf.read(f"response {response_id}")
        if stored is None or (output := self._output(stored)) is None:
            raise unknown_id(404, "Response", response_id)
        return {**stored["response"], "output": output}

    def delete(self, response_id: str) -> None:
        """Its input goes too, as far as no other response has the same."""
        if (stored := self._shelf.read(name := f"response {response_id}")) is None:
            raise unknown_id(404, "Response", response_id)
        for each in (*stored["replies"], name):
            self._shelf.remove(each)
        if self._shelf.read(name) is not None:
            raise Failure(500, "the response could not be deleted; the server's log has the cause")

    def item(self, item_id: str) -> Json:
        item: Json | None = self._shelf.read(f"item {item_id}")
        if item is None:
            raise unknown_id(404, "Item", item_id, param="input")
        if self._shelf.bytes_read > 2 * MAX_BODY_BYTES:
            raise Failure(413, "the items that the input refers to are too large", param="input")
        return item

    def conversation(self, response_id: str) -> list[Json]:
        """All the items up to the end of that response."""
        if stored := self._shelf.read(f"response {response_id}"):
            given, output = self._context(stored["context"]), self._output(stored)
            if given is not None and output is not None:
                return given + output
        code, param = "previous_response_not_found", "previous_response_id"
        raise unknown_id(400, "Previous response", response_id, code=code, param=param)

    def put(self, given: Sequence[Json], response: Json, replies: list[str]) -> bool:
        """`replies` name the records that hold its output for another purpose."""
        if (found := self._context_records(given)) is None:
            return False
        context, records = found
        items = {f"item {item['id']}": item for item in response["output"]}
        stored = {
            "response": {**response, "output": []},
            "output": list(items),
            "context": context,
            "replies": replies,
        }
        name = f"response {response['id']}"
        return self._shelf.write([*records, Record(name, {name: stored, **items}, base=context)])

    def _output(self, stored: Json) -> list[Json] | None:
        items = list(map(self._shelf.read, stored["output"]))
        return None if None in items else items

    def _context(self, name: str | None) -> list[Json] | None:
        """`None` if a part is lost: the model must not go on without it, unnoticed."""
        pieces: list[Iterable[Json]] = []
        while name:
            if (context := self._shelf.read(name)) is None:
                return None
            name = context["base"]
            pieces.append(context["items"])
        return [item for piece in reversed(pieces) for item in piece]

    def _context_records(self, items: Sequence[Json]) -> tuple[str, list[Record]] | None:
        """The context's name, and what must be added for it. `None` if it is too large to use."""
        digest, size = hashlib.sha256(), 0
        names = [f"context {digest.hexdigest()}"]
        for item in items:
            digest.update(text := json.dumps(item, ensure_ascii=False).encode())
            names.append(f"context {digest.hexdigest()}")
            size += len(text)
        if size > 2 * MAX_BODY_BYTES:
            return None
        known = next((n for n in range(len(items), 0, -1) if self._shelf.read(names[n])), 0)
        base = names[known] if known and self._context(names[known]) else None
        if base == (name := names[-1]):
            return name, []
        context = {"base": base, "items": items[known if base else 0 :]}
        return name, [Record(name, {name: context}, base=base)]
