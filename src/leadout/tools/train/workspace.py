"""The files of a run that is under way. They lie in the output folder until it ends."""

import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from leadout.checkpoints.files import read_json
from leadout.checkpoints.safetensors.headers import read_header
from leadout.tools.convert.destination import Destination, File
from leadout.tools.convert.shards import Bytes, Entry, NewShard, bytes_of

_FOLDER = "unfinished"
_STATE = f"{_FOLDER}/state.safetensors"
_GENERATION = f"{_FOLDER}/generation.json"


@dataclass(frozen=True)
class RecordedReply:
    """The end of a prompt and all of its reply, from `first_position` on."""

    first_position: int
    tokens: Tensor  # int64
    # BF16 [tokens - 1, taps * hidden]: the last token never passes the model.
    features: Tensor
    # The index in `tokens` of the reply's first one.
    start: int

    @property
    def anchors(self) -> range:
        """The tokens of the reply that another follows."""
        return range(self.start, len(self.tokens) - 1)


class _Tensor(NamedTuple):
    name: str
    values: Tensor

    def entries(self) -> list[Entry]:
        return [Entry(self.name, self.values.dtype, tuple(self.values.shape))]

    def data(self) -> Iterator[tuple[str, Bytes]]:
        yield self.name, bytes_of(self.values.detach().cpu().contiguous())


def tensor_file(name: str, tensors: Mapping[str, Tensor]) -> File:
    shard = NewShard([_Tensor(*item) for item in tensors.items()])
    return File(name, shard.nbytes, shard.chunks)


def _read_tensors(path: Path) -> dict[str, Tensor]:
    return {name: stored.read() for name, stored in read_header(path).items()}


class Workspace:
    def __init__(self, destination: Destination) -> None:
        self._destination = destination
        self._root = destination.folder
        # Also a checkpoint: that of a new drafter's random weights.
        self.folder = self._root / _FOLDER

    @property
    def free_bytes(self) -> int:
        return shutil.disk_usage(self._root).free

    def reply_numbers(self) -> list[int]:
        return sorted(int(path.stem) for path in self.folder.glob("[0-9]*.safetensors"))

    def write_reply(self, number: int, reply: RecordedReply) -> None:
        places = torch.tensor([reply.first_position, reply.start])
        tensors = {"tokens": reply.tokens, "features": reply.features, "places": places}
        self._destination.write(tensor_file(f"{_FOLDER}/{number}.safetensors", tensors))

    def read_reply(self, number: int) -> RecordedReply:
        """Its features are mapped, and are read only as far as they are used."""
        tensors = _read_tensors(self.folder / f"{number}.safetensors")
        first_position, start = tensors["places"].tolist()
        return RecordedReply(first_position, tensors["tokens"], tensors["features"], start)

    def write_start(self, config: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> None:
        self._destination.write(tensor_file(f"{_FOLDER}/model.safetensors", tensors))
        self._destination.write(File.of_json(f"{_FOLDER}/config.json", config))

    @property
    def has_start(self) -> bool:
        return (self.folder / "config.json").exists()

    def write_generation_seconds(self, seconds: float) -> None:
        self._destination.write(File.of_json(_GENERATION, {"seconds": seconds}))

    def read_generation_seconds(self) -> float:
        return float(read_json(self._root / _GENERATION, optional=True).get("seconds", 0))

    def write_state(self, tensors: Mapping[str, Tensor]) -> None:
        self._destination.write(tensor_file(_STATE, tensors))

    @property
    def has_state(self) -> bool:
        return (self._root / _STATE).exists()

    def read_state(self) -> dict[str, Tensor]:
        return _read_tensors(self._root / _STATE)

    def remove(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
