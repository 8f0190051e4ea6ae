"""Flags of vLLM and llama-server under names that are not Leadout's own."""

import shlex
from collections import Counter
from pathlib import Path

import pytest

from leadout.cli.commands import fit, serve
from leadout.cli.flags import table
from leadout.cli.flags.foreign import FOREIGN
from leadout.errors import OptionError

IDLE = [flag for flag in FOREIGN if not flag.refusal]
REFUSED = [flag for flag in FOREIGN if flag.refusal]


def test_no_name_is_claimed_twice():
    own = [flag for section in (*table.INFERENCE.values(), table.SERVER) for flag in section]
    names = Counter(
        name.lstrip("-") for flag in (*own, *FOREIGN) for name in flag.spellings.split()
    )
    assert [name for name, count in names.items() if count > 1] == []


@pytest.mark.parametrize("command", [serve, fit])
def test_each_idle_flag_is_listed_and_leaves_the_model_alone(command):
    parser = command.parser()
    for flag in IDLE:
        value = [] if flag.is_switch else ["on"]
        for name in flag.spellings.split():
            words = ["m", name, *value, "x"] if flag.takes == "many" else [name, *value, "m"]
            arguments = parser.parse(words)
            assert (arguments.settings(), arguments.no_effect) == ({"model": "m"}, [name])


def test_each_refused_flag_gives_its_reason_but_not_its_value():
    parser = serve.parser()
    for flag in REFUSED:
        for name in flag.spellings.split():
            words = [name, "secret"]
            if flag.is_switch:
                words = [f"{name}=false" if flag.harmless == ("true",) else name]
            with pytest.raises(OptionError) as raised:
                parser.parse(["m", *words])
            message = str(raised.value)
            assert message.startswith(f"{name} is ") and message.endswith(flag.refusal)
            assert "secret" not in message


def test_each_harmless_value_is_accepted():
    parser = serve.parser()
    for flag in REFUSED:
        for value in flag.harmless:
            words = [f"{flag.name}={value}"] if flag.is_switch else [flag.name, value]
            arguments = parser.parse([*words, "m"])
            assert (arguments.settings(), arguments.no_effect) == ({"model": "m"}, [flag.name])


@pytest.mark.parametrize(
    ("words", "setting", "value"),
    [
        ("--spec-model org/d", "engine.speculative.model", "org/d"),
        ("--spec-tokens 7 -sc {}", "engine.speculative.num_speculative_tokens", 7),
        ("--draft 5", "engine.speculative.num_speculative_tokens", 5),
        ("--spec-method ngram", "engine.speculative.method", "ngram"),
        ("--max-num-scheduled-tokens 2K", "engine.max_num_batched_tokens", 2048),
        ("--max-num-scheduled-tokens 64 -ub 128", "engine.max_num_batched_tokens", 64),
        ("--max-num-scheduled-tokens 256 -ub 128", "engine.max_num_batched_tokens", 128),
        ("--max-num-active-seqs 2 --max-num-seqs 8", "engine.max_num_seqs", 2),
        ("--kv-unified-per-slot 4096 -c 0", "engine.max_model_len", 4096),
        ("--gpu-memory-utilization-gb 108", "engine.gpu_memory_utilization_gb", 108),
        ("--spec-type draft-mtp,ngram-mod", "engine.speculative.method", "mtp"),
        ("--spec-method qwen3_next_mtp", "engine.speculative.method", "mtp"),
        ("--device-memory-utilization 0.5", "engine.gpu_memory_utilization", 0.5),
        ("--no-cache-prompt", "engine.enable_prefix_caching", False),
        ("", "server.force_include_usage", False),
        ("--enable-force-include-usage", "server.force_include_usage", True),
        ("--alias a,b c", "server.served_model_names", ["a", "b", "c"]),
        ("--cors-origins http://a,http://b", "server.allowed_origins", ["http://a", "http://b"]),
        ("--cors-origins localhost,http://a/", "server.allowed_origins", ["localhost", "http://a"]),
        (
            "--cors-origins HTTPS://A:443/x,http://a:8080",
            "server.allowed_origins",
            ["https://a", "http://a:8080"],
        ),
        ('--allowed-origins ["http://a:1/"]', "server.allowed_origins", ["http://a:1"]),
        ("--root-path team/llm/", "server.root_path", "/team/llm"),
        ("--api-prefix /", "server.root_path", ""),
        ("--reasoning-effort low", "server.default_chat_template_kwargs.reasoning_effort", "low"),
        ("--reasoning-effort default", "server.default_chat_template_kwargs", {}),
        ("-s 7 --top-k 2", "server.override_generation_config", {"seed": 7, "top_k": 2}),
        ("--seed -1", "server.override_generation_config", {}),
        ("--reasoning-config.reasoning_parser qwen3", "server.reasoning_parser", "qwen3"),
        ("--structured-outputs-config.reasoning_parser none", "server.reasoning_parser", "none"),
        (
            "--reasoning-config.reasoning_end_str Enough.</think>",
            "server.reasoning_budget_message",
            "Enough.",
        ),
    ],
)
def test_what_is_honoured(dry_run, words, setting, value):
    found = launch = dry_run("m", *words.split())
    for key in setting.split("."):
        found = found[key]
    assert (found, launch["no_effect"]) == (value, [])


def test_a_seed_is_announced(dry_run):
    assert "equal requests get equal replies" in dry_run("m", "--seed", 0)["notes"][0]


@pytest.mark.parametrize(
    "words",
    [
        "--code-revision abc",
        "--tokenizer-revision abc --revision abc",
        "--tokenizer-revision main",
        "--tokenizer m",
        "--hf-config-path m",
        "--load-mode mmap+mlock",
        "-sm layer",
        "--spec-draft-ngl all",
        "--log-colors",
        "-O 3",
        "--typical 1.00",
        "--top-n-sigma -1",
        "--device CUDA0",
        "--no-enable-lora",
        "--no-context-shift",
        "--no-mmproj",
        "--allowed-methods '[ \"*\" ]'",
        "--headless --nnodes 2 -tp 2 --node-rank 1",
        "--reasoning-config.reasoning_start_str <think>",
        "--structured-outputs-config.backend xgrammar",
    ],
)
def test_what_has_no_effect(dry_run, words):
    first, *others = shlex.split(words)
    launch = dry_run(first, *others, "m")
    assert (launch["engine"]["model"], launch["no_effect"]) == ("m", [first])


def test_a_drafters_cache_type_has_no_effect(dry_run, caplog):
    launch = dry_run("m", "-sc", '{"model": "d", "kv_cache_dtype": "fp8"}')
    assert launch["engine"]["kv_cache_dtype"] == "auto"
    assert "no effect: kv_cache_dtype" in caplog.text


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--spec-method eagle3", "use dflash, mtp, ngram or none"),
        ("-sc.rejection_sample_method synthetic", "only drafts that the model agrees with"),
        ("--tokenizer-revision abc", "--tokenizer-revision must equal --revision"),
        ("--tokenizer-revision main --revision abc", "must equal --revision"),
        ("--tokenizer other", "--tokenizer must equal --model"),
        ("--max-num-scheduled-tokens 0", "at least 1"),
        ("--headless", "--node-rank above 0"),
        ("-n 2 -tp 2 --master-addr node0", "--master-addr needs --nnodes"),
        ("-r 1", "write --node-rank"),
        ("--cors-origins chat.example", "must list URLs"),
        ("--root-path http://proxy/llm", "must be a path"),
        ("--root-path /a/../b", "must be a path"),
        ("--spm-infill", "prefix always comes before"),
        ("--mirostat 2", "--mirostat is supported only as 0: "),
        ("--load-format dummy", "real weights"),
        ("--hf-overrides.a {}", "come from the checkpoint"),
        ("--no-jinja", "--no-jinja is not supported"),
        ("--offline", "HF_HUB_OFFLINE=1"),
        ("--fim-qwen-1.5b-default", "-hf REPOSITORY:QUANT"),
        ("--reasoning-config.reasoning_end_str </thought>", "between <think> and </think>"),
        ("--structured-outputs-config.enable_in_reasoning true", "once the reasoning has closed"),
    ],
)
def test_what_is_refused(refusal, words, message):
    assert message in refusal("m", *words.split())


def test_a_file_may_state_what_is_so_anyway(dry_run, refusal):
    path = Path("flags.yaml")
    path.write_text("model: m\nenable-lora: false\nallowed-headers: ['*']\nhf-overrides: {}\n")
    listed = dry_run("--config", path)["no_effect"]
    assert listed == ["--enable-lora", "--allowed-headers", "--hf-overrides"]
    path.write_text("model: m\nenable-lora: true\n")
    assert "merge the adapter" in refusal("--config", path)


@pytest.mark.parametrize(
    ("words", "dtype", "reason"),
    [
        ("-ctk q4_0", "int8", "the nearest to q4_0"),
        ("-ctk q8_0 -ctv iq4_nl", "int8", "the nearest to iq4_nl"),
        ("-ctk f16 -ctv q5_1", "bfloat16", "the more precise of the two"),
    ],
)
def test_a_cache_type_that_is_missing_gives_the_nearest_and_says_so(dry_run, words, dtype, reason):
    launch = dry_run("m", *words.split())
    assert launch["engine"]["kv_cache_dtype"] == dtype
    assert f"{dtype}, {reason}" in launch["notes"][0]
