import json

import openai
import pydantic
import pytest

from leadout.errors import LeadoutError
from leadout.sampling.params import Grammar, SamplingParams
from support.chat_models import END, FUNCTIONS, GRANITE, HERMES, call, tokenizer
from support.scripted import MODEL, ScriptedEngine, events, serving

PATH = "/v1/chat/completions"
HI = [{"role": "user", "content": "hi"}]
TOOLS = [{"type": "function", "function": definition} for definition in FUNCTIONS]


def ids(text):
    return tokenizer().encode(text, add_special_tokens=False)


@pytest.fixture(params=["whole", "streamed"])
def ask(request, gpt):
    """A completion through the SDK, which itself puts a streamed one together."""

    def ask(messages=HI, **options):
        if request.param == "whole":
            return gpt.chat.completions.create(model=MODEL, messages=messages, **options)
        with gpt.chat.completions.stream(
            model=MODEL, messages=messages, stream_options={"include_usage": True}, **options
        ) as stream:
            return stream.until_done().current_completion_snapshot

    return ask


def test_reasoning_is_split_off_without_being_asked_for(engine, ask):
    engine.say(" hm\n</think>4 é🙂", cached_tokens=5)
    reply = ask()
    message = reply.choices[0].message
    assert (message.role, message.content) == ("assistant", "4 é🙂")
    assert message.reasoning == message.reasoning_content == " hm\n"
    assert reply.choices[0].finish_reason == "stop"
    assert reply.usage.prompt_tokens == len(engine.requests[0].prompt)
    assert reply.usage.completion_tokens == len(ids(" hm\n</think>4 é🙂" + END))
    assert reply.usage.prompt_tokens_details.cached_tokens == 5
    assert reply.usage.completion_tokens_details.reasoning_tokens == len(ids(" hm\n</think>"))


@pytest.mark.parametrize(
    "switch",
    [
        {"chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"thinking": False}},
        {"reasoning_effort": "none"},
    ],
)
def test_thinking_can_be_switched_off(engine, ask, switch):
    engine.say("4")
    assert ask(extra_body=switch).choices[0].message.content == "4"
    assert engine.prompt().endswith("<assistant></think>")


@pytest.mark.parametrize("burst", [1, 5, 200])
def test_tool_round_trip_replays_what_was_generated(engine, ask, burst):
    generated = "Look.</think>Checking." + call("ls", dir=' "é"\n', n=3) + call("now")
    engine.say(generated, burst=burst)
    choice = ask(tools=TOOLS).choices[0]
    first, second = choice.message.tool_calls
    assert choice.finish_reason == "tool_calls"
    assert (first.function.name, second.function.name) == ("ls", "now")
    assert json.loads(first.function.arguments) == {"dir": ' "é"\n', "n": 3}
    assert json.loads(second.function.arguments) == {}
    assert first.id != second.id

    results = [
        {"role": "tool", "tool_call_id": second.id, "content": "noon"},
        {"role": "tool", "tool_call_id": first.id, "content": [{"type": "text", "text": "a.py"}]},
    ]
    ask([*HI, choice.message.model_dump(), *results], tools=TOOLS)
    tail = "<tool>a.py</tool><tool>noon</tool><assistant><think>"
    assert engine.prompt(1) == engine.prompt(0) + generated + END + tail


def test_first_delta_of_a_call_holds_its_whole_name_and_later_ones_only_arguments(engine, http):
    engine.say("</think>" + call("quiz_jump", x="long enough"))
    chunks = events(http.post(PATH, json={"messages": HI, "tools": TOOLS, "stream": True}))
    deltas = [chunk["choices"][0]["delta"] for chunk in chunks]
    first, *later = [piece for delta in deltas for piece in delta.get("tool_calls", ())]
    assert len(ids("quiz_jump")) >= 3
    assert (first["index"], first["type"], first["function"]["name"]) == (
        0,
        "function",
        "quiz_jump",
    )
    assert first["id"]
    assert {(tuple(piece), tuple(piece["function"])) for piece in later} == {
        (("index", "function"), ("arguments",))
    }
    assert sum("role" in delta for delta in deltas) == 1


def test_truncated_call_never_looks_complete_and_can_be_replayed(engine, ask):
    text = "</think>" + call("write", text="x = 1")
    for limit in range(1, len(ids(text)), 2):
        engine.say(text)
        choice = ask(tools=TOOLS, max_tokens=limit).choices[0]
        assert choice.finish_reason == "length"
        assert not choice.message.content
        for fragment in choice.message.tool_calls or ():
            assert '{"text": "x = 1'.startswith(fragment.function.arguments)
        assert ask([*HI, choice.message.model_dump(), *HI], tools=TOOLS).choices[0].message.content


def test_pydantic_tools_are_typed_through_their_references(engine, gpt):
    class Place(pydantic.BaseModel):
        line: int

    class Edit(pydantic.BaseModel):
        note: str | None
        label: str | None
        place: Place

    engine.say("</think>" + call("Edit", note="null", label="42", place='{"line": 7}'))
    reply = gpt.chat.completions.parse(
        model=MODEL, messages=HI, tools=[openai.pydantic_function_tool(Edit)]
    )
    arguments = reply.choices[0].message.tool_calls[0].function.parsed_arguments
    assert arguments == Edit(note=None, label="42", place=Place(line=7))


@pytest.mark.parametrize(
    ("choice", "allowed", "forbidden"),
    [
        ("required", "now", "missing"),
        ({"type": "function", "function": {"name": "read"}}, "read", "now"),
        (
            {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": TOOLS[:2]}},
            "now",
            "read",
        ),
    ],
)
def test_forced_calls_are_a_grammar_that_follows_the_reasoning(
    engine, ask, choice, allowed, forbidden
):
    ask(tools=TOOLS, tool_choice=choice)
    [request] = engine.requests
    assert f'"{allowed}"' in request.params.grammar.source
    assert f'"{forbidden}"' not in request.params.grammar.source
    assert request.grammar_starts_after == tokenizer().token_id("</think>")


def test_tool_choice_none_shows_the_tools_and_parses_nothing(engine, ask):
    engine.say("</think>" + call("now"))
    assert ask(tools=TOOLS, tool_choice="none").choices[0].message.content == call("now")
    assert '"name": "now"' in engine.prompt()


def test_only_the_first_call_is_kept_when_parallel_calls_are_off(engine, ask):
    engine.say("</think>" + call("now") + call("ls"))
    calls = ask(tools=TOOLS, parallel_tool_calls=False).choices[0].message.tool_calls
    assert [each.function.name for each in calls] == ["now"]


@pytest.mark.parametrize(
    ("template", "text"),
    [
        (GRANITE, '<|tool_call|>[{"name": "ls", "arguments": {"n": 1}}]'),
        (
            HERMES,
            '<think>a</think>\n<tool_call>\n{"name": "ls", "arguments": {"n": 1}}\n</tool_call>',
        ),
    ],
    ids=["granite", "hermes"],
)
def test_the_parser_is_chosen_from_the_checkpoint(tmp_path, template, text):
    engine = ScriptedEngine(tmp_path, template)
    engine.say(text)
    with serving(engine) as http:
        message = http.post(PATH, json={"messages": HI, "tools": TOOLS}).json()["choices"][0][
            "message"
        ]
    assert message["content"] is None
    assert message["tool_calls"][0]["function"] == {"name": "ls", "arguments": '{"n": 1}'}


def test_every_sampling_option_reaches_the_engine(engine, http):
    options = {
        "min_tokens": 2,
        "temperature": 0.5,
        "top_k": -1,
        "top_p": 0.9,
        "min_p": 0.1,
        "repetition_penalty": 1.1,
        "presence_penalty": 0.2,
        "frequency_penalty": -0.2,
        "seed": 0,
        "include_stop_str_in_output": True,
        "ignore_eos": True,
        "skip_special_tokens": False,
    }
    respelled = {"stop": "x", "stop_token_ids": [7], "logit_bias": {"5": -100}, "logprobs": True}
    body = {"messages": HI, "max_completion_tokens": 9, "cache_prompt": False}
    response = http.post(PATH, json=body | options | respelled)
    assert "x-leadout-without-effect" not in response.headers
    assert not engine.requests[0].reuse_cached_prefix
    assert engine.requests[0].params == SamplingParams(
        max_tokens=9, stop=("x",), stop_token_ids=(7,), logit_bias={5: -100}, logprobs=0, **options
    )


def test_null_means_unset(engine, http):
    nulls = dict.fromkeys(["stop", "tools", "tool_choice", "n", "stream", "max_tokens", "user"])
    assert http.post(PATH, json={"messages": HI, **nulls}).status_code == 200
    assert engine.requests[0].params == SamplingParams()


INTEGER = Grammar("json_schema", '{"type": "integer"}')
OBJECT = Grammar("json_schema", '{"type": "object"}')


@pytest.mark.parametrize(
    ("fields", "grammar"),
    [
        ({"response_format": {"type": "text"}}, None),
        ({"response_format": {"type": "json_object"}}, OBJECT),
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"schema": {"type": "integer"}},
                }
            },
            INTEGER,
        ),
        ({"structured_outputs": {"json": {"type": "integer"}}}, INTEGER),
        ({"structured_outputs": {"json_object": True}}, OBJECT),
        (
            {"structured_outputs": {"choice": ["a", '"']}},
            Grammar("lark", 'start: CHOICE\nCHOICE: "a" | "\\""'),
        ),
        ({"guided_json": '{"type":"integer"}'}, INTEGER),
        ({"guided_regex": "a+"}, Grammar("regex", "a+")),
        ({"guided_grammar": 'start: "a"'}, Grammar("lark", 'start: "a"')),
    ],
)
def test_output_formats_become_grammars(engine, http, fields, grammar):
    assert http.post(PATH, json={"messages": HI, **fields}).status_code == 200
    assert engine.requests[0].params.grammar == grammar


def test_choices_are_separate_requests_with_consecutive_seeds(engine, ask):
    for text in "abc":
        engine.say("</think>" + text, cached_tokens=4)
    reply = ask(n=3, seed=2**64 - 2)
    assert [choice.message.content for choice in reply.choices] == ["a", "b", "c"]
    assert [request.params.seed for request in engine.requests] == [2**64 - 2, 2**64 - 1, 0]
    assert reply.usage.prompt_tokens == len(engine.requests[0].prompt)
    assert reply.usage.prompt_tokens_details.cached_tokens == 4
    assert reply.usage.completion_tokens == 9


def test_logprobs_cover_every_token_with_exact_bytes(engine, ask):
    engine.say("</think>é🙂")
    entries = ask(logprobs=True, top_logprobs=2).choices[0].logprobs.content
    assert b"".join(bytes(entry.bytes) for entry in entries).decode() == "</think>é🙂" + END
    assert {tuple(rival.logprob for rival in e.top_logprobs) for e in entries} == {(-0.25, -9999)}


def test_token_ids_ride_on_chunks_that_have_text(engine, http):
    text = "a</think>🙂" + call("now")
    engine.say(text)
    body = {"messages": HI, "tools": TOOLS, "stream": True, "return_token_ids": True}
    first, *chunks = events(http.post(PATH, json=body))
    choices = [chunk["choices"][0] for chunk in chunks]
    assert first["prompt_token_ids"] == engine.requests[0].prompt
    assert [token for choice in choices for token in choice["token_ids"]] == ids(text + END)
    assert all(choice["delta"] for choice in choices[:-1])


def test_usage_can_be_on_every_chunk(engine, http):
    options = {"include_usage": True, "continuous_usage_stats": True}
    response = http.post(PATH, json={"messages": HI, "stream": True, "stream_options": options})
    counts = [chunk["usage"]["completion_tokens"] for chunk in events(response)]
    assert counts == sorted(counts)
    assert counts[-1] == len(ids("hm</think>ok" + END))
    assert response.text.endswith("data: [DONE]\n\n")


def test_final_message_can_be_continued(engine, ask):
    engine.say(" blue")
    messages = [*HI, {"role": "assistant", "content": "The sky is"}]
    reply = ask(messages, extra_body={"continue_final_message": True})
    assert engine.prompt().endswith("</think>The sky is")
    assert reply.choices[0].message.content == " blue"


def test_a_failure_during_generation_is_raised_by_the_sdk(engine, ask):
    engine.say("some text", error=LeadoutError("the logits are not finite"))
    with pytest.raises(openai.APIError, match="logits are not finite"):
        ask()
