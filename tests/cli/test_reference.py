from pathlib import Path

from tgi_py.cli.reference import reference


def test_the_page_is_current():
    page = Path(__file__).parents[2] / "docs" / "configuration.md"
    assert page.read_text() == reference(), "run the command in the page's first line"
