"""What a user does on the page, as steps that its tests share."""

import json

from playwright.sync_api import expect

from support.chat_models import FUNCTIONS

PHONE = {"width": 360, "height": 700}
# A name for the loopback address, under which a page is not a secure context.
INSECURE_HOST = "leadout.test"


def box(page):
    return page.get_by_label("Message", exact=True)


def press(page, button):
    page.get_by_role("button", name=button).click()


def send(page, text="hi"):
    box(page).fill(text)
    page.keyboard.press("Enter")


def ask(page, text="hi"):
    """The reply, once it has ended."""
    reply = page.locator(".reply").nth(page.locator(".reply").count())
    send(page, text)
    expect(reply).to_have_attribute("aria-busy", "false")
    return reply


def unlock(page, key):
    page.get_by_label("API key", exact=True).fill(key)
    page.keyboard.press("Enter")
    expect(page.locator("#model")).to_contain_text("context")
    return page


def offer_tools(page):
    press(page, "Settings")
    page.get_by_label("Tools").fill(json.dumps([{"function": each} for each in FUNCTIONS]))
    press(page, "Done")


def hold_requests(page):
    """From now on no chat request reaches the server, so no reply has a first token."""
    page.route("**/chat/completions", lambda route: None)
