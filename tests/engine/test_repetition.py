"""The loop detector, on text alone."""

import itertools
import random
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.engine.repetition import Detector
from support import loop_texts

OPENING = "The cache reads under its lock, but stores the new value after leaving it.\n"
DOUBTS = [
    "The write happens outside the lock.",
    "So two threads could both miss.",
    "Then both would compute the value.",
    "Is that really a problem here?",
    "The dictionary itself stays consistent.",
]


def verdict(text, piece=4):
    """The kind of loop, and how much had been read by then."""
    detector = Detector()
    for at in range(0, len(text), piece):
        if loop := detector.feed(text[at : at + piece]):
            return loop, at + piece
    return None, len(text)


@pytest.fixture(scope="module")
def traces():
    folder = Path(__file__).parents[3] / "shared" / "data" / "traces"
    if not folder.is_dir():
        pytest.skip("real traces are not part of this repository")
    return {path.stem: path.read_text() for path in folder.glob("*.txt")}


def test_the_real_loop_is_flagged_soon_after_it_starts(traces):
    text = traces["loop_laguna_humaneval64"]
    start = text.index('"ayyay"')  # from here on the test strings only grow
    loop, at = verdict(text)
    assert loop == "repetition"
    assert start < at < start + 2000  # its tokens are over two characters long


def test_real_second_guessing_is_flagged_only_after_its_answer(traces):
    text = traces["ruminating_laguna_humaneval132"]
    loop, at = verdict(text)
    assert loop == "rumination"
    assert at > text.index("Here's the final solution")


def test_no_real_healthy_trace_is_flagged(traces):
    healthy = [text for name, text in traces.items() if name.startswith("healthy")]
    assert [verdict(text)[0] for text in healthy] == [None] * 5


@pytest.mark.parametrize(
    ("kind", "text"), list(loop_texts.generated(0)), ids=lambda text: text[:20]
)
def test_text_that_rightly_repeats_is_not_flagged(kind, text):
    assert verdict(text, piece=100)[0] is None


@pytest.mark.parametrize("zero", ["0", "0, ", "0.000, ", "    0,\n", "null, "])
def test_a_table_and_200_zeros_are_not_flagged(zero):
    table = "".join(f"| {row} |" + " - |" * 11 + "\n" for row in range(30))
    assert verdict(table + zero * 200 + "\nThat is all. " + OPENING * 2)[0] is None


@pytest.mark.parametrize(
    ("period", "within"),
    [
        ("Wait, let me check that again. ", 1200),
        (" ".join(f"word{n} follows" for n in range(300)), 3 * 4700 + 200),
        ("!", 3200),
        ("\n", 3200),
        (" the", 3200),
    ],
    ids=["sentence", "page", "mark", "line break", "word"],
)
def test_exact_cycles(period, within):
    loop, at = verdict(OPENING + period * (20_000 // len(period)))
    assert loop == "cycle"
    assert at <= len(OPENING) + within


@pytest.mark.parametrize(
    "lines",
    [
        random.Random(0).choices(DOUBTS, k=200),
        [f"{n}. The lock protects the read." for n in range(200)],
        [f"Step {n}: look at the lock once more." for n in range(200)],
        [f'assert count("{"ab" * n}") == 2' for n in range(200)],
        [f"It is {'very ' * n}hard to say." for n in range(200)],
        [f"{n}. \u7b49\u7b49\uff0c\u8ba9\u6211\u518d\u60f3\u60f3\u3002" for n in range(300)],
    ],
    ids=["shuffled", "numbered", "steps", "growing string", "growing phrase", "Chinese"],
)
@pytest.mark.parametrize("separator", ["\n", "\\n"])
def test_templated_repetition(lines, separator):
    loop, at = verdict(OPENING + separator.join(lines))
    assert loop == "repetition"
    assert at <= 3400


@pytest.mark.parametrize(("every", "expected"), [(60, "repetition"), (15, None)])
def test_a_rare_new_sentence_does_not_hide_a_loop(every, expected):
    rng = random.Random(0)
    lines = [rng.choice(DOUBTS) + " Yes." for _ in range(600)]
    lines[::every] = [f"There are {n} threads here." for n in range(600 // every)]
    assert verdict(" ".join(lines))[0] == expected


def paraphrases(restarts):
    """One argument in ever different sentences."""
    subjects = ["the write", "that store", "this assignment", "the update", "setting the key"]
    claims = ["is outside", "comes after", "is not under", "escapes", "happens without"]
    guards = ["the lock", "the mutex", "our critical section", "the with block"]
    results = ["two threads may race", "a value can be lost", "both callers compute it"]
    sentences = list(itertools.product(restarts, subjects, claims, guards, results))
    chosen = random.Random(0).sample(sentences, 200)
    return " ".join("{} {} {} {}, so {}.".format(*words) for words in chosen)


def test_rumination_needs_restarts():
    loop, at = verdict(paraphrases(["Wait,", "Actually,", "But hold on,", "Hmm,", "Also,"]))
    assert (loop, at) == ("rumination", 6000)
    assert verdict(paraphrases(["Also,", "Here", "In short,"]))[0] is None


@settings(max_examples=40)
@given(st.text("ab1 .\n\u7b49", min_size=1, max_size=300), st.integers(1, 700))
def test_any_endless_cycle_is_flagged_at_one_place_however_it_is_cut(period, piece):
    text = period * (4400 // len(period) + 1)
    (loop, at), (other, other_at) = verdict(text, 1), verdict(text, piece)
    assert loop is not None
    assert (other, other_at) == (loop, -(-at // piece) * piece)


def test_what_is_kept_does_not_grow_with_the_text():
    detector, rng = Detector(), random.Random(0)

    def kept_after(lines):
        for _ in range(lines):
            assert detector.feed(" ".join(str(rng.random()) for _ in range(5)) + "\n") is None
        return sum(len(value) for value in vars(detector).values() if not isinstance(value, int))

    assert kept_after(1200) * 1.1 > kept_after(2400)
