"""Pages keep their contents as they move, and each sequence ends up in few runs."""

import random

import numpy as np
import pytest

from leadout.backends.mlx.placement import Placement


class Pool:
    """Each place holds the number of its page."""

    def __init__(self, pages):
        self.placement, self.contents, self.moved = Placement(pages), np.arange(pages), 0

    def runs(self, *sequences):
        sequences = [np.array(each) for each in sequences]
        if moves := self.placement.arrange(sequences):
            self.contents[moves.targets] = self.contents[moves.sources]
            self.moved += len(moves.sources)
        assert (self.contents[self.placement.places] == np.arange(len(self.contents))).all()
        found = [self.placement.runs(each) for each in sequences]
        for pages, runs in zip(sequences, found, strict=True):
            assert [self.contents[place] for run in runs for place in run] == pages.tolist()
        return [len(runs) for runs in found]


@pytest.mark.parametrize("seed", range(30))
def test_sequences_that_grow_fork_and_end(seed):
    rng, size = random.Random(seed), random.Random(seed).choice([8, 40, 300])
    pool, running = Pool(size), []
    for _ in range(100):
        free = list(set(range(size)).difference(*running))
        rng.shuffle(free)
        if running and (len(free) < len(running) or rng.random() < 0.1):
            running.pop(rng.randrange(len(running)))
            continue
        for pages in running:
            pages += [free.pop()] if rng.random() < 0.5 else []
        if free and (not running or rng.random() < 0.2):
            parent = rng.choice([[], *running])
            running.append([*parent[: rng.randint(0, len(parent))], *free[: rng.randint(1, 9)]])
        for pages, count in zip(running, pool.runs(*running), strict=True):
            holders = {tuple(page in other for other in running) for page in pages}
            assert count <= len(holders)
        moved = pool.moved
        pool.runs(*running)
        assert pool.moved == moved


def test_a_page_that_two_pairs_of_sequences_hold_in_turn():
    assert Pool(9).runs([8, 2, 5], [8, 0, 7], [4, 2, 1])[0] <= 3


def test_a_conversation_moves_only_the_pages_that_it_gains():
    pool, pages = Pool(1000), list(range(300))
    for page in random.Random(0).sample(range(300, 1000), 200):
        pages.append(page)
        assert pool.runs(pages) == [1]
    assert pool.moved <= 2 * 200


def test_a_short_request_in_its_way_is_the_one_to_move():
    pool = Pool(1000)
    assert pool.runs(range(400), [400, 401]) == [1, 1] and not pool.moved
    assert pool.runs([*range(400), 402], [400, 401]) == [1, 1] and pool.moved <= 6


def test_samples_of_one_prompt_leave_it_where_it_is():
    pool, tails = Pool(2000), [[], [], []]
    for page in range(500, 800):
        tails[page % 3].append(page)
        assert max(pool.runs(*([*range(500), *tail] for tail in tails))) <= 2
    assert (pool.placement.places[:500] == np.arange(500)).all() and pool.moved < 3 * 300
