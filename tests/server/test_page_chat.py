"""A conversation on the page: sending, stopping, settings, tool calls and scrolling."""

import threading

import pytest
from playwright.sync_api import expect

from leadout.errors import LeadoutError, RequestError
from support.chat_models import call
from support.page_steps import PHONE, ask, box, hold_requests, offer_tools, press, send
from support.scripted import wait_until

pytest_plugins = ["support.page_fixtures"]

LONG_REPLY = "</think>" + "line\n\n" * 60
AT_END = "e => e.scrollHeight - e.scrollTop - e.clientHeight < 2"


def draw_frames(page):
    """Scrolls and resizes are reported only when a frame is drawn."""
    page.evaluate(
        "async () => { for (const _ of [1, 2, 3]) await new Promise(requestAnimationFrame) }"
    )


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
    expect(box(page)).to_have_value("a long question")
    page.get_by_role("button", name="New chat").click()
    ask(page, "afresh")
    assert "So far" not in engine.prompt()


@pytest.mark.parametrize("button", ["Stop", "New chat"])
def test_a_question_without_a_reply_comes_back_before_what_was_typed_since(page, button):
    hold_requests(page)
    send(page, "question")
    page.keyboard.type("mo")
    press(page, button)
    expect(box(page)).to_have_value("question\n\nmo")
    box(page).focus()
    page.keyboard.type("re")
    expect(box(page)).to_have_value("question\n\nmore")


def test_an_example_and_a_reload_leave_what_was_typed(page):
    box(page).fill("draft")
    press(page, "Tell a story")
    expect(page.locator(".reply")).to_have_attribute("aria-busy", "false")
    expect(box(page)).to_have_value("draft")
    ask(page, "answered")
    hold_requests(page)
    send(page, "question")
    page.keyboard.type("more")
    page.reload()
    expect(box(page)).to_have_value("question\n\nmore")


def test_a_double_click_sends_once_and_stops_once(page):
    hold_requests(page)
    box(page).fill("question")
    page.locator("#send").dblclick()
    expect(page.locator("#send")).to_have_text("Stop")
    expect(page.locator(".user")).to_have_text("question")
    page.locator("#send").dblclick()
    expect(page.locator("#send")).to_have_text("Send")
    expect(box(page)).to_have_value("question")


def test_settings_outlast_a_reload(page, engine):
    offer_tools(page)
    press(page, "Settings")
    page.get_by_label("System message").fill("Be brief.")
    page.get_by_label("Temperature").fill("0.25")
    page.locator("[name=thinking]").select_option("off")
    page.keyboard.press("Escape")
    page.get_by_role("switch").uncheck()
    page.reload()
    expect(page.get_by_role("switch")).not_to_be_checked()
    expect(page.locator("#open-settings")).to_have_class("changed")
    ask(page)
    assert "The ls tool." in engine.prompt()
    assert engine.prompt().endswith("Be brief.</system><user>hi</user><assistant></think>")
    assert engine.requests[-1].params.temperature == 0.25


def test_the_page_works_where_storage_is_forbidden(page):
    page.add_init_script("""for (const name of ["localStorage", "sessionStorage"])
        Object.defineProperty(window, name, { get() { throw new Error("forbidden"); } });""")
    page.reload()
    offer_tools(page)
    expect(ask(page).locator(".markdown")).to_have_text("ok")


def test_reasoning_and_calls_are_folded_and_sent_back(page, engine):
    offer_tools(page)
    turn = f"I need both.</think>{call('read', path='a.py')}{call('ls', dir='src')}"
    engine.say(turn, burst=99)
    reply = ask(page)
    expect(reply.get_by_text("I need both.")).to_be_hidden()
    reply.locator(".reasoning summary").press("Enter")
    expect(reply.get_by_text("I need both.")).to_be_visible()
    page.get_by_label("Result 1").fill("x = 1")
    page.get_by_role("button", name="Send results").click()
    expect(page.locator(".reply .markdown").last).to_have_text("ok")
    assert f"<think>{turn}</assistant>" in engine.prompt()
    assert "<tool>x = 1</tool>" in engine.prompt()


def test_calls_are_told_apart_and_their_results_take_the_focus(page, engine):
    offer_tools(page)
    engine.say("</think>" + call("read", path="a.py") + call("read", path="b.py"), burst=99)
    reply = ask(page)
    expect(reply.locator("textarea").first).to_be_focused()
    calls = ['1 · read {"path": "a.py"}', '2 · read {"path": "b.py"}']
    expect(reply.locator(".call summary")).to_have_text([f"Call {each}" for each in calls])
    results = [f"Result {each}" for each in calls]
    expect(reply.locator("label")).to_have_text(results)
    page.keyboard.type("x = 1")
    engine.say(refusal=RequestError("refused"))
    press(page, "Send results")
    expect(page.locator("#turns > .error")).to_be_visible()
    expect(page.get_by_label("Result 1")).to_be_focused()
    press(page, "Send results")
    expect(page.locator("#turns > details summary")).to_have_text(results)


def test_a_call_leaves_the_focus_to_typing_and_a_message_takes_typed_results_along(page, engine):
    offer_tools(page)
    script = engine.say(f"</think>{call('now')}", gate=threading.Event())
    send(page)
    page.keyboard.type("And")
    script.gate.set()
    result = page.locator(".results textarea")
    expect(result).to_be_visible()
    expect(box(page)).to_be_focused()
    result.fill("noon")
    ask(page, "And then?")
    assert "<tool>noon</tool><user>And then?</user>" in engine.prompt()


@pytest.mark.parametrize("disturbance", ["a taller box", "the figures", "a lower window"])
def test_the_chat_follows_a_reply_after(page, engine, disturbance):
    page.set_viewport_size(PHONE)
    # The failure's notice makes the conversation longer after the disturbance.
    script = engine.say(LONG_REPLY, burst=99, gate=threading.Event(), error=LeadoutError("failed"))
    send(page)
    expect(page.locator(".reply p")).to_have_count(60)
    if disturbance == "a taller box":
        box(page).fill("a\n" * 8)
    elif disturbance == "the figures":
        press(page, "Figures")
    else:
        page.set_viewport_size({**PHONE, "height": 400})
    draw_frames(page)
    script.gate.set()
    expect(page.locator("#turns > .error")).to_be_attached()
    if disturbance == "the figures":
        press(page, "Figures")
    draw_frames(page)
    assert page.locator("#scroller").evaluate(AT_END)


def test_a_reader_who_scrolls_up_is_left_there_until_back_at_the_end(page, engine):
    page.set_viewport_size(PHONE)
    script = engine.say(LONG_REPLY, burst=99, gate=threading.Event())
    send(page)
    expect(page.locator(".reply p")).to_have_count(60)
    scroller = page.locator("#scroller")
    top = scroller.evaluate("e => e.scrollTop -= 30")
    script.gate.set()
    expect(page.locator(".reply")).to_have_attribute("aria-busy", "false")
    for _ in range(2):
        press(page, "Figures")
        draw_frames(page)
    assert scroller.evaluate("e => e.scrollTop") == top
    scroller.evaluate("e => e.scrollTop = e.scrollHeight")
    draw_frames(page)
    box(page).fill("a\n" * 8)
    draw_frames(page)
    assert scroller.evaluate(AT_END)
