"""N-gram drafting: what followed the latest tokens when they occurred before will follow again.

They are looked for in the conversation, in the request's likely text, and in its scope's replies.
"""

import weakref
from collections.abc import Mapping, Sequence

from leadout.config.speculative import MAX_DEPTH
from leadout.speculation.drafters.interface import Draft, Stream
from leadout.speculation.drafters.ngram_index import GAP, WINDOW, Ending, GramIndex
from leadout.speculation.drafters.ngram_memory import Text, TextMemory
from leadout.speculation.drafters.ngram_votes import (
    BROKE_A_DRAFT,
    FORESEEN,
    FRESH,
    IN_PROMPT,
    LIKELY,
    PRIORS,
    Guess,
    Voter,
    elect,
)
from leadout.speculation.stats import Source

_NOTHING = Guess((), ())
_NO_REPLACEMENTS: Mapping[int, int] = {}
# A vote's factor by the bit length of its distance, and in an earlier reply.
_RECENCY = [2 ** (0.17 * (10 - max(bits, 5))) for bits in range(33)]
_IN_A_REPLY = 0.8
# A match of this length is followed as a copy, and a change to a longer copy is expected again.
_COPY, _LONG_COPY = 4, 8
# A copy that broke may resume within so many tokens, of the reply and of its original.
_RESUMES_WITHIN = 24
# Missing a less likely draft says nothing of a token.
_EXPECTED = 0.3
# An earlier reply is kept with the end of its prompt, by which the next one finds its beginning.
_LEAD_IN = 4


class _Copy:
    """The place in the text that the reply is copying, or was until just now.

    It stays with a match for as long as that holds, which keeps its place in a file whose lines
    repeat. Where a long copy differs in one token and then goes on, as in a renaming, it expects
    the same replacement again.
    """

    def __init__(self) -> None:
        # The position that would be copied next, or 0, and how many tokens before it have matched.
        self.source = self.length = 0
        # The tokens since it broke.
        self.strays: list[int] = []
        self.replacements: dict[int, int] = {}

    def follow(self, tokens: Sequence[int], token: int) -> None:
        if not self.source:
            return
        original, strays = tokens[self.source], self.strays
        if len(strays) == 1 and self.length >= _LONG_COPY and token == tokens[self.source + 1]:
            self.replacements[original] = strays.pop()
            self.source, self.length = self.source + 2, _LONG_COPY
        elif not strays and token in (original, self.replacements.get(original)):
            if token == original:
                self.replacements.pop(original, None)
            self.source, self.length = self.source + 1, self.length + 1
        elif len(strays) < _RESUMES_WITHIN:
            strays.append(token)
        else:
            self.source = 0

    def voters(self, index: GramIndex, ending: Ending) -> list[Voter]:
        """Those of the text. It moves to the best of them if it is broken."""
        tokens, end = index.tokens, index.end
        source, strayed = self.source, len(self.strays) if self.source else 0
        matches = index.matches(ending)
        voters: list[Voter] = []
        if source and not strayed:
            length = max(self.length, matches.pop(source, (0, 0))[0])
            voters.append(_voter(index, source, length, self.replacements))
        elif strayed:
            for position in range(source + 1, min(source + _RESUMES_WITHIN, end)):
                if tokens[position - 1] == ending.last:
                    matches[position] = ending.compare(tokens, position)
            if strayed == 1 and source + 1 not in matches:
                length = 1 + (self.length >= _LONG_COPY)
                voters.append(_voter(index, source + 1, length, self.replacements))
        best = 0, 0
        for position, (matched, differing) in matches.items():
            length = matched + _likeness(differing)
            if strayed and 0 <= position - source < _RESUMES_WITHIN:
                length += 3 if strayed - matched <= 4 else 2
            voters.append(_voter(index, position, length, _NO_REPLACEMENTS))
            if matched > 1:
                best = max(best, (length, position))
        if best[0] >= _COPY and (strayed or not source):
            (self.length, self.source), self.strays = best, []
        return voters


def _voter(index: GramIndex, position: int, length: int, replacements: Mapping[int, int]) -> Voter:
    distance = index.end - position
    factor = _RECENCY[distance.bit_length()]
    if not 0 < distance < MAX_DEPTH:
        return index.tokens, index.marks, position, length, factor, replacements
    # A copy that catches up with the text's end goes on copying itself.
    cycle, times = slice(position, index.end), MAX_DEPTH // distance + 1
    tokens, marks = index.tokens[cycle].tolist() * times, bytes(index.marks[cycle]) * times
    return tokens, marks, 0, length, factor, replacements


def _likeness(differing_bits: int) -> int:
    """A match counts as so much longer if the tokens before it mostly agree too."""
    return 3 if differing_bits < 24 else int(differing_bits < 38)


class Copier:
    """Drafts for one request."""

    def __init__(
        self, memory: TextMemory, stream: Stream, head: Sequence[int], least_chance: float
    ) -> None:
        """`head` is its likely text, which is indexed before its prompt."""
        self._memory, self._least_chance = memory, least_chance
        self._copy = _Copy()
        self._last = _NOTHING
        self._head_length = len(head)
        self._text = text = memory.open(stream.scope, head, stream.tokens, self)
        if text:
            if not len(text.index):
                text.index.extend(head, bytes([LIKELY]) * len(head))
            new = stream.tokens[len(text.index) - len(head) :]
            text.index.extend(new, bytes([IN_PROMPT]) * len(new))

    def draft(self, tokens: Sequence[int], depth: int) -> Draft:
        if text := self._catch_up(tokens):
            ending = Ending(text.index.tokens, text.index.end)
            self._last = self._guess(text, self._copy, ending, depth)
        return (self._last if text else _NOTHING).draft()

    def draft_after(self, block: Sequence[int], depth: int) -> Draft:
        """What would follow `block`, if that followed the tokens of this round's `draft`."""
        if not (text := self._text):
            return _NOTHING.draft()
        tokens = [*text.index.tokens[text.index.end - WINDOW : text.index.end], *block]
        return self._guess(text, _Copy(), Ending(tokens, len(tokens)), depth).draft()

    def finish(self, tokens: Sequence[int], prompt_length: int) -> None:
        if text := self._catch_up(tokens):
            self._memory.close(text)
            start = WINDOW + self._head_length + prompt_length - _LEAD_IN
            # With the gap that follows the text.
            reply = slice(start, text.index.end + 1)
            self._memory.add_reply(text, text.index.tokens[reply], bytes(text.index.marks[reply]))

    def _guess(self, text: Text, copy: _Copy, ending: Ending, depth: int) -> Guess:
        voters = copy.voters(text.index, ending)
        if replies := self._memory.replies(text.scope):
            voters += _in_replies(replies, ending)
        return elect(voters, ending.last, text.habits, depth, self._least_chance)

    def _catch_up(self, tokens: Sequence[int]) -> Text | None:
        """Index the new tokens, and learn from how the last guess fared with them."""
        if self._text and not self._memory.reserve(self._text, self._head_length + len(tokens)):
            self._memory.close(self._text)
            self._text = None
        if not (text := self._text):
            return None
        index = text.index
        known = len(index) - self._head_length
        new = tokens[known:]
        histories = bytearray([FRESH]) * len(new)
        for place, (token, guess, chance) in enumerate(zip(new, *self._last, strict=False)):
            text.habits.record(tokens[known + place - 1], guess, chance, token == guess)
            if token != guess:
                histories[place] = BROKE_A_DRAFT if chance > _EXPECTED else FRESH
                break
            histories[place] = FORESEEN
        index.extend(new, bytes(histories))
        for token in new:
            self._copy.follow(index.tokens, token)
        return text


def _in_replies(replies: GramIndex, ending: Ending) -> list[Voter]:
    tokens, marks = replies.tokens, replies.marks
    return [
        (tokens, marks, position, matched + _likeness(differing), _IN_A_REPLY, _NO_REPLACEMENTS)
        for position, (matched, differing) in replies.matches(ending).items()
    ]


class CopyDrafter:
    source: Source = "ngram"
    is_chain = False
    priors = PRIORS

    def __init__(
        self, least_chance: float = 0.0, vocab_size: int = GAP, memory: TextMemory | None = None
    ) -> None:
        """A draft ends once it is less likely than `least_chance`."""
        self._least_chance = least_chance
        self._vocab_size = vocab_size
        self._memory = memory or TextMemory()
        self._copiers = weakref.WeakKeyDictionary[Stream, Copier]()

    def propose(self, streams: Sequence[Stream], depth: int) -> list[Draft]:
        drafts = []
        for stream in streams:
            if not (copier := self._copiers.get(stream)):
                pieces = (token for piece in stream.likely_text for token in (*piece, GAP))
                # A tokenizer may have more tokens than its model.
                head = [token if 0 <= token < self._vocab_size else GAP for token in pieces]
                copier = Copier(self._memory, stream, head, self._least_chance)
                self._copiers[stream] = copier
            drafts.append(copier.draft(stream.tokens, depth))
        return drafts

    def propose_after(self, stream: Stream, block: Sequence[int], depth: int) -> Draft:
        """Up to `depth` tokens to follow another drafter's, after this round's `propose`."""
        return self._copiers[stream].draft_after(block, depth)

    def finish(self, stream: Stream) -> None:
        """Its reply is complete, and later ones may draw on it."""
        if copier := self._copiers.pop(stream, None):
            copier.finish(stream.tokens, stream.prompt_length)
