"""Where a request keeps snapshots of the groups that hold only a sequence's last pages.

Places are counted in whole pages, and are the same for all such groups.

In the prompt they are its end, some message ends, regular intervals, and where it parts from an
earlier prompt. A reply may come back with a difference anywhere: trimmed, with its arguments in
another order, or tokenised otherwise. What follows the difference is prefilled in any case, so the
reply's snapshots thin out with their distance from its end. What is prefilled needlessly is less
than the shortest step, or than twice the rest of the reply. That takes five snapshots besides those
at the regular intervals. One more stays before the end of the reasoning, where most differences
begin, however long the call after it.

A recurrent model's snapshots are many times larger, so it keeps only the likeliest of these.
"""

from collections.abc import Iterable, Sequence, Set

from leadout.backends.paging import PAGE_TOKENS, CacheGroup

# From 128 tokens to 4,096, which is also the regular interval.
_STEPS = [2**power // PAGE_TOKENS for power in range(7, 13)]
_INTERVAL = _STEPS[-1]
# Of a long history's message ends only the first and last few are kept, or one cold prompt would
# evict the snapshots of every other conversation.
_FIRST_BRANCHES, _LAST_BRANCHES = 2, 4
# White space before the reasoning's closing tag is often trimmed.
_TRIMMED_TOKENS = 8
_SPARSE_INTERVAL = 16384 // PAGE_TOKENS
# A snapshot is not worth its size to save so few pages.
_NEAR = 2


class Snapshots:
    """`tokens` is the request's own growing list. The token `reasoning_end` closes reasoning."""

    def __init__(
        self, tokens: Sequence[int], branch_points: Sequence[int], reasoning_end: int | None
    ) -> None:
        branches = [point // PAGE_TOKENS for point in branch_points]
        self._prompt_end = (len(tokens) - 1) // PAGE_TOKENS
        # Where the conversation's next turn would resume, if it leaves out all of this reply.
        self.ends = {*branches[-1:], self._prompt_end}
        # Where other conversations would: after a system prompt or a document.
        self.shared = set(branches[:1])
        # It includes both of those.
        self.in_prompt = {
            *self.ends,
            *branches[:_FIRST_BRANCHES],
            *branches[-_LAST_BRANCHES:],
            *range(_INTERVAL, self._prompt_end, _INTERVAL),
        }
        self.in_reply: set[int] = set()
        self._tokens = tokens
        self._seen = len(tokens)
        self._reasoning_end = reasoning_end
        self._before_answer: int | None = None

    def add(self, place: int, *, is_shared: bool = False) -> None:
        """A request that was preempted resumes within its own reply, which needs no more."""
        if place <= self._prompt_end:
            self.in_prompt.add(place)
            if is_shared:
                self.shared.add(place)

    def follow_reply(self) -> set[int]:
        """Bring `in_reply` up to date with the tokens, and return the places that have left it."""
        new = self._tokens[self._seen :]
        if self._before_answer is None and self._reasoning_end in new:
            position = self._seen + new.index(self._reasoning_end) - _TRIMMED_TOKENS
            self._before_answer = position // PAGE_TOKENS // _STEPS[0] * _STEPS[0]
        self._seen = len(self._tokens)
        end = (self._seen - 1) // PAGE_TOKENS
        places = {(end // step - back) * step for step in _STEPS for back in (0, 1)}
        places |= {*range(0, end, _INTERVAL), self._before_answer or 0}
        before, self.in_reply = self.in_reply, {each for each in places if each > self._prompt_end}
        return before - self.in_reply


class SparseSnapshots(Snapshots):
    def __init__(
        self, tokens: Sequence[int], branch_points: Sequence[int], reasoning_end: int | None
    ) -> None:
        super().__init__(tokens, branch_points, reasoning_end)
        # The last but one is where the latest user's message is edited, or else where the reasoning
        # since then begins, which the template may drop at the user's next.
        self.ends = {point // PAGE_TOKENS for point in branch_points[-2:]}
        if self._prompt_end > max(self.ends, default=0) + _NEAR:
            self.ends.add(self._prompt_end)
        regular = range(_SPARSE_INTERVAL, self._prompt_end, _SPARSE_INTERVAL)
        self.in_prompt = {*self.ends, *self.shared, *regular}

    def add(self, place: int, *, is_shared: bool = False) -> None:
        if self.in_prompt.isdisjoint(range(place - _NEAR, place + 1)):
            super().add(place, is_shared=is_shared)

    def follow_reply(self) -> set[int]:
        new = self._tokens[self._seen :]
        if not self.in_reply and self._reasoning_end in new:
            self.in_reply = {(self._seen + new.index(self._reasoning_end)) // PAGE_TOKENS}
        self._seen = len(self._tokens)
        return set()


def is_needed(group: CacheGroup, index: int, places: Set[int]) -> bool:
    """Whether a page belongs to a snapshot at one of the places."""
    return not places.isdisjoint(range(index + 1, index + 1 + group.snapshot_pages))


def pages_at(group: CacheGroup, places: Iterable[int]) -> list[int]:
    return sorted({index for end in places for index in range(group.first_needed(end), end)})
