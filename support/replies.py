"""Parsing a reply in every way that it might arrive."""

import json
import random
from dataclasses import dataclass, field

from leadout.chat.parser import ReplyParser, ReplySyntax
from leadout.chat.parser_choice import TOOL_CALL_PARSERS
from leadout.chat.parts import Part, joined
from leadout.engine.interface import Token
from support.chat_models import TOOLS


@dataclass
class Reply:
    reasoning: str = ""
    content: str = ""
    # A call's arguments are decoded if it was whole, and left as text if not.
    calls: list[tuple[str, dict | str]] = field(default_factory=list)


def syntax(parser="poolside_v1", thinking="closed", tools=TOOLS) -> ReplySyntax:
    return ReplySyntax(thinking=thinking, calls=TOOL_CALL_PARSERS[parser], tools=tools)


def written(text) -> Token:
    """By a model whose tags are not tokens."""
    return Token(0, text, "target")


def parts_of(pieces, reply_syntax, cut_short=False) -> list[Part]:
    parser = ReplyParser(reply_syntax)
    parts = [part for piece in pieces for part in parser.feed(written(piece))]
    return joined(parts + parser.finish(cut_short=cut_short))


def parse(text, *, cut_short=False, **options) -> Reply:
    """The reply, which must be the same whole, cut in two anywhere, and in bursts of any size."""
    reply_syntax = syntax(**options)
    whole = parts_of([text], reply_syntax, cut_short)
    places = random.Random(0).sample(range(len(text)), min(len(text), 300))
    halves = [[text[:at], text[at:]] for at in places]
    bursts = [[text[at : at + n] for at in range(0, len(text), n)] for n in (*range(1, 17), 64)]
    for pieces in halves + bursts:
        assert parts_of(pieces, reply_syntax, cut_short) == whole, pieces

    reply = Reply()
    for kind, piece in whole:
        if kind == "call":
            reply.calls.append((piece, ""))
        elif kind == "arguments":
            reply.calls[-1] = (reply.calls[-1][0], piece)
        elif kind == "call_end":
            reply.calls[-1] = (reply.calls[-1][0], json.loads(reply.calls[-1][1]))
        else:
            setattr(reply, kind, getattr(reply, kind) + piece)
    return reply
