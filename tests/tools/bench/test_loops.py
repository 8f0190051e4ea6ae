import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import binomtest

from leadout.tools.bench.cases import CACHE_RACE, parse_cases
from leadout.tools.bench.figures import wilson
from leadout.tools.bench.judging import judge
from leadout.tools.bench.text import ends_in_cycle
from support.simulated_server import URL, Turn

BUG = "The write happens outside the lock."
GOOD = Turn(BUG, reasoning=f"Hm. {BUG}")
WRONG = Turn("Use a bigger dictionary.", reasoning="Hm.")
ENDLESS = Turn("", reasoning=f"So. {BUG} " + " ".join(f"But wait {n}." for n in range(200)))


def loops(bench, *words):
    return bench("loops", URL, "--max-tokens", 100, "--json", *words)


def test_the_protocol_is_the_default(bench, server):
    server.play(GOOD)
    outcome = bench("loops", URL)
    assert outcome.status == 0 and "PASS" in outcome.out and "20/20 (84\u2013100%)" in outcome.out
    assert [body["seed"] for body in server.bodies] == list(range(1, 21))
    for body in server.bodies:
        assert (body["temperature"], body["top_p"], body["max_tokens"]) == (0.7, 0.95, 8192)
        assert body["chat_template_kwargs"] == {"enable_thinking": True}
        assert body["messages"] == CACHE_RACE.messages
    saved = json.loads(next(Path().glob("leadout-loops-*.json")).read_text())
    assert (saved["version"], saved["complete"], saved["passed"]) == (1, True, True)
    assert [(s["reasoning"], s["content"]) for s in saved["samples"]] == [(f"Hm. {BUG}", BUG)] * 20


@pytest.mark.parametrize(
    ("bad", "passed"),
    [([WRONG], True), ([Turn("")], True), ([WRONG, Turn("")], False), ([ENDLESS], False)],
)
def test_one_miss_in_twenty_passes_unless_it_exhausts_the_budget(bench, server, bad, passed):
    server.play(*bad, GOOD)
    outcome = loops(bench)
    assert (outcome.result["passed"], outcome.status) == (passed, int(not passed))


def test_a_failed_request_leaves_the_verdict_open(bench, server):
    server.play(Turn(BUG, halfway=b""), GOOD)
    outcome = loops(bench)
    assert (outcome.status, outcome.result["passed"]) == (1, None)
    assert outcome.result["rows"][0]["answered"]["of"] == 19
    assert outcome.result["samples"][0]["answered"] is None


def test_settings_stand_side_by_side(bench, server):
    event = {"choice": 0, "cause": "rumination", "where": "reasoning", "action": "closed"}
    saved = Turn(BUG, reasoning="Hm.", ending={"loop_guard": [event]})
    server.engine, server.turn = "leadout", lambda body: ENDLESS if "loop_guard" in body else saved
    outcome = loops(bench, "--settings", "all", "--requests", 3, "--concurrency", 2)
    rows = {row["setting"]: row for row in outcome.result["rows"]}
    assert outcome.status == 0 and server.most_running == 2
    assert [row["passed"] for row in rows.values()] == [True, True, True, False]
    assert rows["default"]["guard_interventions"] == 3
    assert rows["greedy"]["answered"]["interval"] is None
    assert rows["guard-off"]["faults"] == {"never_converged": 3}
    assert rows["guard-off"]["median_first_found_at"] == len("So. The ")
    _, greedy, penalty, off = server.bodies[::3]
    assert (greedy["temperature"], penalty["repetition_penalty"]) == (0, 1.15)
    assert off["loop_guard"] == "off"
    assert loops(bench, "--settings", "guard-off,default", "--requests", 1).status == 1


def test_llama_server_gets_its_own_penalty_and_no_guard(bench, server):
    server.engine = "llama.cpp"
    server.play(GOOD)
    result = loops(bench, "--settings", "penalty", "guard-off", "--requests", 1).result
    (body,) = server.bodies
    assert body["repeat_penalty"] == 1.15 and "repetition_penalty" not in body
    assert result["samples"][0]["reasoning"] == GOOD.reasoning
    assert "guard-off was skipped" in result["notes"][0]


def test_a_budget_that_the_context_cannot_hold_is_cut_and_said(bench, server):
    server.context = 2048
    server.play(GOOD)
    result = bench("loops", URL, "--requests", 1, "--json").result
    assert 1900 < server.bodies[0]["max_tokens"] < 2048 and "not 8,192" in result["notes"][0]
    server.context = 50
    assert "does not fit" in loops(bench).err


@pytest.mark.parametrize(
    ("reasoning", "content", "finish", "answered", "faults"),
    [
        ("hm", BUG, "stop", True, []),
        (BUG, "", "length", False, ["never_converged"]),
        (
            "So " + "wait, no. " * 60 + "wa",
            "",
            "length",
            False,
            ["never_converged", "verbatim_cycle"],
        ),
        ("wait, no. " * 60, "", "repetition", False, ["verbatim_cycle", "no_answer"]),
        ("", BUG, "length", False, ["answer_never_ended"]),
        ("", f"hm</think>{BUG}", "stop", True, ["leaked_tag"]),
        ("", f"{BUG}</think>Fine.", "stop", True, ["leaked_tag", "wrong_answer"]),
        ("", f"<think>{BUG}", "length", False, ["never_converged", "leaked_tag"]),
        ("hm", f"{BUG}</assistant>\n", "stop", True, ["leaked_tag"]),
        ("hm", f"{BUG}</assistant>\n<user>Hi", "stop", True, ["leaked_tag", "text_past_end"]),
        (BUG, " \n", "stop", False, ["no_answer"]),
    ],
)
def test_each_failure_has_a_class(reasoning, content, finish, answered, faults):
    verdict = judge(CACHE_RACE, reasoning, content, finish)
    assert (verdict.answered, verdict.faults) == (answered, faults)


@pytest.mark.parametrize(
    "answer",
    [
        "`self._items[key] = value` runs **outside** the `with self._lock:` block.",
        "The lock is released before `self._load(key)` is called.",
        "It releases the lock between the check and the store.",
        "The lock only protects the lookup.",
        "The lock is held only for the check.",
        "The assignment isn't protected by the lock.",
        "Without holding the lock, two threads can both load the value.",
        "The value is stored after the lock has been released.",
        "There is an unprotected write to the dictionary.",
        "Fix: move the load and the store inside the critical section.",
    ],
)
def test_the_bug_is_recognised_in_many_wordings(answer):
    assert judge(CACHE_RACE, "", answer, "stop").correct


@pytest.mark.parametrize(
    "answer",
    [
        CACHE_RACE.messages[0]["content"],
        "There is a race condition.",
        "The code is thread-safe, because the lock protects every write.",
        "The lock is not reentrant, so use an RLock.",
        "The cache grows without bound. Add a lock.",
        "The `load` function is blocking and should be called outside the block.",
    ],
)
def test_the_question_or_a_guess_does_not_name_the_bug(answer):
    assert judge(CACHE_RACE, "", answer, "stop").correct is False


@given(st.text(max_size=50), st.text("ab \n", min_size=1, max_size=300), st.integers(0, 299))
def test_a_cycle_is_found_wherever_the_budget_cuts_it(start, unit, cut):
    assert ends_in_cycle(start + unit * (4 + 400 // len(unit)) + unit[:cut])
    assert not ends_in_cycle(start + "".join(f"| {n} | {unit} |\n" for n in range(40)))


@pytest.mark.parametrize(("count", "of"), [(0, 20), (19, 20), (20, 20), (4, 8), (1, 1)])
def test_intervals_agree_with_scipy(count, of):
    assert wilson(count, of) == pytest.approx(binomtest(count, of).proportion_ci(method="wilson"))


def test_cases_come_from_a_file(bench, server):
    text = (
        "version: 1\ncases:\n"
        "- {name: sum, system: Be brief., prompt: '6 x 7?', expect: 42}\n"
        "- prompt: |\n    Say </think>\n    twice.\n"
    )
    Path("cases.yaml").write_text(text, encoding="utf-16", newline="\r\n")
    server.play(Turn("It is 42."), Turn("</think></think>"))
    outcome = loops(bench, "--cases", "cases.yaml", "--requests", 1)
    first, second = outcome.result["rows"]
    assert outcome.status == 0 and (first["case"], first["correct"]["count"]) == ("sum", 1)
    assert (second["case"], second["correct"], second["faults"]) == ("case-2", None, {})
    assert [message["role"] for message in server.bodies[0]["messages"]] == ["system", "user"]
    assert server.bodies[1]["messages"][0]["content"] == "Say </think>\ntwice.\n"


@pytest.mark.parametrize(
    ("case", "answer", "correct"),
    [
        ({"expect": "42"}, "1420, 42.5 or 3.42", False),
        ({"expect": "no"}, "I know", False),
        ({"expect": ["O(n^2)", "quadratic time"]}, "Quadratic\ntime", True),
        ({"expect": "O(n^2)"}, "It is O(n^2).", True),
        ({"expect": "死锁"}, "这是死锁问题", True),
        ({"pattern": "dead.?lock"}, "A DEAD LOCK", True),
    ],
)
def test_a_phrase_is_text_and_a_pattern_is_not(case, answer, correct):
    (parsed,) = parse_cases({"cases": [{"prompt": "?", **case}]}, "file")
    assert judge(parsed, "", answer, "stop").correct is correct


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version: 2\ncases: []", "reads version 1"),
        ("cases: []", "1 to 200 cases"),
        ("cases: [hello]", "case 1: expected lines"),
        ("cases: [{name: a}]", "`prompt` is missing"),
        ("cases: [{prompt: a, expected: b}]", "unknown key 'expected'"),
        ("cases: [{prompt: {a: b}}]", "put it in quotes"),
        ("cases: [{prompt: a, pattern: '('}]", "not a regular expression"),
        ("cases: [{prompt: a, pattern: 'x|'}]", "matches even an empty answer"),
        ("cases: [{prompt: a, name: x}, {prompt: b, name: x}]", "case 2: an earlier case"),
    ],
)
def test_a_bad_cases_file_is_refused_before_any_request(bench, server, text, message):
    Path("cases.yaml").write_text(text)
    outcome = loops(bench, "--cases", "cases.yaml")
    assert outcome.status == 2 and message in outcome.err and not server.requests
