import json
import shutil
from pathlib import Path

import pytest

from leadout.tools.bench import drafts
from leadout.tools.bench.reply import TimedReply
from support.simulated_server import URL, Turn

SWITCHES = {"leadout": ("speculation", False), "llama.cpp": ("speculative.n_max", 0)}
# Of 37 tokens, 24 are drafts. The 36 after the first take 1.2 s, and 3.6 s when plain.
DRAFTING = Turn(window=6, accepts=(4, 0, 2))
PLAIN = Turn()
WORDS = ("spec", URL, "--prompts", "code", "--depth", 0, "--max-tokens", 37)


@pytest.fixture(autouse=True)
def _leadout(server):
    server.engine, server.per_request_figures = "leadout", True


def is_plain(body):
    return any(body.get(field) == value for field, value in SWITCHES.values())


def obey(server, drafting=(DRAFTING,), plain=(PLAIN,)):
    """Each side's replies in order, and then its last one again."""
    queues = {False: list(drafting), True: list(plain)}

    def turn(body):
        queue = queues[is_plain(body)]
        return queue.pop(0) if len(queue) > 1 else queue[0]

    server.turn = turn


def drafting(round_seconds, **changes):
    return Turn(window=6, accepts=(4, 0, 2), round_seconds=round_seconds, **changes)


def bands(*counts):
    return {
        "num_spec_steps": 12,
        "num_draft_tokens": 72,
        "num_accepted_draft_tokens": 24,
        "by_context": [
            dict(zip(("drafter", "drafted", "accepted"), each, strict=True)) for each in counts
        ],
    }


@pytest.mark.parametrize("engine", SWITCHES)
def test_the_sides_take_turns_and_their_medians_give_the_speed_up(bench, server, engine):
    server.engine = engine
    obey(server, [drafting(0.2), DRAFTING, drafting(0.05)], [PLAIN, Turn(round_seconds=1), PLAIN])
    result = bench(*WORDS, "--json").result
    (row,) = result["rows"]
    assert list(map(is_plain, server.bodies)) == [False, True, True, False, False, True]
    assert server.bodies[1] == server.bodies[0] | dict([SWITCHES[engine]])
    assert row["effective_samples"] == pytest.approx([15, 30, 60])
    assert row["plain_samples"] == pytest.approx([10, 1, 10])
    rates = [row[f"{side}_tokens_per_second"] for side in ("effective", "stream", "plain")]
    assert [*rates, row["speed_up"]] == pytest.approx([30, 30, 10, 3])
    assert (row["spread"], row["speed_up_ceiling"]) == pytest.approx((9, 3))
    assert (row["drafted"], row["notes"], result["notes"]) == (72, [], [])


def test_a_cached_prompt_is_no_advantage(bench, server):
    obey(server, [drafting(0.1, first_token_seconds=90)], [Turn(first_token_seconds=0.01)])
    (row,) = bench(*WORDS, "--json", "--pairs", 1).result["rows"]
    assert (row["speed_up"], row["first_token_ms"]) == pytest.approx((3, 90_000))


@pytest.mark.parametrize(
    ("seconds", "verdict"),
    [
        ((0.2, 0.1, 0.1), "code: speculation pays. The speed-up is 3.00 at depth 0 (spread 100%)."),
        ((0.27, 0.27, 0.28), "speculation pays"),
        ((0.6, 0.6, 0.6), "is slower than plain decoding"),
        # Every request beats the other side's, by less than they differ among themselves.
        ((0.2, 0.25, 0.29), "makes no clear difference"),
        ((0.31, 0.35, 0.45), "makes no clear difference"),
        ((0.29, 0.29, 0.29), "makes no clear difference"),
        ((0.2, 0.2, 0.4), "makes no clear difference"),
    ],
)
def test_only_a_clear_difference_is_called_one(bench, server, seconds, verdict):
    obey(server, map(drafting, seconds))
    assert verdict in bench(*WORDS, "--json").result["findings"][0]


@pytest.mark.parametrize(
    ("speed_up", "finding"),
    [
        (
            1.19,
            "code: no verdict, since too few drafts were accepted to explain the timings. "
            "The speed-up is 1.19 at depth 0 (spread 0%; the counts allow 1.02).",
        ),
        (1.06, "code: speculation makes no clear difference. The speed-up is 1.06 at depth 0"),
    ],
)
def test_one_accepted_token_in_48_never_pays(bench, server, speed_up, finding):
    seconds = 0.1 * 47 / 46 / speed_up
    obey(server, [Turn(window=1, accepts=(1,) + (0,) * 47, round_seconds=seconds)])
    result = bench(*WORDS, "--max-tokens", 48, "--json").result
    assert result["rows"][0]["accepted"] == 1 and result["findings"][0].startswith(finding)


def test_one_pair_gives_no_verdict(bench, server):
    obey(server)
    result = bench(*WORDS, "--pairs", 1, "--json").result
    assert result["rows"][0]["spread"] is None and "no verdict" in result["findings"][0]


@pytest.mark.parametrize(("drafter", "blamed"), [("dflash", True), ("ngram", False)])
def test_missed_copies_are_not_blamed_on_a_drafters_weights(bench, server, drafter, blamed):
    counts = {"num_draft_tokens": 360, "num_accepted_draft_tokens": 1}
    figures = bands((drafter, 360, 1)) | counts
    obey(server, [Turn(totals={"metrics": {"speculative_decoding": figures}})])
    assert ("other weights" in bench(*WORDS).out) == blamed


@pytest.mark.parametrize(
    ("engine", "plain", "cause", "requests"),
    [
        ("vllm", PLAIN, "no known way to stop drafting", 2),
        ("llama.cpp", DRAFTING, "ignores the field speculative.n_max", 3),
        ("leadout", DRAFTING, "ignores the field speculation", 3),
        ("leadout", Turn(refusal=(400, {"error": "no"})), "refuses the field speculation", 3),
        ("leadout", Turn(totals={"metrics": None}), "no counts show", 3),
    ],
)
def test_without_a_switch_that_is_seen_to_work_there_is_no_speed_up(
    bench, server, engine, plain, cause, requests
):
    server.engine, server.missing = engine, ("/metrics",)
    obey(server, plain=[plain])
    outcome = bench(*WORDS, "--prompts", "edit", "-o", "run.json")
    result = json.loads(Path("run.json").read_text())
    assert {(r["plain_tokens_per_second"], r["speed_up"]) for r in result["rows"]} == {(None, None)}
    assert outcome.status == 0 and len(server.bodies) == requests
    assert outcome.out.count(cause) == 1 and "Speed-up" not in outcome.out


@pytest.mark.parametrize(("turn", "flags"), [(PLAIN, ()), (DRAFTING, ("--pairs", 0))])
def test_one_request_is_sent_if_nothing_is_to_be_compared(bench, server, turn, flags):
    obey(server, [turn])
    (row,) = bench(*WORDS, "--json", *flags).result["rows"]
    assert len(server.bodies) == 1 and row["speed_up"] is None


def test_a_drafter_that_remembers_the_first_reply_does_not_profit(bench, server):
    server.engine = "llama.cpp"
    obey(server, [DRAFTING, Turn(window=6, accepts=(5,))])
    (row,) = bench(*WORDS, "--json").result["rows"]
    assert row["speed_up"] == pytest.approx(3) and "remembers" in row["notes"][0]


def test_a_disturbed_pair_is_left_out(bench, server):
    crowded = Turn(round_seconds=1, traffic={"generated": 5})
    obey(server, plain=[crowded, PLAIN, crowded])
    (row,) = bench(*WORDS, "--json").result["rows"]
    assert row["plain_samples"] == pytest.approx([10])
    (row,) = bench(*WORDS, "--json").result["rows"]
    assert row["speed_up"] is None and "every pair" in row["notes"][0]


def test_a_plain_request_that_fails_is_a_failure(bench, server):
    obey(server, plain=[Turn(halfway=b"")])
    outcome = bench(*WORDS, "--json")
    assert outcome.status == 1 and "cut off" in outcome.result["rows"][0]["error"]


def test_both_sides_sample_alike_and_the_switch_lies_over_extra_fields(bench, server):
    obey(server, plain=[Turn("Some other reply.")])
    flags = ("--temperature", 1, "--extra-body.speculation", "true", "--pairs", 1, "--json")
    (row,) = bench(*WORDS, *flags).result["rows"]
    assert [(body["seed"], body["speculation"]) for body in server.bodies] == [
        (1, True),
        (1, False),
    ]
    assert row["notes"] == ["The reply is not the same without speculation"]


def test_every_report_has_the_speed_up_and_each_drafters_share(bench, server):
    figures = bands(("dflash", 30, 10), ("ngram", 12, 6), ("dflash", 30, 8))
    obey(server, [drafting(0.1, totals={"metrics": {"speculative_decoding": figures}})])
    cells = ["code", "0", "10.0", "30.0", "3.00", "0%", "3.00", "48.6%", "16.2%"]
    assert cells in map(str.split, bench(*WORDS, "-o", "run.json").out.splitlines())
    post = bench("compare", "run.json", "--markdown", "--html", "report.html").out
    assert "| Speed-up | Spread | Ceiling | dflash | ngram |" in post and " | ".join(cells) in post
    page = Path("report.html").read_text()
    assert "Speed-up over plain" in page and all(f">{cell}</td>" in page for cell in cells)
    (row,) = bench("compare", "run.json", "--json").result["runs"][0]["rows"]
    assert row["by_drafter"]["dflash"] == {"drafted": 60, "accepted": 18}
    assert row["drafter_shares"] == pytest.approx({"dflash": 18 / 37, "ngram": 6 / 37})


@pytest.mark.parametrize("counts", [("ngram", 72, 23), (None, 72, 24), ("ngram", "many", 24)])
def test_drafters_counts_that_cannot_be_true_cost_no_others(counts):
    counted = drafts.count(TimedReply(speculation=bands(counts)), None).drafts
    assert (counted.by_drafter, counted.accepted) == (None, 24)


def test_a_result_from_before_the_speed_up_opens_whole(bench, server, stored):
    """Release b5c76c8 wrote the file."""
    copy = shutil.copy(stored / "bench" / "spec-simulated.json", "old.json")
    released = json.loads(Path(copy).read_text())
    obey(server)
    bench(*WORDS, "-o", "new.json")
    old, new = bench("compare", "old.json", "new.json", "--json").result["runs"]
    for written, read in zip(released["rows"], old["rows"], strict=True):
        assert written.items() <= read.items() and read["speed_up"] is None
    assert new["rows"][0]["speed_up"] == pytest.approx(3)
    shown = bench("compare", "old.json", "new.json", "--html", "report.html").out
    assert released["findings"] and all(finding in shown for finding in released["findings"])
