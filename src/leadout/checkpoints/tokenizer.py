"""A checkpoint's `tokenizer.json`."""

import functools
import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

import tokenizers

from leadout.checkpoints.files import refuse_pointer
from leadout.errors import CheckpointError, RequestError

# The library takes over a hundred times a text's size in memory, so a long one goes in pieces.
# They are also what is reused, so each turn of a conversation tokenises its last piece again.
_PIECE_CHARACTERS = 2**14
# Less would be a poor sample for the estimate of a text's tokens.
_ALWAYS_COUNTED = 2**16
# A run this long with no place to cut it is cut all the same, which may change a token there.
_LONGEST_PIECE = 2**19
_WORD_END = re.compile(r"\w(?=\W)")
_CUTS_TRIED, _CUT_CONTEXT = 16, 256
REPLACEMENT = "\ufffd"
# Byte-level vocabularies spell printable bytes as themselves, and the rest from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + rank): byte for rank, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-F]{2})>")

Encode = Callable[[str], Sequence[int]]
# Gives an encoder that remembers.
Reuse = Callable[[Encode], Encode]


class TooManyTokensError(RequestError):
    def __init__(self, estimate: int) -> None:
        super().__init__(f"the text has about {estimate:,} tokens")
        self.estimate = estimate


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer, roles: Mapping[str, int] | None = None) -> None:
        # The tokens for filling in the middle that a GGUF file names, such as `fim_pre`.
        self.roles = roles or {}
        # Some files carry the truncation and padding of a training run.
        inner.no_truncation()
        inner.no_padding()
        self.inner = inner
        # A long text is cut at the end of a match of the first of these that allows it.
        self._landmarks = [_WORD_END]
        self.size: int = inner.get_vocab_size()
        self.special_ids = frozenset(
            index for index, token in inner.get_added_tokens_decoder().items() if token.special
        )

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise CheckpointError(f"{folder} has no tokenizer.json; copy it from the base model")
        with suppress(OSError), path.open("rb") as file:
            refuse_pointer(file.read(100), path)
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"cannot read {path}: {error}") from None

    def encode(
        self,
        text: str,
        *,
        add_special_tokens: bool,
        most: int | None = None,
        reuse: Reuse | None = None,
    ) -> list[int]:
        """Rendered chat prompts already hold their special tokens; raw prompts do not.

        It gives up on a long text once more than `most` tokens are certain.
        """
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text holds an unpaired surrogate at character {error.start}"
            ) from None
        if len(text) <= _PIECE_CHARACTERS:
            return self._encode(text, add_special_tokens)
        ids, after = self.special_tokens() if add_special_tokens else ([], [])
        encode = reuse(self._encode) if reuse else self._encode
        for start, end in itertools.pairwise(self._cuts(text, encode)):
            if most is not None and len(ids) > most and start >= _ALWAYS_COUNTED:
                raise TooManyTokensError(len(ids) * len(text) // start)
            ids += encode(text[start:end])
        return ids + after

    def starts(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """The character at which each token of `encode` begins."""
        before, after = self.special_tokens() if add_special_tokens else ([], [])
        starts = [0] * len(before)
        for cut, next_cut in itertools.pairwise(self._cuts(text, self._encode)):
            spans = self.inner.encode(text[cut:next_cut], add_special_tokens=False).offsets
            # Some tokenizers trim the spaces off a span, which empties that of an opening space.
            ends = [0, *(max(end, 1) for _, end in spans)]
            starts += [cut + min(start, end) for (start, _), end in zip(spans, ends, strict=False)]
        return starts + [len(text)] * len(after)

    @functools.cached_property
    def word(self) -> Sequence[int]:
        """Tokens to decode others after, since SentencePiece drops the space that opens a text."""
        return self._encode("a")

    def piece(self, token: int) -> bytes:
        """What a token adds to a text that has begun. It may be part of a character."""
        text = self.decode([*self.word, token]).removeprefix(self.decode(self.word))
        if REPLACEMENT in text:
            spelling = self.inner.id_to_token(token) or ""
            if fallback := _FALLBACK_BYTE.fullmatch(spelling):
                return bytes.fromhex(fallback[1])
            if set(spelling) <= _BYTE_OF.keys():
                return bytes(_BYTE_OF[character] for character in spelling)
        return text.encode()

    def piece_text(self, token: int) -> str:
        return self.piece(token).decode(errors="replace")

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.inner.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def decode_long(self, ids: Sequence[int]) -> str:
        """It lets other threads run meanwhile."""
        text: str = self.inner.decode_batch([list(ids)], skip_special_tokens=False)[0]
        return text

    def token_id(self, token: str) -> int | None:
        index: int | None = self.inner.token_to_id(token)
        return index

    def special_tokens(self) -> tuple[list[int], list[int]]:
        """Those that are put before a text, and those after it."""
        encoding = self.inner.encode("a")
        own = [place for place, text in enumerate(encoding.sequence_ids) if text is not None]
        return encoding.ids[: own[0]], encoding.ids[own[-1] + 1 :]

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        # The batch form releases the GIL, so a long prompt does not stall running streams.
        [encoding] = self.inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def _cuts(self, text: str, encode: Encode) -> Iterator[int]:
        """From 0 to the text's length, at landmarks where a cut changes no token.

        Each depends only on the text up to a little past it, so a text that grows keeps its pieces.
        """
        yield (last := 0)
        for place in range(_PIECE_CHARACTERS, len(text), _PIECE_CHARACTERS):
            end = place + _PIECE_CHARACTERS // 2
            kinds = (pattern.finditer(text, place, end) for pattern in self._landmarks)
            tried = (each.end() for kind in kinds for each in itertools.islice(kind, _CUTS_TRIED))
            if cut := next((each for each in tried if _is_seam(text, each, encode)), None):
                yield (last := cut)
            elif place - last >= _LONGEST_PIECE:
                yield (last := self._before_added_token(text, place))
        yield len(text)

    def _before_added_token(self, text: str, place: int) -> int:
        """The start of an added token that a cut at `place` would split, or else `place`."""
        added = [token.content for token in self.inner.get_added_tokens_decoder().values()]
        starts = (text.find(each, place - len(each) + 1, place + len(each) - 1) for each in added)
        return min((start for start in starts if start >= 0), default=place)


def _is_seam(text: str, place: int, encode: Encode) -> bool:
    before, after = text[place - _CUT_CONTEXT : place], text[place : place + _CUT_CONTEXT]
    if before.isspace() or after.isspace():
        return False  # a tokenizer may strip it or not, by what stands further off
    return [*encode(before), *encode(after)] == [*encode(before + after)]
