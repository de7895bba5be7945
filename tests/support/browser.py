"""The system's Chromium, driven by Playwright and kept off the network."""

import contextlib
import os
import shutil

from support.monitoring import needs

needs_chromium = needs("chromium", "install Debian's package `chromium`")

FLAGS = [
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


@contextlib.contextmanager
def open_browser():
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=60_000)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"),
            args=FLAGS,
            chromium_sandbox=os.geteuid() != 0,  # As root, it does not start with its sandbox.
        )
        with contextlib.closing(browser):
            yield browser


@contextlib.contextmanager
def open_page(browser, origin, **settings):
    """A new tab. It must raise no error, break no rule of its policy, and ask only `origin`."""
    faults = []

    def on_message(message):
        if "Content Security Policy" in message.text:
            faults.append(message.text)

    def on_request(request):
        if not request.url.startswith(f"{origin}/"):
            faults.append(request.url)

    settings = {"viewport": {"width": 1440, "height": 900}} | settings
    with contextlib.closing(browser.new_context(**settings)) as context:
        page = context.new_page()
        page.on("pageerror", faults.append)
        page.on("console", on_message)
        page.on("request", on_request)
        yield page
    assert not faults, faults
