"""Opening one rank's tier on disk, under an identity that no other arithmetic shares."""

import hashlib
import json
import logging
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from leadout.backends.device_memory import gibibytes
from leadout.backends.interface import Backend, Block
from leadout.backends.page_copy import PageCopier
from leadout.cache.disk.folder import PageFolder
from leadout.cache.disk.tier import DiskTier
from leadout.checkpoints.checkpoint import Checkpoint
from leadout.config.engine import EngineOptions
from leadout.loader.plan import Plan
from leadout.models.precision import Conversion

log = logging.getLogger(__name__)

# All the code on the way from a checkpoint's bytes to a page's. Hashing it cannot be forgotten, as
# raising a version number can.
_ARITHMETIC_PACKAGES = ("backends", "checkpoints", "distributed", "models", "quant")
_SAMPLES, _SAMPLE_BYTES = 64, 4096


def open_folder(options: EngineOptions) -> PageFolder | None:
    if options.kv_cache_dir is None:
        return None
    folder = PageFolder(Path(options.kv_cache_dir).expanduser(), options.kv_cache_dir_bytes)
    held, limit = gibibytes(folder.held_bytes), gibibytes(folder.limit_bytes)
    log.info("KV cache on disk: %s holds %s, of at most %s", folder.path, held, limit)
    return folder


class DiskCacheBuilder:
    """It is made before the weights are read, and collects the caches as they are bound."""

    def __init__(self, folder: PageFolder, plan: Plan, backend: Backend) -> None:
        # What this rank's pages depend on, besides their tokens and the other ranks.
        self.identity = _identity(plan, backend)
        self._folder = folder
        self._backend = backend
        self._local_ranks = plan.options.local_ranks
        self._storage: dict[int | None, list[Tensor]] = {}

    def add(self, window: int | None, attention: Block) -> None:
        self._storage.setdefault(window, []).extend(self._backend.cache_storage(attention))

    def tier(self, identities: list[str], rank: int = 0) -> DiskTier:
        """`identities` are those of all the ranks, in order."""
        copier = PageCopier(self._storage, self._backend.device)
        identity = json.dumps([identities, rank]).encode()
        return DiskTier(self._folder, copier, identity, self._local_ranks)


def _identity(plan: Plan, backend: Backend) -> str:
    parts = [
        (backend.arithmetic, torch.__version__, plan.kv_cache_dtype, plan.options.w4a4),
        _weights(plan.files.source, plan.conversion),
        plan.drafter and _weights(plan.drafter.source, plan.drafter_conversion),
    ]
    digest = hashlib.sha256(repr(parts).encode())
    for path in _code():
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()


def _weights(source: Checkpoint, conversion: Conversion) -> tuple[object, ...]:
    paths = sorted({tensor.path for tensor in source.headers().values()})
    return source.config().values, conversion, list(map(_stamp, paths))


def _stamp(path: Path) -> tuple[object, ...]:
    """Hashing all of it would take minutes. An edit or a replacement changes one of its times.

    The samples are for images, such as squashfs, that give every file the same times.
    """
    status, digest = path.stat(), hashlib.sha256()
    with path.open("rb", buffering=0) as file:
        for sample in range(_SAMPLES):
            file.seek(status.st_size * sample // _SAMPLES)
            digest.update(file.read(_SAMPLE_BYTES))
    return status.st_size, status.st_mtime_ns, status.st_ctime_ns, digest.hexdigest()


def _code() -> Iterator[Path]:
    root = Path(__file__).parents[1]
    for package in _ARITHMETIC_PACKAGES:
        yield from sorted((root / package).rglob("*.py"))
