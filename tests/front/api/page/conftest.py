import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.front.api.page.playground import DESKTOP, PHONE, Playground

PATIENCE_MS = 90_000
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


# Not for the session: Playwright holds this thread's event loop, which async tests need.
@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET, timeout=PATIENCE_MS)


def _open(browser, **options):
    """A page that must throw nothing, break no rule of its policy, and fetch from no other host."""
    page = browser.new_page(permissions=["clipboard-read"], **options)
    page.set_default_timeout(PATIENCE_MS)
    errors, messages, addresses = [], [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("console", lambda message: messages.append(message.text))
    page.on("request", lambda request: addresses.append(request.url))
    yield Playground(page)
    page.close()
    assert errors == []
    assert [text for text in messages if "Content Security Policy" in text] == []
    assert all(address.startswith(("http://127.0.0.1:", "data:")) for address in addresses)


@pytest.fixture
def desktop(browser):
    yield from _open(browser, viewport=DESKTOP)


@pytest.fixture
def phone(browser):
    yield from _open(browser, viewport=PHONE, has_touch=True, is_mobile=True, color_scheme="dark")
