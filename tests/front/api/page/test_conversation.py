"""What is sent, what is kept, and what stays in view."""

from playwright.sync_api import expect

from tests.front.api.scripts import SCRIPTS

GREETING = SCRIPTS["greeting"]


def contents(request):
    return [message["content"] for message in request["messages"]]


def test_what_is_shown_is_what_is_sent(desktop, faked):
    desktop.visit(faked.url)
    with faked.paused():
        desktop.send("Never mind")
        desktop.button("Stop").click()
    expect(desktop.turns).to_have_count(0)
    expect(desktop.draft).to_have_value("Never mind")

    desktop.draft.fill("Say greeting")
    with faked.paused():
        desktop.send_button.dblclick()
        expect(desktop.send_button).to_have_text("Stop")
    expect(desktop.send_button).to_have_text("Send")
    desktop.say("Again")
    expect(desktop.page.locator(".sent")).to_have_text(["Say greeting", "Again"])
    assert contents(desktop.last_request) == ["Say greeting", GREETING, "Again"]
    assert desktop.page.locator("#count").inner_text() == "7"


def test_nothing_is_lost(desktop, faked):
    page = desktop.page
    desktop.visit(faked.url)
    desktop.setting("system").fill("Be brief.")
    desktop.say("Say greeting")
    desktop.draft.fill("Half a thought")

    def assert_kept():
        expect(desktop.answers).to_have_text([GREETING])
        expect(desktop.draft).to_have_value("Half a thought")
        expect(desktop.setting("system")).to_have_value("Be brief.")

    desktop.reload()
    assert_kept()
    page.get_by_role("link", name="API").click()
    page.wait_for_url("**/docs")
    page.go_back()
    assert_kept()
    desktop.choose("Complete")
    desktop.reload()
    expect(desktop.turns).to_have_count(0)
    expect(desktop.draft).to_have_attribute("placeholder", "Begin a text")
    expect(desktop.setting("system")).to_be_hidden()
    desktop.choose("Chat")
    assert_kept()
    desktop.button("Clear").click()
    expect(desktop.turns).to_have_count(0)
    desktop.button("Undo").click()
    assert_kept()
    desktop.say("Again")
    assert contents(desktop.last_request) == ["Be brief.", "Say greeting", GREETING, "Again"]


def test_the_view_follows_an_answer_until_the_reader_scrolls_up(phone, guarded):
    page = phone.page
    phone.visit(guarded.url)
    phone.say("Hi")
    phone.setting("key").fill("the-api-secret")
    phone.setting("max_tokens").clear()
    phone.send("Go\n" * 30)

    def wait_for_growth():
        height = page.locator("#chat").evaluate("chat => chat.offsetHeight")
        page.wait_for_function("height => chat.offsetHeight > height", arg=height)

    expect(phone.answers).to_have_count(1)
    phone.draft.fill("A long draft\n" * 12)
    wait_for_growth()
    expect(page.locator(".facts")).to_be_in_viewport(ratio=1)
    page.evaluate("scroller.scrollTop = 0")
    wait_for_growth()
    assert page.evaluate("scroller.scrollTop") == 0

    phone.reload()  # which stops the answer, and keeps what there is of it
    expect(page.locator(".facts")).to_contain_text("Stopped")
    expect(page.locator(".facts")).to_be_in_viewport(ratio=1)
    expect(phone.answers).not_to_be_empty()


def test_numbers_are_exact_or_refused(desktop, faked):
    desktop.visit(faked.url)
    desktop.setting("seed").fill("12345678901234567890")
    desktop.setting("top_k").fill("0")
    desktop.setting("max_tokens").fill("5e")
    desktop.say("Say greeting")
    expect(desktop.problem).to_contain_text("Max tokens must be a whole number")
    expect(desktop.setting("max_tokens")).to_be_focused()
    assert desktop.requests == []
    desktop.setting("max_tokens").fill("2")
    desktop.say("Say greeting")
    expect(desktop.page.locator(".facts")).to_contain_text("2 out · cut off at the limit")
    assert desktop.last_request["seed"] == 12345678901234567890
    assert desktop.last_request["top_k"] == 0


def test_the_curl_line_survives_the_shell_and_has_the_key(desktop, agent):
    desktop.visit(agent.url)
    desktop.say("Say answer")
    desktop.setting("key").fill("secret")
    desktop.say("""It's "$HOME" `id` \\ 猫!\nSay answer""")
    reply = desktop.copied_curl()
    assert reply["choices"][0]["message"]["content"] == desktop.answers.inner_text().strip()
    expect(desktop.turns).to_contain_text(f"{reply['usage']['prompt_tokens']} tokens in")
