from hypothesis import given
from hypothesis import strategies as st

from leadout.checkpoints.tokenizer import Tokenizer
from leadout.engine.detokenizer import Detokenizer, StopStrings
from leadout.sampling.params import SamplingParams
from support import tiny


@given(text=st.text(st.characters(codec="utf-8", exclude_characters="\ufffd"), max_size=30))
def test_pieces_join_to_the_text_and_never_split_a_character(tiny_model, text):
    tokenizer = Tokenizer.load(tiny_model())
    detokenizer = Detokenizer(tokenizer, [5], skip_special=False)
    tokens = tokenizer.encode(text, add_special_tokens=False)
    assert "".join(detokenizer.add(token) for token in tokens) == text


def test_special_tokens_and_invalid_bytes(tiny_model):
    tokenizer = Tokenizer.load(tiny_model())
    lead, tail = tokenizer.encode("é", add_special_tokens=False)
    detokenizer = Detokenizer(tokenizer, [5], skip_special=True)
    assert [detokenizer.add(token) for token in (lead, tiny.MASK, tail)] == ["", "", "é"]
    assert "".join(detokenizer.add(tail) for _ in range(32)) == "\ufffd" * 32


@given(
    pieces=st.lists(st.text("abc", max_size=4), max_size=12),
    stops=st.lists(st.text("abc", min_size=1, max_size=4), max_size=3),
    include=st.booleans(),
)
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(pieces, stops, include):
    whole = expected = "".join(pieces)
    for end in reversed(range(len(whole) + 1)):
        if ending := [len(stop) for stop in stops if whole[:end].endswith(stop)]:
            expected = whole[: end if include else end - max(ending)]
    matcher = StopStrings(SamplingParams(stop=tuple(stops), include_stop_str_in_output=include))
    released = ""
    for piece in pieces:
        text, stop = matcher.add(piece, may_stop=True)
        released += text
        if stop:
            break
    assert released + matcher.held == expected
