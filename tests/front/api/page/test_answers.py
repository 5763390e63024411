"""How answers are drawn: Markdown, tokens, reasoning, calls and images."""

import base64
import json
import math

import pytest
from playwright.sync_api import expect

from tests.front.api.scripts import EMOJI, SCRIPTS
from tests.support import agent_model
from tests.support.images import data_url, file_of, picture

FAKE_LOGPROB = -0.25
GIVE_FILE = """(target, [kind, name, data]) => {
  const files = new DataTransfer();
  files.items.add(new File([Uint8Array.fromBase64(data)], name, {type: "image/png"}));
  const [Kind, field] = kind === "paste" ? [ClipboardEvent, "clipboardData"]
                                         : [DragEvent, "dataTransfer"];
  target.dispatchEvent(new Kind(kind, {[field]: files, bubbles: true, cancelable: true}));
}"""


def give(playground, kind, data, name="photo.png"):
    """Pastes or drops a file."""
    playground.draft.evaluate(GIVE_FILE, [kind, name, base64.b64encode(data).decode()])


def test_markdown_is_drawn_and_html_stays_text(phone, faked):
    phone.visit(faked.url)
    phone.say("<b>Say</b> document")
    answer = phone.answers
    expect(answer.locator("strong")).to_have_text("bold")
    expect(answer.locator("td")).to_have_text(["1", "2"])
    expect(answer).to_contain_text('<img src=x onerror="document.title=1">')
    expect(answer.locator("a")).to_have_text(["a chart (image)"])  # and no javascript: link
    expect(phone.turns.locator("img, b:visible")).to_have_count(0)
    assert phone.fits_the_width()
    phone.picture("markdown")
    phone.button("Copy").tap()
    assert phone.clipboard() in SCRIPTS["document"] and phone.clipboard().startswith("print(")


def test_alternatives_by_keyboard(desktop, faked):
    keyboard = desktop.page.keyboard
    desktop.visit(faked.url)
    keyboard.type("Say greeting\n")
    expect(desktop.send_button).to_have_text("Send")
    for key in ("Shift+Tab", "Shift+Tab", "Enter", "ArrowRight", "ArrowRight"):
        keyboard.press(key)
    expect(desktop.tip.locator(".chosen")).to_have_text("·there77.9%")
    expect(desktop.tip.locator(".bar")).to_have_count(5)
    expect(desktop.tip).to_be_in_viewport(ratio=1)
    keyboard.press("Escape")
    expect(desktop.tip).to_be_hidden()


@pytest.mark.parametrize("mode", ["Chat", "Complete"])
def test_a_tapped_character_has_the_product_of_its_tokens(phone, faked, mode):
    phone.visit(faked.url)
    phone.button("Settings").tap()
    phone.choose(mode)
    phone.say("Say emoji")
    if mode == "Chat":
        phone.button("Probabilities").tap()
    expect(phone.tokens).to_have_text([EMOJI])
    phone.tokens.tap()
    expect(phone.tip).to_contain_text(f"{EMOJI} is 4 tokens: {math.exp(4 * FAKE_LOGPROB):.1%}")
    phone.tip.tap()
    expect(phone.tip).to_be_in_viewport(ratio=1)
    phone.picture("tap")
    phone.page.locator("#model").tap()
    expect(phone.tip).to_be_hidden()


def test_reasoning_a_call_its_result_and_a_schema(desktop, agent):
    page = desktop.page
    desktop.visit(agent.url)
    desktop.say("Say think")
    desktop.setting("key").fill("secret")
    desktop.choose("Tools")
    desktop.say("Say think")
    expect(desktop.answers).to_have_text(agent_model.PROSE)
    expect(page.get_by_text(agent_model.THOUGHT)).to_be_hidden()
    page.locator("summary").press("Enter")
    expect(page.get_by_text(agent_model.THOUGHT)).to_be_visible()
    assert json.loads(page.locator(".call pre").inner_text()) == agent_model.ARGUMENTS
    page.get_by_label("Result of get_weather").fill(agent_model.RESULT)
    desktop.picture("tools")
    desktop.button("Send results").click()
    expect(desktop.answers.last).to_have_text(agent_model.ANSWER)
    _, call, result = desktop.last_request["messages"]
    assert desktop.last_request["include_reasoning"]  # which TGI's mode needs
    assert result["tool_call_id"] == call["tool_calls"][0]["id"]

    desktop.choose("Schema")
    desktop.setting("schema").fill("{city}")
    desktop.say("Say forced")
    expect(desktop.problem).to_contain_text("The schema is not valid JSON")
    desktop.setting("schema").fill(json.dumps(agent_model.CITY))
    desktop.say("Say forced")
    assert json.loads(desktop.answers.last.inner_text()) == {"city": "Bergen"}


def test_images_are_pasted_dropped_and_sent(desktop, faked, faked_vision):
    small, large = file_of(picture(40, 24)), file_of(picture(2000, 1000))
    desktop.visit(faked.url)
    give(desktop, "paste", small)
    expect(desktop.problem).to_contain_text("cannot see images")

    desktop.visit(faked_vision.url)
    desktop.setting("max_tokens").fill("3")
    give(desktop, "drop", b"no image", "notes.png")
    expect(desktop.problem).to_contain_text("notes.png is not an image")
    for count, (kind, data) in enumerate([("paste", small), ("drop", large)], 1):
        give(desktop, kind, data)
        expect(desktop.page.locator("#attachments img")).to_have_count(count)
    desktop.say("What are these?")
    expect(desktop.turns.locator("img")).to_have_count(2)
    first, second, _ = desktop.last_request["messages"][0]["content"]
    assert first["image_url"]["url"] == data_url(small)
    assert second["image_url"]["url"].startswith("data:image/jpeg")
    assert len(desktop.requests[-1]) > 128 * 1024  # more than one argument may hold
    assert desktop.copied_curl()["usage"]["completion_tokens"] == 3


@pytest.mark.slow
def test_a_real_model(desktop, real):
    desktop.visit(real.url)
    desktop.picture("welcome")
    expect(desktop.page.locator("#adapters option")).to_have_attribute("value", "first")
    desktop.setting("temperature").fill("0")
    desktop.setting("max_tokens").fill("20")
    desktop.say("What is the capital of France?")
    expect(desktop.answers).to_contain_text("Paris")
    desktop.button("Probabilities").click()
    tints = "tokens => new Set(tokens.map(t => getComputedStyle(t).backgroundColor)).size"
    assert desktop.tokens.evaluate_all(tints) > 3
    desktop.tokens.first.hover()
    expect(desktop.tip.locator(".bar")).to_have_count(5)
    desktop.picture("tokens")
    desktop.setting("adapter").fill("absent")
    desktop.say("Hello")
    expect(desktop.problem).to_contain_text("absent")
