"""What the page gives away and lets in: its files, the key, and markup in any text."""

import json
from importlib.resources import files

from playwright.sync_api import expect

from leadout.errors import RequestError
from leadout.server.page import FILES, STATUS_PATH
from support.chat_models import call
from support.page_steps import ask, offer_tools, send
from support.scripted import ScriptedEngine, serving

pytest_plugins = ["support.page_fixtures"]

MARKUP = (
    '<img src=x onerror="document.title=1"><script>document.title=1</script>'
    '<a href="javascript:document.title=1">a</a><style>*{display:none}</style>&lt;b&gt;'
)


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


def test_the_key_outlasts_a_reload_but_not_its_tab(visit, tmp_path):
    with serving(ScriptedEngine(tmp_path), api_keys=("secret",)) as http:
        page = visit(http)
        page.get_by_label("API key", exact=True).fill("secret")
        page.keyboard.press("Enter")
        page.reload()
        expect(page.locator("#running")).to_have_text("0")
        assert "secret" not in json.dumps(page.context.storage_state())
        expect(visit(http).get_by_label("API key", exact=True)).to_be_visible()
