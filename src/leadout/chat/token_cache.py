"""The ids of pieces of text that were tokenised before, so that a turn costs what is new in it.

A text is cut in the same places with and without this cache, and each entry is what one encoder
gave for one whole piece. So the cache cannot change an id, whatever the tokenizer or the template.
"""

import hashlib
import threading
from array import array
from collections.abc import Hashable, Sequence
from functools import partial

from cachetools import LRUCache, cached

from leadout.checkpoints.tokenizer import Encode, Reuse
from leadout.config.caches import TOKEN_CACHE_BYTES

# More than an entry takes beside its ids: its key, and its places in the cache's tables.
_ENTRY_BYTES = 768


class TokenCache:
    """Any thread may use it, and none waits while another tokenises."""

    def __init__(self, size_bytes: int = TOKEN_CACHE_BYTES) -> None:
        entries = LRUCache[Hashable, Sequence[int]](size_bytes, getsizeof=_size)
        self._ids = cached(entries, key=_key, lock=threading.Lock())(_ids)

    def within(self, salt: bytes) -> Reuse:
        """Salts share no entries, since the time that a hit saves would confirm a guessed text."""
        return lambda encode: partial(self._ids, salt, encode)


def _ids(salt: bytes, encode: Encode, text: str) -> Sequence[int]:
    return array("I", encode(text))


def _key(salt: bytes, encode: Encode, text: str) -> Hashable:
    return salt, encode, hashlib.sha256(text.encode()).digest()


def _size(ids: Sequence[int]) -> int:
    return 4 * len(ids) + _ENTRY_BYTES
