import logging
import subprocess
import sys

import pytest
from prometheus_client.parser import text_string_to_metric_families

from leadout.errors import OptionError
from leadout.server.settings import ServerSettings
from leadout.version import VERSION, commit
from support.scripted import MODEL, ScriptedEngine, events, serving

HI = [{"role": "user", "content": "hi"}]


def series(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").text)
    return [
        sample.value
        for family in families
        for sample in family.samples
        if sample.name == name and labels.items() <= sample.labels.items()
    ]


def test_every_served_name_is_listed_and_answered_under_the_first(tmp_path):
    with serving(ScriptedEngine(tmp_path), served_model_names=("org/a", "b")) as http:
        cards = http.get("/v1/models").json()["data"]
        assert [(card["id"], card["max_model_len"]) for card in cards] == [
            ("org/a", 4096),
            ("b", 4096),
        ]
        assert http.get("/v1/models/org/a").json() == cards[0]
        assert http.get("/v1/models/c").status_code == 404
        assert (
            http.post("/v1/completions", json={"model": "b", "prompt": "x"}).json()["model"]
            == "org/a"
        )
        assert http.get("/version").json() == {"version": VERSION, "commit": commit()}


def test_tokenize_and_detokenize(engine, http):
    reply = http.post("/tokenize", json={"prompt": "zq é", "return_token_strs": True}).json()
    assert reply["count"] == len(reply["tokens"]) == len(reply["token_strs"])
    texts = http.post("/detokenize", json={"tokens": reply["tokens"]}).json()
    assert texts == {"prompt": "zq é", "content": "zq é"}
    http.post("/v1/chat/completions", json={"messages": HI})
    assert (
        http.post("/tokenize", json={"messages": HI}).json()["tokens"] == engine.requests[0].prompt
    )


def test_llama_cpps_spellings(engine, http):
    tokens = http.post("/tokenize", json={"prompt": "zq"}).json()["tokens"]
    assert http.post("/tokenize", json={"content": "zq"}).json()["tokens"] == tokens
    pieces = http.post("/tokenize", json={"content": "zq", "with_pieces": True}).json()["tokens"]
    assert pieces == [{"id": tokens[0], "piece": "z"}, {"id": tokens[1], "piece": "q"}]
    for path, body in (
        ("/v1/chat/completions", {"messages": HI, "max_tokens": -1}),
        ("/v1/completions", {"prompt": "x", "n_predict": -1}),
        ("/v1/messages", {"messages": HI, "max_tokens": -1}),
    ):
        response = http.post(path, json=body | {"repeat_penalty": 1.1})
        assert "x-leadout-without-effect" not in response.headers
        params = engine.requests[-1].params
        assert (params.max_tokens, params.repeat_penalty) == (None, 1.1)
    props = http.get("/props").json()
    assert (props["default_generation_settings"]["n_ctx"], props["total_slots"]) == (4096, 8)
    assert (props["model_alias"], props["modalities"]["vision"]) == (MODEL, False)


def test_the_server_can_put_usage_in_every_stream(tmp_path):
    with serving(ScriptedEngine(tmp_path), force_include_usage=True) as http:
        stream = http.post("/v1/chat/completions", json={"messages": HI, "stream": True})
    chunks = events(stream)
    assert all("usage" in chunk for chunk in chunks) and chunks[-1]["choices"] == []


def test_metrics_start_at_zero_and_count_drafts(tmp_path):
    engine = ScriptedEngine(tmp_path)
    names = [
        f"vllm:spec_decode_num_{n}_total" for n in ("drafts", "draft_tokens", "accepted_tokens")
    ]
    with serving(engine) as http:
        labels = {"model_name": MODEL, "engine": "0", "spec_method": "dflash"}
        assert [series(http, name, **labels) for name in names] == [[0], [0], [0]]
        for name in (
            *("prefix_cache_hits_total", "prefix_cache_queries_total", "prompt_tokens_total"),
            *("generation_tokens_total", "num_preemptions_total", "kv_cache_usage_perc"),
            *("num_requests_running", "num_requests_waiting"),
        ):
            assert series(http, f"vllm:{name}") == [0]
        assert series(http, "vllm:cache_config_info", block_size="16", num_gpu_blocks="64") == [1]

        engine.say("zqzqzqzqz", burst=4)
        http.post("/v1/completions", json={"prompt": [5] * 600, "stream": True})
        assert [series(http, name) for name in names] == [[3], [12], [7]]
        assert series(http, "vllm:spec_decode_num_accepted_tokens_per_pos_total")[:4] == [
            3,
            2,
            2,
            0,
        ]
        assert series(http, "leadout:draft_accepted_total", drafter="dflash")[:3] == [0, 7, 0]
        assert series(http, "vllm:request_success_total", finished_reason="stop") == [1]
        assert series(http, "vllm:time_to_first_token_seconds_count") == [1]


def test_without_speculation_the_counters_exist_and_replies_have_no_figures(tmp_path):
    with serving(ScriptedEngine(tmp_path, drafters=(), max_draft_tokens=0)) as http:
        assert "metrics" not in http.post("/v1/completions", json={"prompt": "x"}).json()
        assert series(http, "vllm:spec_decode_num_drafts_total") == [0]


def test_overrides_lie_between_the_checkpoint_and_the_request(tmp_path, caplog):
    config = {"temperature": 1.0, "top_p": 1.0, "top_k": 20, "max_new_tokens": 50}
    engine = ScriptedEngine(tmp_path, generation_config=config)
    with serving(
        engine,
        override_generation_config={"temperature": 0.7, "top_p": 0.95, "num_beams": 2},
        default_chat_template_kwargs={"enable_thinking": False, "colour": "red"},
    ) as http:
        http.post("/v1/chat/completions", json={"messages": HI, "temperature": 0})
        http.post("/v1/messages", json={"messages": HI, "thinking": {"type": "adaptive"}})
    params = engine.requests[0].params.with_defaults(config)
    assert (params.temperature, params.top_p, params.top_k, params.max_tokens) == (0, 0.95, 20, 50)
    assert engine.prompt(0).endswith("</think>")
    assert engine.prompt(1).endswith("<think>")
    assert "num_beams" in caplog.text
    assert "colour" in caplog.text


def test_fields_without_effect_are_named_in_a_header_and_logged_once(tmp_path, caplog):
    thinking = {"type": "enabled", "display": "omitted"}
    body = {"messages": HI, "thinking": thinking, "odd\nné": 1, "store": False, "echo": False}
    with serving(ScriptedEngine(tmp_path)) as http:
        for _ in range(2):
            header = http.post("/v1/messages", json=body).headers["x-leadout-without-effect"]
            assert header == "echo, odd%0An%C3%A9, thinking.display"
    assert [record.levelno for record in caplog.records] == [logging.WARNING]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"served_model_names": ()}, "served_model_name"),
        ({"port": 65536}, "port"),
        ({"api_keys": ("",)}, "API key"),
        ({"tool_call_parser": "mistral"}, "'mistral' is not supported; use one of poolside_v1"),
        ({"reasoning_parser": "glm45"}, "'glm45'"),
        ({"override_generation_config": {"top_p": 2}}, "override_generation_config: top_p"),
    ],
)
def test_bad_settings_are_refused(settings, cause):
    with pytest.raises(OptionError, match=cause):
        ServerSettings(**{"served_model_names": (MODEL,), **settings})


def test_settings_load_without_the_heavy_libraries():
    code = "import sys, leadout.server.settings; print({'torch', 'fastapi'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_a_model_from_the_hub_is_listed_with_its_id_and_commit(tmp_path):
    folder = tmp_path / "models--poolside--Laguna-S-2.1" / "snapshots" / "07614121"
    folder.mkdir(parents=True)
    with serving(ScriptedEngine(folder)) as http:
        [card] = http.get("/v1/models").json()["data"]
    assert (card["root"], card["revision"]) == ("poolside/Laguna-S-2.1", "07614121")


def test_a_requests_seed_and_penalty_replace_the_servers(tmp_path):
    engine = ScriptedEngine(tmp_path)
    defaults = {"seed": 5, "repeat_penalty": 1.1, "repeat_last_n": 8}
    with serving(engine, override_generation_config=defaults) as http:

        def ask(**fields):
            response = http.post("/v1/completions", json={"prompt": "x", **fields})
            params = engine.requests[-1].params
            found = params.repetition_penalty, params.repeat_penalty, params.repeat_last_n
            return *found, response.headers.get("x-leadout-without-effect")

        assert ask(seed=-1, n=3) == (None, 1.1, 8, None)
        assert [request.params.seed for request in engine.requests] == [None] * 3
        assert ask(repeat_last_n=0) == (None, 1.1, 0, None)
        assert ask(repetition_penalty=1.2) == (1.2, None, None, None)
        assert ask(repetition_penalty=1.2, repeat_penalty=1.3)[-1] == "repeat_penalty"
