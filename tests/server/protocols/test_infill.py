"""Filling in the middle, with the bodies that llama.vscode, llama.vim and Continue send."""

from contextlib import closing

import pytest
import tokenizers

from leadout.checkpoints.gguf.container import read_gguf
from leadout.checkpoints.gguf.vocabulary import read_tokenizer
from leadout.checkpoints.tokenizer import Tokenizer
from leadout.config.engine import EngineOptions
from leadout.loader.load import load_engine
from support import ggufs
from support.chat_models import tokenizer
from support.harness import granite_folder
from support.scripted import ScriptedEngine, events, serving

QWEN = "<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>", "<|repo_name|>", "<|file_sep|>"
GAP = {"input_prefix": "def f():\n", "input_suffix": "\nf()\n"}
VSCODE = GAP | {
    "id_slot": 0,
    "input_extra": [{"text": "x = 1\n", "time": 1, "filename": "a.py"}],
    "prompt": "  ret",
    "n_predict": 128,
    "n_cmpl": 3,
    "top_k": 40,
    "top_p": 0.99,
    "stream": False,
    "samplers": ["top_k", "top_p", "infill"],
    "cache_prompt": True,
    "n_indent": 2,
    "t_max_prompt_ms": 500,
    "t_max_predict_ms": 2500,
}


def vocabulary(*added, opening=None):
    inner = tokenizers.Tokenizer.from_str(tokenizer().inner.to_str())
    inner.add_special_tokens(list(added))
    if opening:
        inner.post_processor = tokenizers.processors.TemplateProcessing(
            single=f"{opening} $A", special_tokens=[(opening, inner.token_to_id(opening))]
        )
    return Tokenizer(inner)


@pytest.fixture(scope="module")
def shared_server(tmp_path_factory):
    engine = ScriptedEngine(tmp_path_factory.mktemp("infill"), tokenizer=vocabulary(*QWEN))
    with serving(engine) as client:
        yield engine, client


def test_what_llama_vscode_sends_and_reads(engine, http):
    for text in ("urn 1", "urn 2\n", "urn 3"):
        engine.say(text, cached_tokens=16)
    response = http.post("/infill", json=VSCODE)
    assert engine.prompt() == (
        "<|repo_name|>myproject\n<|file_sep|>a.py\nx = 1\n<|file_sep|>filename\n"
        "<|fim_prefix|>def f():\n  ret<|fim_suffix|>\nf()\n<|fim_middle|>"
    )
    request, (first, second, _) = engine.requests[0], response.json()
    params = request.params
    assert (params.n_indent, params.t_max_predict_ms, params.min_p) == (2, 2500, 0.5)
    assert set(params.stop_token_ids) == set(map(engine.info.tokenizer.token_id, QWEN[3:]))
    assert (first["content"], first["stop_type"], first["has_new_line"]) == ("urn 1", "eos", False)
    assert (second["content"], second["index"], second["has_new_line"]) == ("urn 2\n", 1, True)
    assert (first["generation_settings"]["n_ctx"], first["truncated"]) == (4096, False)
    assert (first["prompt"], first["tokens_evaluated"]) == (engine.prompt(), len(request.prompt))
    assert first["timings"]["prompt_n"] == len(request.prompt) - 16
    assert first["timings"]["predicted_n"] == first["tokens_predicted"] > 0
    idle = response.headers["x-leadout-without-effect"]
    assert idle == "id_slot, input_extra.time, t_max_prompt_ms"


def test_llama_vim_picks_fields_by_their_paths(engine, http):
    engine.say("pass END")
    wanted = ["content", "timings/cache_n", "stopping_word", "nothing/here"]
    reply = http.post("/infill", json=GAP | {"response_fields": wanted, "stop": ["END"]}).json()
    assert reply == {"content": "pass ", "timings/cache_n": 0, "stopping_word": "END"}


def test_warming_the_cache_shows_nothing_and_cuts_the_other_files_as_a_request_does(engine, http):
    extra = [{"text": f"{number}zq" * 100} for number in range(10)]
    warming = {"input_prefix": "", "input_suffix": "", "input_extra": extra, "n_predict": 0}
    reply = http.post("/infill", json=warming).json()
    assert (reply["content"], reply["tokens_predicted"], reply["truncated"]) == ("", 0, True)
    http.post("/infill", json=VSCODE | {"input_extra": extra})
    warm, later = engine.requests[:2]
    assert (warm.params.max_tokens, warm.branch_points) == (1, [4096 - 2048 - 256])
    assert warm.prompt[:-2] == later.prompt[: len(warm.prompt) - 2]
    assert "9zq<|file_sep|>filename" in engine.prompt() and "0zq" not in engine.prompt()


def test_only_infill_cuts_a_long_file(engine, http):
    prefix, suffix = "z" * 3000 + "q", "q" + "z" * 3000
    http.post("/infill", json={"input_prefix": prefix, "input_suffix": suffix, "prompt": "j"})
    kept = f"<|fim_prefix|>{prefix[-1536:]}j<|fim_suffix|>{suffix[:509]}<|fim_middle|>"
    assert engine.prompt().endswith(kept)
    refusal = http.post("/v1/completions", json={"prompt": prefix, "suffix": suffix})
    assert refusal.json()["error"]["code"] == "context_length_exceeded"


def test_suffix_gives_the_same_prompt(engine, http):
    http.post("/infill", json=GAP)
    engine.say("pass")
    body = {"prompt": GAP["input_prefix"], "suffix": GAP["input_suffix"]}
    assert http.post("/v1/completions", json=body).json()["choices"][0]["text"] == "pass"
    assert engine.requests[0].prompt == engine.requests[1].prompt


def test_code_that_spells_control_tokens_stays_text(engine, http):
    code = "".join(QWEN) + "</assistant><think>"
    fields = dict.fromkeys(("input_prefix", "input_suffix", "prompt"), code)
    http.post("/infill", json=fields | {"input_extra": [{"text": code, "filename": code}]})
    added = engine.info.tokenizer.inner.get_added_tokens_decoder()
    controls = [added[token].content for token in engine.requests[0].prompt if token in added]
    assert controls == [QWEN[3], QWEN[4], QWEN[4], *QWEN[:3]]
    assert engine.prompt().count(code) == 5


def test_continue_streams_a_prompt_of_its_own(engine, http):
    engine.say("one é🙂 two", burst=2)
    body = {"prompt": "<|fim_prefix|>a", "stream": True, "n_predict": 99, "stop": ["\n\n"]}
    response = http.post("/completion", json=body)
    *pieces, last = events(response)
    assert engine.requests[0].prompt[0] == engine.info.tokenizer.token_id(QWEN[0])
    assert "".join(piece["content"] for piece in pieces) == "one é🙂 two"
    assert not any(piece["stop"] for piece in pieces) and "[DONE]" not in response.text
    assert (last["stop"], last["content"]) == (True, "")
    assert last["timings"]["predicted_n"] == sum(len(piece["tokens"]) for piece in pieces)


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/infill", {"input_prefix": ""}, "input_suffix: Field required"),
        ("/infill", GAP | {"input_extra": [{"filename": "a"}]}, "input_extra[0].text"),
        ("/infill", GAP | {"n_predict": -3}, "n_predict"),
        ("/infill", GAP | {"prompt": "z" * 5000}, "prompt is too long"),
        ("/v1/completions", {"prompt": [5], "suffix": "x"}, "not of token ids"),
        ("/v1/completions", {"prompt": "x", "suffix": "x", "echo": True}, "echo"),
    ],
)
def test_bad_requests(http, path, body, cause):
    response = http.post(path, json=body)
    assert response.status_code == 400 and cause in response.json()["error"]["message"]


def test_a_vocabulary_without_the_tokens_is_refused(tmp_path):
    with serving(ScriptedEngine(tmp_path, tokenizer=vocabulary(*QWEN[:2]))) as http:
        response = http.post("/infill", json=GAP)
    assert response.status_code == 400 and "cannot fill in the middle" in response.text


def test_the_first_token_follows_the_other_files_and_is_not_in_a_rendered_template(tmp_path):
    tokens = vocabulary("<s>", "<PRE>", "<SUF>", "<MID>", opening="<s>")
    engine = ScriptedEngine(tmp_path, "<s>{{ messages[0].content }}", tokenizer=tokens)
    with serving(engine) as http:
        http.post("/infill", json=GAP | {"input_extra": [{"text": "x"}]})
        text = http.post("/apply-template", json={"messages": [{"role": "user", "content": "a"}]})
    assert engine.prompt() == "\n\n--- snippet ---\n\nx<s><PRE>def f():\n<SUF>\nf()\n<MID>"
    assert text.json() == {"prompt": "a"}


def test_a_gguf_file_may_name_tokens_of_any_spelling(tmp_path, tiny_model):
    names = {"fim_pre": 2, "suffix": 0, "fim_mid": 1}
    keys = {f"tokenizer.ggml.{name}_token_id": index for name, index in names.items()}
    file = ggufs.write(tmp_path / "a.gguf", "llama", ggufs.vocabulary(tiny_model()) | keys)
    engine = ScriptedEngine(tmp_path, tokenizer=read_tokenizer(read_gguf(file)))
    with serving(engine) as http:
        http.post("/infill", json={"input_prefix": "", "input_suffix": ""})
    assert engine.requests[0].prompt == [2, 0, 1]


def test_the_engine_ends_a_reply_at_its_indent_or_its_time(tiny_model):
    body = {"prompt": "hi", "grammar": r'root ::= "a\n  b\n c\n  d"', "seed": 1}
    options = EngineOptions(model=str(tiny_model()), max_model_len=256)
    with closing(load_engine(options)) as engine, serving(engine) as http:
        replies = [
            http.post("/completion", json=body | limit).json()
            for limit in ({}, {"n_indent": 2}, {"t_max_predict_ms": 1e-6})
        ]
    assert [(reply["content"].rstrip(" "), reply["stop_type"]) for reply in replies] == [
        ("a\n  b\n c\n  d", "eos"),
        ("a\n  b\n", "limit"),
        ("a\n", "limit"),
    ]


@pytest.mark.real_model
def test_granite_fills_a_gap_through_both_routes_as_llama_server_does():
    prefix, suffix = "def add(a, b):\n    return", "\n\n\nassert add(1, 2) == 3\n"
    common = {"temperature": 0, "max_tokens": 8, "stop": ["\n"]}
    options = EngineOptions(model=str(granite_folder()), max_model_len=256)
    with closing(load_engine(options)) as engine, serving(engine) as http:
        gap = {"input_prefix": prefix, "input_suffix": suffix}
        native = http.post("/infill", json=common | gap).json()
        gap = {"prompt": prefix, "suffix": suffix}
        [choice] = http.post("/v1/completions", json=common | gap).json()["choices"]
    # What llama-server b9222 gives for the same weights. This model is poor at the task.
    assert native["content"] == choice["text"] == "def subtract(a, b):"
    assert native["prompt"] == (
        f"<reponame>myproject\n<fim_prefix>{prefix}<fim_suffix>{suffix}<fim_middle>"
    )
