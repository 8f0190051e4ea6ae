"""A checkpoint's `tokenizer.json`."""

from collections.abc import Sequence
from pathlib import Path

import tokenizers

from leadout.errors import CheckpointError, RequestError


class Tokenizer:
    def __init__(self, inner: tokenizers.Tokenizer) -> None:
        # Some files carry the truncation and padding of a training run.
        inner.no_truncation()
        inner.no_padding()
        self.inner = inner
        self.size: int = inner.get_vocab_size()
        self.special_ids = frozenset(
            index for index, token in inner.get_added_tokens_decoder().items() if token.special
        )

    @classmethod
    def load(cls, folder: Path) -> "Tokenizer":
        path = folder / "tokenizer.json"
        if not path.is_file():
            raise CheckpointError(f"{folder} has no tokenizer.json; copy it from the base model")
        try:
            return cls(tokenizers.Tokenizer.from_file(str(path)))
        except Exception as error:  # the library raises nothing narrower
            raise CheckpointError(f"cannot read {path}: {error}") from None

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Rendered chat prompts already hold their special tokens; raw prompts do not."""
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(
                f"the text holds an unpaired surrogate at character {error.start}"
            ) from None
        # The batch form releases the GIL, so a long prompt does not stall running streams.
        [encoding] = self.inner.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        ids: list[int] = encoding.ids
        return ids

    def decode(self, ids: Sequence[int], *, skip_special_tokens: bool = False) -> str:
        text: str = self.inner.decode(list(ids), skip_special_tokens=skip_special_tokens)
        return text

    def token_id(self, token: str) -> int | None:
        index: int | None = self.inner.token_to_id(token)
        return index
