"""Taking text from the page while it grows, and typing on a phone."""

import threading

import pytest
from playwright.sync_api import expect

from support.page_steps import INSECURE_HOST, PHONE, ask, box, press, send, unlock
from support.scripted import ScriptedEngine, serving

pytest_plugins = ["support.page_fixtures"]

CODE = 'def f():\n\treturn "<b>é</b>"'
REPLY = f"Try **this**:\n\n```python\n{CODE}\n```\n\nDone."


def pasted(page):
    box(page).fill("")
    page.keyboard.press("ControlOrMeta+V")
    return box(page).input_value()


@pytest.mark.parametrize("host", [None, INSECURE_HOST])
def test_a_reply_and_its_code_are_copied_as_written(visit, tmp_path, host):
    with serving(engine := ScriptedEngine(tmp_path), api_keys=("k",)) as http:
        page = unlock(visit(http, host), "k")
        assert page.evaluate("isSecureContext") == (host is None)
        engine.say(f"private</think>{REPLY}", burst=3)
        ask(page)
        for name, text in (("Copy code", CODE), ("Copy reply", REPLY)):
            press(page, name)
            expect(page.locator("#announcer")).to_have_text("Copied")
            expect(page.get_by_role("button", name=name)).to_be_focused()
            assert pasted(page) == text
            page.locator("#announcer").evaluate("e => e.replaceChildren()")


@pytest.mark.parametrize("opening", ["```\n", "1. Run:\n   ```\n   "])
def test_code_that_grows_keeps_its_selection_its_scroll_and_its_button(page, opening):
    script = """async (opening) => {
        const { Markdown } = await import("./page/markdown.js");
        const markdown = new Markdown();
        document.getElementById("turns").append(markdown.node);
        let text = `${opening}chosen ${"wide ".repeat(99)}`;
        markdown.show(text);
        const [pre, button] = ["pre", "button"].map((tag) => markdown.node.querySelector(tag));
        const line = pre.firstChild.firstChild;
        getSelection().setBaseAndExtent(line, 0, line, 6);
        pre.scrollLeft = 40;
        for (const next of "end\\n   more\\n   ```\\n2. Then\\n\\nthis\\n\\nand this") {
            markdown.show((text += next));
        }
        navigator.clipboard.writeText = (copied) => (text = copied);
        button.click();
        return [String(getSelection()), pre.scrollLeft, button.isConnected, text.slice(-4)];
    }"""
    assert page.evaluate(script, opening) == ["chosen", 40, True, "more"]


def test_a_selection_stops_the_chat_from_moving(page, engine):
    script = engine.say("</think>" + "line\n\n" * 60, burst=99, gate=threading.Event())
    send(page)
    expect(page.locator(".reply p")).to_have_count(60)
    page.locator(".reply p").last.dblclick(position={"x": 5, "y": 10})
    top = page.locator("#scroller").evaluate("e => e.scrollTop")
    page.locator(".reply").evaluate("e => e.style.paddingBottom = '500px'")
    script.gate.set()
    expect(page.locator(".reply")).to_have_attribute("aria-busy", "false")
    assert page.evaluate("String(getSelection())") == "line"
    assert page.locator("#scroller").evaluate("e => e.scrollTop") == top


def test_enter_adds_a_line_on_a_phone(visit, http, engine):
    page = visit(http, viewport=PHONE, is_mobile=True, has_touch=True)
    send(page, "one")
    page.keyboard.type("two")
    page.locator("#send").tap()
    expect(page.locator(".reply")).to_have_attribute("aria-busy", "false")
    assert "<user>one\ntwo</user>" in engine.prompt()
