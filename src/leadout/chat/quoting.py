"""Keeping users' text from becoming control tokens.

A tokenizer turns a control token's spelling into that token wherever it stands. So a spelling in
users' text is quoted before the template sees it. Those that are left after rendering are the
template's own, and only they become control tokens.

Some templates mark turns with tags that are ordinary text, such as `<user>`. In users' text those
are encoded one character at a time, which the template's own never are.
"""

import re
import secrets
import string
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import tokenizers
from tokenizers import pre_tokenizers

from leadout.chat.conversation import Message, ToolCall
from leadout.checkpoints.tokenizer import Reuse, Tokenizer
from leadout.errors import RequestError

# Vocabularies also add plain words and runs of white space, which are not markup.
_TAG = re.compile(r"[^\w\s].*[^\w\s]", re.DOTALL)
_NOTHING = "(?!)"
# A quote is many times as long as the character that it stands for.
MAX_SPELLINGS = 2**18


class Quoting:
    def __init__(self, tokenizer: Tokenizer, turn_tags: Iterable[str] = ()) -> None:
        added = tokenizer.inner.get_added_tokens_decoder()
        controls = {
            token.content: index
            for index, token in added.items()
            if token.special or _TAG.fullmatch(token.content)
        }
        # Letters and digits pass any filter of a template unchanged, and nobody can guess these.
        quote, alias = (f"q{secrets.token_hex(8)}" for _ in range(2))
        edges = sorted({character for each in controls for character in (each[0], each[-1])})
        self._quotes = {character: f"{quote}{index}q" for index, character in enumerate(edges)}
        self._characters = {quoted: character for character, quoted in self._quotes.items()}
        self._quoted = re.compile(_any_of(self._characters))
        self._aliases = {text: f"{alias}{index}q" for text, index in controls.items()}
        self._control = re.compile(_any_of(controls))
        self._initial = re.compile(_initials_of(controls))
        tags = [each for each in controls if _TAG.fullmatch(each)]
        heads = {each[:cut] for each in tags for cut in range(1, len(each))}
        tails = {each[cut:] for each in tags for cut in range(1, len(each))}
        self._head = re.compile(rf"(?:{_any_of(heads)})\Z")
        self._tail = re.compile(_any_of(tails, longest=False))
        self._longest = max(map(len, controls), default=0)
        plain = [tag for tag in turn_tags if tag not in controls]
        self._plain_tag = re.compile(_any_of(plain))
        # No token spans it, and it becomes none. Of letters alone, it stays within one word.
        self._cut = "q" + "".join(secrets.choice(string.ascii_lowercase) for _ in range(14))
        self._encoder = _Aliased(tokenizer.inner, self._aliases, alias)
        self._cutting_encoder = _Aliased(tokenizer.inner, self._aliases, alias, self._cut)

    def quote(self, value: Any) -> Any:
        """Text, or messages and JSON values with text anywhere in them."""
        count = 0

        def counted(characters: str) -> str:
            nonlocal count
            if (count := count + len(characters)) > MAX_SPELLINGS:
                raise RequestError(f"the text spells over {MAX_SPELLINGS:,} control tokens")
            return characters

        def quoted(found: re.Match[str]) -> str:
            return self._quotes[counted(found[0])]

        def cut(found: re.Match[str]) -> str:
            return self._cut.join(counted(found[0]))

        def walk(value: Any) -> Any:
            if isinstance(value, str):
                return self._quote_ends(self._initial.sub(quoted, self._plain_tag.sub(cut, value)))
            if isinstance(value, Mapping):
                return {walk(key): walk(item) for key, item in value.items()}
            if isinstance(value, list | tuple):
                return [walk(item) for item in value]
            if isinstance(value, Message | ToolCall):
                return replace(value, **{name: walk(item) for name, item in vars(value).items()})
            return value

        return walk(value)

    def unquote(self, text: str) -> str:
        return self._with_characters(text).replace(self._cut, "")

    def encode(
        self, rendered: str, most: int | None = None, reuse: Reuse | None = None
    ) -> list[int]:
        """Where nothing was quoted, these are the tokenizer's own ids."""
        aliased = self._control.sub(lambda found: self._aliases[found[0]], rendered)
        # Looking for cuts in every word takes time, and few prompts have any.
        encoder = self._cutting_encoder if self._cut in aliased else self._encoder
        text = self._with_characters(aliased)
        return encoder.encode(text, add_special_tokens=False, most=most, reuse=reuse)

    def _with_characters(self, text: str) -> str:
        return self._quoted.sub(lambda found: self._characters[found[0]], text)

    def _quote_ends(self, text: str) -> str:
        """Part of a spelling could be completed by what the template puts next to it."""
        end = len(text.rstrip())
        if head := self._head.search(text, end - self._longest, end):
            return self._quote_ends(self._quote_at(text, head.start()))
        tail = self._tail.match(text, len(text) - len(text.lstrip()))
        return self._quote_at(text, tail.end() - 1) if tail else text

    def _quote_at(self, text: str, place: int) -> str:
        return text[:place] + self._quotes[text[place]] + text[place + 1 :]


class _Aliased(Tokenizer):
    """It encodes as the original does, but knows control tokens only by their aliases."""

    def __init__(
        self, original: tokenizers.Tokenizer, aliases: Mapping[str, str], start: str, cut: str = ""
    ) -> None:
        """Every alias begins with `start`."""
        twin = tokenizers.Tokenizer(original.model)
        for stage in ("normalizer", "pre_tokenizer"):
            if (value := getattr(original, stage)) is not None:
                setattr(twin, stage, value)
        if cut:
            # It comes last, or a tokenizer that puts a space before each word would add some.
            steps = original.pre_tokenizer, pre_tokenizers.Split(cut, "removed")
            twin.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
        flags = ("single_word", "lstrip", "rstrip", "normalized")
        added = {
            index: tokenizers.AddedToken(
                aliases.get(token.content, token.content), **{f: getattr(token, f) for f in flags}
            )
            for index, token in original.get_added_tokens_decoder().items()
        }
        twin.add_tokens(list(added.values()))
        super().__init__(twin)
        ids = {token.content: index for index, token in added.items()}
        self._ids = {own: ids[t.content] for own, t in twin.get_added_tokens_decoder().items()}
        self._spellings = {alias: text for text, alias in aliases.items()}
        self._alias = re.compile(rf"{start}\d+q")
        # The library then matches a token only beside certain characters.
        self._may_miss = any(
            token.single_word or (token.normalized and original.normalizer is not None)
            for token in added.values()
        )
        # SentencePiece marks the start of a text, so it allows a cut only beside an added token.
        self._landmarks.insert(0, re.compile(f"(?={start})"))

    def _encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        tokens = super()._encode(
            self._matching(text) if self._may_miss else text, add_special_tokens
        )
        return list(map(self._ids.get, tokens, tokens))

    def _matching(self, text: str) -> str:
        """An alias that becomes no token is spelt again. As text, a model could give it away."""
        [encoding] = self.inner.encode_batch([text], add_special_tokens=False)
        spans = zip(encoding.ids, encoding.offsets, strict=True)
        matched = {at for token, span in spans if token in self._ids for at in range(*span)}
        return self._alias.sub(
            lambda found: found[0] if found.start() in matched else self._spellings[found[0]], text
        )


def _any_of(texts: Iterable[str], *, longest: bool = True) -> str:
    """The longest wins, as in a tokenizer, or else the shortest."""
    return "|".join(map(re.escape, sorted(texts, key=len, reverse=longest))) or _NOTHING


def _initials_of(texts: Iterable[str]) -> str:
    """Matches the first character of each, so that overlapping ones are all found."""
    rests = defaultdict(list)
    for text in texts:
        rests[text[0]].append(re.escape(text[1:]))
    options = (f"{re.escape(first)}(?={'|'.join(each)})" for first, each in rests.items())
    return "|".join(options) or _NOTHING
