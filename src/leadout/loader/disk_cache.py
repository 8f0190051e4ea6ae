"""Opening one rank's tier on disk, under an identity that no other arithmetic shares."""

import json
import logging
from pathlib import Path

from leadout.backends.device_memory import gibibytes
from leadout.backends.interface import Backend, Block
from leadout.backends.paging import CacheGroup
from leadout.cache.disk.folder import PageFolder
from leadout.cache.disk.register import remember
from leadout.cache.disk.tier import DiskTier
from leadout.config.engine import EngineOptions
from leadout.loader.identity import pages_identity
from leadout.loader.plan import Plan

log = logging.getLogger(__name__)


def open_folder(options: EngineOptions) -> PageFolder | None:
    if options.kv_cache_dir is None:
        return None
    folder = PageFolder(Path(options.kv_cache_dir).expanduser(), options.kv_cache_dir_bytes)
    remember(folder.path.parent)
    held, limit = gibibytes(folder.held_bytes), gibibytes(folder.limit_bytes)
    log.info("KV cache on disk: %s holds %s, of at most %s", folder.path, held, limit)
    return folder


class DiskCacheBuilder:
    """It is made before the weights are read, and collects the caches as they are bound."""

    def __init__(self, folder: PageFolder, plan: Plan, backend: Backend) -> None:
        # What this rank's pages depend on, besides their tokens and the other ranks.
        self.identity = pages_identity(plan, backend)
        self._folder = folder
        self._backend = backend
        self._local_ranks = plan.options.local_ranks
        self._mixers: dict[CacheGroup, list[Block]] = {}

    def add(self, group: CacheGroup, mixer: Block) -> None:
        self._mixers.setdefault(group, []).append(mixer)

    def tier(self, identities: list[str], rank: int = 0) -> DiskTier:
        """`identities` are those of all the ranks, in order."""
        copier = self._backend.page_copier(self._mixers)
        identity = json.dumps([identities, rank]).encode()
        return DiskTier(self._folder, copier, identity, self._local_ranks)
