import pytest
from hypothesis import given
from hypothesis import strategies as st

from leadout.tools.bench import drafts
from leadout.tools.bench.reply import TimedReply
from support.simulated_server import URL, Turn

# 1 + 12 rounds of 5, 1 and 3 tokens: 37 tokens in 1.2 s, with 24 of 72 drafts accepted.
DRAFTING = Turn(window=6, accepts=(4, 0, 2), closing_seconds=0.3)


def spec(bench, *words, tokens=37):
    flags = ("--prompts", "code", "--max-tokens", tokens, "--pairs", 0, "--json")
    return bench("spec", URL, *flags, *words)


def only_row(bench, **options):
    (row,) = spec(bench, "--depth", 0, **options).result["rows"]
    return row


@pytest.mark.parametrize(
    ("engine", "figures", "source"),
    [("vllm", True, "request"), ("llama.cpp", False, "timings"), ("vllm", False, "metrics")],
)
def test_each_source_of_counts_gives_the_same_row(bench, server, engine, figures, source):
    server.engine, server.per_request_figures = engine, figures
    server.play(DRAFTING)
    row = only_row(bench)
    expected = {
        "prompt": "code",
        "depth": 0,
        "counts_from": source,
        "completion_tokens": 37,
        "first_token_ms": 500,
        "stream_tokens_per_second": 36 / 1.2,
        "effective_tokens_per_second": 36 / 1.5,
        "drafted": 72,
        "accepted": 24,
        "acceptance": 1 / 3,
        "waste": 2 / 3,
        "accepted_length_with_bonus": 3,
        "accepted_length_without_bonus": 2,
        "window": 6,
    }
    assert {name: row[name] for name in expected} == pytest.approx(expected)
    assert row["accepted_per_position"] == [8, 8, 4, 4, 0, 0]
    assert row["drafted_per_position"] == [12] * 6
    assert (row["disturbed"], row["notes"]) == (False, [])


@pytest.mark.parametrize("engine", ["vllm", "llama.cpp"])
def test_the_defaults_skip_a_depth_that_the_server_cannot_hold(bench, server, engine):
    server.engine, server.context = engine, 20_000
    result = bench("spec", URL, "--json").result
    rows, kinds = result["rows"], ["filler", "code", "structured", "edit"]
    assert [(r["prompt"], r["depth"]) for r in rows] == [(k, d) for d in (0, 16384) for k in kinds]
    assert [rows[at + 4]["prompt_tokens"] - rows[at]["prompt_tokens"] for at in range(4)] == [
        16384
    ] * 4
    assert {(body["max_tokens"], body["temperature"]) for body in server.bodies} == {(128, 0)}
    assert len({body["messages"][0]["content"] for body in server.bodies[4:]}) == 1
    assert "Skipped depth 32,768" in result["notes"][0]


def test_without_tokenize_or_a_stated_context_sizes_are_estimated_and_said_to_be(bench, server):
    server.engine, server.context = "plain", 2000
    outcome = spec(bench, "--depth", "0,1K", "--depth", 4000)
    shallow, deep = outcome.result["rows"]
    assert deep["prompt_tokens"] - shallow["prompt_tokens"] == pytest.approx(1024, rel=0.03)
    estimated, skipped = outcome.result["notes"]
    assert outcome.status == 0 and "no /tokenize" in estimated and "depth 4,000" in skipped


def test_no_depth_that_fits_is_an_error(bench, server, tmp_path):
    outcome = spec(bench, "--depth", "128K")
    assert (outcome.status, outcome.out) == (2, "") and "context of 65,536" in outcome.err
    assert not list(tmp_path.iterdir())


def test_missing_metrics_leave_the_counts_unknown(bench, server):
    server.missing = ("/metrics",)
    server.play(DRAFTING)
    row = only_row(bench)
    assert {row[name] for name in ("drafted", "accepted", "acceptance", "window")} == {None}
    assert row["stream_tokens_per_second"] == pytest.approx(30)
    assert "/metrics is missing" in bench("spec", URL, "--depth", 0).out


def test_timings_alone_give_no_accepted_length(bench, server):
    server.engine, server.missing = "llama.cpp", ("/metrics",)
    server.play(DRAFTING, Turn())
    row = only_row(bench)
    assert (row["drafted"], row["window"], row["accepted_length_with_bonus"]) == (72, None, None)
    assert "does not count its rounds" in row["notes"][0]
    row = only_row(bench)
    assert (row["drafted"], row["acceptance"]) == (0, None) and "Nothing" in row["notes"][0]


@pytest.mark.parametrize(
    ("figures", "drafted", "harm"), [(False, 172, "the counts and rates"), (True, 72, "the rates")]
)
def test_other_traffic_is_a_warning(bench, server, figures, drafted, harm):
    server.per_request_figures = figures
    traffic = {"generated": 20, "drafts": 20, "draft_tokens": 100}
    server.play(Turn(window=6, accepts=(4, 0, 2), traffic=traffic))
    result = spec(bench, "--depth", 0).result
    (row,) = result["rows"]
    assert (row["disturbed"], row["drafted"]) == (True, drafted)
    assert row["notes"] == [f"Other traffic on the server disturbed {harm}"]
    assert bool(result["findings"]) == figures


def test_counters_that_fall_are_not_used(bench, server):
    server.play(Turn(window=6, traffic={"draft_tokens": -900}))
    row = only_row(bench)
    assert row["drafted"] is None and "were reset" in row["notes"][0]


def test_a_chunk_is_never_taken_for_a_token(bench, server):
    server.usage = False
    server.play(DRAFTING)
    assert only_row(bench)["stream_tokens_per_second"] == pytest.approx(30)  # from token ids
    server.engine = "plain"
    row = only_row(bench)
    assert (row["completion_tokens"], row["stream_tokens_per_second"]) == (None, None)
    assert "no token counts" in row["notes"][0]


def test_a_reply_that_arrives_at_once_has_no_rate(bench, server):
    server.play(Turn(round_seconds=0, closing_seconds=0.001))
    row = only_row(bench)
    assert row["effective_tokens_per_second"] is None and "at once" in row["notes"][0]


def test_tokens_without_text_take_time_too():
    reply = TimedReply()
    for now, text in enumerate(["a", "b", "", "", ""], 1):
        reply.add({"choices": [{"delta": {"content": text}, "token_ids": [0]}]}, now)
    assert reply.stream_rate == 1


@pytest.mark.parametrize(
    ("shallow", "deep", "phrases"),
    [
        ((4,), (0,) * 12 + (1,), ["collapses from 26.7% at depth 0 to 0.5% at depth 1,024"]),
        ((2, 0, 1, 3), (2, 0, 1, 3), ["no collapse", "try a window of 2", "more than 10%"]),
        ((15, 15, 3), (15, 15, 3), ["a longer window may be faster"]),
        ((15, 9, 14, 12), (15, 9, 14, 12), ["the window fits"]),
        ((0,) * 9 + (1,), (0,) * 9 + (1,), ["trained for other weights"]),
    ],
)
def test_the_rows_are_explained(bench, server, shallow, deep, phrases):
    server.play(Turn(window=15, accepts=shallow), Turn(window=15, accepts=deep))
    findings = " ".join(spec(bench, "--depth", 0, 1024, tokens=201).result["findings"])
    assert all(phrase in findings for phrase in phrases), findings


def test_leadout_is_not_told_what_window_to_choose(bench, server):
    figures = {
        "num_spec_steps": 10,
        "num_draft_tokens": 60,
        "num_accepted_draft_tokens": 10,
        "acceptance_histogram": [0, 10] + [0] * 14,
    }
    server.play(Turn(totals={"metrics": {"speculative_decoding": figures}}))
    assert "try a window of 1" in spec(bench, "--depth", 0).result["findings"][0]
    server.engine = "leadout"
    assert "varied its window" in spec(bench, "--depth", 0).result["findings"][0]


def test_a_drafter_that_is_paused_at_depth_is_a_collapse_too(bench, server):
    server.play(Turn(window=4, accepts=(3,)), Turn())
    findings = spec(bench, "--depth", 0, 1024, tokens=129).result["findings"]
    assert "share of the reply collapses from 74.4% at depth 0 to 0.0%" in findings[0]


@given(
    st.lists(
        st.integers(1, 6).flatmap(lambda n: st.tuples(st.just(n), st.integers(0, n))), min_size=1
    )
)
def test_positions_follow_from_the_steps_that_vllm_lists(steps):
    drafted, accepted = map(list, zip(*steps, strict=True))
    figures = {
        "num_spec_steps": len(steps),
        "num_draft_tokens": sum(drafted),
        "num_accepted_draft_tokens": sum(accepted),
        "acceptance_histogram": [accepted.count(n) for n in range(7)],
        "per_step_drafted": drafted,
        "per_step_accepted": accepted,
    }
    counts = drafts.count(TimedReply(speculation=figures), None).drafts
    assert counts.drafted_per_position == [sum(n >= at for n in drafted) for at in range(1, 7)]
    assert counts.accepted_per_position == [sum(n >= at for n in accepted) for at in range(1, 7)]


@pytest.mark.parametrize("counts", [(3, 9), (-1, -2), ("many", 1), (None, 1), (1e400, 1)])
def test_impossible_counts_are_unknown(counts):
    figures = dict(zip(("num_draft_tokens", "num_accepted_draft_tokens"), counts, strict=True))
    timings = dict(zip(("draft_n", "draft_n_accepted"), counts, strict=True))
    reply = TimedReply(speculation={"num_spec_steps": 1, **figures}, timings=timings)
    assert drafts.count(reply, None).drafts.drafted is None
