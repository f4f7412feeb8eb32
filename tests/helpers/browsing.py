"""Chromium, for the pages that Muster writes."""

import shutil

import pytest


@pytest.fixture(scope="module")
def browser():
    api = pytest.importorskip("playwright.sync_api")
    executable = next(filter(None, map(shutil.which, ("chromium", "chromium-browser"))), None)
    if not executable:
        pytest.skip("chromium is not on PATH")
    quiet = ["--disable-background-networking", "--disable-component-update", "--disable-sync"]
    quiet += ["--disable-quic", "--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND"]
    with api.sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=executable, args=quiet)


@pytest.fixture
def visit(browser):
    """Opens a file. The page must make no other request, and log no error."""
    page, events, opened = browser.new_page(offline=True), [], []
    page.on("request", lambda request: events.append(request.url))
    page.on("pageerror", events.append)
    page.on("console", lambda message: events.append(message.text))

    def open_file(file):
        opened.append(file.absolute().as_uri())
        page.goto(opened[-1])
        return page

    yield open_file
    page.close()
    assert events == opened
