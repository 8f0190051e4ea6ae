"""A set-up that had keys under vLLM or llama-server has the same keys here."""

import json
import re
from pathlib import Path

import pytest

from leadout.cli.commands import serve
from leadout.cli.main import main


@pytest.fixture
def keys(monkeypatch):
    """The keys with which `leadout serve` would start."""
    started = []
    monkeypatch.setattr("leadout.server.run.serve", lambda settings, load: started.append(settings))

    def run(*words):
        serve.run(words)
        return started.pop().api_keys

    return run


def recipe(command, **env):
    Path("r.yaml").write_text(json.dumps({"recipe_version": "1", "command": command, "env": env}))
    return "--recipe", "r.yaml"


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ({"LLAMA_API_KEY": "a"}, ("a",)),
        ({"LLAMA_API_KEY": 'a, b,,"c,d"'}, ("a", "b", "c,d")),
        ({"LLAMA_ARG_API_KEY_FILE": "keys.txt"}, ("e", "f,g")),
        ({"VLLM_API_KEY": "a,b"}, ("a,b",)),
        ({"VLLM_API_KEY": "a", "LLAMA_API_KEY": "b"}, ("a", "b")),
    ],
)
def test_variables_give_keys_whether_exported_or_in_a_recipe(
    keys, monkeypatch, variables, expected
):
    Path("keys.txt").write_text("e\nf,g\n")
    assert keys(*recipe("llama-server -m m", **variables)) == expected
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert keys("m") == keys(*recipe("llama-server -m m")) == expected
    assert keys("m", "--api-key", "flag") == ("flag",)
    assert keys(*recipe("LLAMA_API_KEY=inline llama-server -m m")) == ("inline",)


def test_a_llama_server_recipe_lists_its_keys_with_commas(keys):
    assert keys(*recipe("llama-server -m m --api-key a,b --api-key c")) == ("a", "b", "c")


def test_elsewhere_a_comma_is_refused_with_both_remedies(refusal):
    Path("c.yaml").write_text("api-key: hunter2,b")
    for message in (
        refusal("m", "--api-key", "hunter2,b"),
        refusal("m", "--config", "c.yaml"),
        refusal(*recipe("vllm serve m --api-key hunter2,b")),
        refusal(*recipe("llama-server -m m"), "--api-key", "hunter2,b"),
    ):
        assert "--api-key FIRST SECOND" in message and "--api-key-file" in message
        assert "hunter2" not in message


@pytest.mark.parametrize(
    ("name", "value"),
    [("LLAMA_API_KEY", ","), ("LLAMA_API_KEY", " "), ("LLAMA_ARG_API_KEY_FILE", "absent")],
)
def test_a_variable_without_a_key_opens_no_server(refusal, monkeypatch, name, value):
    assert name in refusal(*recipe("llama-server -m m", **{name: value}))
    monkeypatch.setenv(name, value)
    assert name in refusal("m")


def test_a_recipe_cannot_take_a_substitution_for_a_key(refusal):
    assert "must be the key itself" in refusal(*recipe("llama-server -m m", LLAMA_API_KEY="$K"))


def test_a_dry_run_shows_no_key(capsys):
    assert main(["serve", "--dry-run", *recipe("llama-server -m m", LLAMA_API_KEY="hunter2")]) == 0
    assert "hunter2" not in "".join(capsys.readouterr())


@pytest.mark.parametrize(
    "line", ["${VLLM_API_KEY}", '"$KEY"', "sk-$(cat key)", "'`cat key`'", "[hunter2, $KEY]"]
)
def test_a_configuration_file_cannot_either(refusal, line):
    Path("c.yaml").write_text(f"api-key: {line}")
    message = refusal("m", "--config", "c.yaml")
    assert "must be the key itself" in message and "hunter2" not in message


@pytest.mark.parametrize("key", ["$KEY", "${KEY:-x}", "$(KEY)", "%KEY%", "{{ key }}"])
def test_no_source_gives_the_name_of_a_variable_as_a_key(refusal, monkeypatch, key):
    Path("keys.txt").write_text(key)
    monkeypatch.setenv("VLLM_API_KEY", key)
    for words in ((), ("--api-key", key), ("--api-key-file", "keys.txt")):
        assert "only the name of a variable" in refusal("m", *words)


def test_a_key_may_hold_a_dollar(keys):
    Path("keys.txt").write_text("$2b$12$abc")
    assert keys("m", "--api-key", "pa$$", "--api-key-file", "keys.txt") == ("pa$$", "$2b$12$abc")


@pytest.mark.parametrize("blank", ["", "~", "null", '""', "' '", "[]"])
@pytest.mark.parametrize("name", ["api-key", "api-key-file", "api_key_file"])
def test_a_blank_line_of_a_configuration_file_opens_no_server(refusal, name, blank):
    Path("c.yaml").write_text(f"{name}: {blank}")
    assert "api-key" in refusal("m", "--config", "c.yaml").replace("_", "-")


@pytest.mark.parametrize("name", ["VLLM_API_KEY", "LLAMA_API_KEY", "LLAMA_ARG_API_KEY_FILE"])
def test_nor_does_a_blank_variable(refusal, keys, monkeypatch, name):
    for command, env in ((f"{name}= vllm", {}), ("vllm", {name: None}), ("vllm", {name: ""})):
        assert f"{name} is set but blank" in refusal(*recipe(f"{command} serve m", **env))
        assert keys(*recipe(f"{command} serve m", **env), "--api-key", "flag") == ("flag",)
    monkeypatch.setenv(name, "")
    assert f"{name} is set but blank" in refusal("m")
    monkeypatch.setenv("LLAMA_API_KEY" if name == "VLLM_API_KEY" else "VLLM_API_KEY", "other")
    assert keys("m") == ("other",)


def test_the_documented_unit_does_not_start_without_a_key(refusal, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/service.md").read_text()
    # With a dash before the path, systemd would pass over a missing file.
    assert "\nEnvironmentFile=/" in page
    for name, value in re.findall(r"^Environment=(\w+)=(.*)", page, re.MULTILINE):
        monkeypatch.setenv(name, value)
    assert "is set but blank" in refusal("m")


TEAM = '[alice]\nkey = "secret-a"\nadmin = true\n\n["bob.b"]\nkey = "secret-b"\n'


def test_named_keys_join_those_of_flags_and_are_never_shown(dry_run, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "of-the-environment")
    Path("team.toml").write_text(TEAM)
    server = dry_run("a/model", "--named-keys", "team.toml")["server"]
    assert server["api_keys"] == [] and server["named_keys"] == [
        {"name": "alice", "secret": "***", "admin": True},
        {"name": "bob.b", "secret": "***", "admin": False},
    ]
    assert dry_run("a/model", "--named-keys=team.toml", "--api-key=c")["server"]["api_keys"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "holds no key"),
        ("[alice]\nkey = secret-a", "not valid TOML in line 2"),
        ('alice = "secret-a"', "entry 1 of team.toml must be a table"),
        ('[alice]\nkey = "secret-a"\nadmin = "no"', "entry 1"),
        ('[alice]\nkey = "secret-a"\nadmim = true', "entry 1"),
        ('[alice]\nkey = ""', "must not be empty"),
        ('[alice]\nkey = "${KEY}"', "only the name of a variable"),
        ('["secret-a\\n"]\nkey = "a"', "a key's name needs"),
        (TEAM.replace("secret-b", "secret-a"), "its own name and secret, unlike alice and bob.b"),
    ],
)
def test_a_bad_file_of_named_keys_is_refused_without_quoting_one(refusal, text, message):
    Path("team.toml").write_text(text)
    line = refusal("a/model", "--named-keys", "team.toml")
    assert message in line and "secret-" not in line


def test_a_blank_file_name_for_named_keys_does_not_leave_the_server_open(refusal):
    Path("c.yaml").write_text("named-keys:\n")
    assert "named-keys" in refusal("a/model", "--config", "c.yaml")
