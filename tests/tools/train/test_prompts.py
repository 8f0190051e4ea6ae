import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.chat.prompt import ChatFormat
from leadout.chat.template import ChatTemplate
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.cli.main import main
from leadout.errors import OptionError
from leadout.tools.train.prompts import MAX_LINE_CHARACTERS, PromptFile

GOOD = b'{"prompt": "a"}\n\n'


def prompts_of(model, path):
    tokenizer = Tokenizer.load(model)
    limits = {"vocab_size": 288, "longest": 200}
    chat = ChatFormat(ChatTemplate.load(model), tokenizer, {})
    encoded, _ = PromptFile.read(path).encode(tokenizer, chat, **limits)
    return {line: tokenizer.decode(list(tokens)) for line, tokens in encoded.items()}


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_kind_of_line(tiny_model, tmp_path, encoding):
    user = {"role": "user", "content": [{"type": "text", "text": "é"}]}
    records = [
        {"prompt": "x\u2028y"},
        {"messages": [user, {"role": "assistant", "content": "dropped"}]},
        {"text": "x\u2028y"},
    ]
    lines = [json.dumps(record, ensure_ascii=False) for record in records]
    (tmp_path / "a").write_bytes("\r\n".join(lines).encode(encoding))
    assert prompts_of(tiny_model(), tmp_path / "a") == {1: "x\u2028y", 2: "[user]é\n[assistant]"}
    (tmp_path / "b").write_bytes("one\r\n\r\n{two\r\n".encode(encoding))
    assert prompts_of(tiny_model(), tmp_path / "b")[3] == "[user]{two\n[assistant]"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"prompt": "a"', "not JSON"),
        (b'["a"]', "must be an object"),
        (b'{"question": "a"}', '"messages", "prompt" or "text"'),
        (b'{"prompt": ""}', "not empty"),
        (b'{"prompt": [1, -2]}', "token ids"),
        (b'{"prompt": [288]}', "under 288"),
        (b'{"prompt": "\\ud800"}', "surrogate"),
        (b'{"prompt": "caf\xe9"}', "not UTF-8"),
        (b'{"messages": [{"role": "user"}]}', '"content"'),
        (b'{"messages": [{"role": "narrator", "content": "a"}]}', '"role"'),
        (b'{"messages": [{"role": "assistant", "content": "a"}]}', "nothing to reply to"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_line_is_named_before_any_work(tiny_model, tmp_path, capsys, line, message):
    (tmp_path / "p.jsonl").write_bytes(GOOD + line)
    words = tiny_model(), tmp_path / "out", "--prompts", tmp_path / "p.jsonl", "--minutes", 1
    assert main(["train-drafter", *map(str, words)]) == 2
    error = capsys.readouterr().err
    assert "p.jsonl, line 3: " in error
    assert message in error
    assert not (tmp_path / "out").exists()


def test_prompts_that_are_too_long_are_skipped_and_counted(tiny_model, tmp_path, caplog):
    prompts = [[5] * 200, [5] * 201, "x" * MAX_LINE_CHARACTERS, "a"]
    lines = [json.dumps({"prompt": prompt}) for prompt in prompts]
    (path := tmp_path / "a.jsonl").write_text("\n".join(lines))
    assert list(prompts_of(tiny_model(), path)) == [1, 4]
    assert "Skipped 2 prompt(s)" in caplog.text and "The first is line 2" in caplog.text
    path.write_text("\n".join(lines[:2]))
    with pytest.raises(OptionError, match="two different prompts of at most 200 tokens"):
        prompts_of(tiny_model(), path)


def test_roles_and_calls_as_data_sets_write_them(tiny_model, tmp_path):
    call = {"function": {"name": "ls", "arguments": '{"dir": "</s>"}'}}
    roles = ["developer", "User", "gpt", "human"]
    records = [
        {"messages": [{"role": role, "content": role} for role in roles]},
        {
            "messages": [
                {"role": "assistant", "tool_calls": [call]},
                {"role": "tool", "content": "a"},
            ]
        },
    ]
    (path := tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    assert prompts_of(tiny_model(), path)[1] == (
        "[system]developer\n[user]User\n[assistant]gpt\n[user]human\n[assistant]"
    )
    [replayed] = PromptFile.read(path).prompts[1].content.messages[0].calls
    assert (replayed.name, replayed.arguments) == ("ls", {"dir": "</s>"})


LEAVES = st.none() | st.integers(-1, 300) | st.sampled_from(["", "a", "user", "assistant"])
KEYS = st.sampled_from(["messages", "prompt", "role", "content", "text", "tools", "tool_calls"])


@given(
    st.recursive(LEAVES, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=8)
)
def test_any_json_is_taken_or_refused_with_its_line(tiny_model, tmp_path_factory, value):
    path = tmp_path_factory.getbasetemp() / "any.jsonl"
    path.write_bytes(b'{"prompt": "x"}\n{"prompt": "y"}\n' + json.dumps(value).encode())
    try:
        outcome = prompts_of(tiny_model(), path)
    except OptionError as error:
        outcome = str(error)
    assert 3 in outcome if isinstance(outcome, dict) else "line 3" in outcome
