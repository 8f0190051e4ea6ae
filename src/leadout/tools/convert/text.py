"""The start of a text file, as sequences of tokens."""

import io
import json
from dataclasses import dataclass
from pathlib import Path

from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import OptionError
from leadout.text_files import LFS_POINTER, is_lfs_pointer

DEFAULT_TOKENS = 8192
DEFAULT_CONTEXT = 2048
MAX_TOKENS = 2**20

# Far more than any tokenizer averages, so a large file need not be read to its end.
_CHARACTERS_PER_TOKEN = 16


@dataclass(frozen=True)
class Text:
    content: str
    max_tokens: int

    @classmethod
    def read(cls, path: Path, max_tokens: int) -> "Text":
        if not 2 <= max_tokens <= MAX_TOKENS:
            raise OptionError(f"--max-tokens must be from 2 to {MAX_TOKENS}, not {max_tokens}")
        try:
            # A large file is not read to its end, as `decode_text` would need.
            with (
                path.open("rb") as file,
                io.TextIOWrapper(file, json.detect_encoding(file.peek(4))) as reader,
            ):
                content = reader.read(max_tokens * _CHARACTERS_PER_TOKEN)
        except OSError as error:
            raise OptionError(f"cannot read {path}: {error.strerror}") from None
        except UnicodeError:
            content = "\0"
        if "\0" in content:
            raise OptionError(f"{path} is not UTF-8 text; save it as that")
        if is_lfs_pointer(content):
            raise OptionError(f"{path} {LFS_POINTER}")
        if not content.strip():
            raise OptionError(f"{path} holds no text")
        return cls(content, max_tokens)

    def sequences(self, tokenizer: Tokenizer, context: int) -> list[list[int]]:
        """Each begins as a prompt does: the first token draws attention, and has extreme values."""
        tokens = tokenizer.encode(self.content, add_special_tokens=False)[: self.max_tokens]
        probe = tokenizer.encode("a", add_special_tokens=True)
        plain = tokenizer.encode("a", add_special_tokens=False)
        opening = probe[:1] if probe[:1] != plain[:1] else []
        step = context - len(opening)
        return [opening + tokens[start : start + step] for start in range(0, len(tokens), step)]
