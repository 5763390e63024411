"""Both pages, in headless Chromium. SCREENSHOTS may name a folder for pictures of them."""

import os
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.front.api.scripts import SCRIPTS

PATIENCE_MS = 45_000
QUIET = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-sync"]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("no chromium on PATH")
    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET, timeout=PATIENCE_MS)


@pytest.fixture
def page(browser):
    page = browser.new_page(viewport={"width": 1280, "height": 800})
    page.set_default_timeout(PATIENCE_MS)
    errors, addresses = [], []
    page.on("pageerror", lambda error: errors.append(error))
    page.on("request", lambda request: addresses.append(request.url))
    yield page
    page.close()
    assert errors == []
    assert all(address.startswith("http://127.0.0.1:") for address in addresses)


def visit(page, address):
    page.goto(address)
    expect(page.locator("#model")).to_contain_text("cpu")


def say(page, text):
    page.get_by_label("Message").fill(text)
    page.keyboard.press("Enter")
    expect(page.locator("#send")).to_have_text("Send")


def picture(page, name):
    if folder := os.environ.get("SCREENSHOTS"):
        page.screenshot(path=Path(folder) / f"{name}.png")


def test_a_chat_shows_probabilities_and_speed(page, real):
    visit(page, real.url)
    picture(page, "welcome")
    page.get_by_role("slider", name="Temperature").fill("0")
    page.get_by_label("Max tokens").fill("40")
    say(page, "What is the capital of France?")
    expect(page.locator(".answer")).to_contain_text("Paris")
    with page.expect_request("**/v1/chat/completions") as second:
        say(page, "What should I see there?")
    assert len(second.value.post_data_json["messages"]) == 3
    expect(page.locator(".note").last).to_contain_text("cached")
    assert int(page.locator("#count").inner_text()) > 1
    assert page.locator("#rate").inner_text().isdigit()

    tokens = page.locator(".token")
    tints = "tokens => new Set(tokens.map(t => getComputedStyle(t).backgroundColor)).size"
    assert tokens.evaluate_all(tints) > 5
    tokens.nth(-3).hover()
    expect(page.locator("#tip div")).to_have_count(5)
    picture(page, "chat")
    page.get_by_label("Tint the tokens").uncheck()
    assert tokens.evaluate_all(tints) == 1
    page.get_by_label("Tint the tokens").check()
    page.emulate_media(color_scheme="dark")
    page.set_viewport_size({"width": 390, "height": 800})
    picture(page, "phone")
    assert page.evaluate("document.documentElement.scrollWidth") == 390

    expect(page.locator("#adapters option")).to_have_attribute("value", "first")
    page.get_by_label("Adapter").fill("absent")
    say(page, "Hello")
    expect(page.get_by_role("alert")).to_contain_text("absent")


def test_text_stays_text_in_both_modes(page, faked):
    visit(page, faked.url)
    say(page, "<b>Say</b> markup")
    expect(page.locator(".answer")).to_have_text(SCRIPTS["markup"])
    assert page.locator("#turns img, #turns b").count() == 0
    page.get_by_text("Complete").click()
    say(page, "Say greeting")
    expect(page.locator(".answer")).to_have_text("Say greeting" + SCRIPTS["greeting"])


def test_it_asks_for_the_key_and_can_stop(page, guarded):
    visit(page, guarded.url)
    say(page, "Hi")
    page.get_by_label("API key").fill("the-api-secret")
    page.get_by_role("button", name="Send").click()
    expect(page.locator(".token").first).to_be_visible()
    page.get_by_role("button", name="Stop").click()
    expect(page.locator(".note").last).to_have_text("Stopped")


def test_the_reference_lists_and_tries_routes(page, real):
    visit(page, f"{real.url}/docs")
    paths = real.get("/api-doc/openapi.json").json["paths"]
    expect(page.locator("article")).to_have_count(sum(map(len, paths.values())))
    picture(page, "reference")
    route = page.locator("#post_generate")
    route.get_by_text("GenerateParameters").click()
    expect(route.get_by_text("typical_p").last).to_be_visible()
    route.get_by_role("button", name="Send").click()
    expect(route.locator("pre")).to_contain_text("Paris")
    picture(page, "trial")
