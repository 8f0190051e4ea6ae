"""The page at `/`, in headless Chromium."""

import json
import shutil
import threading
from importlib.resources import files

import pytest
from playwright.sync_api import expect, sync_playwright

from chat.models import FUNCTIONS, call
from leadout.engine.interface import GuardEvent
from leadout.errors import LeadoutError, RequestError
from leadout.server.page import FILES, STATUS_PATH
from server.scripted import PATIENCE_SECONDS, ScriptedEngine, serving, wait_until

OFFLINE = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
MARKUP = (
    '<img src=x onerror="document.title=1"><script>document.title=1</script>'
    '<a href="javascript:document.title=1">a</a><style>*{display:none}</style>&lt;b&gt;'
)
MARKDOWN = """\
# Plan
Some **bold, *nested* text**, `a < b`, 2 * 3 * 4, snake_case_name and [a link](http://127.0.0.1/a_(b)).

3. three
   - inner
     ```sh
     ls
     ```

4. four

> quoted

| key | value |
|---|---:|
| a \\| b ||

---
```python
def f():
    return "**"
```
End \U0001f6b2"""


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("the page's tests need chromium on PATH")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=OFFLINE.split())


@pytest.fixture
def visit(browser):
    """Opens a server's page, which must raise nothing and ask no other server for anything."""
    context, faults = browser.new_context(), []

    def open_page(http):
        page, home = context.new_page(), str(http.base_url)
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith(home) or faults.append(sent.url))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(home)
        return page

    yield open_page
    context.close()
    assert faults == []


@pytest.fixture
def page(visit, http):
    return visit(http)


def send(page, text="hi"):
    page.get_by_label("Message", exact=True).fill(text)
    page.keyboard.press("Enter")


def ask(page, text="hi"):
    """The reply, once it has ended."""
    reply = page.locator(".reply").nth(page.locator(".reply").count())
    send(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def offer_tools(page):
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Tools").fill(json.dumps([{"function": each} for each in FUNCTIONS]))
    page.get_by_role("button", name="Done").click()


def test_every_file_is_served_without_a_key_and_no_figure_is(tmp_path):
    stored = {file.name for file in (files("leadout.server") / "static").iterdir()}
    assert stored == {name for name, _ in FILES.values()}
    with serving(ScriptedEngine(tmp_path), api_keys=("secret",)) as http:
        for path in FILES:
            assert "default-src 'none'" in http.get(path).headers["content-security-policy"]
        for path in (STATUS_PATH, "/page/other.js", "/page/%2e%2e/page.py"):
            assert http.get(path).status_code == 401


def test_markup_stays_text_wherever_it_stands(page, engine):
    offer_tools(page)
    links = "[b](javascript:document.title=1) ![c](http://127.0.0.1:1/c.png)"
    content = f"{MARKUP}\n\n{links}\n\n```\n{MARKUP}\n```\n\n| {MARKUP} |\n|-|"
    engine.say(f"{MARKUP}</think>{content}{call('write', text=MARKUP)}", burst=9)
    reply = ask(page, MARKUP)
    for place in (".user", ".reasoning div", ".reply p", ".reply .markdown pre", "th"):
        assert page.locator(place).first.text_content().strip() == MARKUP
    assert json.loads(reply.locator(".call pre").text_content()) == {"text": MARKUP}
    engine.say(refusal=RequestError(MARKUP))
    send(page)
    expect(page.locator("#turns > .error")).to_have_text(MARKUP)
    assert page.locator("#turns").locator("img, script, style").count() == 0
    assert page.locator("#turns a").evaluate_all("all => all.map(a => a.protocol)") == ["http:"]
    assert page.title() == "Leadout"


def test_markdown(page, engine):
    engine.say(f"</think>{MARKDOWN}", burst=3)
    body = ask(page).locator(".markdown")
    expected = {
        "h3": ["Plan"],
        "strong": ["bold, nested text"],
        "em": ["nested"],
        "p > code": ["a < b"],
        "a[href='http://127.0.0.1/a_(b)']": ["a link"],
        "ol[start='3'] > li > p": ["three", "four"],
        "ol ul pre": ["ls\n"],
        "blockquote": ["quoted"],
        "td": [" a | b ", ""],
        "hr + pre": ['def f():\n    return "**"\n'],
        "pre + p": ["End \U0001f6b2"],
    }
    assert {each: body.locator(each).all_text_contents() for each in expected} == expected


def test_markdown_is_the_same_however_it_arrives_and_keeps_its_offsets(page):
    script = """async (source) => {
        const { Markdown } = await import("./page/markdown.js");
        const marks = ["\\n", "\\n\\n", " ", "  ", "- ", "1. ", "> ", "|", "-", "```", "`", "*",
                       "**", "_", "#", "a", "\\\\", "\\r\\n"];
        let seed = 1;
        const pick = () => marks[(seed = (seed * 48271) % 2147483647) % marks.length];
        const random = Array.from({ length: 150 }, () => Array.from({ length: 40 }, pick).join(""));
        const deep = [">".repeat(9999), "- ".repeat(9999) + "a", "*a ".repeat(9999)];
        return [source, ...random, ...deep].filter((text) => {
            let misplaced = false;
            const paint = (piece, at) => ((misplaced ||= !text.startsWith(piece, at)), piece);
            const [whole, grown] = [new Markdown(paint), new Markdown(paint)];
            whole.show(text);
            for (let end = 0; end < 400; end++) grown.show(text.slice(0, end));
            grown.show(text);
            return misplaced || whole.node.outerHTML !== grown.node.outerHTML;
        });
    }"""
    assert page.evaluate(script, MARKDOWN) == []


def test_tokens_are_coloured_by_origin_and_the_figures_follow(page, engine):
    engine.say("</think>XY**Z**WXYZ", burst=4)
    reply = ask(page)
    # A token for each character, and every fourth token is the target's.
    assert reply.locator(".markdown .target").all_text_contents() == ["Z"]
    assert "".join(reply.locator(".markdown .dflash").all_text_contents()) == "XYZWXY"
    expect(page.locator("#depths")).to_have_attribute("aria-label", "Latest depths: 4, 4, 4, 4")
    expect(page.locator("#positions > div").first).to_have_attribute("title", "Position 1: 3 of 4")
    expect(page.locator("#per-round")).to_have_text("3.25")
    expect(page.locator("#accepted")).to_have_text("56%")
    drafted = reply.locator(".dflash").first
    expect(drafted).not_to_have_css("background-color", "rgba(0, 0, 0, 0)")
    page.get_by_role("switch").press("Space")
    expect(drafted).to_have_css("background-color", "rgba(0, 0, 0, 0)")


def test_reasoning_and_calls_are_folded_and_sent_back(page, engine):
    offer_tools(page)
    turn = f"I need both.</think>{call('read', path='a.py')}{call('ls', dir='src')}"
    engine.say(turn, burst=99)
    reply = ask(page)
    expect(reply.get_by_text("I need both.")).to_be_hidden()
    reply.locator(".reasoning summary").press("Enter")
    expect(reply.get_by_text("I need both.")).to_be_visible()
    page.get_by_label("Result of read").fill("x = 1")
    page.get_by_role("button", name="Send results").click()
    expect(page.locator(".reply .markdown").last).to_have_text("ok")
    assert f"<think>{turn}</assistant>" in engine.prompt()
    assert "<tool>x = 1</tool>" in engine.prompt()


def test_escape_stops_a_reply_and_a_failure_loses_nothing(page, engine):
    script = engine.say("</think>So far", gate=threading.Event())
    send(page)
    expect(page.locator(".reply .markdown")).to_have_text("So far")
    page.keyboard.press("Escape")
    expect(page.locator(".reply footer")).to_contain_text("unfinished")
    wait_until(script.cancelled.is_set)
    engine.say(error=LeadoutError("the engine failed"))
    send(page, "a long question")
    expect(page.locator("#turns > .error")).to_contain_text("the engine failed")
    expect(page.get_by_label("Message", exact=True)).to_have_value("a long question")
    page.get_by_role("button", name="New chat").click()
    ask(page, "afresh")
    assert "So far" not in engine.prompt()


def test_a_key_then_warnings_and_memory_at_phone_width(visit, tmp_path):
    engine = ScriptedEngine(tmp_path, memory_plan={"weights": 3 * 2**30, "cache": 2**29})
    engine._stats.drafter_warning = "The drafter's acceptance has collapsed."
    with serving(engine, api_keys=("s\u00e9cret",)) as http:
        page = visit(http)
        page.set_viewport_size({"width": 360, "height": 700})
        for key in ("wrong", "s\u00e9cret"):
            expect(page.get_by_label("API key", exact=True)).to_be_focused()
            expect(page.get_by_text("That key was refused.")).to_be_visible(visible=key != "wrong")
            page.keyboard.type(key)
            page.keyboard.press("Enter")
        event = GuardEvent("cycle", "reasoning", "closed", 812)
        engine.say(f"hm</think>{'x' * 300}\n\n```\n{'y' * 300}\n```", burst=50, event=event)
        expect(ask(page).locator(".notice")).to_contain_text("the loop guard closed it")
        overflow = "e => e.scrollWidth - e.clientWidth"
        assert [page.locator(each).evaluate(overflow) for each in ("html", "#scroller")] == [0, 0]
        page.reload()
        page.get_by_role("button", name="Figures").click()
        expect(page.locator("#warnings .notice")).to_contain_text(["has collapsed", str(event)])
        expect(page.locator("#memory-total")).to_have_text("3.50 GiB")
        expect(page.locator("#memory dd").first).to_be_visible()
    expect(page.locator("#trouble")).to_have_text("The server does not answer.")
