"""The page's figures and warnings, and what it shows of a server that is gone."""

import pytest
from playwright.sync_api import expect

from leadout.engine.interface import GuardEvent
from support.page_steps import PHONE, ask, box, offer_tools, press, send
from support.scripted import ScriptedEngine, serving

pytest_plugins = ["support.page_fixtures"]

COLLAPSED = "The drafter's acceptance has collapsed."


def test_tokens_are_coloured_by_origin_and_the_figures_follow(page, engine):
    engine.say("</think>XY~~Z~~WXYZ", burst=4)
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


def test_a_reply_ends_well_where_usage_is_forced(visit, tmp_path):
    with serving(ScriptedEngine(tmp_path), force_include_usage=True) as http:
        page = visit(http)
        expect(ask(page).locator(".markdown")).to_have_text("ok")
        assert page.locator("#turns > .error").count() == 0


def test_a_full_context_is_told_from_the_output_limit(visit, tmp_path):
    engine = ScriptedEngine(tmp_path, max_model_len=200)
    with serving(engine) as http:
        page = visit(http)
        expect(page.locator("#model")).to_contain_text("context 200")
        for limit, remark in ((20, "reached the output limit"), (199, "filled the context")):
            press(page, "Settings")
            page.get_by_label("Output limit").fill(str(limit))
            press(page, "Done")
            engine.say("</think>" + "X" * 200, burst=50)
            assert ask(page).locator("footer").inner_text().endswith(remark)


def test_reasoning_tokens_are_the_servers_count(page, engine, http):
    for _ in range(2):
        engine.say("\U0001f6b2\U0001f6b2 世界\n\n</think>ok")
    body = {"messages": [{"role": "user", "content": "hi"}]}
    usage = http.post("/v1/chat/completions", json=body).json()["usage"]
    counted = usage["completion_tokens_details"]["reasoning_tokens"]
    assert ask(page).locator(".reasoning summary").inner_text() == f"Reasoning · {counted} tokens"


def test_a_reply_that_arrives_at_once_has_no_speed(page, engine):
    page.evaluate("() => { let now = 0; performance.now = () => (now += 0.01); }")
    engine.say("</think>XYZXYZ")
    expect(ask(page).locator("footer")).to_have_text("8 tokens")
    expect(page.locator("#speed")).to_have_text("\N{EN DASH}")


@pytest.mark.parametrize(
    ("arrivals", "since", "speed"),
    [
        ([1000, 1500, 2000], 0, 2),
        ([1000] + [1001] * 500 + [1501, 2001], 0, 2),
        ([1000] + [2000] * 500 + [2001], 2000, None),
        ([1000, 2000, 2250, 2500], 2100, 4),
        ([1000, 2000], 5000, None),
    ],
    ids=["steady", "bunched at first", "bunched of late", "of late", "stalled"],
)
def test_speed_comes_only_from_rounds_that_arrived_apart(page, arrivals, since, speed):
    script = """async ([arrivals, since]) => {
        const reply = new (await import("./page/turn.js")).Reply();
        reply.rounds = arrivals.map((time) => ({ time, tokens: 1 }));
        return reply.speed(since);
    }"""
    assert page.evaluate(script, [arrivals, since]) == speed


def test_a_key_then_warnings_and_memory_at_phone_width(visit, tmp_path):
    memory = {"weights": 3 * 2**30, "cache": 2**29}
    engine = ScriptedEngine(tmp_path, memory_plan=memory, has_disk_cache=True, slow_tier="host")
    engine._stats.expert_reads, engine._stats.expert_misses = 100, 25
    engine._stats.prefix_queried_tokens = 100
    engine._stats.prefix_hit_tokens, engine._stats.prefix_disk_hit_tokens = 90, 30
    engine._stats.drafter_warning = COLLAPSED
    with serving(engine, api_keys=("s\u00e9cret",)) as http:
        page = visit(http)
        page.set_viewport_size(PHONE)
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
        expect(page.locator("#prefix-hits, #disk-hits")).to_have_text(["60%", "30%"])
        expect(page.locator("#experts dd:visible")).to_have_text(["75%", "host memory"])
    expect(page.locator("#trouble")).to_have_text("The server does not answer.")


def test_a_dismissed_warning_stays_away_and_a_new_one_shows(visit, tmp_path):
    engine = ScriptedEngine(tmp_path)
    engine._stats.drafter_warning = COLLAPSED
    event = GuardEvent("cycle", "reasoning", "closed", 812)
    with serving(engine) as http:
        page = visit(http)
        warnings = page.locator("#warnings .notice")
        engine.say("hm</think>ok", event=event)
        ask(page)
        for left in (2, 1):
            expect(warnings).to_have_count(left)
            warnings.first.get_by_role("button", name="Dismiss").click()
        expect(page.locator("#warnings-section")).to_be_hidden()
        expect(page.locator("#show-figures")).not_to_have_class("warned")
        page.reload()
        engine.say("hm</think>ok", event=event)
        ask(page)
        expect(warnings).to_have_count(1)
        expect(warnings).to_contain_text(str(event))


@pytest.mark.parametrize("view", ["chat", "Figures", "Settings"])
def test_a_dead_server_shows_on_every_view_of_a_phone_until_it_is_back(visit, tmp_path, view):
    engine = ScriptedEngine(tmp_path)
    engine._stats.running = 1
    with serving(engine) as http:
        page = visit(http)
        page.set_viewport_size(PHONE)
        expect(page.locator("#running")).to_have_text("1")
        page.route("**/*", lambda route: route.abort("connectionrefused"))
        send(page, "question")
        expect(page.locator("#turns > .error")).to_be_visible()
        if view != "chat":
            press(page, view)
        alert = (
            page.locator("#settings" if view == "Settings" else "body").get_by_role("alert").first
        )
        expect(alert).to_have_text("The server does not answer.")
        expect(alert).to_be_in_viewport()
        expect(page.locator("#running")).to_have_text("\N{EN DASH}")
        page.unroute_all()
        expect(page.locator("#running")).to_have_text("1")
        expect(page.locator(".error:not([hidden])")).to_have_count(0)
        expect(box(page)).to_have_value("question")


def test_a_message_sent_while_the_model_loads_waits_for_its_reply(page):
    # A loading server accepts requests, and holds them.
    page.route("**/*", lambda route: None)
    page.evaluate("""() => {
        const timeout = AbortSignal.timeout.bind(AbortSignal);
        AbortSignal.timeout = (milliseconds) => timeout(milliseconds / 10);
    }""")
    send(page, "question")
    expect(page.locator("#trouble")).to_have_text("The server does not answer.")
    expect(page.locator("#running")).to_have_text("\N{EN DASH}")
    page.unroute_all()
    expect(page.locator(".reply .markdown")).to_have_text("ok")
    expect(page.locator(".error:not([hidden])")).to_have_count(0)


def test_the_buttons_fit_the_narrowest_phone_with_their_dots(visit, tmp_path):
    engine = ScriptedEngine(tmp_path)
    engine._stats.drafter_warning = COLLAPSED
    with serving(engine) as http:
        page = visit(http)
        page.set_viewport_size({**PHONE, "width": 320})
        offer_tools(page)
        expect(page.locator("#show-figures")).to_have_class("warned")
        expect(page.locator("#new-chat")).to_be_in_viewport(ratio=1)
