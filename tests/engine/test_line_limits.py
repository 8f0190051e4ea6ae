import random
import re

import pytest

from leadout.engine.line_limits import LineLimits
from leadout.sampling.params import SamplingParams


def kept(pieces, seconds=0.0, **options):
    limits, text = LineLimits(SamplingParams(**options)), ""
    for piece in pieces:
        if (end := limits.end(piece, seconds)) is not None:
            return text + piece[:end], True
        text += piece
    return text, False


def test_a_line_with_too_little_indent_ends_the_reply_however_tokens_cut_it():
    rng = random.Random(0)
    for _ in range(2000):
        text, least = "".join(rng.choices("\n   \tx", k=12)), rng.randint(1, 3)
        cuts = [0, *sorted(rng.sample(range(12), 4)), 12]
        found = re.search(rf"\n[ \t]{{0,{least - 1}}}(?=[^ \t])", text)
        expected = (text[: found.end()], True) if found else (text, False)
        assert kept(map(text.__getitem__, map(slice, cuts, cuts[1:])), n_indent=least) == expected


@pytest.mark.parametrize(("limit", "expected"), [(0, "a\n bc"), (250, "a\n "), (500, "a\n bc")])
def test_the_time_limit_waits_for_a_line_break(limit, expected):
    assert kept(["a", "\n ", "b", "c"], 0.3, t_max_predict_ms=limit)[0] == expected
