"""The guard's rules on made-up tokens, and then inside the real engine."""

import json
from contextlib import closing
from dataclasses import replace

import pytest

from leadout.engine.interface import GuardEvent, GuardSettings, Reasoning, Request, Tag
from leadout.engine.job import Job
from leadout.engine.loop_guard import LoopGuard
from leadout.sampling.params import Grammar, SamplingParams
from support import engines, tiny
from support.chat_models import tokenizer as chat_tokenizer

START, END = 280, 281
REASONING = Reasoning(
    is_open=True,
    start=Tag("<think>", START),
    end=Tag("</think>", END),
    hand_over=[70, 71, 72],
    closing=[END],
)
FORCED = [70, 71, 72, END]
LOOP = ["Let me look at it again. "] * 100
FRESH = [f"{n} " for n in range(9000)]


def guarded(prompt=(5,), *, mode="on", budget=None, reasoning=REASONING, **params):
    return Request(
        prompt=prompt,
        params=SamplingParams(**params),
        guard=GuardSettings(mode=mode, thinking_budget=budget),
        reasoning=reasoning,
    )


def play(pieces, limit=1000, **options):
    """The events and forced tokens of a model that would write `pieces`, a token each."""
    guard, events, forced = LoopGuard(guarded(**options), limit), [], []
    for piece in pieces:
        while (token := guard.forced) is not None:
            forced.append(token)
            events.append(guard.see(token, "x"))
        events.append(guard.see(*piece) if isinstance(piece, tuple) else guard.see(9, piece))
    return [event for event in events if event], forced


@pytest.mark.parametrize(
    ("mode", "actions"),
    [
        ("off", []),
        ("report", [("reasoning", "reported")]),
        ("on", [("reasoning", "closed"), ("answer", "reported")]),
        ("stop", [("reasoning", "closed"), ("answer", "stopped")]),
    ],
)
def test_what_each_mode_does_to_a_model_that_never_stops_looping(mode, actions):
    events, forced = play(LOOP, mode=mode)
    assert [(event.where, event.action) for event in events] == actions
    assert forced == (FORCED if mode in ("on", "stop") else [])


@pytest.mark.parametrize("mode", ["off", "on"])
def test_a_reasoning_is_closed_after_the_next_token_when_an_answer_is_wanted(mode):
    guard = LoopGuard(asked := guarded(mode=mode), 1000)
    assert [guard.see(9, piece) for piece in FRESH[:5]] == [None] * 5 and guard.forced is None
    asked.status.wants_answer = True
    guard.see(9, "more ")
    events = [guard.see(token, "x") for token in FORCED if guard.forced == token]
    assert events == [GuardEvent("answer_now", "reasoning", "closed", 6), None, None, None]
    assert guard.see(9, "The answer") is None and guard.forced is None


def test_an_answer_is_not_stopped_before_min_tokens():
    [event], _ = play(LOOP, mode="stop", reasoning=None, min_tokens=500)
    assert event == GuardEvent("cycle", "answer", "reported", 40)


@pytest.mark.parametrize("tag", [["</think>"], ["</", "thi", "nk>Now"], [(END, "")]])
def test_a_reasoning_ends_at_its_token_or_where_it_has_none_at_its_spelling(tag):
    is_token, pieces = tag == [(END, "")], [*LOOP[:30], *tag, *LOOP[:30]]
    assert play(pieces, budget=40)[1] == ([] if is_token else FORCED)
    spelt = replace(REASONING, end=Tag("</think>", None))
    assert play(pieces, budget=40, reasoning=spelt)[1] == (FORCED if is_token else [])


def cycling(period, count, before=0):
    """Tokens whose text is all that the rules for text could wish for."""
    ids = [*range(50_000, 50_000 + before), *(300 + n % period for n in range(count))]
    return [(token, f"{n} ") for n, token in enumerate(ids)]


@pytest.mark.parametrize(
    ("period", "before", "stopped_at"),
    [(1, 0, 4096), (37, 0, 4096), (1365, 0, 4096), (37, 640, 4736), (3200, 0, 9600)],
)
def test_an_answer_is_ended_once_its_exact_cycle_is_long(period, before, stopped_at):
    events, _ = play(cycling(period, 10_000, before), 10**5, reasoning=None)
    assert events[0] == GuardEvent("cycle", "answer", "stopped", stopped_at)


@pytest.mark.parametrize(
    "options", [{"mode": "report"}, {"ignore_eos": True}, {"min_tokens": 9000}]
)
def test_a_long_cycle_goes_on_where_the_guard_may_not_act(options):
    assert play(cycling(37, 5000), 10**5, reasoning=None, **options) == ([], [])


def test_copies_that_differ_in_one_token_are_no_exact_cycle():
    pieces = [
        (60_000 + n, "") if n % 1000 == 0 else each for n, each in enumerate(cycling(37, 9000))
    ]
    assert play(pieces, 10**5, reasoning=None) == ([], [])


@pytest.mark.parametrize(
    ("limit", "options", "expected"),
    [
        (10**5, {}, [("budget", 32_768)]),
        (34_000, {}, [("answer_reserve", 34_000 - 8192)]),
        (10**5, {"budget": 33_000}, [("budget", 33_000)]),
        (10**5, {"budget": -1}, []),
        (10**5, {"max_tokens": 10**5}, []),
        (10**5, {"mode": "report"}, []),
    ],
)
def test_a_reply_without_a_limit_gets_a_budget(limit, options, expected):
    events, _ = play([(300 + n, "") for n in range(33_500)], limit, **options)
    assert [(event.cause, event.at_token) for event in events] == expected


@pytest.mark.parametrize(
    ("token", "opening", "closed_at"),
    [
        (None, ["<think>"], 6),
        (None, ["\n", "<th", "ink>"], 8),
        (None, ["The tag ", "<think>"], None),
        (START, ["\n", (START, "")], 7),
        (START, ["<th", "ink>"], None),
    ],
)
def test_a_model_that_opens_its_own_reasoning(token, opening, closed_at):
    reasoning = replace(REASONING, is_open=False, start=Tag("<think>", token))
    events, _ = play(opening + FRESH[:20], budget=5, reasoning=reasoning)
    assert [event.at_token for event in events] == ([closed_at] if closed_at else [])


def test_a_budget_of_zero_needs_no_hand_over():
    assert play(FRESH[:3], budget=0) == ([GuardEvent("budget", "reasoning", "closed", 0)], [END])


@pytest.mark.parametrize(
    ("limit", "options", "expected"),
    [
        (8192, {}, [("answer_reserve", 6144)]),
        (2048, {}, [("answer_reserve", 1536)]),
        (2047, {}, []),
        (8192, {"ignore_eos": True}, []),
        (8192, {"mode": "off"}, []),
        (8192, {"mode": "report"}, []),
        (8192, {"budget": 7000}, [("budget", 7000)]),
        (8192, {"budget": 8191}, [("answer_reserve", 6144)]),
        (8192, {"budget": 9, "mode": "off", "ignore_eos": True}, [("budget", 9)]),
    ],
)
def test_room_is_kept_for_the_answer(limit, options, expected):
    events, _ = play(FRESH[:limit], limit, **options)
    assert [(event.cause, event.at_token) for event in events] == expected


@pytest.fixture(scope="module")
def plain(tiny_model):
    with closing(engines.start(tiny_model())) as engine:
        yield engine


@pytest.fixture(scope="module")
def speculating(tiny_model):
    with closing(engines.start(tiny_model(), {"method": "ngram"})) as engine:
        yield engine


def thinking(budget, seed=0, **params):
    """A random model is kept from ending its reasoning, or its turn, by itself."""
    options = {"max_tokens": 40, "logit_bias": {END: -100, tiny.END: -100}} | params
    return guarded(tiny.random_tokens(50, seed), budget=budget, seed=seed, logprobs=1, **options)


@pytest.mark.parametrize("budget", range(18))
def test_the_budget_holds_to_the_token_at_each_place_in_a_block(plain, speculating, budget):
    request = thinking(budget, repetition_penalty=1.15)
    free = engines.ask(plain, replace(request, guard=GuardSettings()))
    expected = engines.ask(plain, request)
    forced = FORCED if budget else [END]
    assert expected.ids[: budget + len(forced)] == free.ids[:budget] + forced
    # One drafter would go on thinking, and the other even knows the guard's words.
    for future in (free, expected):
        engines.draft_with(speculating, engines.Oracle([*request.prompt, *future.ids]))
        reply = engines.ask(speculating, request)
        assert reply.visible == expected.visible
        assert [token.id for token in reply.tokens if token.origin == "guard"] == forced
        assert [token.event for token in reply.tokens] == [t.event for t in expected.tokens]
        drafted = sum(token.origin == "ngram" for token in reply.tokens)
        assert reply.finish.speculation.total().accepted == drafted >= budget * 3 // 4


def test_preemption_changes_nothing(tiny_model):
    requests = [thinking(60 + 7 * seed, seed, max_tokens=200) for seed in range(8)]
    model, small = tiny_model("llama"), {"max_model_len": 256, "kv_cache_memory_bytes": 600_000}
    with closing(engines.start(model, {"method": "ngram"}, **small)) as crowded:
        replies = [wait() for wait in [engines.submit(crowded, each) for each in requests]]
        assert crowded.stats().preemptions
    with closing(engines.start(model)) as roomy:
        assert [r.visible for r in replies] == [engines.ask(roomy, r).visible for r in requests]


def test_a_grammar_starts_after_a_forced_close(plain, speculating):
    schema = {"enum": [{"bug": "race"}, {"bug": "none"}]}
    grammar = Grammar("json_schema", json.dumps(schema))
    request = replace(thinking(5, grammar=grammar), grammar_starts_after=END)
    reply = engines.ask(plain, request)
    assert json.loads(plain.info.tokenizer.decode(reply.ids[9:-1])) in schema["enum"]
    engines.draft_with(speculating, engines.Oracle([*request.prompt, *reply.ids]))
    assert engines.ask(speculating, request).visible == reply.visible


def test_a_closed_reasoning_is_not_opened_again(plain):
    ids = engines.ask(plain, thinking(3, logit_bias={START: 100})).ids
    assert ids[:7] == [START] * 3 + FORCED
    assert START not in ids[7:]


def test_a_limit_inside_the_hand_over_ends_the_reply(plain):
    reply = engines.ask(plain, thinking(5, max_tokens=7))
    assert (reply.ids[5:], reply.finish.reason) == (FORCED[:2], "length")


def test_a_looping_answer_is_stopped_only_on_request(plain):
    pair = plain.info.tokenizer.token_id("ab")
    request = guarded(reasoning=None, max_tokens=1600, logit_bias={pair: 100})
    stopping = replace(request, guard=GuardSettings(mode="stop"))
    reported, stopped = (engines.ask(plain, each) for each in (request, stopping))
    assert (len(reported.ids), reported.tokens[1499].event.action) == (1600, "reported")
    assert (len(stopped.ids), stopped.tokens[-1].event.action) == (1500, "stopped")
    assert stopped.finish.reason == "length"


def spoken(written, reasoning, **params):
    """The text and the stop reason of a model that would write `written`."""
    tokenizer = chat_tokenizer()
    tags = {name: Tag(name, tokenizer.token_id(name)) for name in ("<think>", "</think>")}
    reasoning = reasoning and replace(reasoning, start=tags["<think>"], end=tags["</think>"])
    asked = guarded(reasoning=reasoning, **params)
    job = Job(asked, print, tokenizer=tokenizer, end_tokens=(), max_model_len=999, constraint=None)
    text = ""
    for token in tokenizer.encode(written, add_special_tokens=False):
        text += job.commit(token, "target", None).text
        if job.finish:
            return text, job.finish.stop_reason
    return text, None


@pytest.mark.parametrize(
    ("written", "reasoning", "stop", "shown"),
    [
        ("a STOP b</think>c STOP d", REASONING, "STOP", "a STOP b</think>c "),
        ("<think>STOP</think>c STOP", replace(REASONING, is_open=False), "STOP", None),
        ("a\nb</think>\n\nNine.\nTen.", REASONING, "\n", "a\nb</think>\n\nNine."),
        ("c STOP d", replace(REASONING, is_open=False), "STOP", "c "),
        ("a STOP b</think>c", None, "STOP", "a "),
    ],
)
def test_stop_strings_apply_to_the_answer(written, reasoning, stop, shown):
    assert spoken(written, reasoning, stop=(stop,)) == (shown or written.removesuffix(stop), stop)
