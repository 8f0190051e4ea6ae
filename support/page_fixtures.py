"""Headless Chromium for the page's tests."""

import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from support.page_steps import INSECURE_HOST
from support.scripted import PATIENCE_SECONDS

OFFLINE = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync --no-proxy-server"
)


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("the page's tests need chromium on PATH")
    expect.set_options(timeout=PATIENCE_SECONDS * 1000)
    with sync_playwright() as playwright:
        args = [*OFFLINE.split(), f"--host-resolver-rules=MAP {INSECURE_HOST} 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=path, args=args)


@pytest.fixture
def visit(browser):
    """Opens a server's page, which must raise nothing and ask no other server for anything."""
    contexts, faults = [browser.new_context()], []

    def open_page(http, host=None, **device):
        if device:
            contexts.append(browser.new_context(**device))
        page = contexts[-1 if device else 0].new_page()
        home = str(http.base_url.copy_with(host=host or http.base_url.host))
        page.on("pageerror", faults.append)
        page.on("request", lambda sent: sent.url.startswith(home) or faults.append(sent.url))
        page.on("console", lambda line: "Policy" in line.text and faults.append(line.text))
        page.goto(home)
        return page

    yield open_page
    for context in contexts:
        context.close()
    assert faults == []


@pytest.fixture
def page(visit, http):
    return visit(http)
