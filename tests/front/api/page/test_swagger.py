import re

import pytest
from playwright.sync_api import expect

from tests.front.api.page.playground import run_curl


def test_every_route_is_listed(phone, faked):
    phone.page.goto(f"{faked.url}/docs")
    paths = faked.get("/api-doc/openapi.json").json["paths"]
    expect(phone.page.locator(".opblock")).to_have_count(sum(map(len, paths.values())))
    assert phone.fits_the_width()


@pytest.mark.slow
def test_a_schemas_example_runs_on_a_phone_with_the_playgrounds_key(phone, agent):
    page = phone.page
    phone.visit(agent.url)
    phone.say("Hi")
    phone.setting("key").fill("secret")
    page.get_by_role("link", name="API").tap()

    route = page.locator(".opblock[id$=post_v1_chat_completions]")
    route.locator(".opblock-summary-method").tap()
    ink = page.evaluate("getComputedStyle(document.body).color")
    expect(route.get_by_text("Examples:").first).to_have_css("color", ink)
    route.locator(".examples-select select").first.select_option("A JSON schema")
    # The scripted model has no answer to the example's question, and would sample any token.
    body = route.locator("textarea")
    expect(body).to_have_value(re.compile("Eiffel"))
    body.fill(re.sub("Where is.*Tower.", "Say forced", body.input_value()))
    route.get_by_role("button", name="Execute").tap()
    expect(route.locator(".live-responses-table .response")).to_contain_text("Bergen")
    assert phone.fits_the_width()
    phone.picture("swagger-reply")
    reply = run_curl(route.locator(".curl").inner_text())
    assert reply["choices"][0]["message"]["content"] == '{"city": "Bergen"}'
