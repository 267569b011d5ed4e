"""Headless Chromium, and a visitor of the web page."""

import contextlib
import os
import shutil

import pytest
from playwright.sync_api import expect, sync_playwright

NAMES = (
    "chromium",
    "chromium-browser",
    "google-chrome",
    "/Applications/Google Chrome.app/Contents/MacOS/Google Chrome",
)
QUIET = ["--disable-gpu", "--disable-quic", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
DESKTOP, PHONE = {"width": 1000, "height": 700}, {"width": 360, "height": 740}

PATIENCE_MS = 90_000  # a busy machine is slow to start a browser

expect.set_options(timeout=PATIENCE_MS)


@contextlib.contextmanager
def chromium():
    with sync_playwright() as playwright:
        # The last is where `playwright install chromium` puts it.
        program = next(filter(None, map(shutil.which, (*NAMES, playwright.chromium.executable_path))), None)
        if program is None:
            (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not installed")
        with contextlib.closing(playwright.chromium.launch(executable_path=program, args=QUIET)) as browser:
            yield browser


class Visitor:
    def __init__(self, page):
        self.page, self.origin, self.faults, self.urls = page, None, [], []
        self.page.set_default_timeout(PATIENCE_MS)
        self.page.on("pageerror", lambda error: self.faults.append(error.stack))
        self.page.on("console", self._logged)
        self.page.on("request", self._requested)
        self.reply = self.page.locator(".reply").last
        self.editor = self.page.get_by_label("Config as JSON")
        self.verdict = self.page.locator("#verdict")

    def open(self, server, view="chat", size=DESKTOP, theme="light"):
        self.origin, self.faults, self.urls = f"http://127.0.0.1:{server.port}/", [], []
        self.page.set_viewport_size(size)
        self.page.emulate_media(color_scheme=theme, reduced_motion="reduce")
        self.page.goto(f"{self.origin}#{view}")
        return self

    def leave(self):
        """Forgets what the page has stored. Gives the faults of this visit."""
        session = self.page.context.new_cdp_session(self.page)
        self.page.evaluate("sessionStorage.clear()")
        self.page.goto("about:blank")
        session.send("Storage.clearDataForOrigin", {"origin": self.origin.rstrip("/"), "storageTypes": "all"})
        session.detach()
        return self.faults

    def _logged(self, message):
        if "Content Security Policy" in message.text:
            self.faults.append(message.text)

    def _requested(self, request):
        self.urls.append(request.url)
        if not request.url.startswith((self.origin, "data:")):
            self.faults.append(request.url)

    def button(self, name):
        return self.page.get_by_role("button", name=name, exact=True)

    def go(self, view):
        self.page.get_by_role("link", name=view, exact=True).click()

    def send(self, text):
        self.page.get_by_label("Message", exact=True).fill(text)
        self.button("Send").click()

    def ask(self, text):
        """Also waits for the whole reply."""
        self.send(text)
        expect(self.reply.locator("footer")).to_be_visible()

    def set_hidden(self, hidden):
        """A headless page is always visible, so this tells it otherwise. Showing it also polls at once."""
        self.page.evaluate(
            """(value) => {
                Object.defineProperty(document, "hidden", { value, configurable: true });
                document.dispatchEvent(new Event("visibilitychange"));
            }""",
            hidden,
        )

    def poll(self):
        self.set_hidden(False)
