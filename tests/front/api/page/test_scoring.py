"""The page of a model that does not generate."""

import pytest
from playwright.sync_api import expect

from tests.support.server import serve


@pytest.mark.parametrize("model", ["embedder", pytest.param("reranker", marks=pytest.mark.slow)])
def test_texts_are_ranked(phone, model, request):
    scores = phone.page.locator("#scores li")
    phone.visit(request.getfixturevalue(model).url)
    expect(phone.draft).to_be_hidden()
    phone.page.get_by_label("Query").press("Enter")
    expect(scores).to_contain_text(["Air scatters", "The sea", "Cats purr"])
    expect(scores.last).to_be_in_viewport()
    assert phone.fits_the_width()
    phone.picture(model)
    assert len(phone.copied_curl()) == 3
    phone.page.get_by_label("Query").fill("Which animal purrs?")
    expect(scores).to_have_count(0)
    phone.reload()
    phone.button("Rank").tap()
    expect(scores.first).to_contain_text("Cats purr")
    phone.page.get_by_label("Texts").fill("a\n" + "word " * 600)
    phone.button("Rank").tap()
    subject = "Text 2" if model == "embedder" else "Text 2, with the query,"
    expect(phone.problem).to_contain_text(f"{subject} is too long for the model")
    expect(phone.problem).to_be_in_viewport(ratio=1)


@pytest.mark.slow
def test_labels(desktop, sst2):
    with serve(sst2) as server:
        desktop.visit(server.url)
        desktop.button("Classify").click()
        best = desktop.page.locator("#scores p + .bar")
        expect(best).to_contain_text(["POSITIVE", "NEGATIVE"])
        desktop.picture("labels")


@pytest.mark.slow
def test_entities(desktop, bert_ner):
    with serve(bert_ner) as server:
        desktop.visit(server.url)
        desktop.page.get_by_label("Texts").fill("🙂 Ada Lovelace lived in <b>London</b>.")
        desktop.button("Classify").click()
        expect(desktop.page.locator("mark")).to_contain_text(["Ada LovelacePER", "LondonLOC"])
        desktop.picture("entities")
