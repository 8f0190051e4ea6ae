"""Noticing that a text has begun to go round in circles.

Healthy text repeats itself too: tables, similar functions, a second draft of the same code. What
sets a loop apart is that nothing new comes between the repeats. Lengths are in characters, so the
verdict depends neither on the tokenizer nor on how the text is cut into pieces.
"""

import re
import zlib
from collections import Counter, deque
from itertools import islice, pairwise
from typing import Literal, NamedTuple

Loop = Literal["cycle", "repetition", "rumination"]

# The text is judged after each block, and no rule looks further back than the horizon. Together
# they bound the work for each character.
_BLOCK = 200
_HORIZON = 32_000

_COPIES = 3
_SHORTEST_CYCLE = 1000
# A period of fewer words may be data, such as the zeros of a matrix.
_FEWEST_WORDS = 3
_SHORTEST_DATA_CYCLE = 3000

LONG_CYCLE_TOKENS = 4096
_CYCLE_HORIZON_TOKENS = 32_768
_CYCLE_CHECK_TOKENS = 64

# Each window, with the share of its sentences that may stand in it only once.
_REPETITION_WINDOWS = ((1000, 0.0), (3000, 0.0), (8000, 0.02))
_LONGEST_SENTENCE = 400

_RUMINATION_WINDOW = 6000
_FEWEST_RESTARTS = 8
_MOST_NOVELTY = 0.25
_LEAST_COMPRESSION = 5.0

# Arguments in JSON spell their line breaks out. A full stop after a digit may number an item.
_SENTENCE_END = re.compile(r"\n|\\n|(?<=\D[.?!]) |(?<=[\u3002\uff01\uff1f])")
_TERM = re.compile(r"\w+")
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\d_]{2,}")
_ORDINAL = re.compile(r"^[\W_]{0,8}(?:(?:step|attempt|try|round|iteration) )?\d+[.):]")
# Numbers are spared: 1000 and 10000 differ in more than length.
_RUN = re.compile(r"(\D{1,8}?)\1{2,}")
_RESTART = re.compile(
    r"\W{0,8}(?:(?:but|oh|no|ok|okay|so|and),? ){0,2}"
    r"(?:wait|hm+|actually|hold on|alternatively|on second thought|then again|i realize"
    r"|let(?: me|'s) (?:just |also )?"
    r"(?:re-?(?:consider|think|check|examine|read|visit|verify|analy[sz]e|trace|evaluate)"
    r"|think|double.check|check|verify|try|look|step back|start over))\b"
)


class _Sentence(NamedTuple):
    length: int
    # What is left without the ways in which a loop varies: case, spacing, numbering, runs.
    form: str
    is_text: bool


class _Block(NamedTuple):
    pairs: int
    new_pairs: int
    restarts: int


class Detector:
    """Reads one text as it is written."""

    def __init__(self) -> None:
        self._unread = ""
        self._text = ""
        self._open_sentence = ""
        # Newest first. However short the sentences, this many are enough to judge by.
        self._sentences = deque[_Sentence](maxlen=1000)
        self._blocks = deque[_Block](maxlen=_RUMINATION_WINDOW // _BLOCK)
        self._blocks_read = 0
        # Pairs of neighbouring words, in this half of the horizon and in the one before.
        self._pairs: set[tuple[str, str]] = set()
        self._older_pairs: set[tuple[str, str]] = set()

    def feed(self, text: str) -> Loop | None:
        """The kind of loop that the text is in, if this piece is the one that shows it."""
        self._unread += text
        while len(self._unread) >= _BLOCK:
            self._read(self._unread[:_BLOCK])
            self._unread = self._unread[_BLOCK:]
            if self._cycles():
                return "cycle"
            if self._repeats():
                return "repetition"
            if self._ruminates():
                return "rumination"
        return None

    def _read(self, block: str) -> None:
        self._text = self._text[_BLOCK - _HORIZON :] + block
        *sentences, self._open_sentence = _SENTENCE_END.split(self._open_sentence + block)
        if len(self._open_sentence) > _LONGEST_SENTENCE:
            sentences.append(self._open_sentence)
            self._open_sentence = ""
        pairs: list[tuple[str, str]] = []
        restarts = 0
        for sentence in sentences:
            if plain := " ".join(sentence.casefold().split()):
                self._sentences.appendleft(_reduced(plain, len(sentence) + 1))
                pairs += pairwise(_TERM.findall(plain))
                restarts += bool(_RESTART.match(plain))
        new_pairs = set(pairs) - self._pairs - self._older_pairs
        self._pairs.update(pairs)
        self._blocks.append(_Block(len(pairs), len(new_pairs), restarts))
        self._blocks_read += 1
        if self._blocks_read % (_HORIZON // 2 // _BLOCK) == 0:
            self._pairs, self._older_pairs = set(), self._pairs

    def _cycles(self) -> bool:
        """Whether the text ends in copies of one passage."""
        text = self._text
        earlier = text.rfind(text[-_BLOCK:], 0, len(text) - 1)
        if earlier < 0:
            return False
        period = len(text) - _BLOCK - earlier
        is_data = len(_WORD.findall(text[-min(period, _LONGEST_SENTENCE) :])) < _FEWEST_WORDS
        span = max(_COPIES * period, _SHORTEST_DATA_CYCLE if is_data else _SHORTEST_CYCLE)
        return span <= len(text) and text[-span:-period] == text[period - span :]

    def _repeats(self) -> bool:
        """Whether the latest text is a few sentences over and over, in any order."""
        windows = iter(_REPETITION_WINDOWS)
        window, tolerance = next(windows)
        length = text_length = 0
        for count, sentence in enumerate(self._sentences, 1):
            length += sentence.length
            text_length += sentence.length * sentence.is_text
            if length < window:
                continue
            forms = Counter(each.form for each in islice(self._sentences, count))
            if (
                2 * text_length >= length
                and _COPIES * len(forms) <= count
                and list(forms.values()).count(1) <= tolerance * count
            ):
                return True
            if (wider := next(windows, None)) is None:
                break
            window, tolerance = wider
        return False

    def _ruminates(self) -> bool:
        """Whether the text keeps starting over, and says little that it has not said."""
        pairs, new_pairs, restarts = map(sum, zip(*self._blocks, strict=True))
        return (
            len(self._text) >= _RUMINATION_WINDOW
            and restarts >= _FEWEST_RESTARTS
            and new_pairs <= _MOST_NOVELTY * pairs
            and self._compression() >= _LEAST_COMPRESSION
        )

    def _compression(self) -> float:
        """How many times the window shrinks, given the text before it."""
        window = self._text[-_RUMINATION_WINDOW:].encode()
        packer = zlib.compressobj(zdict=self._text[:-_RUMINATION_WINDOW].encode())
        return len(window) / len(packer.compress(window) + packer.flush())


class LongCycle:
    """Notices when the tokens have been exact copies of one passage for `LONG_CYCLE_TOKENS`."""

    def __init__(self) -> None:
        # Newest first, a character a token, since strings are searched in linear time.
        self._tokens = deque[str](maxlen=_CYCLE_HORIZON_TOKENS)
        self._count = 0

    def feed(self, token: int) -> bool:
        self._tokens.appendleft(chr(token))
        self._count += 1
        if self._count < LONG_CYCLE_TOKENS or self._count % _CYCLE_CHECK_TOKENS:
            return False
        tokens = "".join(self._tokens)
        period = tokens.find(tokens[: LONG_CYCLE_TOKENS * (_COPIES - 1) // _COPIES], 1)
        span = max(_COPIES * period, LONG_CYCLE_TOKENS)
        return period > 0 and span <= len(tokens) and tokens.startswith(tokens[period:span])


def _reduced(plain: str, length: int) -> _Sentence:
    words = len(_WORD.findall(plain))
    # In "17. Passed" the number is all that the line has to say.
    unnumbered = _ORDINAL.sub("", plain) if words > _FEWEST_WORDS else plain
    return _Sentence(length, _RUN.sub(r"\1\1", unnumbered), is_text=words >= _FEWEST_WORDS)
