from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st

from leadout.cli.flags.yaml_file import read_mapping

CONFIG = """\
model: org/model
revision: 07614121
port: 8001
served_model_name: [12.10, default]
trust-remote-code: true
enable-prefix-caching: no
max-model-len:
allowed-origins: ["https://example.org"]
compilation-config: {mode: 0}
speculative-config:
  model: org/drafter
  revision: 01234567
  num_speculative_tokens: 7
  adaptive: False
override-generation-config: '{"top_k": 20}'
override-generation-config.top_p: .95
default-chat-template-kwargs: {enable_thinking: on, answer: "no"}
"""


def write(text, encoding="utf-8"):
    Path("serve.yaml").write_bytes(text.encode(encoding))
    return "--config", "serve.yaml"


def test_keys_are_flags_and_values_keep_their_spelling(dry_run):
    launch = dry_run(*write(CONFIG))
    engine, server = launch["engine"], launch["server"]
    speculative = {"revision": "01234567", "num_speculative_tokens": 7, "adaptive": False}
    assert (engine["model"], engine["revision"]) == ("org/model", "07614121")
    assert (engine["enable_prefix_caching"], engine["max_model_len"]) == (False, None)
    assert speculative.items() <= engine["speculative"].items()
    assert (server["port"], server["served_model_names"]) == (8001, ["12.10", "default"])
    assert server["allowed_origins"] == ["https://example.org"]
    assert server["override_generation_config"] == {"top_k": 20, "top_p": 0.95}
    assert server["default_chat_template_kwargs"] == {"enable_thinking": True, "answer": "no"}
    assert launch["no_effect"] == ["--trust-remote-code", "--compilation-config"]


def test_the_command_line_wins_wherever_it_stands(dry_run):
    launch = dry_run(
        "other", "--port", 1, "-sc", '{"method": "none"}', *write(CONFIG), "--top-k", 5
    )
    assert (launch["engine"]["model"], launch["server"]["port"]) == ("other", 1)
    assert launch["engine"]["speculative"]["model"] is None
    assert launch["server"]["override_generation_config"] == {"top_k": 5, "top_p": 0.95}


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_the_same(dry_run, encoding):
    assert dry_run(*write(CONFIG.replace("\n", "\r\n"), encoding)) == dry_run(*write(CONFIG))


def test_anchors_and_merges(dry_run):
    text = "override-generation-config:\n  <<: [{top_k: &k 5, top_p: 0.5}]\n  top_p: 1\nnp: *k"
    launch = dry_run("m", *write(text))
    assert launch["server"]["override_generation_config"] == {"top_k": 5, "top_p": 1}
    assert launch["engine"]["max_num_seqs"] == 5


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(
    f"a{i + 1}: &a{i + 1} [*a{i}, *a{i}, *a{i}, *a{i}]\n" for i in range(20)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "expected lines of the form `key: value`"),
        ("- port", "expected lines"),
        ("prot: 1", "serve.yaml: unknown flag --prot; did you mean --port?"),
        ("port: [1, 2]", "port takes one value"),
        ("api-key: []", "api-key takes one or more plain values"),
        ("api-key:", "api-key takes one or more plain values"),
        ("enable-prefix-caching: maybe", "must be true or false"),
        ("port: 1\n\thost: a", "serve.yaml, line 2: not valid YAML: indent with spaces"),
        ("config: serve.yaml", "cannot name another --config"),
        ("recipe_version: 1", "pass it with --recipe"),
        ("model: !!python/object/apply:os.getcwd []", "has the tag"),
        ("sc: &a {a: *a}", "nested over 32"),
        pytest.param("sc: " + "[" * 5000, "nested over 32", id="deep"),
        pytest.param(ALIAS_BOMB, "over 10000 values", id="aliases"),
        pytest.param("#" * 300_000, "over 256 KiB", id="large"),
    ],
)
def test_refusals_name_the_cause(refusal, text, message):
    assert message in refusal("m", *write(text))


def test_a_syntax_error_does_not_print_the_key_on_its_line(refusal):
    assert "hunter2" not in refusal("m", *write('api-key: "hunter2'))


def test_another_encoding_is_refused_with_its_line(refusal):
    assert "line 2 is not UTF-8" in refusal("m", *write("port: 1\nalias: café", "cp1252"))


NO_BREAK = "\N{NO-BREAK SPACE}"
PIECES = st.sampled_from(["a", "b:", " ", NO_BREAK, "\n", "```", "```sh\n", "\n```\n", "#", "'"])


@given(st.lists(PIECES, max_size=8).map("".join), st.sampled_from("'\""), st.booleans())
def test_a_quoted_value_is_what_pyyaml_reads(tmp_path_factory, value, quote, is_pasted):
    line = f"{quote}{value.replace(quote, '')}{quote}"
    sound = f"first: 1\nsecond: {line}\n"
    pasted = f"```yaml{NO_BREAK}\nfirst:{NO_BREAK}1\nsecond: {line}{NO_BREAK}\n```\n"
    path = tmp_path_factory.getbasetemp() / "quoted.yaml"
    path.write_text(pasted if is_pasted else sound)
    assert read_mapping(str(path)) == yaml.load(sound, yaml.BaseLoader)


@pytest.mark.parametrize(
    "text", ["a: b_c", "a: b:_c", "a: |\n  b_c\n  ```\n  _d\n", '{"a":"b:_c"}', "a: b # c_d"]
)
def test_sound_yaml_keeps_its_other_no_break_spaces_too(text):
    text = text.replace("_", NO_BREAK)
    assert read_mapping(write(text)[1]) == yaml.load(text, yaml.BaseLoader)


def test_a_pointer_in_place_of_a_given_file_is_named(refusal):
    Path("file").write_text("version https://git-lfs.github.com/spec/v1\nsize 12\n")
    for flag in ("--config", "--recipe", "--api-key-file", "--chat-template"):
        assert "file: it is a Git LFS pointer" in refusal("m", flag, "file")
