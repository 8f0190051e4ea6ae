"""A checkpoint in one local GGUF file, or in the parts of a split one."""

from functools import cached_property
from typing import Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.checkpoints.gguf import names, settings, vocabulary
from leadout.checkpoints.gguf.container import GgufFile, read_gguf
from leadout.checkpoints.tensors import StoredTensor
from leadout.checkpoints.tokenizer import Tokenizer


class GgufCheckpoint(Checkpoint):
    has_original_config = False

    @cached_property
    def gguf(self) -> GgufFile:
        """The file's own keys and tensors."""
        return read_gguf(self.folder)

    def config(self) -> Config:
        return settings.model_config(self.gguf)

    def generation_config(self) -> Config:
        return settings.generation_config(self.gguf)

    def tokenizer(self) -> Tokenizer:
        return vocabulary.read_tokenizer(self.gguf)

    def tokenizer_config(self) -> dict[str, Any]:
        return vocabulary.tokenizer_config(self.gguf)

    def peek_headers(self) -> dict[str, StoredTensor]:
        return names.stored_tensors(self.gguf, self.config())

    def missing_weights(self) -> list[str]:
        return []

    def headers(self) -> dict[str, StoredTensor]:
        tensors = self.peek_headers()
        self.fetch_weights()
        return tensors
