import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.cli.commands import serve
from leadout.cli.flags import shell, sources
from leadout.cli.flags.settings import resolve
from leadout.errors import OptionError

PUBLISHED = Path(__file__).parents[4] / "shared" / "data" / "recipes"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="no published recipes here")
quick = settings(max_examples=300)

RECIPE = """\
recipe_version: "1"
name: Example
container: some-image
mods: []
defaults:
  port: 8001
  tensor_parallel: 2
  revision: 07614121
  depth: 7
  max_num_seqs: 4
env:
  LD_PRELOAD: /tmp/never.so
command: |
  vllm serve org/model --revision {revision} \\
    --port {port} -tp {tensor_parallel} \\
    # --enforce-eager \\
    --speculative-config '{{"model": "org/drafter", "num_speculative_tokens": {depth}}}' \\
"""


def write(text, encoding="utf-8"):
    Path("model-2.1.yaml").write_bytes(text.encode(encoding))
    return "--recipe", "model-2.1.yaml"


def with_command(command, fields=""):
    return write(f"recipe_version: 1\n{fields}\ncommand: |\n  {command}\n")


def test_a_recipe_resolves_for_one_machine(dry_run):
    launch = dry_run(*write(RECIPE))
    assert (launch["engine"]["model"], launch["engine"]["revision"]) == ("org/model", "07614121")
    assert launch["engine"]["speculative"]["num_speculative_tokens"] == 7
    assert launch["server"]["port"] == 8001
    assert launch["no_effect"] == [
        "the recipe's container",
        "defaults.max_num_seqs",
        "env.LD_PRELOAD",
    ]
    assert launch["notes"] == ["The recipe's tensor_parallel of 2 is taken as 1, for one machine."]


def test_a_cluster_keeps_the_recipes_tensor_parallel(dry_run, refusal):
    cluster = "--nnodes", 2, "--node-rank", 1, "--master-addr", "127.0.0.2"
    launch = dry_run(*write(RECIPE + "cluster_only: true\n"), *cluster)
    assert (launch["engine"]["tensor_parallel_size"], launch["notes"]) == (2, [])
    assert "solo_only" in refusal(*write(RECIPE + "solo_only: true\n"), *cluster)
    assert "min_nodes 4" in refusal(*write(RECIPE + "min_nodes: 4\n"), *cluster)


def test_overrides_apply_with_or_without_a_placeholder(dry_run):
    recipe = write(RECIPE.replace("  port: 8001\n", ""))
    launch = dry_run(*recipe, "--port", 9, "--gpu-mem", 0.5, "--", "--spec-draft-n-max", 3)
    speculative = launch["engine"]["speculative"]
    assert (launch["server"]["port"], launch["engine"]["gpu_memory_utilization"]) == (9, 0.5)
    assert (speculative["model"], speculative["num_speculative_tokens"]) == ("org/drafter", 3)
    assert dry_run(*recipe, "--port", 9, "--tp", 2)["engine"]["tensor_parallel_size"] == 2


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_crlf_and_a_byte_order_mark_read_the_same(dry_run, encoding):
    assert dry_run(*write(RECIPE.replace("\n", "\r\n"), encoding)) == dry_run(*write(RECIPE))


def test_a_recipe_copied_from_a_web_page_reads_the_same(dry_run):
    pasted = f"```yaml\n{RECIPE}```\n".replace(" ", "\N{NO-BREAK SPACE}")
    assert dry_run(*write(pasted)) == dry_run(*write(RECIPE))


def test_a_recipe_is_found_by_its_dotted_name(dry_run, refusal):
    Path("recipes").mkdir()
    Path("recipes/model-2.1.yml").write_text(RECIPE)
    assert dry_run("--recipe", "model-2.1")["server"]["port"] == 8001
    assert "no recipe model-2" in refusal("--recipe", "model-2")


def test_version_2_has_single_braces_and_a_top_level_model(dry_run):
    text = """
        recipe_version: "2"
        model: org/model
        defaults: {effort: high}
        command: vllm serve {model} --chat-template-kwargs '{"a":{"effort":"{effort}"}}'
    """
    launch = dry_run(*write(text))
    assert launch["engine"]["model"] == "org/model"
    assert launch["server"]["default_chat_template_kwargs"] == {"a": {"effort": "high"}}


@pytest.mark.parametrize(
    ("command", "fields", "key"),
    [
        ("vllm serve m", "", "exported"),
        ("vllm serve m", "env: {VLLM_API_KEY: 0123}", "0123"),
        ("VLLM_API_KEY=inline exec /opt/bin/vllm serve m", "env: {VLLM_API_KEY: a}", "inline"),
        ("vllm serve m --api-key flag", "env: {VLLM_API_KEY: a}", "flag"),
    ],
)
def test_the_api_key(command, fields, key):
    arguments = sources.gather(serve.parser(), with_command(command, fields))
    assert resolve(arguments, {"VLLM_API_KEY": "exported"}).server.api_keys == (key,)


@pytest.mark.parametrize(
    ("command", "fields", "message"),
    [
        ("vllm serve m | tee made", "", "has a pipe"),
        ("vllm serve m; touch made", "", "has a list"),
        ("vllm serve m && touch made", "", "has a list"),
        ("vllm serve m > made", "", "has a redirection"),
        ("vllm serve $(touch made)", "", "has a substitution"),
        ('vllm serve "`touch made`"', "", "has a substitution"),
        ("vllm serve m --api-key $KEY", "", "has a substitution"),
        ("vllm serve {m}", "defaults: {m: $(touch made)}", "has a substitution"),
        ("vllm serve m", "env: {VLLM_API_KEY: $KEY}", "must be the key itself"),
        ("vllm serve m\n  --port 1", "", "line 2 of the command starts a second command"),
        ("vllm serve 'm", "", "never closed"),
        ("touch made", "", "but it runs 'touch'"),
        ("vllm serve {model}", "model: m", "uses {model}, which has no value"),
        ("vllm serve {m.__class__}", "defaults: {m: m}", "has a lone brace"),
        ("vllm serve m -sc '{\"a\": 1}'", "", "has a lone brace"),
        ("vllm serve m", "defaults: [1]", "`defaults` must be a mapping"),
        ("vllm serve m", "cluster_only: true", "cluster_only"),
        ("vllm serve m", "min_nodes: 2", "min_nodes 2"),
        ("vllm serve m --recipe other", "", "cannot name another --recipe"),
        pytest.param("{m}" * 999, f"defaults: {{m: {'m' * 999}}}", "over 256 KiB", id="large"),
    ],
)
def test_refusals_name_the_cause(refusal, command, fields, message):
    assert message in refusal(*with_command(command, fields))
    assert not Path("made").exists()


@quick
@given(st.lists(st.text()), st.sampled_from([" ", "\t ", " \\\n  ", " \\ \n\n  # note\n"]))
def test_quoted_words_come_back_unchanged(words, gap):
    assert shell.split(gap.join(map(shlex.quote, words))) == words


@quick
@given(st.text("ab '\"\\=|;", max_size=12))
def test_what_is_accepted_splits_as_in_a_posix_shell(command):
    try:
        words = shell.split(command + "a")
    except OptionError as error:
        assert "line 1 of the command" in str(error)
    else:
        assert words == shlex.split(command + "a")


@needs_published
@pytest.mark.parametrize(
    ("name", "depth"),
    [
        ("laguna-s-2.1-nvfp4", 7),
        ("laguna-s-2.1-nvfp4-dflash", 15),
        ("laguna-s-2.1-nvfp4-dflash-v026", 7),
        ("sparkrun-v2_laguna-s-2.1-nvfp4", 7),
    ],
)
def test_published_laguna_recipes_resolve(dry_run, name, depth):
    launch = dry_run("--recipe", PUBLISHED / name)
    speculative = launch["engine"]["speculative"]
    assert launch["engine"]["model"] == "poolside/Laguna-S-2.1-NVFP4"
    assert launch["engine"]["max_model_len"] == 262_144
    assert speculative["model"] == "poolside/Laguna-S-2.1-DFlash-NVFP4"
    assert speculative["num_speculative_tokens"] == depth
    assert launch["server"]["override_generation_config"]["temperature"] == 0.7


@needs_published
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("qwen3.6-35b-a3b-fp8-dflash", ""),
        ("qwen3.5-397b-int4-autoround", "--nnodes 2 --master-addr 127.0.0.1"),
    ],
)
def test_published_qwen_recipes_resolve_with_the_checkpoints_own_template(dry_run, name, flags):
    launch = dry_run("--recipe", PUBLISHED / name, *flags.split())
    assert launch["server"]["tool_call_parser"] == "qwen3_xml"
    assert launch["server"]["chat_template"] is None


@needs_published
@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("4x-spark-cluster_minimax-m2.5", "cluster_only"),
        ("4x-spark-cluster_nemotron-3-ultra-nvfp4", "cluster_only"),
        ("deepseek-v4-flash-0731", "cluster_only"),
        ("qwen3.5-397b-int4-autoround", "cluster_only"),
        ("glm-4.7-flash-awq", "'glm47'"),
        ("nemotron-3.5-lightning", "'dspark'"),
        ("openai-gpt-oss-120b", "'mxfp4'"),
    ],
)
def test_other_published_recipes_are_refused_by_name(refusal, name, cause):
    assert cause in refusal("--recipe", PUBLISHED / name)
