"""Recorded conversations as the tokens that an engine would see."""

import hashlib
import pickle
import tempfile
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from benchmarks.models import granite_tokenizer
from leadout.chat.conversation import Conversation
from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.server.protocols.chat import ConversationFields


class Turn(NamedTuple):
    prompt: array
    reply: array


class Recording(NamedTuple):
    name: str
    turns: list[Turn]
    # As in `Request`.
    likely_text: Sequence = ()


def recordings(folder, template):
    """Each chat request in `folder`, under a checkpoint's template, or Granite's own if `None`."""
    tokenizer, template = granite_tokenizer(template)
    chat = ChatFormat(ChatTemplate.load(template), tokenizer, {})
    cache = Path(tempfile.gettempdir(), "leadout-replay")
    cache.mkdir(mode=0o700, exist_ok=True)
    for path in sorted(folder.glob("*.json")):
        fields = ConversationFields.model_validate_json(body := path.read_bytes())
        whole = fields.conversation(fields.history())
        saved = cache / hashlib.sha256(body + chat.template.source.encode()).hexdigest()
        if not saved.exists():
            (partial := saved.with_suffix(".partial")).write_bytes(
                pickle.dumps(list(_turns(chat, whole)))
            )
            partial.rename(saved)
        yield Recording(path.stem, pickle.loads(saved.read_bytes()), chat.likely_text(whole.tools))


def _turns(chat, whole):
    for place, message in enumerate(whole.messages):
        if message.role == "assistant":
            before = chat.render(Conversation(messages=whole.messages[:place], tools=whole.tools))
            after = chat.render(
                Conversation(
                    messages=whole.messages[: place + 1], tools=whole.tools, ending="closed"
                )
            )
            assert after.startswith(before), "the template rewrites earlier turns"
            # The line break after the end token is the template's.
            reply = chat.encode(after[len(before) :].removesuffix("\n"))
            yield Turn(array("I", chat.encode(before, salt=b"")), array("I", reply))
