"""Running requests on the page: where one's own stands, and steering any of the key's."""

import threading

from playwright.sync_api import expect

from leadout.server.keys import Key
from support.page_steps import send, unlock
from support.scripted import ScriptedEngine, serving, wait_until

pytest_plugins = ["support.page_fixtures"]


def test_a_reply_tells_waiting_from_reading(visit, tmp_path):
    engine = ScriptedEngine(tmp_path)
    # The test moves the request along, as a scheduler would.
    engine.submit = lambda request, _: engine.requests.append(request) or (lambda: None)
    with serving(engine) as http:
        send(page := visit(http), "a question " * 9)
        footer, row = page.locator(".reply footer"), page.locator("#requests li")
        expect(footer).to_contain_text("Waiting for other requests")
        expect(row).to_contain_text("this chat")
        [request] = engine.requests
        request.status.place, request.status.computed_tokens = "running", 7
        expect(footer).to_have_text(f"Reading the prompt · 7 of {len(request.prompt)} tokens")
        expect(page.get_by_role("progressbar")).to_be_visible()
        expect(page.get_by_role("button", name="Answer now")).to_have_count(0)
        row.get_by_role("button", name="End").click()
        expect(page.locator("#turns > .error")).to_contain_text("was ended")


def test_a_reply_offers_to_answer_now_only_while_it_reasons(page, engine):
    script = engine.say("Hm, but wait", gate=threading.Event())
    send(page)
    button = page.locator(".reply").get_by_role("button", name="Answer now")
    page.route("**/answer", lambda route: route.abort(), times=1)
    button.click()
    expect(page.locator(".reply .error")).to_have_text("The server does not answer.")
    button.click()
    wait_until(lambda: page.title() and engine.requests[0].status.wants_answer)
    script.gate.set()
    expect(page.locator(".reply")).to_have_attribute("aria-busy", "false")
    script = engine.say("Hm</think>So", gate=threading.Event())
    send(page)
    expect(page.locator(".markdown").last).to_have_text("So")
    expect(button).to_have_count(0)
    script.gate.set()


def test_an_administrator_ends_one_of_two_requests_with_one_id(visit, tmp_path):
    engine, keys = ScriptedEngine(tmp_path), (Key("ann", "a"), Key("root", "r", admin=True))
    first, second = (engine.say("hm", gate=threading.Event()) for _ in keys)
    with serving(engine, named_keys=keys) as http:
        body, streams = {"prompt": "x", "stream": True}, []
        for key in keys:
            headers = {"x-api-key": key.secret, "x-request-id": "job+1"}
            request = http.build_request("POST", "/v1/completions", json=body, headers=headers)
            streams.append(http.send(request, stream=True))
        rows = (page := unlock(visit(http), "r")).locator("#requests li")
        expect(rows).to_contain_text(["ann · job+1", "root · job+1"])
        rows.first.get_by_role("button", name="End").click()
        # Under the pointer, the other request does not take its place.
        expect(rows.locator("b")).to_have_text(["Ended", "Answering"])
        assert first.cancelled.is_set() and not second.cancelled.is_set()
        page.mouse.move(0, 0)
        expect(rows).to_contain_text(["root · job+1"])
        expect(rows).to_have_count(1)
        second.gate.set()
