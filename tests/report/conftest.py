"""One headless Chromium for each module that tests the HTML reports."""

import json
import shutil

import documents
import pytest
from browsing import LAPTOP, PHONE

from repro.report import html


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = next(filter(None, map(shutil.which, ["chromium", "chromium-browser", "google-chrome"])), None)
    if not chromium:
        pytest.skip("Chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=["--disable-quic"])


@pytest.fixture(scope="module")
def tab(browser):
    return browser.new_page(permissions=["clipboard-read", "clipboard-write"])


@pytest.fixture(scope="session")
def core(tmp_path_factory):
    path = tmp_path_factory.mktemp("core") / "core.html"
    path.write_text(html.page(documents.core()), encoding="utf-8")
    return path


@pytest.fixture
def phone(browser):
    """Unlike a narrow window, it zooms out to fit a page that is too wide."""
    page = browser.new_page(viewport=PHONE, is_mobile=True, has_touch=True)
    yield page
    page.close()


@pytest.fixture
def show(tab, cli, tmp_path):
    """Opens a document's page, or a page already written. It must fetch nothing, and break no rule of its policy."""
    opened, requests, errors = set(), set(), []
    listeners = {
        "request": lambda request: requests.add(request.url.partition("#")[0]),
        "pageerror": lambda error: errors.append(error),
        "console": lambda message: errors.append(message.text),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)

    def open_page(source, size=LAPTOP, fragment=""):
        if isinstance(source, dict):
            (tmp_path / "results.json").write_text(json.dumps(source))
            assert cli("report", tmp_path / "results.json", "--html", tmp_path / "page.html")[0] == 0
            source = tmp_path / "page.html"
        opened.add(source.as_uri())
        tab.set_viewport_size(size)
        tab.goto(source.as_uri() + fragment)
        return tab

    yield open_page
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert (requests, errors) == (opened, [])
