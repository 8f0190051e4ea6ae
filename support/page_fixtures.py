"""Headless Chromium for the page's tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.scripted import PATIENCE_SECONDS

OFFLINE = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)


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
