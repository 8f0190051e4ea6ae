"""N-gram drafting: its index, its drafts, and what it keeps between requests."""

import gc
import random
import tracemalloc
from contextlib import closing
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.speculation.drafters import ngram_index, ngram_memory
from leadout.speculation.drafters.ngram import CopyDrafter
from leadout.speculation.drafters.ngram_index import GAP, TWINS, WINDOW, Ending, GramIndex
from leadout.speculation.drafters.ngram_memory import TextMemory
from support import engines, tiny
from support.engines import Text


def noise(length, seed=0, tokens=50_000):
    return random.Random(seed).choices(range(tokens), k=length)


def converse(drafter, text, reply, depth=7):
    """The drafts made while `reply` is committed, a few tokens at a time."""
    drafts = []
    for start in range(0, len(reply), 3):
        drafts += drafter.propose([text], depth)
        text.tokens += reply[start : start + 3]
    drafter.finish(text)
    return drafts


def brute_force(tokens):
    padded = [GAP] * WINDOW + tokens

    def length(end):
        return next((n for n in range(WINDOW) if padded[end - 1 - n] != padded[-1 - n]), WINDOW)

    lengths = {end: length(end) for end in range(WINDOW, len(padded))}
    return {
        end: lengths[end]
        for size, count in TWINS.items()
        for end in [end for end in lengths if lengths[end] >= size][-count:]
    }


@pytest.mark.parametrize("seed", range(12))
def test_the_index_finds_what_a_brute_force_search_does(seed, monkeypatch):
    monkeypatch.setattr(ngram_index, "_MOST_STRANGERS", 10**6)
    monkeypatch.setattr(ngram_index, "_MOST_AT_ONCE", 50)
    monkeypatch.setattr(ngram_index, "_MOST_BUCKET_BITS", (3, 17)[seed % 2])
    chance, tokens, marks, index = random.Random(seed), [], b"", GramIndex(4000)
    for _ in range(30):
        start, stop = sorted(chance.randint(0, len(tokens)) for _ in range(2))
        match chance.randrange(5):
            case 0:
                index.truncate(stop)
                tokens, marks = tokens[:stop], marks[:stop]
            case 1:
                start *= chance.randrange(2)
                index = index.copy(chance.choice([4000, 5000]), start, stop)
                tokens, marks = tokens[start:stop], marks[start:stop]
        new = tokens[start:stop][:60] + chance.choices([0, 1, 70_000], k=chance.choice([1, 3, 70]))
        index.extend(new, added := chance.randbytes(len(new)))
        tokens, marks = tokens + new, marks + added
        found = index.matches(Ending(index.tokens, index.end))
        assert {end: length for end, (length, _) in found.items()} == brute_force(tokens)
        assert index.tokens[WINDOW : index.end + 1].tolist() == [*tokens, GAP]
        assert index.marks[WINDOW : index.end] == marks


def test_any_place_in_a_very_long_prompt_is_found():
    tokens, index = noise(240_000), GramIndex(240_000)
    index.extend(tokens, bytes(len(tokens)))
    for end in range(WINDOW, len(tokens), 997):
        assert index.matches(Ending(tokens, end))[WINDOW + end][0] == WINDOW


def test_a_copy_repeats_a_renaming_until_the_old_name_is_kept():
    original = [*range(10, 22), 1, *range(22, 26), 1, *range(26, 30), 1, 30, 1]
    drafter, text = CopyDrafter(), Text([*original, 99, *original[:12]])
    assert drafter.propose([text], 2)[0].tokens == [1, 22]
    text.tokens += [2, 22]
    assert drafter.propose([text], 5)[0].tokens == [23, 24, 25, 2, 26]
    text.tokens += [23, 24, 25, 2, *range(26, 30), 1]
    assert drafter.propose([text], 2)[0].tokens == [30, 1]


def test_a_copy_of_records_trusts_their_keys_more_than_their_values():
    drafter, text = CopyDrafter(), Text([99])
    for token in [1, 2, 3, 4, 100, 5, 1, 2, 3, 4, 101, 5, 1, 2, 3]:
        text.tokens.append(token)
        [draft] = drafter.propose([text], 2)
    assert draft.tokens == [4, 101]
    key, value = (drafter.priors[evidence] for evidence in draft.evidence)
    assert key > 0.8 > 0.7 > value


def test_a_copy_prefers_the_longer_match_and_wraps_around():
    [draft] = CopyDrafter().propose([Text([1, 2, 3, 4, 50, 9, 3, 4, 60, 1, 2, 3, 4])], 2)
    assert draft.tokens == [50, 9]
    assert CopyDrafter().propose([Text([7, 8, 7, 8])], 5)[0].tokens == [7, 8, 7, 8, 7]


def test_the_commonest_continuation_beats_the_latest():
    prompt = [t for n, then in enumerate([7, 7, 8]) for t in (*noise(9, n), 1, 2, then)]
    assert CopyDrafter().propose([Text([*prompt, 99, 1, 2])], 1)[0].tokens == [7]


def test_a_copy_resumes_where_it_broke_off():
    file = [*range(100, 120), 1, 2, 5, *range(120, 140), *[3, 5, 4] * 4]
    drafter, text = CopyDrafter(), Text([*file, *range(100, 120)])
    drafter.propose([text], 3)
    text.tokens += [60, 61, 62, 5]
    assert drafter.propose([text], 3)[0].tokens == [120, 121, 122]


def test_a_token_whose_drafts_fail_is_trusted_less():
    def evidence(after):
        drafter = CopyDrafter()
        for seed in range(8):
            converse(drafter, Text([after, seed + 10, *noise(5, seed), after]), noise(1, seed + 9))
        return drafter.propose([Text([5, 1, 9, 3, 2, 1, 9, 3, 5, 1])], 1)[0].evidence[0]

    assert evidence(after=1) < evidence(after=4)


def test_likely_text_is_drafted_up_to_the_end_of_its_piece():
    text = Text([0, 1], likely_text=[[1, 2, 3], [4, 5]])
    assert CopyDrafter().propose([text], 7)[0].tokens == [2, 3]
    assert CopyDrafter(vocab_size=3).propose([text], 7)[0].tokens == [2]


@pytest.mark.parametrize("first", [b"", b"a", None])
@pytest.mark.parametrize("second", [b"", b"a", None])
def test_a_reply_serves_only_its_own_scope(first, second):
    drafter, prompt, reply = CopyDrafter(), noise(300), noise(60, 1)
    converse(drafter, Text(prompt, first), reply)
    for asked in (prompt, noise(9, 2) + prompt[-4:]):
        found, alone = (d.propose([Text(asked, second)], 7)[0] for d in (drafter, CopyDrafter()))
        if first == second and first is not None:
            assert found.tokens == reply[:7] != alone.tokens
        else:
            assert found == alone


WORDS = st.lists(st.integers(0, 3), min_size=1, max_size=50)


@given(st.lists(st.tuples(st.sampled_from([b"a", b"b", None]), WORDS, WORDS), max_size=8))
def test_drafts_are_the_same_without_the_other_scopes(turns):
    shared, apart = CopyDrafter(), {b"a": CopyDrafter(), b"b": CopyDrafter()}
    for scope, prompt, reply in turns:
        found, expected = (
            converse(drafter, Text(prompt, scope, [[1, 2]]), reply, depth=63)
            for drafter in (shared, apart.get(scope) or CopyDrafter())
        )
        assert found == expected
        assert all(token < 4 for draft in found for token in draft.tokens)


@pytest.mark.parametrize("kept", [100_020, 100_000, 99_995, 61_234])
@pytest.mark.parametrize("ending", ["finished", "cancelled", "running"])
def test_a_turn_indexes_only_what_is_new(kept, ending, monkeypatch):
    drafter, first = CopyDrafter(), Text(noise(100_000), likely_text=[[1, 2]])
    drafter.propose([first], 7)
    first.tokens += noise(20, 1)
    drafter.propose([first], 7)
    prompt = first.tokens[:kept] + noise(300, 2) + first.tokens[500:520]
    if ending == "finished":
        drafter.finish(first)
    elif ending == "cancelled":
        del first
    added, extend = [], GramIndex.extend
    monkeypatch.setattr(GramIndex, "extend", lambda *a: added.append(len(a[1])) or extend(*a))
    second = Text(prompt, likely_text=[[1, 2]])
    assert drafter.propose([second], 7)[0].tokens == prompt[520:527]
    assert sum(added) == 320
    if ending == "running":
        first.tokens += prompt[700:720]
        assert drafter.propose([first], 7)[0].tokens == prompt[720:727]


def test_memory_stays_within_its_bound(monkeypatch):
    monkeypatch.setattr(ngram_memory, "_MOST_REPLY_TOKENS", 3000)
    size, chance, running, drafted = 2 * 2**20, random.Random(0), [], []
    words = noise(40_000, tokens=256)
    drafter = CopyDrafter(memory=TextMemory(size))
    gc.collect()
    tracemalloc.start()
    for _ in range(150):
        prompt = words[chance.randrange(3) : chance.choice([50, 2000, 9000, 40_000])]
        running.append(Text(prompt, chance.choice([None, b"a", b"a", chance.randbytes(2)])))
        for text in running:
            text.tokens += words[: chance.choice([9, 700])]
        drafted += [bool(draft.tokens) for draft in drafter.propose(running, 3)]
        while len(running) > chance.randrange(6):
            if chance.random() < 0.8:
                drafter.finish(running[0])
            del running[0]
        del text, prompt
        texts = sum(text.tokens.__sizeof__() for text in running)
        assert tracemalloc.get_traced_memory()[0] - texts < size + 2**16
    tracemalloc.stop()
    assert 0.3 < sum(drafted) / len(drafted) < 1


def test_the_oldest_replies_are_forgotten(monkeypatch):
    monkeypatch.setattr(ngram_memory, "_MOST_REPLY_TOKENS", 1000)
    drafter, replies = CopyDrafter(), [noise(200, seed) for seed in range(7)]
    for seed, reply in enumerate(replies):
        converse(drafter, Text([seed]), reply)
    found = [drafter.propose([Text(r[:20])], 7)[0].tokens == r[20:27] for r in replies]
    assert found == [False] * 4 + [True] * 3


def test_an_engine_drafts_an_earlier_reply_only_under_its_salt(tiny_model):
    trace = tuple(random.Random(0).sample(range(20, tiny.VOCAB), 40))
    asked = engines.request([7, 8, 9], trace_decode_token_ids=trace, ignore_eos=True)
    private = replace(asked, reuse_cached_prefix=False)
    order = [private, asked, private, replace(asked, cache_salt=b"other"), asked]
    with closing(engines.start(tiny_model(), {"method": "ngram", "adaptive": False})) as engine:
        rounds = [len(engines.ask(engine, each).updates) for each in order]
    assert rounds == [40, 40, 40, 40, 3]
