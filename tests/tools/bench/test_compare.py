import copy
import io
import json
import re
import sys
from html.parser import HTMLParser
from pathlib import Path

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from leadout.tools.bench.report import markdown
from leadout.tools.bench.report.blocks import Section, Table
from leadout.tools.bench.text import printable
from support.simulated_server import URL, Turn

FILES = ("speed.json", "spec.json", "loops.json", "listing.json")
HOSTILE = '<img src=x onerror="f()">|[red]*a* [l](http://x) \x1b[2J'
RECORD = {
    "promptTokens": 512,
    "outputTokens": 256,
    "batchSize": 1,
    "tokSOut": 61.5,
    "ttftMs": None,
    "verifiedRun": True,
    "model": {"hfId": "org/model"},
    "engine": {"engineName": "llama.cpp", "quantization": "Q4_K_M"},
    "hardware": {"hwClass": "DISCRETE_GPU", "gpuName": "RTX 3090", "gpuCount": 2, "vramGb": 24},
    "engineFlags": None,
}


@pytest.fixture
def results(bench, server):
    server.model = HOSTILE
    server.play(Turn(window=4, accepts=(3, 0)))
    shared = ("http://spark.invalid", "--max-tokens", 21, "--label", HOSTILE, "-o")
    bench("speed", *shared, "speed.json", "--prompt-tokens", 200, "--concurrency", 1, 2)
    bench("spec", *shared, "spec.json", "--depth", 0, 200, "--prompts", "code")
    bench("loops", *shared, "loops.json", "--requests", 2)
    Path("listing.json").write_text(json.dumps({"speedTests": [RECORD, RECORD], "total": 2}))


class Page(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.attributes, self.texts = set(), set(), []
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, text):
        self.texts.append(text)


def test_the_real_listing(bench, laguna_data):
    (run,) = bench("compare", laguna_data.parent / "speedtest-listing.json", "--json").result[
        "runs"
    ]
    assert list(run["rows"][0].values()) == [
        "vllm on GB10",
        1,
        8192,
        1024,
        21.6,
        3488.54,
        2348.3,
        180.7,
    ]
    assert (run["model"], run["quantization"]) == ("poolside/Laguna-S-2.1-NVFP4", "NVFP4")
    assert run["speculation"] == "dflash, window 15"


def test_results_and_listings_stand_side_by_side(bench, results):
    compared = bench("compare", *FILES, "speed.localmaxxing.json", "--json").result
    ours, spec, loops, listed, twin = compared["runs"]
    assert [row["decode_tokens_per_second"] for row in ours["rows"]] == pytest.approx([25, 25])
    assert (spec["rows"][0]["acceptance"], loops["rows"][0]["passed"]) == (0.375, False)
    assert (listed["run"], twin["run"]) == ("llama.cpp on RTX 3090", "llama.cpp on RTX 3090 (2)")
    assert listed["hardware"] == "2 \u00d7 RTX 3090, 24 GB"
    assert listed["rows"][0]["first_token_ms"] is None
    assert "prompt tokens range from 200 to 512" in compared["notes"][0]
    (alone,) = bench("compare", "speed.localmaxxing.json", "--json").result["runs"]
    assert (alone["source"], alone["rows"][0]["decode_tokens_per_second"]) == ("submission", 25)


def test_runs_of_one_engine_are_named_by_their_files(bench, server):
    for name, tokens in (("before", 8), ("after", 16)):
        bench("spec", URL, "--depth", 0, "--max-tokens", tokens, "-o", f"{name}.json")
    compared = bench("compare", "before.json", "after.json", "--json").result
    assert [run["run"] for run in compared["runs"]] == ["before", "after"]
    assert "differ in max_tokens" in compared["notes"][0]


def test_text_stays_text_in_every_form(bench, results):
    shown = HOSTILE.replace("\x1b", "\ufffd")
    terminal = bench("compare", *FILES, "--html", "report.html").out
    assert "[red]*a*" in terminal and "\x1b" not in terminal
    page = Page(Path("report.html").read_text())
    assert shown in page.texts and {"svg", "figure", "table"} <= page.tags
    assert not page.tags & {"img", "script", "link", "a"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert not re.search(r"url\(|@import", Path("report.html").read_text())
    post = Page(MarkdownIt("js-default").render(bench("compare", *FILES, "--markdown").out))
    assert shown in post.texts and not post.tags & {"img", "a", "em"}


@given(st.text("ab1 .)-+=#*_`~|\\[]<>&;:!/\n", min_size=1).map(printable).filter(bool))
def test_markdown_renders_any_text_as_it_is(text):
    section = Section(text, [Table(["h"], [[text]], caption=text)], findings=[text])
    html = (
        MarkdownIt("commonmark")
        .enable(["table", "strikethrough"])
        .render(markdown.render([section]))
    )
    assert [piece for piece in Page(html).texts if piece.strip()] == [text, "h", text, text, text]


@pytest.mark.parametrize(
    ("flags", "shown"), [((), "61.5 | - |"), (("--markdown",), "61.5 | \u2013 |")]
)
def test_a_locale_that_is_not_utf_8(bench, monkeypatch, flags, shown):
    Path("a.json").write_text(json.dumps([RECORD]))
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written := io.BytesIO(), "ascii"))
    assert bench("compare", "a.json", *flags).status == 0
    assert shown.replace(" ", "") in written.getvalue().decode().replace(" ", "")


def test_a_report_replaces_only_a_report(bench, results):
    before = Path("spec.json").read_bytes()
    assert bench("compare", "--html", "spec.json", "speed.json").status == 2
    assert Path("spec.json").read_bytes() == before
    bench("compare", "spec.json", "--html", "report.html")
    assert "Replaced" in bench("compare", "speed.json", "--html", "report.html").err


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_listing_that_windows_saved(bench, encoding):
    Path("a.json").write_text(json.dumps([RECORD], indent=1), encoding, newline="\r\n")
    assert "61.5" in bench("compare", "a.json").out


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "No such file"),
        (b"", "not JSON"),
        (b'{"speedTests": [{"tokSOut": 1', "line 1, column 30"),
        (b'"\xff"', "not UTF-8"),
        (b"[" * 100_000, "nested too deeply"),
        (b'{"model_type": "laguna"}', "neither a result"),
        (b'{"speedTests": []}', "lists 0 speed tests"),
        (b'[{"tokSOut": 1}, {"tokSOut": NaN}]', "speed test 2: tokSOut"),
        (b'{"tokSOut": "21,6"}', "tokSOut: input should be a valid number"),
        (b'{"format": "leadout-bench", "version": 2, "kind": "spec"}', "upgrade Leadout"),
        (b'{"format": "leadout-bench", "version": 1, "kind": "spec"}', "created: field required"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_file_that_cannot_be_read_is_named_with_the_cause(bench, content, message):
    if content is not None:
        Path("a.json").write_bytes(content)
    outcome = bench("compare", "a.json")
    assert (outcome.status, outcome.out) == (1, "")
    assert "cannot read a.json" in outcome.err and message in outcome.err


@settings(max_examples=80, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.sampled_from(FILES), st.randoms(use_true_random=True))
def test_a_damaged_file_is_shown_or_refused(bench, results, name, random):
    document = json.loads(Path(name).read_text())

    def places(node):
        keys = node if isinstance(node, dict) else range(len(node)) if type(node) is list else ()
        for key in keys:
            yield node, key
            yield from places(node[key])

    node, key = random.choice(list(places(document)))
    damage = random.choice([None, 0, -1, 1e-300, 2**53, 1e308, "", "\ud800", [], {}])
    node[key] = copy.copy(damage)
    Path("damaged.json").write_text(json.dumps(document))
    outcome = bench("compare", "damaged.json", name, "--html", "report.html", "--markdown")
    assert outcome.status == 0 or "cannot read damaged.json" in outcome.err
