"""Each failure is a sentence in view, and the message returns to the composer."""

import pytest
from playwright.sync_api import expect

from tests.support.server import serve


def assert_told(playground, advice, message):
    expect(playground.problem).to_contain_text(advice)
    expect(playground.problem).to_be_in_viewport(ratio=1)
    expect(playground.draft).to_have_value(message)
    expect(playground.turns).to_have_count(0)


@pytest.mark.parametrize("mode", ["Chat", "Complete"])
def test_too_long_a_prompt(phone, faked, mode):
    phone.visit(faked.url)
    phone.button("Settings").tap()
    phone.choose(mode)
    for num_words, advice in [(3500, "Lower Max tokens"), (5000, "up to 4095 tokens. Shorten it")]:
        phone.say("word " * num_words)
        assert_told(phone, advice, "word " * num_words)
    phone.picture("too-long")
    assert phone.fits_the_width()


def test_a_missing_key_and_a_wrong_one(phone, guarded):
    phone.visit(guarded.url)
    phone.say("Hi")
    assert_told(phone, "needs its API key", "Hi")
    expect(phone.setting("key")).to_be_focused()
    expect(phone.setting("key")).to_be_in_viewport(ratio=1)
    phone.picture("key")
    for key in ("wrong", "ключ"):  # a header cannot hold the second
        phone.setting("key").fill(key)
        phone.say("Hi")
        assert_told(phone, "refused this API key", "Hi")


def test_a_proxys_error_page_and_a_stopped_server(desktop, smollm, fake):
    with serve(smollm, fake=fake) as server:
        desktop.visit(server.url)
        desktop.say("Say doomed")
        expect(desktop.problem).to_contain_text("The answer failed")
        expect(desktop.answers).to_contain_text("It was")
        desktop.button("Clear").click()
    desktop.say("Hi")
    assert_told(desktop, "Check that it is running", "Hi")
    bad_gateway = {"status": 502, "content_type": "text/html", "body": "<h1>Bad Gateway</h1>"}
    desktop.page.route("**/completions", lambda route: route.fulfill(**bad_gateway))
    desktop.say("Hi")
    assert_told(desktop, "A proxy answered in place of the server (HTTP 502)", "Hi")
