"""`python -m support.page_picture docs/page.png`. Its figures need a machine that is idle."""

import shutil
import sys
import tempfile
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

from support.page_fixtures import OFFLINE
from support.page_steps import press
from support.servers import server

MODEL = Path("ibm-granite/granite-3.1-1b-a400m-instruct")
FLAGS = "--quantization nvfp4 --kv-cache-dtype int8 --max-model-len 8192 --temp 0"


def take(output: str) -> None:
    expect.set_options(timeout=300_000)
    with (
        tempfile.TemporaryDirectory() as folder,
        server(MODEL, FLAGS.split(), Path(folder) / "log") as (url, _),
        sync_playwright() as playwright,
    ):
        path = shutil.which("chromium")
        page = playwright.chromium.launch(executable_path=path, args=OFFLINE.split()).new_page()
        page.set_viewport_size({"width": 1200, "height": 900})
        page.goto(url)
        expect(page.locator("#model")).to_contain_text("context")
        press(page, "Edit code")
        expect(page.locator(".reply")).to_have_attribute("aria-busy", "false")
        expect(page.locator("#no-requests")).to_be_visible()
        # So that the question is in view too.
        hidden = page.locator("#scroller").evaluate("e => e.scrollHeight - e.clientHeight")
        page.set_viewport_size({"width": 1200, "height": 900 + hidden})
        page.locator("#message").blur()
        page.screenshot(path=output)


if __name__ == "__main__":
    take(*sys.argv[1:])
