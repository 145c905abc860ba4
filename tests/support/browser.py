"""Drives the web page in the Chromium on PATH."""

import json
import shutil
from contextlib import contextmanager

from playwright.sync_api import expect, sync_playwright

from tests.support.stack import PATIENCE

CHROMIUM = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FLAGS += ["--disable-sync", "--no-first-run", "--no-proxy-server"]
FLAGS += ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]


@contextmanager
def chromium():
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=CHROMIUM, args=FLAGS)


class Visitor:
    """One tab. It notes every script error, breach of the page's policy and request to another address."""

    def __init__(self, browser, url, **options):
        self.page = page = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options).new_page()
        page.set_default_timeout(PATIENCE * 1000)
        self.faults = []
        self.bodies = []  # of the chat requests, as the page made them
        self.extra_fields = {}  # added on the way, to make the real server say what a test needs
        page.on("pageerror", lambda error: self.faults.append(error))
        page.on("console", lambda line: "Content Security" in line.text and self.faults.append(line.text))
        page.on("request", lambda each: each.url.startswith((url + "/", "data:")) or self.faults.append(each.url))
        page.route("**/v1/chat/completions", self._pass_on)
        page.goto(url)
        self.picker = page.get_by_label("Model or adapter")
        self.turn = page.locator(".turn").last
        self.answer = self.turn.locator(".answer")

    def _pass_on(self, route):
        self.bodies.append(route.request.post_data_json)
        route.continue_(post_data=json.dumps(self.bodies[-1] | self.extra_fields))

    def give_key(self, key):
        self.page.get_by_label("API key", exact=True).fill(key)
        self.page.keyboard.press("Enter")

    def set(self, **settings):
        for name, value in settings.items():
            self.page.locator(f"#settings [name={name}]").fill(str(value))

    def send(self, text):
        count = self.page.locator(".turn").count()
        self.page.get_by_label("Message").fill(text)
        self.page.keyboard.press("Enter")
        expect(self.page.locator(".turn")).to_have_count(count + 1)

    def ask(self, text):
        self.send(text)
        self.wait_for_the_end()

    def wait_for_the_end(self):
        expect(self.turn).to_have_attribute("aria-busy", "false")

    def hand_over(self, event, name, media_type, content):
        """Paste or drop a file."""
        script = """([type, name, mediaType, bytes]) => {
            const data = new DataTransfer();
            data.items.add(new File([new Uint8Array(bytes)], name, { type: mediaType }));
            const options = { clipboardData: data, dataTransfer: data, bubbles: true, cancelable: true };
            document.activeElement.dispatchEvent(new (type === "paste" ? ClipboardEvent : DragEvent)(type, options));
        }"""
        self.page.evaluate(script, [event, name, media_type, list(content)])

    def copied_by(self, label):
        self.turn.locator("footer").get_by_role("button", name=label, exact=True).click()
        expect(self.turn.get_by_role("button", name="Copied")).to_be_visible()
        text = self.page.evaluate("navigator.clipboard.readText()")
        expect(self.turn.get_by_role("button", name="Copied")).to_have_count(0)
        return text
