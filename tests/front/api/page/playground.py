"""The playground as a user handles it. SCREENSHOTS may name a folder for pictures of it."""

import json
import os
import subprocess
from pathlib import Path

from playwright.sync_api import expect

DESKTOP, PHONE = {"width": 1280, "height": 800}, {"width": 390, "height": 700}


class Playground:
    def __init__(self, page):
        self.page = page
        self.draft = page.get_by_label("Message")
        self.send_button = page.locator("#send")
        self.problem = page.get_by_role("alert")
        self.turns = page.locator("article:visible")
        self.answers = page.locator(".answer:visible")
        self.tokens = page.locator(".token")
        self.tip = page.locator("#tip")
        self.requests = []  # the body of each request to generate, as it was sent
        page.on("request", self._note)

    def _note(self, request):
        if request.url.endswith("/completions"):
            self.requests.append(request.post_data)

    @property
    def last_request(self):
        return json.loads(self.requests[-1])

    def visit(self, url):
        self.page.goto(url)
        self.wait_until_started()

    def reload(self):
        self.page.reload()
        self.wait_until_started()

    def wait_until_started(self):
        expect(self.page.locator("#model")).to_contain_text("cpu")

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True).last

    def setting(self, name):
        return self.page.locator(f"#settings [name={name}]")

    def choose(self, option):
        self.page.get_by_role("radio", name=option).check()

    def send(self, text):
        self.draft.fill(text)
        self.draft.press("Enter")

    def say(self, text):
        """Sends a message, and waits for the answer's end."""
        self.send(text)
        expect(self.send_button).to_have_text("Send")

    def clipboard(self):
        return self.page.evaluate("navigator.clipboard.readText()")

    def copied_curl(self):
        """The JSON reply to the line that "Copy as curl" gives."""
        self.button("Copy as curl").click()
        return run_curl(self.clipboard())

    def fits_the_width(self):
        overflows = "all => all.some(each => each.scrollWidth > each.clientWidth)"
        return not self.page.locator("html, main").evaluate_all(overflows)

    def picture(self, name):
        if folder := os.environ.get("SCREENSHOTS"):
            self.page.screenshot(path=Path(folder) / f"{name}.png")


def run_curl(line):
    """The line goes to the shell's input, as a pasted one does."""
    done = subprocess.run(["sh"], input=line, capture_output=True, text=True, check=True)
    return json.loads(done.stdout)
