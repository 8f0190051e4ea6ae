import pytest

from leadout.chat.conversation import decode_arguments
from leadout.chat.json_text import parse_json


@pytest.mark.parametrize(
    ("escaped", "expected"),
    [
        (r"done \ud83d", "done \ufffd"),
        (r"\uDE42 on", "\ufffd on"),
        (r"\ud83d\ud83d\ude42\ude42", "\ufffd🙂\ufffd"),
        (r"\ude42\ud83d", "\ufffd\ufffd"),
        (r"\ud83d\n", "\ufffd\n"),
        (r"\\ud83d\ude42", "\\ud83d\ufffd"),
        (r"\\\ud83d\\ude42", "\\\ufffd\\ude42"),
    ],
)
def test_half_of_a_surrogate_pair_becomes_the_replacement_character(escaped, expected):
    text = f'{{"{escaped}": "{escaped}"}}'
    assert parse_json(text.encode()) == decode_arguments(text) == {expected: expected}


@pytest.mark.parametrize(
    "text", [b'"\\ud83d', b'"\\ud8zz"', b'"\xff\xfe\\ud83d"', b"NaN", b"[" * 9999]
)
def test_other_faults_are_refused(text):
    with pytest.raises(ValueError):
        parse_json(text)
