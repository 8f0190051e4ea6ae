"""A checkpoint in a folder, whose shards may still be on the Hub."""

from pathlib import Path
from typing import Any

from leadout.checkpoints.checkpoint import Checkpoint
from leadout.checkpoints.config import Config
from leadout.checkpoints.files import read_json
from leadout.checkpoints.safetensors import remote
from leadout.checkpoints.safetensors.headers import read_headers
from leadout.checkpoints.safetensors.index import shard_names
from leadout.checkpoints.tensors import StoredTensor
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.errors import CheckpointError


class SafetensorsCheckpoint(Checkpoint):
    has_original_config = True

    def config(self) -> Config:
        if not (self.folder / "config.json").exists():
            self._suggest_gguf()
        config = Config.load(self.folder)
        # A model that also takes images nests the settings of its text model.
        return Config(config.section("text_config").values | config.values, config.origin)

    def generation_config(self) -> Config:
        path = self.folder / "generation_config.json"
        return Config(read_json(path, optional=True), str(path))

    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    def tokenizer_config(self) -> dict[str, Any]:
        return read_json(self.folder / "tokenizer_config.json", optional=True)

    def peek_headers(self) -> dict[str, StoredTensor]:
        return remote.peek_headers(self)

    def missing_weights(self) -> list[str]:
        if self.commit is None:
            return []
        return [name for name in shard_names(self.folder) if remote.is_remote(self, name)]

    def headers(self) -> dict[str, StoredTensor]:
        self.fetch_weights()
        return read_headers(self.folder)

    def weight_files(self) -> set[Path]:
        """Without the headers, which take a second for 100,000 tensors."""
        return {self.folder / name for name in shard_names(self.folder)}

    def _suggest_gguf(self) -> None:
        if self.commit is not None:
            raise CheckpointError(
                f"{self} has no config.json; a GGUF file is named REPOSITORY:FILE"
            )
        if found := min(self.folder.glob("*.gguf"), default=None):
            raise CheckpointError(f"{self} has no config.json; name a GGUF file, such as {found}")
