"""How long a prefill chunk may be. Other requests wait for it, so the limit is one of time.

A row costs a fixed part, and a part for each key before it. Their ratio depends on the model and
the machine, so each measured chunk gives only bounds: an earlier row costs no more than its rows
did, and a later one no more than if attention had the largest share that it may have.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

# Streams wait for a chunk this long, or for this many of their own rounds if that is longer:
# a chunk reads every expert, so a very short one would waste most of its time.
_PAUSE_SECONDS = 0.25
_PAUSE_ROUNDS = 10
_LEAST_ROWS = 32
# With no stream running, only new requests wait.
_ALONE_SECONDS = 2.0
_LEAST_ROWS_ALONE = 512
# Further on, attention outweighs reading the experts, and those least rows shrink.
_LEAST_ROWS_POSITION = 32_768
# A row's fixed part is taken to cost at least as much as so many keys. By operations, it is about
# 57,000 for Laguna-S.
_ROW_KEYS = 8192


class Chunk(NamedTuple):
    position: int
    rows: int

    @property
    def work(self) -> float:
        """In keys."""
        return self.rows * (_ROW_KEYS + self.position + self.rows / 2)


class _Speed(NamedTuple):
    """For each second."""

    rows: float
    work: float

    def rows_in(self, seconds: float, position: int) -> int:
        first = _ROW_KEYS + position
        by_work = math.sqrt(first**2 + 2 * self.work * seconds) - first  # inverts `Chunk.work`
        return round(min(self.rows * seconds, by_work))


class Pacer:
    def __init__(self, most_rows: int, *, moves_experts: bool = False) -> None:
        """A chunk that `moves_experts` from a slow tier takes long however short it is."""
        self._most_rows, self._moves_experts = most_rows, moves_experts
        # The latest for each doubling of a row's work, so that short prompts leave what is known
        # of long contexts.
        self._speeds: dict[int, _Speed] = {}
        self._decode_seconds = 0.0
        self._next_most_rows = most_rows

    def rows(self, position: int, beside_streams: bool) -> int:
        """Of a chunk that starts at `position`."""
        least = _LEAST_ROWS_ALONE * _LEAST_ROWS_POSITION // max(position, _LEAST_ROWS_POSITION)
        alone = self._rows_in(
            _ALONE_SECONDS, position, self._most_rows if self._moves_experts else least
        )
        if not beside_streams:
            return alone
        pause = max(_PAUSE_SECONDS, _PAUSE_ROUNDS * self._decode_seconds)
        least = self._most_rows // 8 if self._moves_experts else 0
        return min(self._rows_in(pause, position, least), alone)

    def observe(self, chunks: Sequence[Chunk], seconds: float) -> None:
        """Of one round."""
        rows, work = sum(each.rows for each in chunks), sum(each.work for each in chunks)
        self._next_most_rows = self._most_rows
        if not rows:
            self._decode_seconds = seconds
        elif rows >= _LEAST_ROWS:
            latest = _Speed(rows / seconds, work / seconds)
            # One that promised this round in less time no longer holds.
            self._speeds = {
                key: speed
                for key, speed in self._speeds.items()
                if speed.rows <= latest.rows or speed.work <= latest.work
            }
            self._speeds[int(work / rows).bit_length()] = latest

    def give_up(self, chunks: Sequence[Chunk]) -> None:
        """They were cancelled midway. A client that keeps timing out must still get further."""
        self._next_most_rows = min(
            max(sum(each.rows for each in chunks) // 2, _LEAST_ROWS), self._most_rows
        )

    def _rows_in(self, seconds: float, position: int, least: int) -> int:
        known = [speed.rows_in(seconds, position) for speed in self._speeds.values()]
        return min(max(least, _LEAST_ROWS, *known), self._next_most_rows)
