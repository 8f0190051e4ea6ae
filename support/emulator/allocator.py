"""The memory that PyTorch's caching allocator would take from the driver, on its default settings.

It hands out the smallest free block that fits, splits off the rest, and joins free neighbours.
Only if no block fits does it take a new segment, and only `empty_cache` gives segments back.
"""

from dataclasses import dataclass

_MIB = 2**20
_UNIT = 512


@dataclass(eq=False)
class Block:
    segment: list
    size: int
    is_free: bool = True


class Allocator:
    def __init__(self):
        # The segments for blocks of up to 1 MiB, and for larger ones.
        self._pools = {True: [], False: []}
        self.reserved = self.peak = 0

    def take(self, size):
        size = _rounded(max(size, 1), _UNIT)
        pool = self._pools[is_small := size <= _MIB]
        fitting = [b for segment in pool for b in segment if b.is_free and b.size >= size]
        block = min(fitting, key=lambda each: each.size, default=None) or self._grow(pool, size)
        if block.size - size > (0 if is_small else _MIB):
            rest, block.size = Block(block.segment, block.size - size), size
            block.segment.insert(block.segment.index(block) + 1, rest)
        block.is_free = False
        return block

    def give_back(self, block):
        block.is_free, joined = True, []
        for each in block.segment:
            if joined and each.is_free and joined[-1].is_free:
                joined[-1].size += each.size
            else:
                joined.append(each)
        block.segment[:] = joined

    def empty_cache(self):
        for pool in self._pools.values():
            pool[:] = [each for each in pool if not all(block.is_free for block in each)]
        self.reserved = sum(b.size for pool in self._pools.values() for s in pool for b in s)

    def _grow(self, pool, size):
        size = 20 * _MIB if _MIB < size < 10 * _MIB else _rounded(size, 2 * _MIB)
        pool.append(segment := [])
        segment.append(Block(segment, size))
        self.reserved += size
        self.peak = max(self.peak, self.reserved)
        return segment[0]


def _rounded(size, unit):
    return -(-size // unit) * unit
