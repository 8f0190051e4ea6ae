import shlex
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from leadout.cli.commands import serve
from leadout.cli.flags import table
from leadout.cli.flags.foreign import FOREIGN
from leadout.cli.flags.settings import resolve
from leadout.errors import OptionError

VLLM = """
org/model --enable-auto-tool-choice --tool-call-parser poolside_v1 --reasoning-parser poolside_v1
--max-model-len 262144 --host 0.0.0.0 --port 8001 --gpu-memory-utilization 0.85 --max-num-seqs 4
--speculative-config '{"model": "org/drafter", "num_speculative_tokens": 7}' --trust-remote-code
--override-generation-config '{"temperature": 0.7, "top_p": 0.95}'
--served-model-name laguna default --tensor-parallel-size 1 --max-num-batched-tokens 8192
--default-chat-template-kwargs '{"enable_thinking": true}' --kv-cache-dtype fp8_e4m3
--enable-prefix-caching --attention-backend FLASHINFER --enable-chunked-prefill
--moe-backend marlin --dtype bfloat16 --pipeline-parallel-size 1 --disable-custom-all-reduce
--async-scheduling --api-key secret --enforce-eager --no-async-scheduling
--kv-cache-memory-bytes 36864M --tokenizer-mode auto --load-format instanttensor
--disable-access-log-for-endpoints /health,/metrics --revision 07614121 --prefix-match-unit 16
--limit-mm-per-prompt '{"image": 0}' --distributed-executor-backend ray
--max-cudagraph-capture-size 64 --no-enable-log-requests --safetensors-load-strategy=prefetch
--compilation-config '{"pass_config": {"fuse": true}}' -cc.mode 0 --linear-backend any
"""
LLAMA_SERVER = """
-m org/model -fa on --jinja -c 8192 -ngl 99 -md org/drafter --spec-type draft-dflash,ngram-mod
--spec-draft-n-max 4 --port 8080 -ub 2048 -b 4096 -np 1 --reasoning-format deepseek -fit off
--no-mmap --temp 0.6 --top-p 0.95 --top-k 20 --chat-template-kwargs '{"tone": "dry"}' -ctk q8_0
-ctv q8_0 --host localhost --min-p 0.05 -ngld 99 --spec-draft-p-min 0.5 --cache-reuse 256
--spec-draft-override-tensor '.*=CUDA0' --fit-target 1024 --poll 0 -t 2 --cache-ram -1
--reasoning off --swa-full -n 4096 --reasoning-preserve --chat-template-file chat.jinja
--no-warmup --direct-io --alias laguna --api-key-file keys.txt
"""


def test_a_vllm_command(dry_run):
    launch = dry_run(*shlex.split(VLLM))
    engine = {
        "model": "org/model",
        "revision": "07614121",
        "kv_cache_dtype": "fp8_e4m3",
        "max_model_len": 262144,
        "max_num_seqs": 4,
        "max_num_batched_tokens": 8192,
        "gpu_memory_utilization": 0.85,
        "kv_cache_memory_bytes": 36864 * 2**20,
    }
    server = {
        "served_model_names": ["laguna", "default"],
        "host": "0.0.0.0",
        "port": 8001,
        "api_keys": ["***"],
        "tool_call_parser": "poolside_v1",
        "reasoning_parser": "poolside_v1",
        "override_generation_config": {"temperature": 0.7, "top_p": 0.95},
        "default_chat_template_kwargs": {"enable_thinking": True},
        "log_requests": False,
        "quiet_paths": ["/health", "/metrics"],
    }
    speculative = {"model": "org/drafter", "num_speculative_tokens": 7}
    assert engine.items() <= launch["engine"].items()
    assert server.items() <= launch["server"].items()
    assert speculative.items() <= launch["engine"]["speculative"].items()
    assert {"--attention-backend", "--no-async-scheduling", "-cc"} <= set(launch["no_effect"])


def test_a_llama_server_command(dry_run):
    Path("chat.jinja").write_text("{{ messages }}")
    Path("keys.txt").write_bytes(b"\xef\xbb\xbfone\r\n\r\n# retired\r\ntwo\r\n")
    launch = dry_run(*shlex.split(LLAMA_SERVER))
    engine = {
        "max_model_len": 8192,
        "max_num_batched_tokens": 2048,
        "max_num_seqs": 1,
        "kv_cache_dtype": "int8",
        "threads": 2,
    }
    speculative = {"method": None, "model": "org/drafter", "num_speculative_tokens": 4}
    speculative |= {"min_confidence": 0.5}
    sampling = {"temperature": 0.6, "top_p": 0.95, "top_k": 20, "min_p": 0.05}
    template = {"tone": "dry", "enable_thinking": False, "preserve_thinking": True}
    assert engine.items() <= launch["engine"].items()
    assert speculative.items() <= launch["engine"]["speculative"].items()
    assert launch["server"]["override_generation_config"] == sampling | {"max_new_tokens": 4096}
    assert launch["server"]["default_chat_template_kwargs"] == template
    assert launch["server"]["chat_template"] == "{{ messages }}"
    assert launch["notes"] == ["-ctk and -ctv are taken as --kv-cache-dtype int8."]
    assert resolve(serve.parser().parse(shlex.split(LLAMA_SERVER))).server.api_keys == (
        "one",
        "two",
    )


@pytest.mark.parametrize(
    ("words", "name", "value"),
    [
        ("m --max-model-len=4096", "max_model_len", 4096),
        ("m --max_model_len 32k", "max_model_len", 32_000),
        ("m --max-model-len 1.5K", "max_model_len", 1536),
        ("m --max-model-len 1 --max-model-len auto", "max_model_len", None),
        ("m --max-model-len -1", "max_model_len", None),
        ("m -c 0", "max_model_len", None),
        ("m --no-enable_prefix_caching", "enable_prefix_caching", False),
        ("m --enable-prefix-caching=false", "enable_prefix_caching", False),
        ("m --no-enable-prefix-caching --enable-prefix-caching", "enable_prefix_caching", True),
        ("m -q nvfp4", "quantization", "nvfp4"),
        ("m -q compressed-tensors", "quantization", None),
        ("m -tp 2 -- --tensor-parallel-size 1", "model", "m"),
        ("m -ngl 0", "backend", "cpu"),
        ("m -ngl 20", "backend", "auto"),
        ("m -ncmoe 30", "n_cpu_moe", 30),
        ("m --cpu-offload-gb 1.5", "cpu_offload_gb", 1.5),
        ("m --cpu-moe", "cpu_tensors", ["_exps"]),
        ("m -ot up=CPU,gate=CUDA0 -ot down=cpu", "cpu_tensors", ["up", "down"]),
        ("-fa m", "model", "m"),
        ("--model a --model m", "model", "m"),
        ("~/m", "model", str(Path.home() / "m")),
    ],
)
def test_spellings(dry_run, words, name, value):
    assert dry_run(*words.split())["engine"][name] == value


def test_dotted_keys_change_one_entry_wherever_they_stand(dry_run):
    launch = dry_run(
        *("m", "--speculative_config.revision", "72379475", "-sc.adaptive=False"),
        *("-sc", '{"method": "ngram"}', "-sc", '{"model": "d", "adaptive": true}'),
        *("--default-chat-template-kwargs.a.b_c=high", "--temp", "0", "--generation-config=vllm"),
    )
    expected = {"method": None, "model": "d", "revision": "72379475", "adaptive": False}
    assert expected.items() <= launch["engine"]["speculative"].items()
    assert launch["server"]["default_chat_template_kwargs"] == {"a": {"b_c": "high"}}
    assert {"temperature": 0, "top_k": 0}.items() <= launch["server"][
        "override_generation_config"
    ].items()


def test_what_has_no_effect_is_listed_once(dry_run):
    words = "m --swa-full --swa_full -q modelopt --override-generation-config.do_sample 1"
    assert dry_run(*words.split())["no_effect"] == [
        "--swa-full",
        "--quantization modelopt",
        "--override-generation-config.do_sample",
    ]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("", "no model given"),
        ("m n", "expected one model, but got 'm' and 'n'"),
        ("m --model n", "expected one model"),
        ("m --max-model-length 5", "did you mean --max-model-len?"),
        ("m --zzz=secret", "unknown flag --zzz; see leadout serve --help"),
        ("m --port", "--port needs a value"),
        ("m --host --port 1", "--host needs a value"),
        ("m --port 70000", "port must be from 0 to 65535"),
        ("m --port.a 1", "takes no dotted key"),
        ("m -c 32.000", "-c must be a whole number"),
        ("m --gpu-memory-utilization 0,85", "must be a number such as 0.85"),
        ("m --gpu-memory-utilization nan", "must be a number"),
        ("m --gpu-memory-utilization 85", "at most 1"),
        ("m --max-num-seqs 0", "at least 1"),
        ("m -pp 2", "--pipeline-parallel-size 2 is not supported"),
        ("m -ot exps", "must be PATTERN=DEVICE"),
        ("m -ot (=CPU", "must be PATTERN=DEVICE"),
        ("m --cpu-offload-gb -1", "not negative"),
        ("m -q awq", "'awq'"),
        ("m -sc {method:ngram}", "-sc is not valid JSON"),
        ("m -sc [1]", "must be a JSON object"),
        ("m -sc.method medusa", "'medusa' is not supported"),
        ("m --spec-type draft-eagle3", "must list draft-dflash"),
        ("m -ctk q3_0", "must be one of"),
        ("m --temp -1", "temperature must be"),
        ("m --api-key=", "--api-key must not be empty"),
        ("m --api-key-file /dev/null", "holds none"),
        ("m --chat-template absent.jinja", "cannot read absent.jinja"),
        ("m --tool-call-parser glm47", "'glm47' is not supported"),
        ("m --ssl-certfile c.pem", "--ssl-certfile is not supported: Leadout speaks plain HTTP"),
        ("m --rope-scaling yarn", "--rope-scaling is not supported"),
        pytest.param("m -sc " + '{"a":' * 40 + "1" + "}" * 40, "nested over 32", id="deep"),
        pytest.param("m -sc " + "[" * 100_000, "nested over 32", id="very deep"),
    ],
)
def test_refusals_name_the_cause(refusal, words, message):
    assert message in refusal(*words.split())


def test_the_key_in_the_environment_applies_unless_a_flag_gives_one():
    def keys(*words):
        exported = {"VLLM_API_KEY": "exported"}
        return resolve(serve.parser().parse(["m", *words]), exported).server.api_keys

    assert keys() == ("exported",)
    assert keys("--api-key", "a", "b") == ("a", "b")


def test_any_words_resolve_or_are_refused_with_a_message():
    known = [flag for section in (*table.INFERENCE.values(), table.SERVER) for flag in section]
    names = st.sampled_from([flag.name for flag in (*known, *FOREIGN[:5])])
    keys = st.sampled_from(["", "", "", ".model", ".seed", ".top_k", ".model.a", "."])
    odd = ["1", "-1", "0.5", "auto", "null", "{}", "[]", '{"seed": []}', "1e999", "9" * 5000]
    pairs = st.tuples(st.builds(str.__add__, names, keys), st.sampled_from(odd) | st.text())
    parser = serve.parser()

    @settings(max_examples=400)
    @given(st.lists(pairs, max_size=3))
    def check(pairs):
        try:
            arguments = parser.parse(["m", *(word for pair in pairs for word in pair)])
            assert resolve(arguments).server.served_model_names
        except OptionError as error:
            assert str(error)

    check()


def test_every_flag_in_the_help_is_documented():
    manual = (Path(__file__).parents[3] / "docs" / "launching.md").read_text(encoding="utf-8")
    listed = [line.split()[0] for line in serve.parser().help().splitlines() if line[:4] == "  --"]
    assert len(listed) > 30
    assert [name for name in listed if f"`{name}" not in manual] == []


def test_llama_servers_penalty_keeps_its_name_and_window(dry_run, refusal):
    words = "model", "--repeat-penalty", 1.1
    defaults = dry_run(*words, "--repeat-last-n", 256)["server"]["override_generation_config"]
    assert defaults == {"repeat_penalty": 1.1, "repeat_last_n": 256}
    assert "repeat_last_n must be from -1" in refusal(*words, "--repeat-last-n", -2)
    assert "keep one" in refusal(*words, "--repetition-penalty", 1.2)


def test_the_server_learns_where_and_whether_to_store_replies():
    flags = "model --kv-cache-dir folder --reply-store-bytes 2G --no-restore-reasoning"
    server = resolve(serve.parser().parse(flags.split())).server
    assert (server.kv_cache_dir, server.reply_store_limit) == ("folder", 2**31)
    assert not server.restore_reasoning
